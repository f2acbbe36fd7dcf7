"""The collectives of a sequence group, as differentiable operations of the scheduler. See Note [All-to-alls].

Note [Gradients of parts]
Every rank of the group runs backward from the whole loss, and each collective has its true derivative, as in
Note [Partial gradients]. So the gradient of a rank's part is too large by the number of ranks, and that of a whole
tensor is the mean of the ranks' values. ZeRO divides by all the ranks of the shard group, which corrects both.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from naught import private
from naught.comm.control import name_ranks
from naught.comm.plan import Handle, Op
from naught.errors import UsageError
from naught.zero.communicators import Communicators


class Route(NamedTuple):
    """How many rows of a tensor go to each rank, and how many come from it."""

    sent: Sequence[int]
    received: Sequence[int]


@dataclass(eq=False)
class _Request:
    """This rank's input to one all-to-all, and then its outcome."""

    what: str  # must be the same on all ranks
    tensors: Sequence[Tensor] = ()
    routes: Sequence[Route] = ()
    note: bytes = b""  # the first rank's replaces the others'
    optional: bool = False  # whether this rank can go on alone
    others: list[str] = field(default_factory=list)  # every rank's `what`, once they have met


class SequenceGroup:
    """The one target of a model's sequence all-to-alls in the scheduler."""

    name = "a sequence group"

    def __init__(self, comms: Communicators) -> None:
        self._comms, self._transport = comms, comms.sequence
        self.size, self.device = comms.groups.mesh.sequence, comms.device
        self.rank = comms.groups.position.data % self.size
        self._control = comms.groups.levels(self.size)[0].control if self.size > 1 else None

    def start_all_gather(self) -> None:
        """It computes with no weights."""

    def read_ahead(self) -> None:
        """It reads no shards."""

    def all_to_all(self, backward: bool, mine: _Request | None, weights: Handle | None) -> bool:
        assert self._control is not None and self._transport is not None
        self._control.doing = self._comms.groups.control.doing
        header = b"" if mine is None else json.dumps([mine.what, mine.optional]).encode() + b"\n" + mine.note
        answers = self._control.all_gather_bytes(header)
        if mine is None or not all(answers):
            return False
        whats, optional = zip(*(json.loads(answer.partition(b"\n")[0]) for answer in answers), strict=True)
        if len(set(whats)) > 1 and any(optional) and not mine.optional:
            return False  # a partner makes a pass of its own, and comes here later
        mine.others, mine.note = list(whats), answers[0].partition(b"\n")[2]
        if len(set(whats)) == 1:
            pairs = zip(mine.tensors, mine.routes, strict=True)
            mine.tensors = [self._transport.all_to_all_rows(tensor, *route) for tensor, route in pairs]
        return True

    def _run(self, request: _Request) -> bool:
        """Return whether all ranks made the same request. If not, that is an error unless it is optional."""
        assert self._control is not None
        first = self._comms.groups.position.data - self.rank
        op = Op.ALL_TO_ALL if private.backward_id() is None else Op.ALL_TO_ALL_BACKWARD
        self._comms.shard.scheduler.all_to_all(self, op, request, range(first, first + self.size), request.optional)
        if len(set(request.others)) > 1 and not request.optional:
            ranks = self._control.world_ranks
            story = "; ".join(f"rank {rank} is at {what}" for rank, what in zip(ranks, request.others, strict=True))
            raise UsageError(
                f"The {name_ranks(ranks)} share their sequences, so they must make the same calls on the same data, "
                f"but {story}. Choose each rank's data by naught.data_rank(model) and naught.data_size(model), not by "
                "its rank in the job, and read the model's per-token outputs on all ranks."
            )
        return len(set(request.others)) == 1

    def agree(self, what: str, note: bytes, optional: bool) -> bytes | None:
        """Return the first rank's `note` once all ranks are at `what`, or None if this one goes on alone."""
        request = _Request(what, note=note, optional=optional)
        return request.note if self._run(request) else None

    def send(self, what: str, tensors: Sequence[Tensor], routes: Sequence[Route]) -> Sequence[Tensor]:
        """An all-to-all of each tensor's rows, which autograd does not record."""
        self._run(request := _Request(what, tensors, routes))
        return request.tensors

    def exchange(self, what: str, tensors: Sequence[Tensor], routes: Sequence[Route]) -> Sequence[Tensor]:
        """An all-to-all of each tensor's rows, whose backward sends their gradients the other way."""
        return tensors if self.size == 1 else _AllToAll.apply(self, what, routes, *tensors)

    def all_gather(self, what: str, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """All ranks' rows, by rank."""
        if self.size == 1:
            return rows
        copies = rows.expand(self.size, *rows.shape).flatten(0, 1)
        return self.exchange(what, [copies], [Route([len(rows)] * self.size, counts)])[0]

    def reduce_scatter(self, what: str, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """The sum of the ranks' values for this rank's rows: the derivative of `all_gather`."""
        (arrived,) = self.exchange(what, [rows], [Route(counts, [counts[self.rank]] * self.size)])
        return arrived.unflatten(0, (self.size, counts[self.rank])).sum(0)

    def sum(self, what: str, values: Tensor) -> Tensor:
        return self.all_gather(what, values[None], [1] * self.size).sum(0)

    def mean(self, gradient: Tensor) -> Tensor:
        """The mean over the ranks of a whole input's gradient, which is the true one."""
        what = f"the gradient of an input of shape {tuple(gradient.shape)}"
        counts = [len(each) for each in gradient.flatten().tensor_split(self.size)]
        mine = self.reduce_scatter(what, gradient.flatten(), counts) / self.size
        return self.all_gather(what, mine, counts).view(gradient.shape)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: SequenceGroup, what: str, routes: Sequence[Route], *tensors: Tensor) -> Any:
        ctx.group, ctx.what, ctx.routes = group, what, routes
        arrived = tuple(group.send(what, tensors, routes))
        ctx.mark_non_differentiable(
            *(each for each, needed in zip(arrived, ctx.needs_input_grad[3:], strict=True) if not needed)
        )
        return arrived

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        needed = [index for index, each in enumerate(ctx.needs_input_grad[3:]) if each]
        routes = [Route(ctx.routes[index].received, ctx.routes[index].sent) for index in needed]
        arrived = ctx.group.exchange(f"the gradient of {ctx.what}", [gradients[index] for index in needed], routes)
        by_index = dict(zip(needed, arrived, strict=True))
        return None, None, None, *map(by_index.get, range(len(gradients)))
