"""DeepSpeed's tree of modules, made from the table in `names`, and the import hook that serves it as `deepspeed`."""

from __future__ import annotations

import functools
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from naught.errors import UsageError, suggestion
from naught.integrations.deepspeed import names


class MissingNameError(UsageError, AttributeError):
    """Also an AttributeError, so that a program may ask with `hasattr`."""


class StandInModule(ModuleType):
    """Each is a package, so that `from module import name` asks the import hook for a name that it lacks."""

    def __getattr__(self, name: str) -> Any:
        if (path := f"{self.__name__}.{name}") in names.MODULES:
            return module(path)
        source = names.FALLBACKS.get(self.__name__)
        if not name.startswith("_") and source is not None and hasattr(source, name):
            return getattr(source, name)
        raise MissingNameError(_lack(path))


@functools.cache
def module(path: str) -> ModuleType:
    made = StandInModule(path)
    vars(made).update(names.MODULES[path], __path__=[], __spec__=ModuleSpec(path, _Finder(), is_package=True))
    return made


def _lack(path: str) -> str:
    parent, _, name = path.rpartition(".")
    known = [*names.MODULES[parent], *(each.rpartition(".")[2] for each in names.MODULES if each.startswith(parent))]
    advice = next((text for prefix, text in names.ADVICE.items() if f"{path}.".startswith(f"deepspeed.{prefix}.")), "")
    instead = f" {advice}" if advice else suggestion(name, known, cutoff=0.85)
    return (
        f"This program runs on naught, whose stand-in for DeepSpeed has no {path}.{instead} "
        "docs/from-deepspeed.md lists what it has, and naught's own calls for the rest."
    )


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not fullname.startswith("deepspeed."):
            return None
        if fullname not in names.MODULES:
            raise ModuleNotFoundError(_lack(fullname))  # with a `name`, `from ... import` would drop the message
        return ModuleSpec(fullname, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """It is complete when it is made."""


def install() -> None:
    """From now on, `deepspeed` and every module under it is naught's in this process."""
    sys.meta_path.insert(0, _Finder())
    sys.modules["deepspeed"] = module("deepspeed")
