"""Reused buffers for gathered weights."""

from __future__ import annotations

import torch

from naught import private
from naught.memory.arena import zeroed

_MOST_IDLE = 8


class Pool:
    """Lends buffers, and lends one again only when no tensor is left that looks into it.

    So a view that outlives its loan, in autograd or in the user's hands, can never read freed or foreign memory.
    """

    def __init__(self, device: torch.device, spare: int = 0) -> None:
        """It keeps a few idle buffers, and up to `spare` bytes of others."""
        self._device, self._spare = device, spare
        self._idle: list[tuple[torch.UntypedStorage, int]] = []
        self._lent: dict[int, tuple[torch.UntypedStorage, int]] = {}

    @property
    def nbytes(self) -> int:
        return sum(storage.nbytes() for storage, _ in [*self._idle, *self._lent.values()])

    def _fitting(self, nbytes: int) -> list[tuple[int, int]]:
        return [
            (storage.nbytes(), index)
            for index, (storage, users) in enumerate(self._idle)
            if nbytes <= storage.nbytes() <= 2 * nbytes and private.storage_users(storage) == users
        ]

    def has_spare(self, numel: int, dtype: torch.dtype) -> bool:
        """Whether such a loan would take no new memory."""
        return bool(self._fitting(numel * dtype.itemsize))

    def lend(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Return a flat tensor with any contents, which starts at the start of its storage."""
        nbytes = numel * dtype.itemsize
        if fitting := self._fitting(nbytes):
            storage, users = self._idle.pop(min(fitting)[1])
        else:
            storage = zeroed(nbytes, self._device).untyped_storage()
            users = private.storage_users(storage)
        self._lent[storage.data_ptr()] = storage, users
        with torch.inference_mode(False):
            return torch.empty(0, dtype=dtype, device=self._device).set_(storage, 0, (numel,), (1,))

    def take_back(self, tensor: torch.Tensor) -> None:
        """End a loan. All work that was started on the tensor must have been waited for."""
        self._idle.append(self._lent.pop(tensor.data_ptr()))
        while sum(storage.nbytes() for storage, _ in self._idle[:-_MOST_IDLE]) > self._spare:
            del self._idle[0]

    def close(self) -> None:
        self._idle.clear()
        self._lent.clear()
