"""The sequences in a folder of tokens, their order, and the split of a batch over ranks."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from naught.train.data.packing import held_out_of
from naught.train.data.tokens import Tokens

IGNORED = -100  # The label of a position that counts for nothing, as in torch's cross entropy.


@dataclass(frozen=True)
class TokenBatch:
    """Rows of tokens, and for each position the token that follows it, or `IGNORED`.

    Padding follows every token that counts, so a causal model needs no mask for it.
    """

    inputs: torch.Tensor
    labels: torch.Tensor
    positions: torch.Tensor | None = None  # In packed rows: each token's, from 0 in every example.

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def tokens(self) -> int:
        """The number of positions that count in the loss."""
        return int((self.labels != IGNORED).sum())

    @property
    def lengths(self) -> torch.Tensor:
        """For each row, the positions up to the last that counts."""
        return ((self.labels != IGNORED) * torch.arange(1, self.labels.shape[1] + 1)).amax(1)

    @property
    def attended(self) -> int:
        """The sum of the examples' squared lengths: the pairs of positions in their attention matrices."""
        if self.positions is None:
            return int(self.lengths.square().sum())
        return int(((2 * self.positions + 1) * (torch.arange(self.labels.shape[1]) < self.lengths[:, None])).sum())

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> TokenBatch:
        positions = None if self.positions is None else change(self.positions)
        return TokenBatch(change(self.inputs), change(self.labels), positions)

    def split(self, rank: int, ranks: int, micro_batch: int | None) -> list[TokenBatch]:
        """Return one data rank's share, as micro-batches of nearly equal size. A rank without a row gets none."""
        # Assigned by length, so that ranks get similar work, and the rows of a micro-batch need little padding.
        lengths = self.lengths
        share = lengths.argsort(descending=True, stable=True)[rank::ranks]
        if not len(share):
            return []
        # Counted for the largest share, so that ranks stay in step wherever they can.
        count = math.ceil(math.ceil(len(self) / ranks) / micro_batch) if micro_batch else 1
        parts = [(rows, int(lengths[rows[0]])) for rows in share.tensor_split(min(count, len(share)))]
        return [self.map(operator.itemgetter((rows, slice(width)))) for rows, width in parts]


class Sequences:
    """A mapped folder of tokens: first its text, cut into sequences of one length, and then its examples."""

    def __init__(self, folder: Path, tokens: Tokens, length: int) -> None:
        self._arrays, self._length = tokens.mapped(folder), length
        self._windows, self._count = tokens.windows(length), tokens.sequences(length)

    def __len__(self) -> int:
        return self._count

    def _row(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        if index < self._windows:
            tokens = self._arrays["text"][index * self._length :][: self._length + 1]
            return tokens[:-1], tokens[1:]
        ends, example = self._arrays["ends"], index - self._windows
        span = slice(ends[example - 1] if example else 0, ends[example])
        tokens = self._arrays["examples"][span].astype(np.int64)
        return tokens[:-1], np.where(self._arrays["answers"][span], tokens, IGNORED)[1:]

    def batch(self, indices: Iterable[int]) -> TokenBatch:
        packed = self.packed([index] for index in indices)
        return TokenBatch(packed.inputs, packed.labels)

    def packed(self, packs: Iterable[Sequence[int]]) -> TokenBatch:
        """Return a row for each pack, with its sequences one after another."""
        rows = [[self._row(index) for index in pack] for pack in packs]
        shape = len(rows), max(sum(len(tokens) for tokens, _ in row) for row in rows)
        inputs, labels, positions = (np.full(shape, fill, dtype=np.int64) for fill in (0, IGNORED, 0))
        for index, row in enumerate(rows):
            start = 0
            for tokens, following in row:
                span = slice(start, start + len(tokens))
                inputs[index, span], labels[index, span] = tokens, following
                positions[index, start:], start = np.arange(shape[1] - start), span.stop
        return TokenBatch(*map(torch.from_numpy, (inputs, labels, positions)))


class SampleOrder:
    """Which sequences are held out, and the endless order of the others: a new shuffle for each epoch.

    It is a function of the seed alone, so any number of ranks and any resumed run see the same batches.
    """

    def __init__(self, sequences: int, held_out: int, seed: int) -> None:
        self.held_out = held_out_of(sequences, held_out)
        self._training = np.delete(np.arange(sequences), self.held_out)
        self._seed = seed
        self._epoch = -1
        self._shuffled = self._training

    def take(self, position: int, count: int) -> list[int]:
        """Return the `count` sequences that follow the first `position` ones."""
        taken: list[int] = []
        while len(taken) < count:
            epoch, start = divmod(position + len(taken), len(self._training))
            if epoch != self._epoch:
                # RandomState, unlike Generator, is frozen across versions of numpy.
                random = np.random.RandomState(np.random.SeedSequence([self._seed, epoch]).generate_state(4))
                self._epoch, self._shuffled = epoch, random.permutation(self._training)
            taken += self._shuffled[start : start + count - len(taken)].tolist()
        return taken
