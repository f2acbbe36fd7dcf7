"""Cuts text files into pieces for a tokenizer."""

from __future__ import annotations

import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from naught import textfile
from naught.errors import ConfigError

PIECE_CHARACTERS = 1 << 14

# The best places to cut text for a tokenizer, best first: no token of a byte-level BPE spans the first two.
_CUTS = tuple(re.compile(pattern) for pattern in (r"\S\n(?=\S)", r"\w(?= \w)", r"\s"))


def standard_library() -> list[str]:
    """Return text files that every machine has: the top-level modules of Python's standard library."""
    files = sorted(str(path) for path in Path(sysconfig.get_path("stdlib")).glob("*.py") if path.stat().st_size)
    if not files:
        raise ConfigError("This Python comes without the source of its standard library. Name text files with --data.")
    return files


def size_of(path: str) -> int:
    """Return the bytes in a data file (0 for a pipe), or say why it is not one."""
    if os.path.isdir(path):
        raise ConfigError(f"--data {path} is a folder. Name the files in it, as in {os.path.join(path, '*.txt')}.")
    try:
        return os.stat(path).st_size
    except OSError as error:
        raise textfile.unreadable(path, error) from None


def pieces(path: str, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's text, with "\\n" for line ends, in pieces whose bounds depend on the text alone."""
    rest, blank = "", True
    for text in textfile.stream(path, encoding, otherwise=", or name its encoding, as in --encoding cp1252"):
        blank = blank and not text.strip()
        rest += text
        while len(rest) > 2 * PIECE_CHARACTERS:
            cut = _cut(rest)
            yield rest[:cut]
            rest = rest[cut:]
    if blank:
        raise ConfigError(f"The data file {path} is empty. Fill it, or leave it out of --data.")
    yield rest


def _cut(text: str) -> int:
    for pattern in _CUTS:
        if found := pattern.search(text, PIECE_CHARACTERS, 2 * PIECE_CHARACTERS):
            return found.end()
    return PIECE_CHARACTERS
