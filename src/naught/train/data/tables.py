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

import numpy as np

from naught import textfile
from naught.errors import ConfigError, require
from naught.train.data import files, records
from naught.train.data.records import BadRecord, Record, Schema, plain_key

_HEADER_LINES = 20  # A title and the like may stand above the column names.
_PARQUET_ROWS = 256
_UNQUOTED = "If quotes are plain text in this file, add --data-format tsv"


def read_csv(
    path: str, stream: Iterator[str], schema: Schema, note: Callable[[str], None], quoted: bool = True
) -> Iterator[Record]:
    """Without `quoted`, each line is a row of cells between tabs, and a quote is text like any other."""
    csv.field_size_limit(max(csv.field_size_limit(), records.MOST_CHARACTERS))
    lines = textfile.lines(stream, records.MOST_CHARACTERS, path)
    head = list(itertools.islice(lines, _HEADER_LINES))
    above, names, dialect = _header(path, head, schema, quoted)
    if any(re.search(r"\w", line) and not line.lower().startswith("sep=") for line in head[:above]):
        note(f"{path}: the column names are in line {above + 1}, and what stands above them is not read.")
    _check_names(path, names, schema)
    start, length, separator, doubted = above + 2, 0, dialect["delimiter"], False
    held: list[str] = []  # The lines of the current row.

    def counted() -> Iterator[str]:
        nonlocal length
        for line in itertools.chain(head[above + 1 :], lines):
            length += len(line)
            if length > records.MOST_CHARACTERS:
                raise ConfigError(f"{path}, line {start}: {records.too_long()}. Check for a quote that is not closed.")
            held.append(line)
            yield line

    reader = csv.reader(counted(), strict=True, **dialect)
    try:
        for cells in reader:
            # Files that were joined with `cat` repeat their header, and a pasted table may end in a code fence.
            if any(cell.strip() for cell in cells) and cells[: len(names)] not in (names, ["```"]):
                place, row = f"{path}, line {start}", _row(names, cells, separator)
                if _like_rows(held, separator, max(len(names), len(cells))):
                    doubt = (
                        f"quotes join the lines up to {start + len(held) - 1} into one row, but each looks like a row"
                    )
                    if separator == "\t":  # Unlike a comma, a tab is seldom part of the text.
                        row = BadRecord(f"{doubt}. {_UNQUOTED}")
                    elif not doubted:
                        note(f"{place}: {doubt}. Check for a stray quote here and in later rows.")
                        doubted = True
                yield Record(place, row)
            held.clear()
            start, length = above + 2 + reader.line_num, 0
    except csv.Error as error:
        cause = "a quote is never closed" if "end of data" in str(error) else "text follows a closing quote"
        advice = 'Inside a cell in quotes, write a quote as "".' + f" {_UNQUOTED}." * (separator == "\t")
        raise ConfigError(f"{path}, line {start}: {cause}. {advice}") from None


def _like_rows(lines: Sequence[str], separator: str, columns: int) -> bool:
    """Whether the lines of one row would each be a complete row, if quotes meant nothing."""
    rows = [line.split(separator) for line in lines if line.strip()] if len(lines) > 1 else []
    return columns > 1 and len(rows) > 1 and all(len(row) == columns and row[0].strip() for row in rows)


def _header(path: str, head: Sequence[str], schema: Schema, quoted: bool) -> tuple[int, list[str], dict[str, Any]]:
    """Return the number of lines above the header, its names, and the dialect that it shows."""
    separators = "\t,;|" if files.suffix_of(path) == ".tsv" else ",;\t|"

    def split(line: str) -> tuple[list[str], dict[str, Any]]:
        # Spaces at the start of a cell are text, unless the header has them too.
        dialects: list[dict[str, Any]] = [{"delimiter": s, "skipinitialspace": f"{s} " in line} for s in separators]
        dialects = dialects if quoted else [{"delimiter": "\t", "quoting": csv.QUOTE_NONE}]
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


def columns_to_read(path: str, layout: Any, schema: Schema) -> list[str]:
    """Return the columns of an Arrow schema that have a meaning or hold text. Images and the like stay on disk."""
    if not schema.fits(layout.names):
        raise ConfigError(f"{path} lacks the expected columns: {schema.misfit(layout.names)}.")
    _check_names(path, layout.names, schema)
    return [
        column.name
        for column in layout
        if plain_key(column.name) in schema.known | schema.marks
        or (re.search("string|json", str(column.type)) and "binary" not in str(column.type))
    ]


def with_short_floats(row: dict[str, Any], layout: Any) -> dict[str, Any]:
    """Return a row with 0.1 for the 32-bit number that Python would write as 0.10000000149011612."""
    narrow = [key for key, value in row.items() if type(value) is float and layout.field(key).type == "float"]
    return row | {key: float(str(np.float32(row[key]))) for key in narrow}


def read_parquet(path: str, schema: Schema, advance: Callable[[int], None]) -> Iterator[Record]:
    arrow = require("pyarrow", "parquet", f"The Parquet file {path}")
    parquet = require("pyarrow.parquet", "parquet", f"The Parquet file {path}")
    size, row, told = files.size_of(path), 0, 0
    try:
        with _seekable(path) as file:
            # With a buffer, a column is read page by page, however large its row group is.
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            used = columns_to_read(path, table.schema_arrow, schema)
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
    return with_short_floats(value, row.schema)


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
