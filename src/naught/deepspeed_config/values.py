"""The kinds of value that keys take. Each returns the value as Python means it, or says what it expected."""

from __future__ import annotations

import math
import numbers
import os
import reprlib
from collections.abc import Callable
from typing import Any

from naught.deepspeed_config.syntax import literal
from naught.errors import ConfigError

AUTO = "auto"
Kind = Callable[[Any], Any]


class _Expected(Exception):
    pass


def checked(key: str, kind: Kind, value: Any) -> Any:
    """Return the value of `key` as `kind` takes it. "auto" passes."""
    if isinstance(value, str) and value.strip().lower() == AUTO:
        return AUTO
    try:
        return kind(value)
    except _Expected as expected:
        raise ConfigError(f"{key} must be {expected}, not {reprlib.repr(value)}.") from None


def plain(value: Any) -> Any:
    """Any value. A string that spells a number or a truth value becomes one."""
    return literal(value.strip()) if isinstance(value, str) else value


def flag(value: Any) -> bool:
    if isinstance(value := plain(value), int) and value in (0, 1):
        return bool(value)
    raise _Expected("true or false")


def _within(value: Any, least: float, most: float) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and least <= value <= most


def number(value: Any) -> float:
    if _within(value := plain(value), 0, 1e300):
        return float(value)
    raise _Expected("a number, 0 or more")


def whole(least: int, most: float = math.inf) -> Kind:
    def kind(value: Any) -> int:
        if _within(value := plain(value), least, min(most, 2**62)) and value == int(value):
            return int(value)
        raise _Expected(
            f"a whole number, {least} or more" if most == math.inf else f"a whole number, {least} to {most}"
        )

    return kind


def betas(value: Any) -> tuple[float, ...]:
    if isinstance(value, list | tuple) and len(value) == 2 and max(pair := tuple(map(number, value))) < 1:
        return pair
    raise _Expected("two numbers from 0 to below 1")


def by_group(value: Any) -> float | tuple[float, ...]:
    """One number, or one for each of the optimizer's groups."""
    return tuple(map(number, value)) if isinstance(value, list | tuple) else number(value)


def text(value: Any) -> str:
    if isinstance(value, str | os.PathLike) and (found := os.fspath(value).strip()):
        return found
    raise _Expected("a string")


def one_of(*words: str, **others: str) -> Kind:
    """One of `words`, in any letter case. `others` are further spellings."""
    meanings = {**{word: word for word in words}, **others}

    def kind(value: Any) -> str:
        if isinstance(value, str) and (word := value.strip().lower().removeprefix("torch.")) in meanings:
            return meanings[word]
        raise _Expected("one of " + ", ".join(f'"{word}"' for word in words))

    return kind
