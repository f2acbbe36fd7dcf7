"""`optimizer.step()` on a sharded model: finalize the gradients, skip the step if one is not finite, else update."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable

import torch

from naught.errors import NaughtWarning, UsageError
from naught.optim.kinds import Kind
from naught.optim.overlap import OverlappedUpdates
from naught.optim.sharded import ShardedOptimizer
from naught.zero.flat import ParamInfo
from naught.zero.forward import ForwardHooks
from naught.zero.states import ModelStates


class Optimizers:
    """All the optimizers of one sharded model. They skip a step together."""

    def __init__(self, states: ModelStates, forward: ForwardHooks) -> None:
        self._states, self._forward = states, forward
        self.all: list[ShardedOptimizer] = []
        self._updates = OverlappedUpdates(states)
        self.skipped = 0
        self._checked = 0  # the finalization whose gradients were last checked
        self._non_finite: ParamInfo | None = None  # what that check found

    def add(self, optimizer: torch.optim.Optimizer, kind: Kind) -> ShardedOptimizer:
        if kind is not Kind.ELEMENTWISE and self._states.policy.config.state_precision != "fp32":
            warnings.warn(
                f"state_precision changes nothing for {type(optimizer).__name__}, which is not known as elementwise. "
                "If it treats each value alone, pass elementwise=True.",
                NaughtWarning,
                stacklevel=1,
            )
        self.all.append(sharded := ShardedOptimizer(optimizer, kind, self._states, self.step))
        return sharded

    def remove_all(self) -> None:
        """Free the optimizers' state, and give them their own methods back."""
        self._updates.close()
        while self.all:
            self.all.pop().remove()

    def resume(self, skipped: int) -> None:
        self.skipped = skipped

    def step(self, optimizer: ShardedOptimizer) -> None:
        trace = self._states.comms.groups.trace
        with trace.span("step", type(optimizer.optimizer).__name__):
            self._step(optimizer)
        trace.write()

    def _step(self, optimizer: ShardedOptimizer) -> None:
        states = self._states
        self._forward.unwind()
        group_of = optimizer.group_of()
        call = f"optimizer[{self.all.index(optimizer)}].step()" if len(self.all) > 1 else "optimizer.step()"
        optimizer.agree(call)
        self._warn_of_idle_rounds()
        group_of = {info: group for info, group in group_of.items() if states.grad_sync.state(info).used}
        if not group_of or self._must_skip(group_of):
            return
        if lent := [info.name for info in group_of if info.lent]:
            raise UsageError(f"optimizer.step() would change {lent[0]} inside naught.gathered. End the block first.")
        try:
            self._updates.update(optimizer, group_of)
        except Exception as error:
            states.comms.groups.control.abort(error)
            raise
        states.end_write(group_of, all_gathering=True)

    def _warn_of_idle_rounds(self) -> None:
        states, config = self._states, self._states.policy.config
        wanted = (config.round_size or 1) > 1 and config.pipeline_parallel == 1
        if wanted and not states.rounds and states.grad_sync.expected_passes > 1:
            warnings.warn(
                f"round_size={config.round_size} changes nothing in this loop, which runs its micro-batches one by "
                "one. Pass all of a step's to naught.forward_backward.",
                NaughtWarning,
                stacklevel=7,
            )

    def _must_skip(self, infos: Iterable[ParamInfo]) -> bool:
        """Whether a gradient is not finite. The first optimizer to ask counts the step and updates the loss scale."""
        scaler, finalizations = self._states.scaler, self._states.grad_sync.finalizations
        if self._checked == finalizations:
            return self._non_finite is not None and (
                self._non_finite not in infos or self._find_non_finite(infos) is not None
            )
        found = self._find_non_finite(info for optimizer in self.all for info in optimizer.group_of())
        self._checked, self._non_finite, before = finalizations, found, scaler.value
        scaler.update(overflow=found is not None)
        if found is not None:
            self.skipped += 1
            lowered = f" The loss scale falls to {scaler.value:g}." * (scaler.value < before)
            warnings.warn(
                f"The gradient of {found.name} is not finite, so all ranks skipped this step "
                f"({self.skipped} so far).{lowered}",
                NaughtWarning,
                stacklevel=7,
            )
        return found is not None

    def _find_non_finite(self, infos: Iterable[ParamInfo]) -> ParamInfo | None:
        state = self._states.grad_sync.state
        return next((info for info in infos if not math.isfinite(state(info).squared_norm)), None)

    def close(self) -> None:
        self._updates.close()
        for optimizer in self.all:
            optimizer.update.close()
