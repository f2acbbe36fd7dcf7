"""Checks, as an integration is imported, that the installed library has the private methods that it overrides."""

from __future__ import annotations

import re
from types import ModuleType
from typing import Any

from naught.errors import ConfigError

Release = tuple[int, ...]

# The oldest and the newest release that the tests have run on. docs/trainers.md lists them too.
TESTED: dict[str, tuple[Release, Release]] = {
    "transformers": ((5, 17), (5, 27)),
    "accelerate": ((1, 16), (1, 16)),
    "lightning": ((2, 6), (2, 6)),
}


def release_of(package: ModuleType) -> Release:
    return tuple(map(int, re.findall(r"\d+", package.__version__)[:2]))


def _misfit(package: ModuleType, problem: str) -> ConfigError:
    name, (oldest, newest) = package.__name__, TESTED[package.__name__]
    return ConfigError(
        f"naught's integration does not fit {name} {package.__version__}: {problem}. Install a release that it was "
        f'tested with: pip install "{name}>={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}"'
    )


def check_release(package: ModuleType) -> None:
    oldest, newest = TESTED[package.__name__]
    if release_of(package) < oldest:
        raise _misfit(package, "that release is too old")
    if release_of(package)[0] > newest[0]:
        raise _misfit(package, "that is a new major release")


def check_overrides(package: ModuleType, stock: Any, names: str) -> None:
    """An override of a method that the library has renamed would never run, and nothing would say so."""
    if gone := [name for name in names.split() if not hasattr(stock, name)]:
        raise _misfit(package, f"its {stock.__name__} has no {', '.join(gone)}")
