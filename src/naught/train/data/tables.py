"""Reads the rows of CSV and Parquet files as records, a few at a time."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from naught import textfile
from naught.errors import ConfigError, require
from naught.train.data import files, records
from naught.train.data.records import BadRecord, Record, Schema, plain_key

_HEADER_LINES = 20  # A title and the like may stand above the column names.
_PARQUET_ROWS = 256


def read_csv(path: str, stream: Iterator[str], schema: Schema, note: Callable[[str], None]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), records.MOST_CHARACTERS))
    lines = textfile.lines(stream, records.MOST_CHARACTERS, path)
    head = list(itertools.islice(lines, _HEADER_LINES))
    above, names, dialect = _header(path, head, schema)
    if any(re.search(r"\w", line) and not line.lower().startswith("sep=") for line in head[:above]):
        note(f"{path}: the column names are in line {above + 1}, and what stands above them is not read.")
    _check_names(path, names, schema)
    start, length = above + 2, 0

    def counted() -> Iterator[str]:
        nonlocal length
        for line in itertools.chain(head[above + 1 :], lines):
            length += len(line)
            if length > records.MOST_CHARACTERS:
                raise ConfigError(f"{path}, line {start}: {records.too_long()}. Check for a quote that is not closed.")
            yield line

    reader = csv.reader(counted(), strict=True, **dialect)
    try:
        for cells in reader:
            # Files that were joined with `cat` repeat their header, and a pasted table may end in a code fence.
            if any(cell.strip() for cell in cells) and cells[: len(names)] not in (names, ["```"]):
                yield Record(f"{path}, line {start}", _row(names, cells, dialect["delimiter"]))
            start, length = above + 2 + reader.line_num, 0
    except csv.Error as error:
        cause = "a quote is never closed" if "end of data" in str(error) else "text follows a closing quote"
        raise ConfigError(f'{path}, line {start}: {cause}. Inside a cell in quotes, write a quote as "".') from None


def _header(path: str, head: Sequence[str], schema: Schema) -> tuple[int, list[str], dict[str, Any]]:
    """Return the number of lines above the header, its names, and the dialect that it shows."""
    separators = "\t,;|" if files.suffix_of(path) == ".tsv" else ",;\t|"

    def split(line: str) -> tuple[list[str], dict[str, Any]]:
        # Spaces at the start of a cell are text, unless the header has them too.
        dialects: list[dict[str, Any]] = [{"delimiter": s, "skipinitialspace": f"{s} " in line} for s in separators]
        splits = [(next(csv.reader([line], **dialect), []), dialect) for dialect in dialects]
        return max(splits, key=lambda each: (schema.fits(each[0]), len(each[0])))

    for above, line in enumerate(head):
        names, dialect = split(line)
        if schema.fits(names):
            while not names[-1].strip():
                names.pop()
            return above, names, dialect
    first = next((line for line in head if line.strip() and not line.lower().startswith("sep=")), "")
    raise ConfigError(f"{path} has no header that names its columns as expected: {schema.misfit(split(first)[0])}.")


def _check_names(path: str, names: Sequence[str], schema: Schema) -> None:
    used = [key for key in map(plain_key, names) if key in schema.known]
    for key in used:
        if used.count(key) > 1:
            raise ConfigError(f"{path} has {used.count(key)} columns named {key!r}. Rename all but one.")


def _row(names: Sequence[str], cells: Sequence[str], separator: str) -> dict[str, str] | BadRecord:
    if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
        return BadRecord(
            f"the row has {len(cells)} cell(s), but the header has {len(names)}. A cell that holds {separator!r} or a "
            "line break must be in double quotes"
        )
    return dict(zip(names, cells, strict=False))


def read_parquet(path: str, schema: Schema, advance: Callable[[int], None]) -> Iterator[Record]:
    arrow = require("pyarrow", "parquet", f"The Parquet file {path}")
    parquet = require("pyarrow.parquet", "parquet", f"The Parquet file {path}")
    size, row, told = files.size_of(path), 0, 0
    try:
        with _seekable(path) as file:
            # With a buffer, a column is read page by page, however large its row group is.
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            names = table.schema_arrow.names
            if not schema.fits(names):
                raise ConfigError(f"{path} lacks the expected columns: {schema.misfit(names)}.")
            _check_names(path, names, schema)
            used = [name for name in names if plain_key(name) in schema.known]
            for batch in table.iter_batches(_PARQUET_ROWS, columns=used, use_threads=False):
                for index in range(len(batch)):
                    row += 1
                    yield Record(f"{path}, row {row}", _parquet_row(batch.slice(index, 1)))
                done = size * row // table.metadata.num_rows
                advance(done - told)
                told = done
    except (arrow.ArrowException, OSError) as error:
        if getattr(error, "strerror", None):
            raise textfile.unreadable(path, error) from None
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ConfigError(
            f"{path} cannot be read as Parquet{f' after row {row}' if row else ''}: {reason}. "
            "Copy or download it again."
        ) from None


def _parquet_row(row: Any) -> dict[str, Any] | BadRecord:
    try:
        [value] = row.to_pylist()
        records.check_nesting(value)
    except UnicodeDecodeError:
        return BadRecord("the row holds text that is not UTF-8")
    except BadRecord as error:
        return error
    return value


@contextlib.contextmanager
def _seekable(path: str) -> Iterator[IO[bytes]]:
    """A Parquet file is read from its end, so a pipe or a compressed one is copied first."""
    with open(path, "rb") as file:
        if file.seekable() and file.peek(4).startswith(b"PAR1"):
            yield file
            return
        contents = textfile.decompressed(path, file)
        if not (start := contents.peek()).startswith(b"PAR1"):
            pointer = start.startswith(b"version https://git-lfs")
            cause = "a Git LFS pointer. Run git lfs pull" if pointer else "not a Parquet file. Check its name"
            raise ConfigError(f"{path} is {cause}.")
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(contents, copy)
            yield copy
