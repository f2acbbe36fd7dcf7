"""The gradient of a flat buffer, from autograd's tensors to this rank's reduced shard.

Note [Gradient states]

    FINAL --add--> PENDING --reduce_scatter--> REDUCED --mark_final--> FINAL
                      |                          ^   |
                  accumulate                     |   +--add--> PENDING
                      v                          |
                 ACCUMULATING --reduce_scatter---+

A tensor from autograd is kept as it is until its flat buffer is reduced or, where several backward passes are to
share one reduction, added into the rank's full `accumulator`. A reduction adds all ranks' parts to the shard. Any rank
may request one at any time: the others give what they have, perhaps nothing. At stages 2 and 3 only a pipeline's round
has an accumulator, which the pool lends until its reduction has finished.

The shard holds a sum over ranks at the loss scale. Averaging, unscaling and clipping only change a parameter's
`factor`, which the update applies as it reads the shard.
"""

from __future__ import annotations

import copy
import enum
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from naught import foreach
from naught.comm.plan import Op, Schedulable
from naught.comm.transport import Contribution, Part
from naught.layout import Span
from naught.memory.arena import Resident
from naught.memory.pool import Pool
from naught.memory.store import Access, Stored, read_into, tile_size, walk, write_from
from naught.streams import DONE, Pending
from naught.zero.flat import FlatBuffer, ParamInfo
from naught.zero.loss_scale import LossScaler


class GradPhase(enum.Enum):
    FINAL = enum.auto()  # all ranks know which gradients exist, and their norms
    PENDING = enum.auto()  # tensors from autograd wait to be sent
    ACCUMULATING = enum.auto()  # the accumulator waits to be sent, and so do any tensors that have come since
    REDUCED = enum.auto()  # nothing waits, but the ranks have not agreed on the result yet


