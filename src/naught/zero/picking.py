"""The modules and parameters that a field of `Config` picks by class, by name or by a function."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from naught.errors import ConfigError, suggestion

_ADDED_LEVELS = re.compile(r"\.(base_layer|original_module|_orig_mod|modules_to_save\.[^.]+)(?=\.)")


def original_name(name: str) -> str:
    """A name without the levels that peft and torch.compile add."""
    return _ADDED_LEVELS.sub("", name)


def pick(roots: Sequence[nn.Module], picker: Any) -> tuple[list[nn.Module], list[nn.Parameter]]:
    """A string is the name of a class, or the end of a module's or a parameter's name."""
    modules = [named for root in roots for named in root.named_modules()]
    if not isinstance(picker, str):
        return [m for _, m in modules if (isinstance(m, picker) if isinstance(picker, type) else picker(m))], []

    def is_named(name: str) -> bool:
        return fnmatch.fnmatchcase(original_name(f".{name}"), f"*.{picker}")

    parameters = [p for root in roots for name, p in root.named_parameters(remove_duplicate=False) if is_named(name)]
    return [m for name, m in modules if type(m).__name__ == picker or is_named(name)], parameters


def picks_nothing(field: str, picker: Any, roots: Sequence[nn.Module]) -> ConfigError:
    modules = [named for root in roots for named in root.named_modules()]
    known = sorted({word for name, m in modules for word in (name.rpartition(".")[2], type(m).__name__)} - {""})
    return ConfigError(
        f"{field} has {picker!r}, which picks no parameter of the model.{suggestion(str(picker), known, shown=repr)} "
        "Give a module class, the end of a name, or a function of a module."
    )
