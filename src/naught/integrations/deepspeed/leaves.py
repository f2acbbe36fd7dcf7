"""DeepSpeed's leaf modules, which it gathers as one lest ranks that take different branches inside them hang.

naught's ranks serve each other whichever branches they take, so the mark is only kept for the program to read back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import nn

from naught.errors import ConfigError

__all__ = [
    "get_z3_leaf_modules",
    "set_z3_leaf_module",
    "set_z3_leaf_modules",
    "set_z3_leaf_modules_by_name",
    "set_z3_leaf_modules_by_suffix",
    "unset_z3_leaf_modules",
    "z3_leaf_module",
]

Classes = Sequence[type | str]


def z3_leaf_module(model: nn.Module) -> bool:
    return vars(model).get("_z3_leaf", False)


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return list(filter(z3_leaf_module, model.modules()))


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    vars(model)["_z3_leaf"] = flag


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Classes, raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark_classes(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Classes, raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark_classes(model, leaf_module_classes, False, raise_if_not_found)


def set_z3_leaf_modules_by_name(
    model: nn.Module, module_names: Sequence[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    return _mark_names(model, module_names, str.__eq__, flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module, module_name_suffixes: Sequence[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    return _mark_names(model, module_name_suffixes, str.endswith, flag, raise_if_not_found)


def _mark_classes(model: nn.Module, classes: Classes, flag: bool, required: bool) -> list[nn.Module]:
    def matches(module: nn.Module, wanted: type | str) -> bool:
        kind = type(module)
        names = kind.__name__, f"{kind.__module__}.{kind.__qualname__}"
        return wanted in names if isinstance(wanted, str) else isinstance(module, wanted)

    found = [module for module in model.modules() if any(matches(module, wanted) for wanted in classes)]
    if required and not found:
        raise ConfigError(f"The {type(model).__name__} has no module of the classes {list(classes)}. Check the names.")
    for module in found:
        set_z3_leaf_module(module, flag)
    return found


def _mark_names(
    model: nn.Module, wanted: Sequence[str], matches: Callable[[str, str], bool], flag: bool, required: bool
) -> tuple[list[nn.Module], list[str]]:
    """Return the modules that match, and the entries of `wanted` that none does."""
    modules = dict(model.named_modules())
    missing = [each for each in wanted if not any(matches(name, each) for name in modules)]
    if required and missing:
        raise ConfigError(f"The {type(model).__name__} has no module that is named {missing}. Check the names.")
    found = [module for name, module in modules.items() if any(matches(name, each) for each in wanted)]
    for module in found:
        set_z3_leaf_module(module, flag)
    return found, missing
