"""The store in CPU memory, for a model that computes on a GPU."""

from __future__ import annotations

import warnings

import torch

from naught.errors import NaughtWarning
from naught.memory.arena import Arena, aligned, mapped
from naught.memory.pinned import Pinned
from naught.memory.staging import BLOCK, CPU, Staged, Staging, ceil_block
from naught.memory.store import Stored
from naught.sizes import in_bytes


class HostStore:
    """An arena of pinned memory. Blocks that the system refuses to pin stay pageable, and pass through staging."""

    tier = "cpu"

    def __init__(self, device: torch.device) -> None:
        self._arena = Arena(CPU, self.tier)
        self._staging = Staging()
        self._link = self._staging.link(device)
        self._pinning = True  # until the first refusal

    def reserve(self, nbytes: int) -> None:
        if self._arena.fits(nbytes):
            return
        block = mapped(ceil_block(nbytes), inherited=False)
        if self._pinning and not self._link.pin(block):
            self._pinning = False
            warnings.warn(
                f'Could not pin {in_bytes(nbytes)} more of host memory for offload to "cpu". Training goes on, but '
                "waits for copies to and from the GPU. Free some host memory, or raise the limit on locked memory.",
                NaughtWarning,
                stacklevel=2,
            )
        self._arena.adopt(block)

    def allocate(self, numel: int, dtype: torch.dtype) -> Stored:
        self.reserve(aligned(numel * dtype.itemsize))
        resident = self._arena.allocate(numel, dtype)
        if self._pinning:
            return Pinned(resident.tensor, self._link)
        return Staged(self._staging, _HostExtent(resident.tensor), numel, dtype, resident)

    @property
    def reserved(self) -> int:
        return self._arena.reserved

    @property
    def staging(self) -> int:
        return self._staging.host_bytes

    @property
    def gpu_staging(self) -> int:
        return self._staging.device_bytes

    def close(self) -> None:
        self._staging.close()
        self._arena.close()


class _HostExtent:
    def __init__(self, tensor: torch.Tensor) -> None:
        # numpy copies on the calling thread; torch would start a team of threads beside those that compute.
        self._bytes = tensor.view(torch.uint8).numpy()

    def read(self, start: int, stop: int, buffer: torch.Tensor) -> None:
        buffer.numpy()[start % BLOCK :][: stop - start] = self._bytes[start:stop]

    def write(self, start: int, stop: int, buffer: torch.Tensor) -> None:
        self._bytes[start:stop] = buffer.numpy()[start % BLOCK :][: stop - start]
