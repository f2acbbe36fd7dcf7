"""The interface to long-lived flat tensors, whichever tier holds them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from naught.layout import Span

CLOSED = "The offloaded states are gone, because the model was closed. Shard a new model."


class Window(Protocol):
    """A range of a stored tensor, on its way to the device that asked for it."""

    def get(self) -> torch.Tensor:
        """Wait for the range, and return it as a flat tensor that is valid until `close`."""

    def close(self, write: bool) -> None:
        """Release the tensor. With `write` its contents are stored, perhaps later, but before any later read."""


class Stored(Protocol):
    """A flat tensor in a store. Its contents start as zeros."""

    @property
    def numel(self) -> int: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def view(self, device: torch.device) -> torch.Tensor | None:
        """Return the tensor itself if it lies in the memory of `device`."""

    def open(self, start: int, stop: int, device: torch.device, read: bool = True) -> Window:
        """Start to bring a range of at most a tile to `device`. Without `read` its contents are undefined."""

    def read_ahead(self, start: int, stop: int, device: torch.device) -> None:
        """Announce that this range will soon be read on `device`, whole or tile by tile. It never waits."""


class DirectCopy(ABC):
    """A stored tensor that can copy to and from some tensors on the current stream, with no window between them."""

    @abstractmethod
    def copies_directly(self, tensor: torch.Tensor) -> bool: ...

    @abstractmethod
    def copy_to(self, out: torch.Tensor, start: int) -> None: ...

    @abstractmethod
    def copy_from(self, values: torch.Tensor, start: int) -> None: ...


class Store(Protocol):
    """Allocates the flat tensors of one tier."""

    tier: str  # "device", "cpu" or "disk"

    def reserve(self, nbytes: int) -> None:
        """Take one block for allocations of `nbytes` in all, or fail now."""

    def allocate(self, numel: int, dtype: torch.dtype) -> Stored: ...

    @property
    def reserved(self) -> int:
        """The bytes taken from the tier."""

    @property
    def staging(self) -> int:
        """The bytes of the buffers in host memory that windows pass through."""

    @property
    def gpu_staging(self) -> int:
        """The bytes of such buffers in a GPU's memory."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Access:
    """One window that a walk opens."""

    stored: Stored
    start: int
    stop: int
    read: bool = True
    write: bool = False


def walk(groups: Iterable[Sequence[Access]], device: torch.device) -> Iterator[list[torch.Tensor]]:
    """Yield the tensors of each group of accesses in turn, reading one group ahead and writing behind.

    Two groups in a row must not overlap where the first one writes.
    """
    opened: list[list[tuple[Access, Window]]] = []
    remaining = iter(groups)
    try:
        while True:
            while len(opened) < 2 and (group := next(remaining, None)) is not None:
                opened.append([(a, a.stored.open(a.start, a.stop, device, a.read)) for a in group])
            if not opened:
                return
            yield [window.get() for _, window in opened[0]]
            for access, window in opened.pop(0):
                window.close(access.write)
    finally:
        for windows in opened:
            for _, window in windows:
                window.close(False)


def tile_size(device: torch.device) -> int:
    """The most elements in one window when `device` computes: cache-sized on a CPU, launch-bound on a GPU."""
    return 2**24 if device.type == "cuda" else 2**20


def windows_of(span: Span, dtype: torch.dtype, device: torch.device) -> list[Span]:
    """Cut a range into tiles. Tiles of raw bytes are as large as those of fp32."""
    return list(span.tiles(tile_size(device) * (4 if dtype is torch.uint8 else 1)))


def read_into(out: torch.Tensor, stored: Stored, start: int = 0) -> None:
    """Fill `out` from `stored`, beginning at its element `start`."""
    if (view := stored.view(out.device)) is not None:
        out.copy_(view[start : start + out.numel()])
        return
    if isinstance(stored, DirectCopy) and stored.copies_directly(out):
        stored.copy_to(out, start)
        return
    span = Span(start, start + out.numel())
    tiles = windows_of(span, stored.dtype, out.device)
    for (values,), each in zip(walk(([Access(stored, *each)] for each in tiles), out.device), tiles, strict=True):
        out[each.within(span)].copy_(values)


def write_from(values: torch.Tensor, stored: Stored, start: int = 0) -> None:
    """Store `values`, beginning at the element `start` of `stored`."""
    if isinstance(stored, DirectCopy) and stored.copies_directly(values):
        stored.copy_from(values, start)
        return
    span = Span(start, start + values.numel())
    for each in windows_of(span, stored.dtype, values.device):
        window = stored.open(*each, values.device, read=False)
        window.get().copy_(values[each.within(span)])
        window.close(True)
