"""Keeps a model's gradients in step over the ranks: when they are reduced, their norms, and when they are dropped."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch

from naught import foreach
from naught.layout import Span
from naught.zero import copies
from naught.zero.communicators import Communicators
from naught.zero.flat import FlatBuffer, ParamInfo
from naught.zero.grad_reads import GradReads
from naught.zero.gradient import GradBuffer, GradPhase, GradState, InFlight
from naught.zero.loss_scale import LossScaler
from naught.zero.unit import Unit


class GradSync:
    """Only speed rests on being told of passes and complete buffers: `finalize` sends whatever is left."""

    def __init__(self, comms: Communicators, scaler: LossScaler) -> None:
        self._comms, self._group, self._scaler = comms, comms.shard, scaler
        self._in_flight = InFlight()
        self._all: dict[FlatBuffer, GradBuffer] = {}
        self.buffers: dict[FlatBuffer, GradBuffer] = {}
        self._infos: dict[ParamInfo, int] = {}
        self._on_complete: Callable[[GradBuffer], None] | None = None
        self.pipelined = False
        self._passes = 0  # of backward, since the last step
        self.expected_passes = 1  # as many as in the step before
        self.finalizations = 0
        self._must_zero_together = False  # whether a gradient has come or been finalized since the last `zero`
        self._zeroed_at = -1  # the scheduler's count of negotiations then
        self._dropped: list[tuple[ParamInfo, GradState]] = []  # by a `zero` whose barrier is deferred
        self._edited: set[ParamInfo] = set()  # whose norms are out of date, the same on all ranks
        self._ran = False  # whether a backward pass has begun since the last `finalize`
        self.reads = GradReads()

    def add_units(self, units: Sequence[Unit]) -> None:
        """`units` include those on other pipeline ranks."""
        flats = [flat for unit in units for flat in unit.flats]
        blocks = [flat for unit in units if unit.is_block for flat in unit.flats]
        widest = {flat.group: flat.layout.width for flat in sorted(blocks, key=lambda flat: flat.layout.width)}
        for flat in flats:
            columns = flat.policy.reduce_columns(widest.get(flat.group, 0))
            self._all[flat] = GradBuffer(flat, columns, self._scaler, self._in_flight)
        self.buffers |= {flat: self._all[flat] for flat in flats if flat.here}
        infos = [info for unit in units for info in unit.infos]
        self.reads.clear(dict.fromkeys(infos, False))
        self._infos |= {info: index for index, info in enumerate(infos, len(self._infos))}

    def state(self, info: ParamInfo) -> GradState:
        return self._all[info.flat].states[info]

    @property
    def is_final(self) -> bool:
        """Whether this rank has seen no sign of a backward pass since the last `finalize`."""
        return not (self._ran or self._has_new_gradients)

    @property
    def _has_new_gradients(self) -> bool:
        return any(buffer.phase is not GradPhase.FINAL for buffer in self.buffers.values())

    @property
    def passes(self) -> int:
        """This rank's backward passes since the last step."""
        return self._passes

    def has_changed(self, info: ParamInfo) -> bool:
        """Whether a pass may have added to this rank's shard of a gradient since the last `finalize`."""
        return self._all[info.flat].phase in (GradPhase.ACCUMULATING, GradPhase.REDUCED)

    def has_norms(self, infos: Iterable[ParamInfo]) -> bool:
        return self._edited.isdisjoint(infos)

    @property
    def _last_pass(self) -> bool:
        return self._passes >= self.expected_passes

    @property
    def reducing(self) -> bool:
        """Whether this pass reduces. Stages 0 and 1 do so only in the pass that was the last in the step before."""
        return not self._group.policy.accumulates_locally or self._passes == self.expected_passes

    def begin_pass(self) -> None:
        self._passes += not self.pipelined
        self._ran = True
        self.reads.pass_begins()

    def add(self, info: ParamInfo, values: torch.Tensor, scale: float) -> None:
        """Take a gradient of `scale` times the loss. The loss may be another model's, with another scale."""
        self._group.groups.scheduler.confirm_barriers()  # a zero_grad that has to be repeated must not drop this
        values = values.detach() if values.requires_grad else values
        if scale != self._scaler.value:
            values = values * (self._scaler.value / scale)
        if self._on_complete is not None and self.state(info).pending is not None:  # another micro-batch's
            self.buffers[info.flat].accumulate()
        self.buffers[info.flat].add(info, values)
        self._must_zero_together = True
        self.reads.add(info)

    def complete(self, flat: FlatBuffer) -> None:
        """This pass has no more gradients for a flat buffer: reduce it, or accumulate it."""
        buffer = self.buffers[flat]
        if self._on_complete is not None:
            buffer.accumulate()
            self._on_complete(buffer)
        else:
            self.reduce(buffer)

    def reduce(self, buffer: GradBuffer) -> None:
        """Reduce a complete buffer, if this pass reduces."""
        if not self.reducing and buffer.flat.policy.accumulates_locally:
            buffer.accumulate()
        elif buffer.unsent:
            buffer.reduce_scatter(buffer.op, self._last_pass)

    def end_pass(self, exchanges: bool) -> None:
        """`exchanges` says that the pass has had collectives even if it did not reduce."""
        if self.reducing and not self.pipelined:
            self.flush()
        if (self.reducing or exchanges) and not self.pipelined:
            self._group.scheduler.end_pass("the end of backward")

    def begin_pipeline(self, training: bool) -> bool:
        """Count all of a pipeline's micro-batches as one pass. Return whether it reduces."""
        self._passes += training
        if training:
            self._ran = True
            self.reads.pass_begins()
        return training and self.reducing

    @contextlib.contextmanager
    def pipelining(self, on_complete: Callable[[GradBuffer], None] | None) -> Iterator[None]:
        """Leave it to a pipeline to count passes, and to drain between them."""
        self.pipelined = True
        try:
            with self.accumulating(on_complete):
                yield
        finally:
            self.pipelined = False

    @contextlib.contextmanager
    def accumulating(self, on_complete: Callable[[GradBuffer], None] | None) -> Iterator[None]:
        """Given `on_complete`, accumulate gradients, and tell it of each buffer that a pass has finished with."""
        self._on_complete = on_complete
        try:
            yield
        finally:
            self._on_complete = None

    def flush(self) -> None:
        """Reduce all that this rank has not sent, and wait for it."""
        self.send_rest()
        self._in_flight.wait()

    def send_rest(self) -> None:
        unsent = [(buffer, buffer.op) for buffer in reversed(self.buffers.values()) if buffer.unsent]
        for index, (buffer, op) in enumerate(unsent):
            if buffer.unsent:  # it may have gone with another rank's request in the meantime
                buffer.reduce_scatter(op, last=True, then=unsent[index + 1 :])

    def finalize(self, call: str, step: bool = False, norms: bool = True, note: int = 0) -> frozenset[int]:
        """A barrier in `call`, after which every gradient is reduced, and all ranks know each one's use and norm.

        Without `norms`, those of edited gradients may stay out of date. Return the ranks' different notes.
        """
        self.send_rest()
        mesh, control = self._comms.groups.mesh, self._comms.groups.world.control
        edited = norms and bool(self._edited)
        changed = edited or self._has_new_gradients
        summand = self._use_and_norms if mesh.data_only else self._use
        agreement = self._group.scheduler.barrier(call, changed, self._passes, summand if changed else None, note)
        self._in_flight.wait()
        self._must_zero_together, self._ran = True, False
        arrived = agreement.flag and (not edited or self._has_new_gradients)
        others_only = not self._passes and (arrived or agreement.most > 0)
        if step:  # all ranks expect the same, or equal passes could leave one waiting to reduce alone
            self._passes, self.expected_passes = 0, agreement.most or self.expected_passes
        if agreement.flag:
            if (total := agreement.total) is None:
                control.all_reduce(total := summand())
            self._mark_final(total)
        if arrived:
            self.reads.arrived()
        if step:
            self.reads.step_ends(others_only)
        return agreement.notes

    def _mark_final(self, total: torch.Tensor) -> None:
        mesh, control = self._comms.groups.mesh, self._comms.groups.world.control
        self._mark_used(total[: len(self._infos)])
        if mesh.data_only:
            norms = total[len(self._infos) :]
        else:
            copies.reconcile([info for info in self._infos if self.state(info).used], self.buffers, self._comms)
            control.all_reduce(norms := self._squared_norms())
        if norms.isinf().any():  # the square of a finite gradient may overflow
            control.all_reduce(norms := self._squared_norms(wide=True))
        by_parameter = dict(zip(self._infos, norms.tolist(), strict=True))
        for buffer in self._all.values():
            buffer.mark_final(by_parameter)
        self.finalizations += 1
        self._edited.clear()

    def _use(self) -> torch.Tensor:
        return torch.tensor([self.state(info).used for info in self._infos], dtype=torch.float64, device="cpu")

    def _mark_used(self, users: torch.Tensor) -> None:
        for info, count in zip(self._infos, users.tolist(), strict=True):
            if count:
                self._all[info.flat].mark_used(info)

    def _use_and_norms(self) -> torch.Tensor:
        return torch.cat([self._use(), self._squared_norms()])

    def _squared_norms(self, wide: bool = False) -> torch.Tensor:
        """This rank's part of each parameter's squared norm."""
        self._in_flight.wait()
        owners, norms = [], foreach.SquaredNorms()
        for buffer in self.buffers.values():
            infos, found = buffer.squared_norms(wide)
            owners += infos
            norms.extend(found)
        totals = [0.0] * len(self._infos)
        for info, value in zip(owners, norms.read().tolist(), strict=True):  # the step's one wait for a GPU
            if info.placement.counts and (factor := self.state(info).factor) is not None:
                totals[self._infos[info]] += value * factor**2
        return torch.tensor(totals, dtype=torch.float64, device="cpu")

    def squared_norm(self, infos: Iterable[ParamInfo]) -> float:
        """The squared norm of finalized gradients."""
        return math.fsum(state.squared_norm for state in map(self.state, infos) if state.used)

    def read(self, info: ParamInfo, span: Span, out: torch.Tensor) -> None:
        self.buffers[info.flat].read(info, span, out)

    def scale(self, infos: Iterable[ParamInfo], factor: float) -> None:
        for info in infos:
            self._all[info.flat].scale(info, factor)

    def replace(self, info: ParamInfo, values: torch.Tensor) -> None:
        """Set this rank's slice of a finalized gradient. All ranks call it."""
        self._all[info.flat].replace(info, values)
        self._edited.add(info)

    def renew(self, info: ParamInfo) -> None:
        self._all[info.flat].renew(info)

    def zero(self, infos: Iterable[ParamInfo], to_none: bool, one_of_many: bool = False) -> None:
        """Forget gradients.

        A shard holds other ranks' parts too, so this is a barrier: else one rank could drop what another has made
        since. `one_of_many` spares a loop over parameters all barriers but the first.
        """
        infos, scheduler, required = list(infos), self._group.scheduler, self._must_zero_together
        if one_of_many:
            if required or self._zeroed_at != scheduler.negotiations:
                if not self._zero_barrier("`parameter.grad = None`", required):
                    return
                # A loop drops only the gradients that it sees, so each rank must see those that the others have made.
                scheduler.control.all_reduce(users := self._use())
                self._mark_used(users)
        else:
            states = [(info, self.state(info)) for info in infos]
            must_repeat = required or any(state.factor is not None for _, state in states)
            repeat = partial(self._zero_after_barrier, infos, to_none, must_repeat)
            if scheduler.defer_barrier("zero_grad()", repeat):
                earlier = self._dropped if self._zeroed_at == scheduler.negotiations else []
                self._dropped = states * must_repeat + earlier
            elif not self._zero_barrier("zero_grad()", required):
                return
        self._must_zero_together, self._zeroed_at = False, scheduler.negotiations
        self._zero(infos, to_none)
        self.mark_cleared(infos)

    def mark_cleared(self, infos: Iterable[ParamInfo]) -> None:
        """These gradients are ready for the next step's passes. See Note [Reads of gradients]."""
        self.reads.clear({info: self.state(info).used for info in infos})

    def _zero_barrier(self, call: str, required: bool) -> bool:
        """A rank with nothing of its own to drop may find the others elsewhere."""
        if required:
            self._group.scheduler.shard_group_barrier(call)
        return required or self._group.scheduler.optional_barrier(call)

    def _zero_after_barrier(self, infos: Sequence[ParamInfo], to_none: bool, required: bool) -> None:
        dropped, self._dropped = self._dropped, []
        for info, state in dropped:  # another rank may be reading them
            self._all[info.flat].restore(info, state)
        if self._zero_barrier("zero_grad()", required):
            self._zero(infos, to_none)

    def _zero(self, infos: Sequence[ParamInfo], to_none: bool) -> None:
        by_flat: dict[FlatBuffer, list[ParamInfo]] = {}
        for info in infos:
            by_flat.setdefault(info.flat, []).append(info)
        for flat, members in by_flat.items():
            self._all[flat].zero(members, to_none)

    def resume(self, expected_passes: int) -> None:
        self._passes, self.expected_passes = 0, expected_passes

    def wait(self) -> None:
        self._in_flight.wait()

    def close(self) -> None:
        self._in_flight.clear()
        for buffer in self._all.values():
            buffer.close()
