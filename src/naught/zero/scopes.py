"""Finds the units of a model: the modules whose parameters are gathered together."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from naught.errors import ConfigError

_STACKS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_NEVER_CALLED = (nn.ParameterList, nn.ParameterDict)
_LARGEST_BLOCK = 2**29  # elements; a larger block is cut at its inner stack (of experts, say) if it has one


@dataclass(frozen=True)
class Scope:
    """A module, and the parameters that are gathered while it runs. A tied parameter is in several scopes."""

    name: str
    module: nn.Module
    parameters: tuple[nn.Parameter, ...]
    is_block: bool  # one of a stack, or chosen by the user: what recomputation applies to


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _parts(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The children that hold parameters and can be called."""
    return [
        (name, child)
        for name, child in module.named_children()
        if not isinstance(child, _NEVER_CALLED) and next(child.parameters(), None) is not None
    ]


def _is_stack(module: nn.Module, experts: Collection[nn.Module]) -> bool:
    return isinstance(module, _STACKS) and not any(part in experts for part in module.children())


def _has_stack(module: nn.Module, experts: Collection[nn.Module]) -> bool:
    if module in experts:
        return False
    own = _is_stack(module, experts) and len(_parts(module)) > 1
    return own or any(_has_stack(child, experts) for child in module.children())


def _stays_whole(module: nn.Module, in_stack: bool, total: int, experts: Collection[nn.Module]) -> bool:
    if not _parts(module) or isinstance(module, nn.MultiheadAttention):
        return True
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return False
    if _has_stack(module, experts):
        return in_stack and _size(module) <= min(total / 2, _LARGEST_BLOCK)
    return in_stack or _size(module) <= total / 2


def _chosen(units: Any) -> Callable[[nn.Module], bool]:
    return (lambda module: isinstance(module, units)) if isinstance(units, type | tuple) else units


def find_scopes(
    roots: Sequence[tuple[str, nn.Module]], units: Any = None, strict: bool = True, experts: Collection[nn.Module] = ()
) -> list[Scope]:
    """Cut each model into the blocks of its stacks and the modules around them, or at the modules `units` picks.

    With `strict`, it must pick some. `experts` are the modules that expert parallelism deals, which are never cut.
    """
    picked = set() if units is None else {m for _, root in roots for m in root.modules() if _chosen(units)(m)}
    if strict and units is not None and not any(map(_size, picked)):
        classes = sorted({type(m).__name__ for _, root in roots for m in root.modules() if _size(m)})
        raise ConfigError(f"units={units!r} picks no module with parameters. The model has: {', '.join(classes)}.")
    seen: set[nn.Module] = set()

    def visit(name: str, module: nn.Module, in_stack: bool, total: int) -> Iterator[Scope]:
        if module in seen:
            return
        seen.add(module)
        if units is None:
            whole = _stays_whole(module, in_stack, total, experts)
        else:
            whole = not any(inner in picked and _size(inner) for inner in module.modules() if inner is not module)
        whole |= isinstance(module, torch.jit.ScriptModule)  # it calls its submodules without their hooks
        whole |= module in experts
        is_block = in_stack if units is None else module in picked
        if whole:
            yield Scope(name, module, tuple(module.parameters()), is_block)
            return
        loose = [p for child in module.children() if isinstance(child, _NEVER_CALLED) for p in child.parameters()]
        if own := (*module.parameters(recurse=False), *loose):
            yield Scope(name, module, own, False)
        for part, child in _parts(module):
            yield from visit(f"{name}.{part}" if name else part, child, _is_stack(module, experts), total)

    return [scope for name, root in roots for scope in visit(name, root, False, _size(root)) if scope.parameters]
