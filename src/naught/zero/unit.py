"""A unit: the parameters that are gathered and released together."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from naught import private
from naught.comm.scheduler import Op, Schedulable
from naught.errors import UsageError
from naught.memory.pool import Pool
from naught.streams import Pending
from naught.zero.flat import FlatBuffer, ParamInfo
from naught.zero.guard import WRITE_FIX, Sharded
from naught.zero.resources import Resources


class State(enum.Enum):
    """RELEASED -gather-> GATHERED -bind-> BOUND -unbind-> GATHERED -release-> RELEASED, and from any to CLOSED."""

    RELEASED = enum.auto()  # this rank has its shard alone; never so where the weights are resident
    GATHERED = enum.auto()  # the whole weights are at hand, and the parameters are guarded
    BOUND = enum.auto()  # the parameters are plain ones that show the whole weights
    CLOSED = enum.auto()
    ELSEWHERE = enum.auto()  # on other pipeline ranks, until it is closed


@dataclass
class _Arrival:
    wholes: list[torch.Tensor]
    pending: Pending
    pool: Pool

    def discard(self) -> None:
        self.pending.wait()
        while self.wholes:
            self.pool.take_back(self.wholes.pop())


class Unit:
    """One flat buffer as a rule; several where its parameters differ in dtype, or some are frozen."""

    number: int
    slight = False

    def __init__(self, name: str, flats: list[FlatBuffer], resources: Resources) -> None:
        self.name, self.flats = name, flats
        self.infos = [info for flat in flats for info in flat.infos]
        self._resources = resources
        self.resident = resources.policy.resident
        self.state = State.GATHERED if self.resident else State.RELEASED
        self.here = flats[0].here
        if not self.here:
            self.state = State.ELSEWHERE
        self._depth = 0
        self._arriving: _Arrival | None = None
        self._marks: list[tuple[int, int]] = []

    def start(self, op: Op) -> _Arrival:
        pool = self._resources.pool
        wholes = [pool.lend(flat.layout.full.size, flat.dtype) for flat in self.flats]
        pending = self._resources.transport.submit(partial(self._fill, list(wholes)), wholes, "gather", self.name)
        return _Arrival(wholes, pending, pool)

    def _fill(self, wholes: list[torch.Tensor]) -> None:
        for flat, full in zip(self.flats, wholes, strict=True):
            flat.fill(full)

    def request(self, then: Sequence[tuple[Schedulable, Op]]) -> None:
        """Start a gather that `gather` will wait for. `then` is what this rank will ask for next."""
        arrival = self._resources.scheduler.request(self, Op.HOLD, then)
        assert isinstance(arrival, _Arrival)
        if self.state is State.RELEASED:
            self._arriving = arrival
        else:
            arrival.discard()

    def gather(self) -> None:
        if self.state is State.CLOSED:
            raise closed(self.name)
        if self.state is State.ELSEWHERE:
            raise UsageError(
                f"{self.infos[0].name} is on another pipeline rank. Run the model with naught.forward_backward, and "
                "read its weights inside `with naught.gathered(module):`, on every rank."
            )
        if self.state is State.RELEASED:
            arrival, self._arriving = self._arriving or self._resources.scheduler.request(self, Op.GATHER), None
            assert isinstance(arrival, _Arrival)
            arrival.pending.wait()
            for flat, full in zip(self.flats, arrival.wholes, strict=True):
                flat.full = full
            self.state = State.GATHERED
        elif self.resident:
            for flat in self.flats:
                flat.await_copy()

    @property
    def nbytes(self) -> int:
        """The memory that its whole weights take up now."""
        return sum(flat.full.untyped_storage().nbytes() for flat in self.flats if flat.full is not None)

    def release(self) -> None:
        if self._arriving is not None:
            self._arriving.discard()
            self._arriving = None
        if self.state is State.GATHERED and not self.resident:
            for flat in self.flats:
                assert flat.full is not None
                self._resources.pool.take_back(flat.full)
                flat.full = None
            self.state = State.RELEASED

    def bind(self) -> None:
        """Make the parameters plain. Binding nests, as a tied weight's modules may."""
        self._depth += 1
        if self._depth == 1:
            self.state = State.BOUND
            for info in self.infos:
                self.show(info, data=not self.resident)
            self._marks = self._mark()

    def unbind(self) -> None:
        self._depth -= 1
        if self._depth == 0 and self.state is State.BOUND:
            marks = zip(self.infos, self._marks, self._mark(), strict=True)
            written = [info.name for info, before, after in marks if before != after and not info.lent]
            self.state = State.GATHERED
            for info in self.infos:
                self.show(info, data=bool(written) or not self.resident)
            if written:
                raise UsageError(f"A forward pass wrote to the sharded parameter {written[0]}. {WRITE_FIX}")

    def _mark(self) -> list[tuple[int, int]]:
        return [(private.version(info.parameter), info.parameter.data_ptr()) for info in self.infos]

    def show(self, info: ParamInfo, data: bool = True) -> None:
        """Give a parameter the class, and with `data` the data, that the unit's state calls for."""
        if info.lent:
            return
        parameter, full = info.parameter, info.flat.full
        if data:
            parameter.__class__ = nn.Parameter
            shown = full is not None and (self.resident or self.state is State.BOUND)
            parameter.data = info.view(full) if full is not None and shown else info.flat.placeholder(info)
        parameter.__class__ = nn.Parameter if self.state is State.BOUND else Sharded

    def take_back(self, info: ParamInfo) -> None:
        """Show a parameter again after the user has held it, and may have written to it."""
        self.show(info)
        if self.state is State.BOUND:
            self._marks = self._mark()

    def borrow(self, info: ParamInfo) -> torch.Tensor:
        """A view of a gathered weight that passes gradients on to its parameter, and outlives a release."""
        parameter, full = info.parameter, info.flat.full
        assert full is not None
        with private.unguarded():
            shown, parameter.data = parameter.data, info.view(full)
            view = parameter.view_as(parameter)
            parameter.data = shown
        return view

    def close(self) -> None:
        self.state, self._arriving = State.CLOSED, None
        for flat in self.flats:
            flat.close()
        for info in self.infos:
            self.show(info)


def closed(name: str) -> UsageError:
    return UsageError(
        f"naught.close has freed the weights of {name}. Take them with naught.full_state_dict or naught.export "
        "before closing, and build a new model to go on."
    )
