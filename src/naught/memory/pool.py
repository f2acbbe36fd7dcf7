"""Reused buffers for gathered weights."""

from __future__ import annotations

import torch

from naught import private
from naught.memory.arena import zeroed

_MOST_IDLE = 8


class Pool:
    """Lends buffers, and lends one again only when no tensor is left that looks into it.

    So a view that outlives its loan, in autograd or in the user's hands, can never read freed or foreign memory.
    On a GPU the caching allocator does just that, and lets activations have the memory in between, so none is kept.
    """

    def __init__(self, device: torch.device, spare: int = 0) -> None:
        """On a CPU it keeps a few idle buffers, and up to `spare` bytes of others."""
        self._device, self._spare = device, spare
        self._idle: list[tuple[torch.UntypedStorage, int]] = []
        self._lent: dict[int, tuple[torch.UntypedStorage, int]] = {}
        self._lent_bytes = self._most_lent = 0

    @property
    def nbytes(self) -> int:
        """The bytes that it holds on a CPU, and the most that it has held on a GPU."""
        if self._device.type != "cpu":
            return self._most_lent
        return self._lent_bytes + sum(storage.nbytes() for storage, _ in self._idle)

    def _fitting(self, nbytes: int) -> list[tuple[int, int]]:
        return [
            (storage.nbytes(), index)
            for index, (storage, users) in enumerate(self._idle)
            if nbytes <= storage.nbytes() <= 2 * nbytes and private.storage_users(storage) == users
        ]

    def has_spare(self, numel: int, dtype: torch.dtype) -> bool:
        """Whether such a loan would not make the pool larger than it has been."""
        nbytes = numel * dtype.itemsize
        if self._device.type != "cpu":
            return self._lent_bytes + nbytes <= self._most_lent
        return bool(self._fitting(nbytes))

    def lend(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Return a flat tensor with any contents, which starts at the start of its storage."""
        nbytes = numel * dtype.itemsize
        with torch.inference_mode(False):
            if fitting := self._fitting(nbytes):
                storage, users = self._idle.pop(min(fitting)[1])
            else:
                storage = self._new(nbytes).untyped_storage()
                users = private.storage_users(storage)
            self._lent[storage.data_ptr()] = storage, users
            self._lent_bytes += storage.nbytes()
            self._most_lent = max(self._most_lent, self._lent_bytes)
            return torch.empty(0, dtype=dtype, device=self._device).set_(storage, 0, (numel,), (1,))

    def _new(self, nbytes: int) -> torch.Tensor:
        if self._device.type == "cpu":
            return zeroed(nbytes, self._device)
        return torch.empty(nbytes, dtype=torch.uint8, device=self._device)

    def is_lent(self, storage: torch.UntypedStorage) -> bool:
        return storage.data_ptr() in self._lent

    def take_back(self, tensor: torch.Tensor) -> None:
        """End a loan. All work that was started on the tensor must have been waited for."""
        loan = self._lent.pop(tensor.data_ptr())
        self._lent_bytes -= loan[0].nbytes()
        if self._device.type == "cpu":
            self._idle.append(loan)
        while sum(storage.nbytes() for storage, _ in self._idle[:-_MOST_IDLE]) > self._spare:
            del self._idle[0]

    def close(self) -> None:
        self._idle.clear()
        self._lent.clear()
        self._lent_bytes = self._most_lent = 0
