"""Parses a configuration as people write it for DeepSpeed, which takes more than JSON.

Beyond JSON: comments, single quotes or none, a comma too many, and a line end in place of a comma.

DeepSpeed uses the hjson library, which silently takes the rest of the line for a string wherever a value is not JSON:
`"lr": .001,` gives the string ".001,", and `"enabled": False,` the string "False,", which is true. Nor does it limit
the nesting. This parser reads such values as they are meant, and gives the line and column of anything else.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from naught import textfile
from naught.errors import ConfigError

Source = str | os.PathLike[str] | Mapping[str, Any]

LONGEST = 1 << 20  # characters
DEEPEST = 32

_GAP = re.compile(r"\s+|(?:#|//)[^\n]*|/\*.*?\*/", re.DOTALL)
_QUOTED = re.compile(r""""(?:[^"\\\n]|\\.)*"|'[^'\n]*'""")
_WORD = re.compile(r"""(?:(?!//|/\*)[^\s,:{}\[\]"'#\u2018\u2019\u201c\u201d])+""")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}


def load(source: Source) -> tuple[str, Mapping[str, Any]]:
    """Return what to call the source in a message, and its keys. It is a path, a dict, or JSON text."""
    if isinstance(source, Mapping):
        return "The DeepSpeed config", source
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"A DeepSpeed config is a path or a dict, not a {type(source).__name__}.")
    if isinstance(source, str) and source.lstrip().startswith("{") and not os.path.exists(source):
        origin, text = "The DeepSpeed config", source
        if len(text) > LONGEST:
            raise ConfigError(f"{origin} is longer than the limit of {LONGEST:,} characters.")
    else:
        origin, text = os.fspath(source), textfile.read_text(source, LONGEST)
    return origin, _Parser(origin, text).document()


def literal(word: str) -> Any:
    """Return the number, truth value or None that a word spells, or else the word."""
    if not _NUMBER.fullmatch(word) or len(word) > 100:
        return _CONSTANTS.get(word.lower(), word)
    return int(word) if word.lstrip("+-").isdigit() else float(word)


class _Parser:
    """A recursive-descent parser of one document."""

    def __init__(self, origin: str, text: str) -> None:
        self._origin, self._text, self._at = origin, text, 0

    def document(self) -> dict[str, Any]:
        if not self._next():
            raise ConfigError(f"{self._origin} is empty. A DeepSpeed config is a JSON object.")
        if self._next() != "{":
            self._expected("{, which opens a DeepSpeed config")
        found = self._value(0)
        if self._next():
            self._expected("the end of the file")
        return found

    def _next(self) -> str:
        while gap := _GAP.match(self._text, self._at):
            self._at = gap.end()
        return self._text[self._at : self._at + 1]

    def _value(self, depth: int) -> Any:
        opening = self._next()
        if opening not in ("{", "["):
            return self._scalar("a value")
        if depth == DEEPEST:
            self._fail(f"the nesting is deeper than the limit of {DEEPEST} levels")
        closing, members, items = "}" if opening == "{" else "]", dict[str, Any](), []
        self._at += 1
        while self._next() != closing:
            if opening == "[":
                items.append(self._value(depth + 1))
            else:
                self._member(members, depth + 1)
            end = self._at
            if self._next() == ",":
                self._at += 1
            elif self._next() != closing and (not self._next() or "\n" not in self._text[end : self._at]):
                self._expected(f"a comma or {closing}")
        self._at += 1
        return members if opening == "{" else items

    def _member(self, members: dict[str, Any], depth: int) -> None:
        start = self._at
        key = str(self._scalar("a key"))
        if self._next() != ":":
            self._expected(f"a colon after the key {key[:40]!r}")
        self._at += 1
        value = self._value(depth)
        if members.setdefault(key, value) != value and not is_comment(key):
            self._at = start
            self._fail(f"the key {key!r} is there twice, with different values. Keep one")

    def _scalar(self, wanted: str) -> Any:
        found = _QUOTED.match(self._text, self._at) or _WORD.match(self._text, self._at)
        if found is None:
            self._expected(wanted)
        word = found.group()
        try:
            value = (
                json.loads(word, strict=False) if word[0] == '"' else word[1:-1] if word[0] == "'" else literal(word)
            )
        except ValueError:
            self._fail("a backslash in this string escapes nothing. Write it twice")
        self._at = found.end()
        return value

    def _expected(self, wanted: str) -> NoReturn:
        rest = self._text[self._at : self._at + 20].partition("\n")[0]
        if rest.startswith(("\u2018", "\u2019", "\u201c", "\u201d")):
            self._fail('a word processor has curled this quote. Use plain quotes (")')
        self._fail(f"expected {wanted}, but found {rest!r}" if rest else f"expected {wanted}, but the file ends")

    def _fail(self, cause: str) -> NoReturn:
        line, column = self._text.count("\n", 0, self._at) + 1, self._at - self._text.rfind("\n", 0, self._at)
        raise ConfigError(f"{self._origin}, line {line}, column {column}: {cause}.")


def is_comment(key: str) -> bool:
    """Whether a key is one of those that people use for a remark, since JSON has none."""
    return key.startswith(("_", "//", "#", "$")) or key.lower() in ("comment", "comments", "description")
