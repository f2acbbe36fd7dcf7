"""A unit: the parameters that are gathered and released together."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from naught import private
from naught.comm.plan import Handle, Op, Schedulable
from naught.errors import UsageError
from naught.memory.pool import Pool
from naught.streams import Pending
from naught.zero.flat import FlatBuffer, ParamInfo
from naught.zero.forward_writes import Watch
from naught.zero.guard import Sharded


class State(enum.Enum):
    """RELEASED -gather-> GATHERED -bind-> BOUND -unbind-> GATHERED -release-> RELEASED, and from any to CLOSED."""

    RELEASED = enum.auto()  # this rank has its shard alone; never so where the weights are resident
    GATHERED = enum.auto()  # the full weights are at hand, and the parameters are guarded
    BOUND = enum.auto()  # the parameters are plain ones that show the full weights
    CLOSED = enum.auto()
    ELSEWHERE = enum.auto()  # on other pipeline ranks, until it is closed


@dataclass
class _AllGather:
    """The handle of a unit's all-gather, with the buffers that it fills."""

    buffers: list[torch.Tensor]
    pending: Pending
    pool: Pool

    def discard(self) -> None:
        self.pending.wait()
        while self.buffers:
            self.pool.take_back(self.buffers.pop())


class Unit:
    """One flat buffer as a rule; several where its parameters differ in dtype, or some are frozen."""

    def __init__(self, name: str, flats: list[FlatBuffer], is_block: bool, tiny: bool) -> None:
        self.name, self.flats, self.is_block, self.tiny = name, flats, is_block, tiny
        self.infos = [info for flat in flats for info in flat.infos]
        self._group, self._pool = flats[0].group, flats[0].stores.pool
        self.resident = self._group.policy.resident
        self.state = State.GATHERED if self.resident else State.RELEASED
        self.here = flats[0].here
        self.expert = self.infos[0].placement.expert  # then its exchanges gather it, and no hook does
        if not self.here:
            self.state = State.ELSEWHERE
        self._depth = 0
        self._in_transit = False
        self._arriving: _AllGather | None = None
        self._watches: list[Watch] = []
        self._written = False

    def start_all_gather(self) -> _AllGather:
        """Start this rank's part. The scheduler calls it, on every rank in one order."""
        buffers = [self._pool.lend(flat.layout.full.size, flat.dtype) for flat in self.flats]
        pending = self._group.transport.submit(partial(self._all_gather, list(buffers)), buffers, "gather", self.name)
        return _AllGather(buffers, pending, self._pool)

    def _all_gather(self, buffers: list[torch.Tensor]) -> None:
        for flat, full in zip(self.flats, buffers, strict=True):
            flat.all_gather_into(full)

    def read_ahead(self) -> None:
        for flat in self.flats:
            flat.read_ahead()

    def prefetch(self, then: Sequence[tuple[Schedulable, Op]]) -> None:
        """Start an all-gather that `gather` will wait for. `then` is what this rank will request next."""
        self.receive(self._group.scheduler.request(self, Op.ALL_GATHER_IN_TURN, then))

    def receive(self, handle: Handle | None) -> None:
        """Take an all-gather that has been started, for `gather` to wait for."""
        if isinstance(handle, _AllGather) and self.state is State.RELEASED:
            self._arriving = handle
        elif handle is not None:
            handle.discard()

    def gather(self) -> None:
        if self.state is State.CLOSED:
            raise closed(self.name)
        if self.state is State.ELSEWHERE:
            raise UsageError(
                f"{self.infos[0].name} is on another pipeline rank. Run the model with naught.forward_backward, and "
                "read its weights inside `with naught.gathered(module):`, on every rank."
            )
        if self.state is State.RELEASED:
            handle, self._arriving = self._arriving or self._group.scheduler.request(self, Op.ALL_GATHER), None
            assert isinstance(handle, _AllGather)
            handle.pending.wait()
            for flat, full in zip(self.flats, handle.buffers, strict=True):
                flat.full = full
            self.state = State.GATHERED
        elif self.resident:
            for flat in self.flats:
                flat.wait_all_gather()

    @property
    def nbytes(self) -> int:
        """The memory that its full weights take up now."""
        return sum(flat.full.untyped_storage().nbytes() for flat in self.flats if flat.full is not None)

    def release(self) -> None:
        if self._arriving is not None:
            self._arriving.discard()
            self._arriving = None
        if self.state is State.GATHERED and not self.resident:
            for flat in self.flats:
                assert flat.full is not None
                self._pool.take_back(flat.full)
                flat.full = None
            self.state = State.RELEASED

    def bind(self) -> None:
        """Make the parameters plain. Binding nests, as a tied weight's modules may."""
        self._depth += 1
        if self._depth == 1:
            self.state = State.BOUND
            hidden, self._in_transit = self._in_transit, False
            for info in self.infos:
                self.show(info, data=hidden or not self.resident)
            self._watches = [Watch(info) for info in self.infos if not info.lent]

    def unbind(self) -> None:
        self._depth -= 1
        if self._depth == 0 and self.state is State.BOUND:
            watches, self._watches = self._watches, []
            problems = [self._keep(watch) for watch in watches if watch.end() and not watch.info.lent]
            self.state = State.GATHERED
            copied = [watch.info for watch in watches if watch.own and not watch.info.lent]
            for info in (info for info in copied if info.written is None):
                _leave(info, private.get_data(info.parameter))
            moved = bool(problems or copied)
            for info in self.infos:
                self.show(info, data=moved or not self.resident)
            for problem in filter(None, problems):
                raise UsageError(problem)

    def _keep(self, watch: Watch) -> str | None:
        """Keep a weight that the forward pass has written, or say why not. See Note [Writes in a forward pass]."""
        info, policy = watch.info, self._group.policy
        values, wrote = private.get_data(info.parameter), f"A forward pass wrote to {info.name}"
        if (values.shape, values.device) != (info.shape, info.flat.device):
            return f"{wrote}, and gave it another shape or device. Resize a model before naught.shard."
        if self.expert:
            return f"{wrote}, which is dealt over expert ranks. Leave expert_parallel out."
        if info.split:
            return f"{wrote}, which is split over tensor ranks. Leave its layer out of tensor_plan."
        if policy.one_copy and policy.ranks > 1 and not watch.own and values.data_ptr() == watch.address:
            return f'{wrote} through a view or a function, in memory that the ranks share. Set transport="collective".'
        with torch.inference_mode(False):
            info.written = values.to(info.flat.dtype, copy=not watch.own).contiguous()
        shares = values.data_ptr() == info.written.data_ptr()
        if watch.assigned is not None and (private.has_spare_key(watch.assigned) or not shares):
            info.engine.assigned.note(info, watch.assigned)
        self._written = True
        return None

    @property
    def has_written(self) -> bool:
        """Whether a finished forward pass has written to a weight since the last barrier."""
        return self._written and self.state is not State.BOUND

    def forget_writes(self) -> None:
        if self.has_written:
            self._written = False
            for info in self.infos:
                if info.written is not None:
                    _leave(info, info.written)
                info.written = None
                self.show(info)

    def show(self, info: ParamInfo, data: bool = True) -> None:
        """Give a parameter the class, and with `data` the data, that the unit's state calls for."""
        if info.lent:
            return
        parameter, bound = info.parameter, self.state is State.BOUND
        if data:
            parameter.__class__ = nn.Parameter
            shown = info.flat.full is not None and (bound or (self.resident and not self._in_transit))
            private.set_data(parameter, info.compute_weight() if shown else info.engine.tensors.placeholder(info))
        parameter.__class__ = nn.Parameter if bound else Sharded

    def hide_in_transit(self) -> None:
        """Give resident parameters placeholders while an all-gather or an update is writing their weights.

        A read that bypasses the guard, such as `torch.tensor(weight)`, then waits too. A view that the program has
        kept from a forward pass cannot be made to wait, so then this call does.
        """
        if not (self.resident and self.state is State.GATHERED and any(flat.in_transit for flat in self.flats)):
            return
        if any(flat.is_viewed for flat in self.flats):
            self.wait_in_transit()
        else:
            self._in_transit = True
            for info in self.infos:
                self.show(info)

    def wait_in_transit(self) -> None:
        for flat in self.flats:
            flat.wait_all_gather()
        if self._in_transit:
            self._in_transit = False
            for info in self.infos:
                self.show(info)

    def take_back(self, info: ParamInfo) -> None:
        """Show a parameter again after the user has held it, and may have written to it."""
        info.version = None
        self.show(info)
        if self.state is State.BOUND and not info.lent:
            self._watches = [*(watch for watch in self._watches if watch.info is not info), Watch(info)]

    def borrow(self, info: ParamInfo) -> torch.Tensor:
        """A view of a gathered weight that passes gradients on to its parameter, and outlives a release."""
        parameter = info.parameter
        with private.unguarded():
            shown = private.get_data(parameter)
            private.set_data(parameter, info.compute_weight())
            view = parameter.view_as(parameter)
            private.set_data(parameter, shown)
        return view

    def close(self) -> None:
        self.state, self._arriving = State.CLOSED, None
        for flat in self.flats:
            flat.close()
        for info in self.infos:
            info.written = None
            self.show(info)


def _leave(info: ParamInfo, copy: torch.Tensor) -> None:
    """A parameter will no longer show this copy of its weight, of which the program may keep a view."""
    info.engine.states.residency.leave(copy.untyped_storage(), [info.place(int(copy.storage_offset()))])


def closed(name: str) -> UsageError:
    return UsageError(
        f"naught.close has freed the weights of {name}. Take them with naught.full_state_dict or naught.export "
        "before closing, and build a new model to go on."
    )
