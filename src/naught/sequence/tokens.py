"""Which rank has which token of a tensor. Arithmetic on the CPU, so that no GPU makes the host wait for it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from naught.memory.pinned import to_device


def shares(total: int, ranks: int) -> list[int]:
    """Where the ranks do not divide the total, the first ones have one more."""
    return [total // ranks + (rank < total % ranks) for rank in range(ranks)]


def take_rows(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]` for an index on the CPU, as a view if that is possible."""
    first = int(index[0]) if len(index) else 0
    if torch.equal(index, torch.arange(first, first + len(index), device="cpu")):
        return rows if len(index) == len(rows) else rows.narrow(0, first, len(index))
    return rows.index_select(0, to_device(index, rows.device))


class TokenMap:
    """The owner of each token, in the shape of a tensor's leading dimensions. The others are a token's features.

    A rank keeps its tokens as rows, in the order that they have in the whole tensor.
    """

    def __init__(self, owners: Tensor, rank: int, ranks: int) -> None:
        self.owners, self.rank, self.ranks, self.shape = owners.contiguous(), rank, ranks, owners.shape

    @staticmethod
    def of_sequences(batch: int, lengths: Sequence[int], rank: int) -> TokenMap:
        """Each rank has its length of every sequence."""
        runs = [torch.full((length,), owner, dtype=torch.int16, device="cpu") for owner, length in enumerate(lengths)]
        return TokenMap(torch.cat(runs).expand(batch, -1), rank, len(lengths))

    @functools.cached_property
    def counts(self) -> list[int]:
        return self.owners.flatten().bincount(minlength=self.ranks).tolist()

    @functools.cached_property
    def mine(self) -> Tensor:
        """The places of this rank's rows among all tokens."""
        return (self.owners.flatten() == self.rank).nonzero().squeeze(1)

    @functools.cached_property
    def by_rank(self) -> Tensor:
        """The places of every rank's rows, one rank after the other."""
        return self.owners.flatten().argsort(stable=True)

    def equals(self, other: TokenMap) -> bool:
        return other is self or (other.ranks == self.ranks and torch.equal(other.owners, self.owners))

    def reshaped(self, shape: Sequence[int]) -> TokenMap:
        return self if self.shape == tuple(shape) else TokenMap(self.owners.view(tuple(shape)), self.rank, self.ranks)

    def selected(self, select: Callable[[Tensor], Tensor]) -> tuple[TokenMap, Tensor]:
        """The map after an operation that only picks or repeats tokens, and the old row of each of this rank's rows."""
        places = select(torch.arange(self.shape.numel(), device="cpu").view(self.shape))
        after = TokenMap(self.owners.flatten()[places], self.rank, self.ranks)
        return after, torch.searchsorted(self.mine, places.flatten()[after.mine])

    def rows_of(self, whole: Tensor) -> Tensor:
        """This rank's rows of a plain tensor, whose leading dimensions broadcast to the tokens' shape."""
        tokens = whole.shape[: len(self.shape)]
        rows = whole.reshape(tokens.numel(), *whole.shape[len(tokens) :])
        if tokens == self.shape:
            return take_rows(rows, self.mine)
        places = torch.arange(tokens.numel(), device="cpu").view(tokens).expand(self.shape)
        return take_rows(rows, places.flatten()[self.mine])