@dataclass
class GradState:
    """One parameter's gradient on this rank. Only its `GradBuffer` changes it."""

    used: bool = False  # False is `grad is None`. In FINAL it is true on every rank if it was on any
    pending: torch.Tensor | None = None  # from autograd
    accumulated: bool = False  # the accumulator has a part of it
    factor: float | None = None  # times the shard is the gradient. None: the shard has no value, and counts as zero
    squared_norm: float = 0.0  # of the full gradient, in FINAL
    generation: int = 0  # how often `parameter.grad` has become another tensor

    def unscale(self, stored: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Fill `out` with the gradient that a part of the shard stands for."""
        if self.factor is None:
            return out.zero_()
        return torch.mul(stored if stored.dtype is out.dtype else out.copy_(stored), self.factor, out=out)


class _Tile(NamedTuple):
    """A span of the shard that is reduced at once, and the place in it of each parameter that it touches."""

    span: Span
    members: list[tuple[ParamInfo, slice]]


class _Places(NamedTuple):
    """Where a parameter lies in the accumulator."""

    sent: list[Span]
    own: Span | None  # the part that is the shard itself


@dataclass
class _Reduction:
    """Returns a lent accumulator to the pool once its reduce-scatter has finished."""

    pending: Pending
    accumulator: torch.Tensor | None
    pool: Pool

    def wait(self) -> None:
        self.pending.wait()
        if self.accumulator is not None:
            self.pool.take_back(self.accumulator)
            self.accumulator = None


class InFlight:
    """The reductions that a model has started and not waited for. Each keeps a full gradient of its unit alive."""

    def __init__(self) -> None:
        self._reductions: deque[Pending] = deque()

    def append(self, reduction: Pending) -> None:
        self._reductions.append(reduction)

    def wait(self, but: int = 0) -> None:
        while len(self._reductions) > but:
            self._reductions.popleft().wait()

    def wait_until(self, enough: Callable[[], bool]) -> None:
        while self._reductions and not enough():
            self._reductions.popleft().wait()

    def clear(self) -> None:
        self._reductions.clear()


class GradBuffer:
    """The owner of a flat buffer's gradient. See Note [Gradient states]."""

    def __init__(self, flat: FlatBuffer, columns: int, scaler: LossScaler, in_flight: InFlight) -> None:
        """One reduce-scatter takes at most `columns` elements of each shard."""
        self.flat, self.name = flat, flat.name
        self._policy, self._scaler, self._in_flight = flat.policy, scaler, in_flight
        self.dtype = flat.policy.gradient_dtype(flat.dtype)
        self.phase = GradPhase.FINAL
        self.states = {info: GradState() for info in flat.infos}
        self.shard: Stored | None = None
        self.accumulator: torch.Tensor | None = None
        self._reduced = flat.layout.shard(flat.group.rank)  # at stage 0 this is less than the rank owns
        self._tiles = [
            _Tile(tile, [(info, at.within(tile)) for info in flat.infos if (at := info.span & tile).size])
            for tile in self._reduced.tiles(columns)
        ]
        self._reduction: Pending = DONE
        self._places = {info: self._places_of(info) for info in flat.infos}
        self._last = False  # whether the coming reduction is expected to be the last of the step
        self._norms: foreach.SquaredNorms | None = None  # of the tiles' members, if the shard has not changed since

    @property
    def unsent(self) -> bool:
        return self.phase in (GradPhase.PENDING, GradPhase.ACCUMULATING)

    @property
    def op(self) -> Op:
        # At stage 0 a reduction overwrites the accumulator, so none may leave it out.
        accumulated = self.phase is GradPhase.ACCUMULATING or self._policy.config.stage == 0
        return Op.REDUCE_SCATTER_ACCUMULATED if accumulated else Op.REDUCE_SCATTER

    def snapshot(self) -> GradBuffer:
        """The same shard, with factors that `zero` and `scale` no longer change, for an update to read."""
        other = copy.copy(self)
        other.states = {info: copy.copy(state) for info, state in self.states.items()}
        return other

    def allocate(self) -> Stored:
        """Return the shard, which no update reads any more."""
        self.flat.wait_update()
        if self.shard is None:
            flat = self.flat
            flat.unfreeze()
            if self._policy.accumulates_locally:
                self.accumulator = flat.stores.arena.allocate(flat.layout.full.size, self.dtype).tensor
            if self.accumulator is not None and self._policy.gradient_in_place:
                self.shard = Resident(self.accumulator[flat.owned.start : flat.owned.stop])
            else:
                self.shard = flat.stores.optimizer.allocate(flat.owned.size, self.dtype)
        return self.shard

    def read_ahead(self) -> None:
        """Let an offloaded shard start to read what the next reduction will add to."""
        if self.shard is not None and self._policy.optimizer_tier == "disk":
            for tile in self._tiles:
                if any(self.states[info].factor is not None for info, _ in tile.members):
                    self.shard.read_ahead(*tile.span.shifted(-self.flat.owned.start), self.flat.device)

    def add(self, info: ParamInfo, values: torch.Tensor) -> None:
        """Take a gradient at the loss scale, which has no graph."""
        state = self.states[info]
        values = (values.to_dense() if values.layout is not torch.strided else values).contiguous().view(-1)
        if state.pending is not None and self.phase is GradPhase.ACCUMULATING:
            self.accumulate()
        state.used, state.pending = True, values if state.pending is None else state.pending + values
        if self.phase is not GradPhase.ACCUMULATING:
            self.phase = GradPhase.PENDING

    def mark_unsent(self) -> None:
        """Other ranks hold gradients of this rank's pass, as of its tokens, so it has to request a reduction."""
        if not self.unsent:
            self.phase = GradPhase.ACCUMULATING if self._policy.accumulates_locally else GradPhase.PENDING

    def accumulate(self) -> None:
        """Add the pending tensors into the accumulator, since no reduction will follow in this pass."""
        pending = {info: state.pending for info, state in self.states.items() if state.pending is not None}
        if not pending:
            return
        accumulator = self._idle_accumulator()
        scales: list[tuple[torch.Tensor, float]] = []
        copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        adds: list[tuple[torch.Tensor, torch.Tensor]] = []
        for info, values in pending.items():
            state = self.states[info]
            sent, own = self._places[info]
            spans = [(span, state.accumulated) for span in sent]
            if own is not None:
                spans.append((own, (rescale := self._claim(info)) is not None))
                if rescale is not None and rescale != 1:
                    scales.append((accumulator[own.start : own.stop], rescale))
            for span, add in spans:
                source = values if span == info.span else values[span.within(info.span)]
                (adds if add else copies).append((accumulator[span.start : span.stop], source))
            state.pending, state.accumulated = None, True
        foreach.scale(scales)
        foreach.copy(copies)
        foreach.add(adds)
        self.phase, self._norms = GradPhase.ACCUMULATING, None

    def _idle_accumulator(self) -> torch.Tensor:
        self.allocate()
        self._reduction.wait()
        if self.accumulator is None:
            # The oldest reductions make room, so a rank holds one chunk's sums though reductions overlap compute.
            pool, size = self.flat.stores.pool, self.flat.layout.full.size
            self._in_flight.wait_until(partial(pool.has_spare, size, self.dtype))
            self.accumulator = pool.lend(size, self.dtype)
        return self.accumulator

    def _places_of(self, info: ParamInfo) -> _Places:
        if not self._policy.gradient_in_place:
            return _Places([info.span], None)
        own = info.span & self._reduced
        return _Places(info.span.without(self._reduced), own if own.size else None)

    def _claim(self, info: ParamInfo) -> float | None:
        """Note that the shard is about to be added to. Return what to multiply its value by first, if it has one."""
        state = self.states[info]
        before, state.factor = state.factor, info.placement.gain / (self.flat.grad_divisor * self._scaler.value)
        return None if before is None else before / state.factor

    def reduce_scatter(self, op: Op, last: bool, then: Sequence[tuple[Schedulable, Op]] | None = None) -> None:
        """Have all ranks call `start_reduce_scatter`. `last` says that no other is expected before the update."""
        self._last = last
        self.flat.group.scheduler.request(self, op, then)
        self._last = False

    def start_reduce_scatter(self, accumulated: bool) -> None:
        """Start this rank's part. With `accumulated`, all that it has goes; without, only what is not accumulated."""
        shard, keep = self.allocate(), self.phase is GradPhase.ACCUMULATING and not accumulated
        if self.phase is GradPhase.PENDING:
            self._in_flight.wait(but=1)  # autograd's tensors stay alive until their reduction ends
        elif self.phase is GradPhase.ACCUMULATING:
            self.accumulate()
        parts = [] if keep else list(self._take_parts())
        rescales = {info: self._claim(info) for info in self.states}
        wire = self.flat.dtype if not accumulated and self.flat.dtype.itemsize < self.dtype.itemsize else self.dtype
        self._norms = foreach.SquaredNorms() if self._last else None
        lent = None
        if not keep:
            self.phase = GradPhase.REDUCED
            if not self._policy.accumulates_locally:
                lent, self.accumulator = self.accumulator, None
        work = partial(self._reduce_scatter, shard, parts, rescales, wire, self._norms)
        pending = self.flat.group.reductions.submit(work, (), "reduce", self.name)
        self._reduction = _Reduction(pending, lent, self.flat.stores.pool)
        self._in_flight.append(self._reduction)

    def _take_parts(self) -> Iterator[Part]:
        for info, state in self.states.items():
            if state.pending is not None:
                yield Part(info.span, state.pending)
            elif state.accumulated and self.accumulator is not None:
                yield from (Part(span, self.accumulator[span.start : span.stop]) for span in self._places[info].sent)
            state.pending, state.accumulated = None, False

    def _reduce_scatter(
        self,
        shard: Stored,
        parts: Sequence[Part],
        rescales: Mapping[ParamInfo, float | None],
        wire: torch.dtype,
        norms: foreach.SquaredNorms | None,
    ) -> None:
        """Work for the stream. It takes each tile's norms while the tile is in the cache, or on the device."""
        flat, transport = self.flat, self.flat.group.reductions
        adds = [any(rescales[info] is not None for info, _ in tile.members) for tile in self._tiles]
        for (out,), tile, add in zip(self._walk(shard, adds, write=True), self._tiles, adds, strict=True):
            members = [(out[place], rescales[info]) for info, place in tile.members]
            if add:
                foreach.zero([view for view, rescale in members if rescale is None])
                foreach.scale([(view, rescale) for view, rescale in members if rescale is not None and rescale != 1])
            columns = tile.span.shifted(-self._reduced.start)
            transport.reduce_scatter(
                Contribution(parts, flat.layout, columns, wire, self._policy.quantizes_gradients), out, add
            )
            if norms is not None:
                norms.add([view for view, _ in members])
        if self.accumulator is not None and flat.owned != self._reduced:
            transport.all_gather(self.accumulator)

    def _walk(self, shard: Stored, reads: Sequence[bool], write: bool) -> Iterator[list[torch.Tensor]]:
        spans = [tile.span.shifted(-self.flat.owned.start) for tile in self._tiles]
        accesses = ([Access(shard, *span, read, write)] for span, read in zip(spans, reads, strict=True))
        return walk(accesses, self.flat.device)

    def squared_norms(self, wide: bool = False) -> tuple[list[ParamInfo], foreach.SquaredNorms]:
        """The squared norms of this rank's parts of the shard, and whose each is. `wide` computes them in float64."""
        if self.shard is None or all(state.factor is None for state in self.states.values()):
            return [], foreach.SquaredNorms()
        if self._norms is None or wide:
            self._norms = foreach.SquaredNorms()
            tiles = self._walk(self.shard, [True] * len(self._tiles), write=False)
            for (values,), tile in zip(tiles, self._tiles, strict=True):
                self._norms.add([values[place] for _, place in tile.members], torch.float64 if wide else torch.float32)
        return [info for tile in self._tiles for info, _ in tile.members], self._norms

    def mark_used(self, info: ParamInfo) -> None:
        """Another rank has a gradient for this parameter."""
        self.states[info].used = True

    def mark_final(self, squared_norms: Mapping[ParamInfo, float]) -> None:
        for info, state in self.states.items():
            state.squared_norm = squared_norms[info]
        self.phase = GradPhase.FINAL

    def scale(self, info: ParamInfo, factor: float) -> None:
        state = self.states[info]
        state.factor, state.squared_norm = state.factor and state.factor * factor, state.squared_norm * factor * factor

    def read(self, info: ParamInfo, span: Span, out: torch.Tensor) -> None:
        """Fill `out` with the unscaled gradient in a span that this rank owns. Nothing may be unsent."""
        read_into(out, self.allocate(), span.start - self.flat.owned.start)
        self.states[info].unscale(out, out)

    def begin_write(self, info: ParamInfo) -> None:
        """Prepare for `write`, which must then cover all that this rank owns of the parameter's gradient."""
        shard, self._norms = self.allocate(), None
        if (rescale := self._claim(info)) != 1:  # all copies get the same factor, so they round alike
            for span in info.owned.tiles(tile_size(self.flat.device)):
                values = torch.zeros(span.size, dtype=self.dtype, device=self.flat.device)
                if rescale is not None:
                    read_into(values, shard, span.start - self.flat.owned.start)
                    values.mul_(rescale)
                write_from(values, shard, span.start - self.flat.owned.start)

    def write(self, info: ParamInfo, span: Span, values: torch.Tensor) -> None:
        """Replace the unscaled gradient in a span that this rank owns."""
        factor = self.states[info].factor
        assert factor is not None, "begin_write comes first"
        write_from((values / factor).to(self.dtype), self.allocate(), span.start - self.flat.owned.start)

    def replace(self, info: ParamInfo, values: torch.Tensor) -> None:
        """Make `values` all that this rank owns of a gradient. Nothing may be unsent, and its norm is then unknown."""
        state = self.states[info]
        state.used = True
        if self.flat.here:
            state.factor, self._norms = 1.0, None
            if values.numel():
                write_from(values, self.allocate(), info.owned.start - self.flat.owned.start)

    def renew(self, info: ParamInfo) -> None:
        self.states[info].generation += 1

    def restore(self, info: ParamInfo, state: GradState) -> None:
        """Undo a `zero` that nothing has followed."""
        self.states[info] = state

    def zero(self, infos: Sequence[ParamInfo], to_none: bool) -> None:
        """Forget these gradients. A reduction that is under way writes only to what then has no value."""
        for info in infos:
            old = self.states[info]
            self.states[info] = GradState(used=old.used and not to_none, generation=old.generation + to_none)
        if self.unsent and not any(state.accumulated for state in self.states.values()):
            pending = any(state.pending is not None for state in self.states.values())
            self.phase = GradPhase.PENDING if pending else GradPhase.REDUCED

    def close(self) -> None:
        self.states = {info: GradState() for info in self.states}
        self.phase, self._reduction = GradPhase.FINAL, DONE
        self.shard = self.accumulator = self._norms = None
