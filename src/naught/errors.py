"""The exceptions and the warning that naught raises, and the advice that many of them give."""

import difflib
import importlib
from collections.abc import Callable, Iterable
from typing import Any


class NaughtError(Exception):
    """The base of every error that naught raises."""


class ConfigError(NaughtError, ValueError):
    """A setting, a model or an optimizer that cannot be used as given."""


class UsageError(NaughtError, RuntimeError):
    """A call that would give a wrong result on a sharded model."""


class RankError(NaughtError, RuntimeError):
    """Another rank died, stopped answering, or is in a call that does not match this rank's."""

    timed_out = False


class CheckpointError(NaughtError):
    """A checkpoint, a weights file or an export that cannot be read or written."""


class NaughtWarning(UserWarning):
    """Something that the user should know, such as a skipped step."""


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    lowered = {each.lower(): each for each in known}
    close = difflib.get_close_matches(word[:100].lower(), lowered, n=1, cutoff=cutoff)
    return lowered[close[0]] if close else None


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6, shown: Callable[[str], str] = str) -> str:
    return f" Did you mean {shown(close)}?" if (close := nearest(word, known, cutoff)) else ""


def require(module: str, extra: str, purpose: str) -> Any:
    """Import and return an optional `module`, or say that `purpose` needs it and which `extra` installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        missing = isinstance(error, ModuleNotFoundError) and error.name in (module, package)
        reason = "" if missing else f", which fails to import ({error})"
        raise ConfigError(
            f'{purpose} needs {package}{reason}. In a clone of naught, run: pip install ".[{extra}]"'
        ) from error
