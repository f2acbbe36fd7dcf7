"""The hooks around a model's forward passes: weights are bound, and inputs get the right device and precision."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from naught import private
from naught.zero import tied
from naught.zero.backward import Backward
from naught.zero.policy import DTYPES, is_real
from naught.zero.resources import Resources
from naught.zero.scopes import Scope
from naught.zero.unit import Unit

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _is_movable(value: Any) -> bool:
    return isinstance(value, torch.Tensor | nn.utils.rnn.PackedSequence)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.dtype is not dtype and is_real(value.dtype) else value
    if isinstance(value, nn.utils.rnn.PackedSequence):
        return value.to(dtype)
    return tuple(_cast(each, dtype) for each in value) if type(value) is tuple else value


def _caster(dtype: torch.dtype, everything: bool) -> Any:
    """A pre-hook that torch.compile can trace, since it runs inside blocks."""

    def cast(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if everything:
            return _cast(args, dtype), {name: _cast(value, dtype) for name, value in kwargs.items()}
        return _cast(args[:1], dtype) + args[1:], kwargs

    return cast


def needed(scope: Scope, units: Mapping[int, Unit]) -> list[Unit]:
    """The units to gather while a scope runs. One on another pipeline rank stays guarded, and refuses its use."""
    return [unit for unit in dict.fromkeys(units[id(p)] for p in scope.parameters) if unit.here]


class Forward:
    def __init__(self, resources: Resources, backward: Backward) -> None:
        self._resources, self._backward = resources, backward
        self._open: list[tuple[nn.Module, contextlib.ExitStack]] = []
        self._handles: list[Any] = []

    def attach(self, roots: Sequence[nn.Module], scopes: Sequence[Scope], units: Mapping[int, Unit]) -> None:
        """`units` gives the unit of each parameter, by the parameter's id."""
        needs = {scope.module: needed(scope, units) for scope in scopes}
        self._cast_inputs(roots, scopes)
        self._handles += tied.attach(roots)
        for module in dict.fromkeys([*needs, *roots]):
            enter = partial(self._enter, needs.get(module, []), module in roots)
            self._handles += [
                module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True),
                module.register_forward_hook(self._leave, always_call=True),
            ]

    def _cast_inputs(self, roots: Sequence[nn.Module], scopes: Sequence[Scope]) -> None:
        """Cast where a tensor meets half-precision weights, not at the model's door: targets keep their precision."""
        precision = self._resources.policy.config.precision
        if precision is None or precision == "fp32":
            return
        dtype, blocks = DTYPES[precision], {scope.module for scope in scopes if scope.is_block}
        for module in dict.fromkeys(module for root in roots for module in root.modules()):
            direct = any(parameter.dtype is dtype for parameter in module.parameters(recurse=False))
            if direct or module in blocks:
                layer = type(module).__module__.startswith("torch.nn.") or next(module.children(), None) is None
                hook = _caster(dtype, everything=direct and layer and module not in roots)
                self._handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))

    @torch.compiler.disable
    def _enter(self, units: list[Unit], root: bool, module: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
        self._backward.notice()
        stack = contextlib.ExitStack()
        self._open.append((module, stack))
        if root and not self._resources.policy.resident and not self._backward.is_directed:
            self._backward.residency.forward_only = not torch.is_grad_enabled()
            stack.callback(self._end_pass)
        stack.enter_context(self.using(units))
        return self._moved(args, kwargs) if len(self._open) == 1 else None

    @torch.compiler.disable
    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._open and self._open[-1][0] is module:
            self._open.pop()[1].close()

    @contextlib.contextmanager
    def using(self, units: Sequence[Unit]) -> Iterator[None]:
        """Compute with the units' parameters as with plain ones."""
        residency = self._backward.residency
        with contextlib.ExitStack() as stack:
            for unit in units:
                residency.gather(unit)
                unit.bind()
                stack.callback(residency.done_with, unit)
                stack.callback(unit.unbind)
            if not self._resources.policy.resident:
                stack.enter_context(residency.saving(over_others=True))
            yield

    def _moved(self, args: Any, kwargs: Any) -> Arguments | None:
        """Move the inputs, unless the user has begun to: what is then left on the CPU, such as lengths, must stay."""
        device = self._resources.device
        leaves = private.tree_leaves((args, kwargs), is_leaf=_is_movable)
        present = {
            (leaf if isinstance(leaf, torch.Tensor) else leaf.data).device for leaf in filter(_is_movable, leaves)
        }
        if not present or device in present:
            return None
        # A copy towards the CPU that does not block would be read before it has arrived.
        return private.tree_map(
            lambda leaf: leaf.to(device, non_blocking=device.type != "cpu") if _is_movable(leaf) else leaf,
            (args, kwargs),
            is_leaf=_is_movable,
        )

    def _end_pass(self) -> None:
        if not self._open and private.backward_id() is None and not self._resources.groups.control.failure:
            if not torch.is_grad_enabled():
                self._backward.residency.end_pass()
            # So that a collective of the user's own may follow, though the ranks took different paths.
            self._resources.scheduler.drain("the end of forward")

    def unwind(self) -> None:
        """End forward passes that a KeyboardInterrupt left open: torch calls no hook for one."""
        while self._open:
            self._open.pop()[1].close()

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()
