"""From text files to batches: a file of tokens, the sequences in it, and their order and split over ranks."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from naught.train import text

if TYPE_CHECKING:
    from naught.train.models import Tokenizer

IGNORED = -100  # The label of a position that counts for nothing, as in torch's cross entropy.
_PIECES_AT_ONCE = 32  # A fast tokenizer spreads them over the cores.


@dataclass(frozen=True)
class Tokens:
    """What a file of tokens holds."""

    count: int
    dtype: str
    digest: str
    largest: int

    @property
    def bytes(self) -> int:
        return self.count * np.dtype(self.dtype).itemsize


def tokenize(
    files: Sequence[str], encoding: str | None, tokenizer: Tokenizer, target: Path, advance: Callable[[int], None]
) -> Tokens:
    """Stream the tokens of `files` into `target`, telling `advance` of the bytes of text that are done."""
    dtype = np.min_scalar_type(tokenizer.size - 1).newbyteorder("<")
    digest, count, largest = hashlib.sha256(), 0, 0
    with target.open("wb") as output:

        def write(ids: Sequence[int]) -> None:
            nonlocal count, largest
            array = np.asarray(ids, dtype=dtype)
            output.write(array.data)
            digest.update(array.data)
            count, largest = count + len(array), max(largest, int(array.max(initial=0)))

        for path in files:
            write(tokenizer.opening)
            pieces = text.pieces(path, encoding)
            while some := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
                for ids in tokenizer.encode(some):
                    write(ids)
                advance(sum(len(piece.encode()) for piece in some))
            write(tokenizer.closing)
    return Tokens(count, dtype.str, digest.hexdigest(), largest)


@dataclass(frozen=True)
class Batch:
    """Rows of tokens, and for each position the token that follows it, or `IGNORED`."""

    inputs: torch.Tensor
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def tokens(self) -> int:
        """The number of positions that count in the loss."""
        return int((self.labels != IGNORED).sum())

    def split(self, rank: int, ranks: int, micro_batch: int | None) -> list[Batch]:
        """Return one data rank's share, as micro-batches of nearly equal size. A rank without a row gets none."""
        inputs, labels = self.inputs[rank::ranks], self.labels[rank::ranks]
        if not len(inputs):
            return []
        # Counted for the largest share, so that ranks stay in step wherever they can.
        count = math.ceil(math.ceil(len(self) / ranks) / micro_batch) if micro_batch else 1
        count = min(count, len(inputs))
        return [Batch(inputs[i::count].contiguous(), labels[i::count].contiguous()) for i in range(count)]


def sequences_in(tokens: int, length: int) -> int:
    """Return the number of sequences in which every token but the first is a label exactly once."""
    return math.ceil((tokens - 1) / length)


class Sequences:
    """A mapped file of tokens, cut into sequences of one length. The last one is padded."""

    def __init__(self, path: Path, tokens: Tokens, length: int) -> None:
        self._tokens = np.memmap(path, dtype=tokens.dtype, mode="r", shape=(tokens.count,))
        self._length = length

    def __len__(self) -> int:
        return sequences_in(len(self._tokens), self._length)

    def batch(self, indices: Iterable[int]) -> Batch:
        starts = [index * self._length for index in indices]
        rows = np.full((len(starts), self._length + 1), IGNORED, dtype=np.int64)
        for row, start in zip(rows, starts, strict=True):
            window = self._tokens[start : start + self._length + 1]
            row[: len(window)] = window
        # Padding follows every token that counts, so a causal model needs no mask for it.
        return Batch(torch.from_numpy(rows[:, :-1].clip(min=0)), torch.from_numpy(rows[:, 1:].copy()))


class Order:
    """Which sequences are held out, and the endless order of the others: a new shuffle for each epoch.

    It is a function of the seed alone, so any number of ranks and any resumed run see the same batches.
    """

    def __init__(self, sequences: int, held_out: int, seed: int) -> None:
        # Spread evenly, so that every file is represented and runs with different seeds can be compared.
        self.held_out = [(2 * i + 1) * sequences // (2 * held_out) for i in range(held_out)]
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
