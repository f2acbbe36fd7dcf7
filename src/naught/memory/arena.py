"""The store for tensors in a device's own memory: few large blocks, apart from short-lived tensors."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import weakref
from dataclasses import dataclass

import torch

from naught.sizes import in_bytes

ALIGNMENT = 64


def aligned(nbytes: int) -> int:
    """The bytes that an allocation of `nbytes` takes in an arena."""
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def mapped(nbytes: int, inherited: bool = True) -> torch.Tensor:
    """Return zero bytes in pages of their own, which cost nothing until touched and are unmapped when dropped.

    Pages that will be pinned must not be `inherited`: Linux would copy them into every forked data loader.
    """
    try:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise torch.OutOfMemoryError(f"The CPU is out of memory for {in_bytes(nbytes)} more.") from error
    for advice in ("MADV_HUGEPAGE",) if inherited else ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(getattr(mmap, advice))
    with torch.inference_mode(False):
        return torch.frombuffer(pages, dtype=torch.uint8)


def zeroed(nbytes: int, device: torch.device) -> torch.Tensor:
    """Return zero bytes, which on a CPU are `mapped` unless they are few."""
    if device.type == "cpu" and nbytes >= mmap.PAGESIZE and hasattr(mmap, "MAP_PRIVATE"):
        return mapped(nbytes)
    with torch.inference_mode(False):
        return torch.zeros(nbytes, dtype=torch.uint8, device=device)


def trim_heap() -> None:
    """Give the system the pages of freed CPU tensors, which glibc would keep."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


@dataclass(frozen=True)
class _Slice:
    home: torch.Tensor
    tensor: torch.Tensor

    def get(self) -> torch.Tensor:
        return self.tensor

    def close(self, write: bool) -> None:
        if write and self.tensor is not self.home:
            self.home.copy_(self.tensor, non_blocking=self.home.is_cuda)


@dataclass(frozen=True, eq=False)
class Resident:
    """A stored tensor that lies in a device's memory. Its windows on that device are views."""

    tensor: torch.Tensor

    @property
    def numel(self) -> int:
        return self.tensor.numel()

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def view(self, device: torch.device) -> torch.Tensor | None:
        return self.tensor if self.tensor.device == device else None

    def open(self, start: int, stop: int, device: torch.device, read: bool = True) -> _Slice:
        home = self.tensor[start:stop]
        if home.device == device:
            return _Slice(home, home)
        if read:
            return _Slice(home, home.to(device))
        # Pinned, so that an update on the CPU goes on while its last tile is copied. torch reuses these buffers.
        return _Slice(home, torch.empty(home.shape, dtype=home.dtype, device=device, pin_memory=home.is_cuda))

    def read_ahead(self, start: int, stop: int, device: torch.device) -> None:
        pass


class Arena:
    """Cuts tensors from blocks, one after another. Nothing is freed before `close`."""

    staging = gpu_staging = 0

    def __init__(self, device: torch.device, tier: str = "device") -> None:
        self.device = device
        self.tier = tier
        self.reserved = 0
        self._free = zeroed(0, device)
        self._allocated: list[weakref.ref[torch.Tensor]] = []

    def fits(self, nbytes: int) -> bool:
        return nbytes <= self._free.numel()

    def reserve(self, nbytes: int) -> None:
        if not self.fits(nbytes):
            self.adopt(zeroed(nbytes, self.device))

    def adopt(self, block: torch.Tensor) -> None:
        """Cut the next allocations from `block`, which is zero bytes."""
        self._free = block
        self.reserved += block.numel()

    def allocate(self, numel: int, dtype: torch.dtype) -> Resident:
        nbytes = numel * dtype.itemsize
        self.reserve(aligned(nbytes))
        with torch.inference_mode(False):
            tensor = self._free[:nbytes].view(dtype).data if numel else self._free.new_empty(0, dtype=dtype)
            self._free = self._free[aligned(nbytes) :]
        self._allocated.append(weakref.ref(tensor))
        return Resident(tensor)

    def tensors(self) -> list[torch.Tensor]:
        """The allocations that are still in use."""
        return [tensor for each in self._allocated if (tensor := each()) is not None]

    def end_block(self) -> None:
        """Cut nothing more from the current block, so that it is freed with the last tensor in it."""
        self._free = zeroed(0, self.device)

    def close(self) -> None:
        self.reserved = 0
        self._free = zeroed(0, self.device)
