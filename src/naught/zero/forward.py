"""The hooks around a model's forward passes: weights are bound, and inputs go to the right device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from naught import private
from naught.patching import Patches
from naught.zero import tied
from naught.zero.flat import refuse_to_copy
from naught.zero.scopes import Scope
from naught.zero.states import ModelStates
from naught.zero.unit import Unit

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _is_movable(value: Any) -> bool:
    return isinstance(value, torch.Tensor | nn.utils.rnn.PackedSequence)


class ForwardHooks:
    __reduce_ex__ = refuse_to_copy

    def __init__(self, states: ModelStates) -> None:
        self._states, self._policy, self._residency = states, states.policy, states.residency
        self._open: list[tuple[nn.Module, contextlib.ExitStack]] = []
        self.needs: dict[nn.Module, list[Unit]] = {}  # the units that are bound while a module runs
        self.before_pass: Callable[[], None] = lambda: None
        self._patches = Patches()

    @property
    def running(self) -> bool:
        return bool(self._open)

    def units_of(self, scope: Scope) -> list[Unit]:
        """The units to gather while a scope runs. One on another pipeline rank stays guarded, and refuses its use."""
        units = dict.fromkeys(self._states.unit_of(self._states.infos[id(p)]) for p in scope.parameters)
        return [unit for unit in units if unit.here and not unit.expert]

    def attach(self, roots: Sequence[nn.Module], scopes: Sequence[Scope]) -> None:
        """Hook the modules that have no hooks yet. A module with hooks may be running, so those stay."""
        new = [module for module in dict.fromkeys([*(s.module for s in scopes), *roots]) if module not in self.needs]
        self.needs |= {module: [] for module in new} | {scope.module: self.units_of(scope) for scope in scopes}
        if not set(roots).isdisjoint(new):
            self._patches.add_hooks(*tied.attach(roots))
        for module in new:
            enter = partial(self._pre_forward, module in roots)
            self._patches.add_hooks(  # a scripted module refuses these methods, but runs hooks when Python calls it
                nn.Module.register_forward_pre_hook(module, enter, prepend=True, with_kwargs=True),
                nn.Module.register_forward_hook(module, self._post_forward, always_call=True),
            )

    @torch.compiler.disable
    def _pre_forward(self, root: bool, module: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
        self._states.track_backward()
        if not self._open and private.backward_id() is None:
            self.before_pass()
        stack = contextlib.ExitStack()
        self._open.append((module, stack))
        if root and (self._states.exchanges or not self._policy.resident) and not self._states.grad_sync.pipelined:
            self._residency.begin_forward(not torch.is_grad_enabled())
            stack.callback(self._end_pass)
        stack.enter_context(self.using(self.needs[module]))
        return self._moved(args, kwargs) if len(self._open) == 1 else None

    @torch.compiler.disable
    def _post_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._open and self._open[-1][0] is module:
            self._open.pop()[1].close()

    @contextlib.contextmanager
    def using(self, units: Sequence[Unit]) -> Iterator[None]:
        """Compute with the units' parameters as with plain ones."""
        residency = self._residency
        with contextlib.ExitStack() as stack:
            for unit in units:
                residency.gather(unit)
                unit.bind()
                stack.callback(residency.done_with, unit)
                stack.callback(unit.unbind)
            if not self._policy.resident:
                stack.enter_context(residency.saving(over_others=True))
            yield

    def _moved(self, args: Any, kwargs: Any) -> Arguments | None:
        """Move the inputs, unless the user has begun to: what is then left on the CPU, such as lengths, must stay."""
        device = self._policy.device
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
        if not self._open and private.backward_id() is None and not self._states.comms.groups.control.failure:
            if not torch.is_grad_enabled():
                self._residency.end_pass()
            # So that a collective of the user's own may follow, though the ranks took different paths.
            self._states.comms.shard.scheduler.end_pass("the end of forward")

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Let other micro-batches run while this one pauses inside its open modules."""
        paused, self._open = self._open, []
        try:
            yield
        finally:
            self._open = paused

    def unwind(self) -> None:
        """End forward passes that a KeyboardInterrupt left open: torch calls no hook for one."""
        while self._open:
            self._open.pop()[1].close()

    def close(self) -> None:
        self._patches.close()
