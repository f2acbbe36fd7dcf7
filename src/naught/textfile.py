"""Decodes text files as people save them: any Unicode encoding, any line ends, gzipped or not, of any size."""

from __future__ import annotations

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterable, Iterator

from naught.errors import ConfigError

READ_BYTES = 1 << 16

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_GZIP = b"\x1f\x8b"
_NOT_TEXT = {
    _GZIP: "gzipped twice",
    b"PK\x03\x04": "a zip archive or an office document",
    b"\xd0\xcf\x11\xe0": "an office document",
    b"%PDF-": "a PDF file",
    b"PAR1\x15": "a Parquet file",
    b"\xfd7zXZ": "an xz file",
    b"\x28\xb5\x2f\xfd": "a zstd file",
    b"BZh91AY&SY": "a bzip2 file",
    b"ARROW1": "an Arrow file",
    b"{\\rtf1": "a rich-text document",
    b"version https://git-lfs": "a Git LFS pointer",
}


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
    way to name one. `advance` is told of the bytes that are read, as they lie on the disk.
    """
    try:
        with open(path, "rb") as file:
            yield from _decoded(os.fspath(path), blocks(path, file, advance), encoding, otherwise)
    except OSError as error:
        raise unreadable(path, error) from None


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


class _Counted:
    """A file, a pipe too, whose first bytes can be looked at and whose reads are reported."""

    def __init__(self, file: io.BufferedIOBase, advance: Callable[[int], None]) -> None:
        self._file, self._advance = file, advance
        self.ahead = file.read(len(_GZIP))

    def read(self, size: int) -> bytes:
        data, self.ahead = self.ahead[:size], self.ahead[size:]
        data += self._file.read(size - len(data))
        self._advance(len(data))
        return data


def blocks(
    path: str | os.PathLike[str], file: io.BufferedIOBase, advance: Callable[[int], None] = lambda count: None
) -> Iterator[bytes]:
    """Yield the bytes of an open file, unpacked if it is gzipped."""
    counted = _Counted(file, advance)
    source = gzip.GzipFile(fileobj=counted) if counted.ahead == _GZIP else counted  # type: ignore[call-overload]
    try:
        while block := source.read(READ_BYTES):
            yield block
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ConfigError(f"{path} is a damaged gzip file: {error}. Copy or download it again.") from None


def _encoding_of(path: str, start: bytes, asked: str | None) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise ConfigError(f"{path} is {kind}, not plain text. Unpack it or save it as text.")
    if asked:
        return asked
    # Without a mark, UTF-16 shows by the zero byte of each ASCII character, always on the same side.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 20 + 10 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _decoded(path: str, blocks: Iterator[bytes], asked: str | None, otherwise: str) -> Iterator[str]:
    raw = next(blocks, b"")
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
            fault = f"the bytes {error.object[error.start : error.end].hex(' ')} are not {encoding}"
        except UnicodeError as error:
            raise ConfigError(f"{path} cannot be read as {encoding}: {error}.") from None
        if "\0" in text:
            text, fault = text[: text.index("\0")], "a zero byte, which no text holds"
        # A byte-order mark also turns up inside files that were joined with `cat`.
        text = newlines.decode(text.replace("\ufeff", ""), final=not raw or fault is not None)
        line += text.count("\n")
        column = len(text) - text.rindex("\n") if "\n" in text else column + len(text)
        if fault:
            raise ConfigError(f"{path}, line {line}, column {column}: {fault}. Save the file as UTF-8{otherwise}.")
        yield text
        if not raw:
            return
        raw = next(blocks, b"")
