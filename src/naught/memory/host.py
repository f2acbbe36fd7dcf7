"""The store in CPU memory, for a model that computes on a GPU."""

from __future__ import annotations

import torch

from naught.memory.arena import Arena
from naught.memory.staging import BLOCK, CPU, Staged, Staging
from naught.memory.store import Stored


class HostStore:
    """An arena of pageable memory. Only the staging buffers are pinned, so the pinned bytes stay bounded."""

    tier = "cpu"

    def __init__(self) -> None:
        self._arena = Arena(CPU, self.tier)
        self._staging = Staging()

    def reserve(self, nbytes: int) -> None:
        self._arena.reserve(nbytes)

    def allocate(self, numel: int, dtype: torch.dtype) -> Stored:
        resident = self._arena.allocate(numel, dtype)
        return Staged(self._staging, _HostExtent(resident), numel, dtype, resident)

    @property
    def reserved(self) -> int:
        return self._arena.reserved

    @property
    def staging(self) -> int:
        return self._staging.nbytes

    def close(self) -> None:
        self._staging.close()
        self._arena.close()


class _HostExtent:
    def __init__(self, resident: Stored) -> None:
        tensor = resident.view(CPU)
        assert tensor is not None
        # numpy copies on the calling thread; torch would start a team of threads beside those that compute.
        self._bytes = tensor.view(torch.uint8).numpy()

    def read(self, start: int, stop: int, buffer: torch.Tensor) -> None:
        buffer.numpy()[start % BLOCK :][: stop - start] = self._bytes[start:stop]

    def write(self, start: int, stop: int, buffer: torch.Tensor) -> None:
        self._bytes[start:stop] = buffer.numpy()[start % BLOCK :][: stop - start]
