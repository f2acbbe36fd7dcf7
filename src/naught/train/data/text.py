"""Cuts plain text into pieces for a tokenizer."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

PIECE_CHARACTERS = 1 << 14

# The best places to cut text for a tokenizer, best first: no token of a byte-level BPE spans the first two.
_CUTS = tuple(re.compile(pattern) for pattern in (r"\S\n(?=\S)", r"\w(?= \w)", r"\s"))


def pieces(stream: Iterable[str]) -> Iterator[str]:
    """Yield the text of `stream` in pieces whose bounds depend on the text alone."""
    rest = ""
    for text in stream:
        rest, start = rest + text, 0
        while len(rest) - start > 2 * PIECE_CHARACTERS:
            cut = _cut(rest, start)
            yield rest[start:cut]
            start = cut
        rest = rest[start:]
    yield rest


def _cut(text: str, start: int) -> int:
    for pattern in _CUTS:
        if found := pattern.search(text, start + PIECE_CHARACTERS, start + 2 * PIECE_CHARACTERS):
            return found.end()
    return start + PIECE_CHARACTERS
