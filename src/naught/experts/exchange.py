"""The all-to-alls that take tokens to a set of experts and back, in forward and in backward.

Note [Serving experts]
An exchange is an operation of the scheduler, so every rank of the expert group takes part, with tokens of its own or
without. The ranks first tell each other on the control plane how many tokens they have for each expert.

In the usual case all ranks make the same call. Each then keeps the autograd graph of its experts for as long as
autograd keeps what its own call has saved, so checkpointing and `retain_graph` need no special care, and backward sends
only gradients. In any other case a rank cannot know when the others will run backward, if ever, so it keeps nothing:
they send their tokens again with the gradients, and the experts run a second time.
"""

from __future__ import annotations

import itertools
import json
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from naught.comm.plan import Handle, Op
from naught.experts.local import CallState, ExpertGraph, LocalExperts, dtype_name
from naught.experts.plan import ExpertSet
from naught.zero.states import ModelStates


class Header(NamedTuple):
    """What a rank with tokens tells its expert group."""

    state: CallState
    counts: list[int]  # of its rows for each expert
    recording: bool = False  # in forward: whether a backward pass may follow
    counted: bool = False  # in forward: False for a recomputation or a probe
    graph: int | None = None  # in backward: the number of the forward exchange, if this rank still has its graph
    wanted: Sequence[bool] = ()  # in backward: the parameters that are to get gradients
    scale: float = 1.0  # in backward: of the loss


