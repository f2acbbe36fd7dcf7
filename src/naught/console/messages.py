"""Rewords errors and warnings for a user who typed flags, not Python."""

from __future__ import annotations

import dataclasses
import errno
import re
import warnings
from typing import Any

from naught.config import Config
from naught.console.progress import Progress
from naught.errors import NaughtWarning

_FIELDS = [field.name for field in dataclasses.fields(Config)]
_SETTING = re.compile(rf"(?<![\w/.-])({'|'.join(_FIELDS)})=(?:[\"']([^\"']*)[\"']|([\w+-]+(?:\.\d+)?))")
_NAME = re.compile(rf"(?<![\w/.-])({'|'.join(name for name in _FIELDS if '_' in name)})(?![\w/]|\.\w)")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(message: str) -> str:
    """Respell the `Config` fields in a message: `stage=3` becomes `--stage 3`."""

    def setting(found: re.Match[str]) -> str:
        value = found[2] or found[3] or ""
        return flag(found[1]) + ("" if value == "True" else f" {value}")

    return _NAME.sub(lambda found: flag(found[1]), _SETTING.sub(setting, message))


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{error.filename or 'The output folder'} cannot be written: {error.strerror}. Free some space."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return as_flags(str(error))


def show_warnings(progress: Progress) -> None:
    """Make each warning one line of `progress`, which on all ranks but the first is silent."""

    def show(message: Warning | str, *where: Any, **more: Any) -> None:
        progress.say(f"warning: {as_flags(str(message))}")

    warnings.showwarning = show
    warnings.simplefilter("always", NaughtWarning)
