"""Reads counts and sizes as people type them, and writes them as people read them. Imports no torch."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from naught.errors import ConfigError

_NUMBER = re.compile(r"(\d{1,3}(?:[,_ ]\d{3})+(?:\.\d*)?|(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?) ?([a-z/]*)", re.ASCII)
_LARGEST = 1e18
_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "bn": 1e9, "t": 1e12}
_COUNTS |= {"thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
_BYTES: dict[str, float] = {"": 1, "b": 1, "bytes": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SPEEDS = {unit + ending: scale for unit, scale in _BYTES.items() for ending in ("", "/s")} | {
    prefix + ending: 1000**power / 8 for power, prefix in enumerate("kmgt", 1) for ending in ("bit", "bit/s", "bps")
}


def _read(given: object, units: Mapping[str, float], what: str, examples: str, least: float) -> int:
    value = math.nan
    if isinstance(given, int | float) and not isinstance(given, bool):
        value = given
    elif (found := _NUMBER.fullmatch(" ".join(str(given).lower().split()))) and found[2] in units:
        value = float(re.sub("[,_ ]", "", found[1])) * units[found[2]]
    if not least <= value <= _LARGEST:
        raise ConfigError(f"{what} must be {examples}, not {given!r}.")
    return round(value)


def parameter_count(given: object, what: str) -> int:
    """A bare 7.5 is refused, since it surely means 7.5B."""
    return _read(given, _COUNTS, what, "a count from 10,000 up, such as 125M, 7.5B or 7.5e9", 1e4)


def byte_count(given: object, what: str) -> int:
    """A bare 80 is refused, since it surely means 80GB."""
    return _read(given, _BYTES, what, "a size with its unit, such as 80GB or 80GiB", 1e4)


def byte_rate(given: object, what: str) -> int:
    """Return bytes a second. Networks are sold in bits, so a small b before /s means those."""
    bits = re.sub(r"(?<=[kKMGT])b/s$", "bit/s", given) if isinstance(given, str) else given
    return _read(bits, _SPEEDS, what, "a speed such as 100GB/s or 800Gbit/s", 1e4)


def _scaled(value: float, units: tuple[str, ...]) -> str:
    power = next((each for each in range(len(units)) if value < 999.5 * 1000**each), None)
    return (
        f"{value / 1000 ** (len(units) - 1):,.0f}{units[-1]}"
        if power is None
        else f"{value / 1000**power:.3g}{units[power]}"
    )


def in_bytes(value: float) -> str:
    return _scaled(value, (" B", " kB", " MB", " GB", " TB"))


def bytes_cell(value: float) -> str:
    """For a table, where a dash is easier to pass over than a zero."""
    return in_bytes(value) if value else "-"


def in_parameters(value: float) -> str:
    return _scaled(value, ("", "K", "M", "B", "T"))


def in_seconds(value: float) -> str:
    return _scaled(value * 1000, (" ms", " s"))