@dataclass
class Dispatch:
    """One call's tokens. Row i of what is sent is token `order[i] // choices`, so the rows go by expert."""

    header: Header
    hidden: Tensor
    order: Tensor
    choices: int
    gradient: Tensor | None = None  # of the result, by row
    result: Tensor | None = None  # by row: the experts' outputs, or in backward the gradients of their inputs

    def rows(self) -> Tensor:
        return self.hidden.index_select(0, self.order // self.choices)


class _Batch(NamedTuple):
    """The calls of one exchange that can run together, and the rows that they make this rank send and receive."""

    headers: list[Header | None]  # by rank
    first: Header
    mine: Dispatch | None
    sent: list[int]
    received: list[int]
    counts: list[list[int]]  # by sender, for each of this rank's experts


class Exchange:
    """See Note [Serving experts]. `load` counts the tokens that the expert group has sent to each expert."""

    def __init__(self, experts: ExpertSet, states: ModelStates) -> None:
        self.name, self.experts, self.local = experts.name, experts, LocalExperts(experts, states)
        self.load = [0] * experts.count
        assert states.comms.experts is not None
        self._comms, self._transport = states.comms, states.comms.experts
        self._control = states.comms.groups.levels(self._transport.size)[0].control
        self._numbers = itertools.count()
        # By the memory of a call's `order`, which autograd saves.
        self._graphs: weakref.WeakKeyDictionary[Any, tuple[int, ExpertGraph | None]] = weakref.WeakKeyDictionary()
        self._outputs: dict[str, tuple[list[int], str]] = {}  # the shape and dtype of a row, by those of the input

    def forward(self, mine: Dispatch) -> Tensor:
        self._comms.shard.scheduler.all_to_all(self, Op.ALL_TO_ALL, mine)
        assert mine.result is not None
        return mine.result

    def backward(self, mine: Dispatch) -> Tensor:
        number, _ = self._graphs.get(mine.order.untyped_storage(), (None, None))
        mine.header = mine.header._replace(graph=number)
        self._comms.shard.scheduler.all_to_all(self, Op.ALL_TO_ALL_BACKWARD, mine)
        assert mine.result is not None
        return mine.result

    def start_all_gather(self) -> Handle | None:
        return None if self.local.unit.resident else self.local.unit.start_all_gather()

    def read_ahead(self) -> None:
        self.local.unit.read_ahead()

    def all_to_all(self, backward: bool, mine: Dispatch | None, weights: Handle | None) -> bool:
        try:
            told = self._control.all_gather_object(mine and mine.header)
            headers = [each and Header(CallState(*each[0]), *each[1:]) for each in told]
            keys = [each and json.dumps([each.state, each.wanted, each.scale]) for each in headers]
            with self.local.bound(weights), torch.no_grad():
                for key in dict.fromkeys(filter(None, keys)):
                    batch = self._batch([h if k == key else None for h, k in zip(headers, keys, strict=True)], mine)
                    with self.local.as_called(batch.first.state):
                        self._backward(batch) if backward else self._forward(batch)
        except Exception as error:  # the others are waiting for their tokens
            self._control.abort(error)
            raise
        return True

    def _batch(self, headers: list[Header | None], mine: Dispatch | None) -> _Batch:
        rank, (start, stop) = self._transport.rank, self.local.own
        counts = [[0] * self.experts.count if each is None else each.counts for each in headers]
        sent = [sum(counts[rank][each.start : each.stop]) for each in self.experts.ranges]
        here = [each[start:stop] for each in counts]
        first = next(filter(None, headers))
        return _Batch(headers, first, mine if headers[rank] else None, sent, list(map(sum, here)), here)

    def _is_called(self, batch: _Batch) -> bool:
        """An expert of a list that the model has not called gets no gradient, not even zeros."""
        return self.experts.module is not None or self.local.own.start == batch.first.state.member

    def _run(self, batch: _Batch, recording: bool) -> tuple[Tensor | None, ExpertGraph | None]:
        state = batch.first.state
        rows = self._empty(0, state.row, state.dtype) if batch.mine is None else batch.mine.rows()
        arrived = self._transport.all_to_all_rows(rows, batch.sent, batch.received)
        del rows
        return self.local.run(arrived, batch.counts, state, recording) if self._is_called(batch) else (None, None)

    def _forward(self, batch: _Batch) -> None:
        number, mine = next(self._numbers), batch.mine
        together = all(each and each.recording for each in batch.headers)
        output, graph = self._run(batch, recording=together)
        form = self._form_of_output(batch.first.state, output)
        result = self._transport.all_to_all_rows(
            self._empty(0, *form) if output is None else output, batch.received, batch.sent
        )
        for header in (each for each in batch.headers if each and each.counted):
            self.load = [sum(pair) for pair in zip(self.load, header.counts, strict=True)]
        if mine is not None:
            mine.result = result
            if together:
                self._graphs[mine.order.untyped_storage()] = number, graph

    def _backward(self, batch: _Batch) -> None:
        first, mine, state = batch.first, batch.mine, batch.first.state
        if mine is not None and first.graph is not None and all(h and h.graph == first.graph for h in batch.headers):
            _, graph = self._graphs[mine.order.untyped_storage()]
        else:
            _, graph = self._run(batch, recording=True)
        own = self._empty(0, *self._form_of_output(state, None)) if mine is None else mine.gradient
        assert own is not None
        gradient = self._transport.all_to_all_rows(own, batch.sent, batch.received)
        of_rows = None if graph is None else self.local.backward(graph, gradient, first.wanted, first.scale)
        self.local.end_backward(first.wanted, own=mine is not None)
        if of_rows is None:
            of_rows = self._empty(len(gradient), state.row, state.dtype).zero_()
        result = self._transport.all_to_all_rows(of_rows, batch.received, batch.sent)
        if mine is not None:
            mine.result = result

    def _form_of_output(self, state: CallState, output: Tensor | None) -> tuple[list[int], str]:
        """A rank whose experts did not run learns it from one whose did, the first time."""
        key = json.dumps([state.row, state.dtype, state.autocast, state.member])
        if key not in self._outputs:
            own = None if output is None else (output.shape[1:], dtype_name(output.dtype))
            if not (known := list(filter(None, self._control.all_gather_object(own)))):
                return state.row, state.dtype  # no rank has a token
            self._outputs[key] = known[0]
        return self._outputs[key]

    def _empty(self, rows: int, row: Sequence[int], dtype: str) -> Tensor:
        return torch.empty(rows, *row, dtype=getattr(torch, dtype), device=self._comms.device)
