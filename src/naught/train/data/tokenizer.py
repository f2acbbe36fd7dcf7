"""What the data needs of a tokenizer, and the one that needs no download."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from naught.train.data.records import Message


class Example(NamedTuple):
    """Text as the model sees it, and the ranges of characters in it that count in the loss."""

    text: str
    answers: Sequence[tuple[int, int]]


class Marked(NamedTuple):
    """Tokens, and for each whether it is part of an answer."""

    tokens: np.ndarray
    answers: np.ndarray


class Template(Protocol):
    def __call__(self, messages: Sequence[Message], tools: Sequence[Any] | None, asking: bool) -> str:
        """Return a conversation as text. With `asking`, it ends where the assistant's answer would begin."""


class Tokenizer(Protocol):
    size: int
    opening: Sequence[int]  # The tokens before and after each text.
    closing: Sequence[int]
    end: str  # Ends an answer or a record where no template does.
    specials: Sequence[str]
    template: Template | None

    def fingerprint(self) -> str:
        """Return something that changes when the tokens of some text or conversation would."""

    def encode(self, pieces: Sequence[str]) -> Sequence[Sequence[int]]: ...

    def mark(self, examples: Sequence[Example]) -> Sequence[Marked]: ...

    def decode(self, tokens: Sequence[int], specials: bool = False) -> str: ...


def mark_by_parts(tokenizer: Tokenizer, example: Example) -> Marked:
    """For a tokenizer that does not tell where its tokens lie: each answer is tokenized apart from its question."""
    bounds = [0, *itertools.chain.from_iterable(example.answers), len(example.text)]
    parts = tokenizer.encode([example.text[start:stop] for start, stop in itertools.pairwise(bounds)])
    tokens = np.concatenate([np.asarray(part, dtype=np.int64) for part in parts])
    return Marked(tokens, np.repeat(np.arange(len(parts)) % 2 == 1, [len(part) for part in parts]))


def mark_by_offsets(tokens: Sequence[int], offsets: Sequence[tuple[int, int]], example: Example) -> Marked:
    """A token that reaches into an answer belongs to it."""
    starts, stops = np.asarray(offsets, dtype=np.int64).reshape(-1, 2).T
    answers = np.zeros(len(tokens), dtype=bool)
    for start, stop in example.answers:
        answers |= (stops > start) & (starts < stop)
    return Marked(np.asarray(tokens, dtype=np.int64), answers)


class Bytes:
    """Each byte of UTF-8 is a token."""

    size = 256
    opening: Sequence[int] = ()
    closing: Sequence[int] = ()
    end = "\n\n"
    specials: Sequence[str] = ()
    template: Template | None = None

    def fingerprint(self) -> str:
        return "bytes"

    def encode(self, pieces: Sequence[str]) -> Sequence[Sequence[int]]:
        return [np.frombuffer(piece.encode(errors="replace"), dtype=np.uint8).data for piece in pieces]

    def mark(self, examples: Sequence[Example]) -> Sequence[Marked]:
        return [mark_by_parts(self, example) for example in examples]

    def decode(self, tokens: Sequence[int], specials: bool = False) -> str:
        return bytes(tokens).decode(errors="replace")
