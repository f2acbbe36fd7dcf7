"""The exceptions and the warning that naught raises."""

import importlib
from typing import Any


class NaughtError(Exception):
    """The base of every error that naught raises."""


class ConfigError(NaughtError, ValueError):
    """A setting, a model or an optimizer that cannot be used as given."""


class UsageError(NaughtError, RuntimeError):
    """A call that would give a wrong result on a sharded model."""


class RankError(NaughtError, RuntimeError):
    """Another rank died, stopped answering, or is in a call that does not match this rank's."""


class CheckpointError(NaughtError):
    """A checkpoint, a weights file or an export that cannot be read or written."""


class NaughtWarning(UserWarning):
    """Something that the user should know, such as a skipped step."""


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
