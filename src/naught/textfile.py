"""Streams users' text files, and says where and why one cannot be read.

xopen unpacks gzip, bzip2, xz and zstd, chardet tells the Unicode encodings apart, and `io` decodes. Both libraries are
imported on first use, because `naught --help` imports this module.
"""

from __future__ import annotations

import codecs
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any

from naught.errors import ConfigError

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
READ_CHARACTERS = 1 << 16
_BUFFER_BYTES = 1 << 16

# The encodings that a file's bytes give away: by a byte-order mark, or by zero bytes, which no other text has. Most
# bytes are valid in every legacy code page, so a guess among those could silently change the text.
_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")
_WITHOUT_MARK = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")

# Files that users pass by mistake. Some would decode without an error.
_NOT_TEXT = {
    b"\x1f\x8b": "compressed twice",
    b"PK\x03\x04": "a zip archive or an office document",
    b"\xd0\xcf\x11\xe0": "an office document",
    b"%PDF-": "a PDF file",
    b"PAR1\x15": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"{\\rtf1": "a rich-text document",
    b"version https://git-lfs": "a Git LFS pointer",
}

# An invalid byte decodes to a lone surrogate, which valid text never holds, so that its line and column are known.
# "surrogateescape" does the same, but not for the bytes below 0x80 that a broken UTF-16 character can have.
_ESCAPE, _SURROGATES = "naught.escape", 0xDC00
_INVALID = re.compile("\0|[\udc00-\udcff]{1,4}")


def _escape(error: Any) -> tuple[str, int]:
    return "".join(chr(_SURROGATES + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(_ESCAPE, _escape)


def read_text(path: str | os.PathLike[str], limit: int) -> str:
    """Return the text of a small file, such as a configuration. One of more than `limit` characters is refused."""
    parts, length = [], 0
    for text in stream(path):
        length += len(text)
        if length > limit:
            raise ConfigError(
                f"{path} is longer than the limit of {limit:,} characters. Check that it is the right file."
            )
        parts.append(text)
    return "".join(parts)


def stream(
    path: str | os.PathLike[str],
    encoding: str | None = None,
    *,
    otherwise: str = "",
    advance: Callable[[int], None] = lambda count: None,
) -> Iterator[str]:
    """Yield a file's text in pieces of bounded size, with "\\n" for line ends and no byte-order mark.

    `encoding` is for a file without a mark. `otherwise` ends the advice "Save the file as UTF-8" with the caller's
    way to name one. `advance` is called with the number of bytes read from the disk.
    """
    try:
        with open(path, "rb") as file:
            binary = decompressed(path, file, advance)
            encoding = _encoding_of(path, binary.peek(), encoding)
            yield from _checked(path, io.TextIOWrapper(binary, encoding, _ESCAPE), otherwise)
    except OSError as error:
        raise unreadable(path, error) from None
    except UnicodeError as error:
        raise ConfigError(f"{path} cannot be read as {encoding}: {error}.") from None


def unreadable(path: str | os.PathLike[str], error: OSError) -> ConfigError:
    if isinstance(error, FileNotFoundError):
        return ConfigError(f"{path} does not exist. Check the path.")
    if isinstance(error, IsADirectoryError):
        return ConfigError(f"{path} is a folder. Name a file.")
    return ConfigError(f"{path} cannot be read: {error.strerror}.")


def lines(pieces: Iterable[str], limit: int, path: str) -> Iterator[str]:
    """Yield the lines in `stream`'s pieces, each with its end. One of more than `limit` characters is refused."""
    begun: list[str] = []
    length, number = 0, 1
    for piece in pieces:
        # Not `splitlines`, which also cuts at characters that may stand inside a JSON string.
        for part in io.StringIO(piece, newline="\n"):
            begun.append(part)
            length += len(part)
            if length > limit:
                raise ConfigError(f"{path}, line {number}: the line is longer than the limit of {limit:,} characters.")
            if part.endswith("\n"):
                yield "".join(begun)
                begun, length, number = [], 0, number + 1
    if begun:
        yield "".join(begun)


class _RawStream(io.RawIOBase):
    """A stream over a `read` function. It has no name, so xopen goes by the contents and not by the extension."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def decompressed(
    path: str | os.PathLike[str], file: IO[bytes], advance: Callable[[int], None] = lambda count: None
) -> io.BufferedReader:
    """Return the bytes of an open file or pipe, decompressed if need be. `peek` shows a full buffer of them."""
    from xopen import xopen

    def read_file(size: int) -> bytes:
        advance(len(data := file.read(size)))
        return data

    def read_contents(size: int) -> bytes:
        try:
            return contents.read(size)
        except Exception as error:  # Each decompressor has exception classes of its own.
            if getattr(error, "errno", None):
                raise
            raise ConfigError(f"{path} is a damaged compressed file: {error}. Copy or download it again.") from None

    contents = xopen(io.BufferedReader(_RawStream(read_file), _BUFFER_BYTES), "rb", threads=0)
    return io.BufferedReader(_RawStream(read_contents), _BUFFER_BYTES)


def _encoding_of(path: str | os.PathLike[str], start: bytes, named: str | None) -> str:
    import chardet

    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise ConfigError(f"{path} is {kind}, not plain text. Unpack it or save it as text.")
    detect = partial(chardet.detect, start, no_match_encoding=None, empty_input_encoding=None)
    return (
        detect(include_encodings=_WITH_MARK, max_bytes=4)["encoding"]
        or named
        or detect(include_encodings=_WITHOUT_MARK, max_bytes=4096)["encoding"]
        or "utf-8"
    ).lower()


def _checked(path: str | os.PathLike[str], file: io.TextIOWrapper, otherwise: str) -> Iterator[str]:
    """Yield the text, and "" at its end, or refuse its first invalid or zero byte."""
    line, column, piece = 1, 1, None
    while piece != "":
        piece = file.read(READ_CHARACTERS)
        text = piece.replace("\ufeff", "")  # Files that were joined with `cat` have byte-order marks inside.
        if invalid := _INVALID.search(text):
            text = text[: invalid.start()]
        line += text.count("\n")
        column = len(text) - text.rindex("\n") if "\n" in text else column + len(text)
        if invalid:
            shown = bytes(ord(each) & 0xFF for each in invalid[0]).hex(" ")
            encoding = file.encoding.removesuffix("-sig")
            cause = (
                "a zero byte, which no text holds" if invalid[0] == "\0" else f"the bytes {shown} are not {encoding}"
            )
            raise ConfigError(f"{path}, line {line}, column {column}: {cause}. Save the file as UTF-8{otherwise}.")
        yield text
