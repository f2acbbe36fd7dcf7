"""Reads text files as people save them: any Unicode encoding, any line ends, any size."""

from __future__ import annotations

import codecs
import io
import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from naught.errors import ConfigError

READ_BYTES = 1 << 16
PIECE_CHARACTERS = 1 << 14

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_NOT_TEXT = {
    b"\x1f\x8b": "a gzip file",
    b"PK\x03\x04": "a zip archive or an office document",
    b"%PDF-": "a PDF file",
    b"PAR1\x15": "a Parquet file",
    b"\xfd7zXZ": "an xz file",
    b"\x28\xb5\x2f\xfd": "a zstd file",
    b"{\\rtf1": "a rich-text document",
}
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
        raise _unreadable(path, error) from None


def pieces(path: str, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's text, with "\\n" for line ends, in pieces whose bounds depend on the text alone."""
    rest, blank = "", True
    try:
        for text in _decoded(path, encoding):
            blank = blank and not text.strip()
            rest += text
            while len(rest) > 2 * PIECE_CHARACTERS:
                cut = _cut(rest)
                yield rest[:cut]
                rest = rest[cut:]
    except OSError as error:
        raise _unreadable(path, error) from None
    if blank:
        raise ConfigError(f"The data file {path} is empty. Fill it, or leave it out of --data.")
    yield rest


def _unreadable(path: str, error: OSError) -> ConfigError:
    if isinstance(error, FileNotFoundError):
        return ConfigError(f"The data file {path} does not exist. Check the path given to --data.")
    return ConfigError(f"The data file {path} cannot be read: {error.strerror}.")


def _cut(text: str) -> int:
    for pattern in _CUTS:
        if found := pattern.search(text, PIECE_CHARACTERS, 2 * PIECE_CHARACTERS):
            return found.end()
    return PIECE_CHARACTERS


def _encoding_of(path: str, start: bytes, asked: str | None) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise ConfigError(f"The data file {path} is {kind}, not plain text. Unpack it or save it as text.")
    if asked:
        return asked
    # Without a mark, UTF-16 shows by the zero byte of each ASCII character, always on the same side.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 20 + 10 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _decoded(path: str, asked: str | None) -> Iterator[str]:
    with open(path, "rb") as file:
        raw = file.read(READ_BYTES)
        encoding = _encoding_of(path, raw, asked)
        decoder = codecs.getincrementaldecoder(encoding)()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        line, column = 1, 1
        while True:
            fault = None
            try:
                text = decoder.decode(raw, final=not raw)
            except UnicodeDecodeError as error:
                text = error.object[: error.start].decode(encoding, errors="replace")
                fault = (
                    f"the bytes {error.object[error.start : error.end].hex(' ')} are not {encoding}. Save the file as "
                    "UTF-8, or name its encoding, as in --encoding cp1252."
                )
            except UnicodeError as error:
                raise ConfigError(f"The data file {path} cannot be read as {encoding}: {error}.") from None
            if "\0" in text:
                text = text[: text.index("\0")]
                fault = "a zero byte, which no text holds. If the file is text, name its encoding with --encoding."
            # A byte-order mark also turns up inside files that were joined with `cat`.
            text = newlines.decode(text.replace("\ufeff", ""), final=not raw or fault is not None)
            line += text.count("\n")
            column = len(text) - text.rindex("\n") if "\n" in text else column + len(text)
            if fault:
                raise ConfigError(f"{path}, line {line}, column {column}: {fault}")
            yield text
            if not raw:
                return
            raw = file.read(READ_BYTES)
