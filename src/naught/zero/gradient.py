"""The gradient of a flat buffer, from autograd's tensors to this rank's reduced shard.

Note [One gradient path]
A tensor from autograd is kept as it is until its flat buffer is reduced or, where several backward passes are to
share one reduction, added into the rank's whole `sums`. A reduction adds this rank's part and then the others'
to the shard, piece by piece. Any rank may ask for one at any time: the others give what they have, perhaps nothing.
At stages 2 and 3 only a pipeline's round has sums. They are lent by the pool, and go back with their reduction.

The shard holds a sum over ranks at the loss scale. Averaging, unscaling and clipping only change a parameter's
`factor`, which the step applies while the piece is in the cache anyway.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

from naught.comm.scheduler import Op
from naught.comm.transport import Part, add_into
from naught.layout import Span
from naught.memory.arena import Resident
from naught.memory.pool import Pool
from naught.memory.store import Access, Stored, read_into, tile_size, walk, write_from
from naught.streams import DONE, Pending
from naught.zero.flat import FlatBuffer, ParamInfo


@dataclass
class GradState:
    """Where one parameter's gradient stands on this rank."""

    used: bool = False  # False is `grad is None`. True on every rank, once settled, if on any
    fresh: torch.Tensor | None = None  # from autograd, not sent yet
    held: bool = False  # the sums have a part that is not sent yet
    filled: bool = False  # the shard has a value; if not, it counts as zero
    factor: float = 1.0  # times the shard is the gradient
    squares: list[torch.Tensor] = field(default_factory=list)  # of this rank's pieces
    square: float = 0.0  # of the whole, true gradient, once settled

    def true(self, stored: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Fill `out` with the gradient that a piece of the shard stands for."""
        if not self.filled:
            return out.zero_()
        return torch.mul(stored if stored.dtype is out.dtype else out.copy_(stored), self.factor, out=out)


class _Target(NamedTuple):
    """What a reduction finds in the shard for one parameter, and this rank's own part to add to it."""

    tally: GradState
    rescale: float | None  # None: the shard has no value yet
    part: Part | None


class _Piece(NamedTuple):
    """A span of the shard that is reduced at once, and the parameters in it, each with its span and its place."""

    span: Span
    members: list[tuple[ParamInfo, Span, slice]]


@dataclass
class _Repaid:
    """A reduction of lent sums."""

    pending: Pending
    loans: list[torch.Tensor]
    pool: Pool

    def wait(self) -> None:
        self.pending.wait()
        while self.loans:
            self.pool.take_back(self.loans.pop())


def _put(target: torch.Tensor, values: torch.Tensor, add: bool) -> None:
    if add:
        add_into(target, values)
    else:
        target.copy_(values)


def _square(values: torch.Tensor) -> torch.Tensor:
    values = values if values.itemsize > 2 else values.float()
    return values.dot(values) if values.is_cpu else torch.linalg.vector_norm(values).square()


class Gradient:
    number: int
    slight = False

    def __init__(self, flat: FlatBuffer) -> None:
        self.flat, self.name = flat, flat.name
        self._resources = resources = flat.resources
        self.dtype = resources.policy.gradient_dtype(flat.dtype)
        self.tallies = {info: GradState() for info in flat.infos}
        self.shard: Stored | None = None
        self.sums: torch.Tensor | None = None
        self._cut = flat.layout.shard(resources.transport.rank)
        self._own = {info: own for info in flat.infos if (own := info.span & self._cut).size}
        self._pieces = [
            _Piece(each, [(info, at, at.within(each)) for info, own in self._own.items() if (at := own & each).size])
            for each in self._cut.tiles(resources.transport.columns)
        ]
        self._pending: Pending = DONE
        self._holding = False

    @property
    def unsent(self) -> bool:
        return any(tally.held or tally.fresh is not None for tally in self.tallies.values())

    @property
    def op(self) -> Op:
        # At stage 0 a reduction overwrites the sums, so none may leave them out.
        return Op.REDUCE_SUMS if self._holding or self._resources.policy.config.stage == 0 else Op.REDUCE

    def allocate(self) -> Stored:
        if self.shard is None:
            flat, resources = self.flat, self._resources
            flat.thaw()
            if resources.policy.holds_gradients:
                self.sums = resources.arena.allocate(flat.layout.full.size, self.dtype).tensor
            if self.sums is not None and resources.policy.gradient_in_place:
                self.shard = Resident(self.sums[flat.owned.start : flat.owned.stop])
            else:
                self.shard = resources.optimizer_store.allocate(flat.owned.size, self.dtype)
        return self.shard

    def add(self, info: ParamInfo, values: torch.Tensor, hold: bool) -> None:
        """Take a gradient that has no graph. `hold` says that no reduction will follow in this pass."""
        tally = self.tallies[info]
        values = (values.to_dense() if values.layout is not torch.strided else values).contiguous().view(-1)
        if tally.fresh is not None:
            values, tally.fresh = tally.fresh + values, None
        tally.used = True
        if hold or self._holding:
            self._hold(info, tally, values)
        else:
            tally.fresh = values

    def _hold(self, info: ParamInfo, tally: GradState, values: torch.Tensor) -> None:
        self.allocate()
        self._pending.wait()
        if self.sums is None:
            # The oldest reductions make room, so a rank holds one chunk's sums though reductions overlap compute.
            resources, size = self._resources, self.flat.layout.full.size
            while resources.reductions and not resources.pool.has_spare(size, self.dtype):
                resources.finish_reductions(but=len(resources.reductions) - 1)
            self.sums = resources.pool.lend(size, self.dtype)
        spans = [info.span]
        if self._resources.policy.gradient_in_place:
            spans, own = info.span.without(self._cut), info.span & self._cut
            rescale, target = self._claim(info), self.sums[own.start : own.stop]
            if rescale not in (None, 1.0):
                target.mul_(rescale)
            if own.size:
                _put(target, values[own.within(info.span)], add=rescale is not None)
        for span in spans:
            _put(self.sums[span.start : span.stop], values[span.within(info.span)], add=tally.held)
        tally.held = self._holding = True

    def _claim(self, info: ParamInfo) -> float | None:
        """Note that the shard is about to be added to. Return what to multiply its value by first, if it has one."""
        tally = self.tallies[info]
        factor = info.placement.gain / (self._resources.groups.size * self._resources.loss_scale)
        rescale = tally.factor / factor if tally.filled else None
        tally.filled, tally.factor = True, factor
        return rescale

    def start(self, op: Op) -> None:
        """Start a reduction with all that this rank has not sent yet."""
        resources, shard = self._resources, self.allocate()
        if any(tally.fresh is not None for tally in self.tallies.values()):
            resources.finish_reductions(but=1)  # autograd's tensors stay alive until their reduction ends
        parts: list[Part] = []
        targets: dict[ParamInfo, _Target] = {}
        for info, tally in self.tallies.items():
            mine = self._take(info, tally, op)
            parts += mine
            rescale = self._claim(info)
            if info in self._own:
                targets[info] = _Target(tally, rescale, mine[0] if mine and mine[0].span == info.span else None)
        narrow = op is Op.REDUCE and self.flat.dtype.itemsize < self.dtype.itemsize
        self._holding &= op is Op.REDUCE
        loans = []
        if self.sums is not None and not resources.policy.holds_gradients and not self._holding:
            loans, self.sums = [self.sums], None
        work = partial(self._reduce, shard, parts, targets, self.flat.dtype if narrow else self.dtype)
        self._pending = _Repaid(resources.transport.submit(work, (), "reduce", self.name), loans, resources.pool)
        resources.reductions.append(self._pending)

    def _take(self, info: ParamInfo, tally: GradState, op: Op) -> list[Part]:
        if tally.fresh is not None:
            values, tally.fresh = tally.fresh, None
            return [Part(info.span, values)]
        if not tally.held or op is Op.REDUCE:
            return []
        assert self.sums is not None
        tally.held = False
        spans = info.span.without(self._cut) if self._resources.policy.gradient_in_place else [info.span]
        return [Part(span, self.sums[span.start : span.stop]) for span in spans]

    def _reduce(
        self, shard: Stored, parts: Sequence[Part], targets: Mapping[ParamInfo, _Target], wire: torch.dtype
    ) -> None:
        transport, flat, quantized = self._resources.transport, self.flat, self._resources.policy.quantizes_gradients
        filled = {info for info, target in targets.items() if target.rescale is not None}
        stops = (
            [Access(shard, *each.shifted(-flat.owned.start), any(info in filled for info, *_ in members), write=True)]
            for each, members in self._pieces
        )
        for target in targets.values():
            target.tally.squares = []
        for (out,), (each, members) in zip(walk(stops, transport.device), self._pieces, strict=True):
            views = [out[place] for _, _, place in members]
            for (info, span, _), view in zip(members, views, strict=True):
                _, rescale, part = targets[info]
                if rescale not in (None, 1.0):
                    view.mul_(rescale)
                if part is not None:
                    own = part.values if span == part.span else part.values[span.within(part.span)]
                    _put(view, own, add=rescale is not None)
                elif rescale is None:
                    view.zero_()
            transport.reduce(parts, flat.layout, each.shifted(-self._cut.start), out, wire, quantized)
            for (info, _, _), view in zip(members, views, strict=True):
                targets[info].tally.squares.append(_square(view))
        if self.sums is not None and flat.owned != self._cut:
            transport.all_gather(self.sums)

    def read(self, info: ParamInfo, span: Span, out: torch.Tensor) -> None:
        """Fill `out` with the true gradient in a span that this rank owns. The gradient must be settled."""
        read_into(out, self.allocate(), span.start - self.flat.owned.start)
        self.tallies[info].true(out, out)

    def begin_rewrite(self, info: ParamInfo) -> None:
        """Prepare for `rewrite`, which must then cover all that this rank owns of a settled gradient."""
        tally, shard = self.tallies[info], self.allocate()
        tally.squares = []
        if (rescale := self._claim(info)) != 1:  # all copies get the same factor, so they round alike
            for span in info.owned.tiles(tile_size(self._resources.device)):
                values = torch.zeros(span.size, dtype=self.dtype, device=self._resources.device)
                if rescale is not None:
                    read_into(values, shard, span.start - self.flat.owned.start)
                    values.mul_(rescale)
                write_from(values, shard, span.start - self.flat.owned.start)

    def rewrite(self, info: ParamInfo, span: Span, values: torch.Tensor) -> None:
        """Replace the true gradient in a span that this rank owns."""
        tally = self.tallies[info]
        stored = (values / tally.factor).to(self.dtype)
        write_from(stored, self.allocate(), span.start - self.flat.owned.start)
        tally.squares.append(_square(stored[(span & self._cut).within(span)]))

    def drop(self, info: ParamInfo, to_none: bool) -> None:
        """Forget a parameter's gradient. A reduction that is under way writes only to what is then unfilled."""
        self.tallies[info] = GradState(used=self.tallies[info].used and not to_none)
        if self._holding:
            self._holding = any(tally.held for tally in self.tallies.values())

    def close(self) -> None:
        self.tallies = {info: GradState() for info in self.tallies}
        self.shard = self.sums = None
        self._pending = DONE
