"""Reads the records of a JSON array or of JSON Lines, one at a time. The file's contents tell which it is."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from naught.errors import ConfigError
from naught.train.data import records
from naught.train.data.records import BadRecord, Record

_BETWEEN = re.compile(r"[\s,]*")
_COMMENTS = ("//", "#", "```")
_LONGEST_WORD = len("\\ud83d\\ude42")  # An error this near to the end of the buffer may be a word that was cut.


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        last = {key: index for index, (key, _) in enumerate(pairs)}
        repeated = next(key for index, (key, _) in enumerate(pairs) if last[key] != index)
        raise BadRecord(f"the key {records.shown(repeated)} is there twice, so one value would be lost")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=records.SpelledFloat)


class _Cursor:
    """A position in a stream of text, with as much of what follows as has been needed."""

    def __init__(self, stream: Iterator[str]) -> None:
        self._stream, self._text, self._at = stream, "", 0
        self.line = 1

    def _more(self) -> bool:
        """Read as much again as is held, so that a long record is parsed only a few times."""
        parts, added = [self._text[self._at :]], 0
        for text in self._stream:
            parts.append(text)
            added += len(text)
            if added > len(parts[0]):
                break
        if added:
            self._text, self._at = "".join(parts), 0
        return added > 0

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def step(self) -> None:
        self._move(self._at + 1)

    def skip_line(self) -> None:
        while (end := self._text.find("\n", self._at)) < 0:
            self._move(len(self._text))
            if not self._more():
                return
        self._move(end + 1)

    def peek(self) -> str:
        """Move past spaces, commas and comments, and return the next character, or "" at the end."""
        while True:
            self._move(_BETWEEN.match(self._text, self._at).end())  # type: ignore[union-attr]
            if len(self._text) - self._at < max(map(len, _COMMENTS)) and self._more():
                continue
            if not self._text.startswith(_COMMENTS, self._at):
                return self._text[self._at : self._at + 1]
            self.skip_line()

    def value(self) -> Any:
        """Move past the value that starts here and return it, or stay and raise `BadRecord`."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos <= _LONGEST_WORD
                if cut and len(self._text) - self._at > records.MOST_CHARACTERS:
                    raise records.too_long() from None
                if not cut or not self._more():
                    raise BadRecord(self._explain(error)) from None
            except RecursionError:
                raise records.too_deep() from None
            except ValueError:
                raise BadRecord("the record holds a number with too many digits") from None
        if end - self._at > records.MOST_CHARACTERS:
            raise records.too_long()
        if sum(self._text.count(bracket, self._at, end) for bracket in "[{") > records.MOST_NESTING:
            records.check_nesting(value)
        self._move(end)
        return value

    def _explain(self, error: json.JSONDecodeError) -> str:
        before, after = self._text[self._at : error.pos], self._text[error.pos : error.pos + 40]
        if error.msg.startswith("Unterminated") or not self._text[error.pos :].strip():
            return "the file ends in the middle of the record"
        if (before.rstrip().endswith(",") and after.startswith(("}", "]"))) or "trailing comma" in error.msg:
            cause = "a comma follows the last item"
        elif error.msg.startswith("Invalid control"):
            cause = "a string is not closed, or holds a line break or a tab that is not written as \\n or \\t"
        elif after.startswith(("'", "\u201c", "\u201d")):
            cause = 'strings need straight double quotes (")'
        else:
            cause = error.msg.removesuffix(" at").lower()
        line = self.line + before.count("\n")
        where = f"in line {line} " if line != self.line else ""
        return f"the record is not JSON {where}at {after.splitlines()[0]!r}: {cause}"


def read(path: str, stream: Iterator[str]) -> Iterator[Record]:
    cursor, number = _Cursor(stream), 0
    opened = None  # The line of the bracket, inside an array.
    while character := cursor.peek():
        if character == ("[" if opened is None else "]"):
            opened = cursor.line if opened is None else None
            cursor.step()
            continue
        number += 1
        # An array may well be one line.
        place = f"{path}, line {cursor.line}" + ("" if opened is None else f" (record {number})")
        try:
            value = cursor.value()
        except BadRecord as error:
            if opened is not None:  # Nothing tells where the next record starts.
                raise ConfigError(f"{place}: {error}. Fix the file.") from None
            yield Record(place, error)
            cursor.skip_line()
        else:
            yield Record(place, value)
    if opened is not None:
        raise ConfigError(
            f"{path}, line {cursor.line}: the file ends, but the array from line {opened} is not closed. "
            "Check that the file is whole."
        )
