"""Makes all ranks start the same collectives in the same order, whatever path each one takes through the model.

Note [Negotiation]
In a negotiation every rank says what it is doing: it is working, and predicts the collectives that it will need, or
it is waiting. From the same messages all ranks make the same plan, and each starts the plan's operations in order. It
uses those that it needs and only serves the others. A rank that needs something outside the plan finishes the plan
and negotiates again.

Note [Steady steps]
Once a step has repeated exactly, one negotiation plans all its passes, and two kinds of waiting are deferred:
- The drain after a pass, which lets a rank do something else although the ranks took different paths. It is made
  when the rank calls torch.distributed itself (comm/interception.py).
- The barrier of `zero_grad`. The next negotiation checks that all ranks deferred as many; if not, they are made then.
That leaves three exchanges in a step: the plan, the gradient norm and the optimizer's barrier.

Note [Requests]
A message may carry a request for a model's `Service`, such as a read of one tensor. All ranks then serve it in place of
making a plan, and negotiate again. So one rank can read alone, wherever the others are.

Note [All-to-alls]
Sequence and expert parallelism trade activations inside a unit. Each trade is an operation of the plan like any other,
so a rank that is elsewhere takes part without an input. It then runs its experts for the others. It cannot stand in for
its part of a sequence, so its partners go on serving, and repeat the operation when it asks for it too.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch

from naught import private
from naught.comm.control import ControlPlane, name_ranks
from naught.comm.messages import RankMessage, Status
from naught.comm.plan import CollectivePlan, Exchangeable, Handle, Op, PlanEntry, Schedulable
from naught.comm.prediction import END_OF_PASS, LONGEST, PassPredictor, StepPredictor, merge
from naught.errors import RankError
from naught.trace import Trace

T = TypeVar("T")
Summand = Callable[[], torch.Tensor]


class Service(Protocol):
    def serve(self, request: bytes) -> None: ...


class Agreement(NamedTuple):
    """What the ranks learn from a barrier."""

    flag: bool  # whether any rank raised it
    most: int  # the largest count that a rank of the shard group gave
    total: torch.Tensor | None  # the sum of the ranks' summands, if all gave one and none had to wait for another
    notes: frozenset[int]  # the different notes that the ranks gave


_Outcome = tuple[list[RankMessage], torch.Tensor | None]  # every rank's message, and the sum of their summands


class CollectiveScheduler:
    """One for all the models that the same ranks shard, so that a rank busy with one still serves the others."""

    def __init__(self, control: ControlPlane, trace: Trace, outer: CollectiveScheduler | None = None) -> None:
        """On a mesh there is one for each shard group, and `outer` is that of all ranks."""
        self.control, self._trace, self._outer = control, trace, outer
        self._family: list[CollectiveScheduler] = [] if outer is None else outer._family
        self._family.append(self)
        self.negotiations = 0
        self._targets: weakref.WeakValueDictionary[int, Schedulable] = weakref.WeakValueDictionary()
        self._numbers: weakref.WeakKeyDictionary[Schedulable, int] = weakref.WeakKeyDictionary()
        self._next_number, self._next_model = itertools.count(), itertools.count(1)
        self._models = 0  # that are registered
        self._services: weakref.WeakValueDictionary[int, Service] = weakref.WeakValueDictionary()
        self._served = 0  # of this rank's own requests
        self._plan = CollectivePlan()
        self._passes, self._steps = PassPredictor(), StepPredictor()
        self._steady_barrier_at = -1  # the negotiation that completed the last barrier, if all ranks were steady
        self._deferred_barriers: list[Callable[[], object]] = []
        self._deferred_drain: str | None = None
        self._passes_ended = 0  # since the last barrier

    def register(self, targets: Sequence[Schedulable]) -> int:
        """Add a model's units and gradients, the same on all ranks. Return the model's number in the job."""
        self.add_targets(targets)
        self._models += 1
        return next(self._family[0]._next_model)

    def add_targets(self, targets: Sequence[Schedulable]) -> None:
        for target, number in zip(targets, self._next_number, strict=False):
            self._targets[number], self._numbers[target] = target, number

    def unregister(self, targets: Sequence[Schedulable]) -> None:
        operations = {self._operation(target, op) for target in targets for op in Op}
        self._models -= 1
        self._passes.forget(operations)
        self._steps.forget(operations)
        for target in targets:
            del self._targets[self._numbers.pop(target)]
        if self.control.failure:
            self._plan.clear()
            self._deferred_barriers.clear()

    def request(
        self, target: Schedulable, op: Op, then: Sequence[tuple[Schedulable, Op]] | None = None
    ) -> Handle | None:
        """Have all ranks start a collective, in `PlanEntry.start`. `then` is what will follow, if that is known."""
        self._reach(target, op, then)
        return self._plan.advance().handle

    def all_to_all(
        self, target: Exchangeable, op: Op, mine: object, partners: Sequence[int] = (), optional: bool = False
    ) -> None:
        """Have all ranks call `target.all_to_all`, this one with `mine`, until that is done. See Note [All-to-alls].

        `partners` are the ranks of the shard group that must bring an input of their own. If they wait in another
        call instead, that is an error, unless this one is `optional`: it is then left undone.
        """
        self._reach(target, op, None)
        waiting = RankMessage(Status.DRAINING, self.control.doing, stuck=True)
        while True:
            while not self._plan:
                if (error := self._wait_for_partners(waiting, partners)) is not None:
                    if optional:
                        return
                    self.control.abort(error)
                    raise error
            if not self._plan.begins_with(target, op):
                self._plan.advance().discard()
            elif self._plan.advance(mine).done:
                return

    def _wait_for_partners(self, waiting: RankMessage, partners: Sequence[int]) -> RankError | None:
        """Negotiate once. Return an error if the partners will never come."""
        if (outcome := self._negotiate(waiting)) is not None and not self._plan:
            messages = outcome[0]
            others = [messages[rank] for rank in partners if rank != self.control.rank]
            idle = all(each.status is not Status.WORKING for each in messages)
            if idle and all(each.stuck or each.status > Status.DRAINING for each in others):
                return self._mismatch(messages)
        return None

    def _reach(self, target: Schedulable, op: Op, then: Sequence[tuple[Schedulable, Op]] | None) -> None:
        """Negotiate and serve until this operation is the next in the plan."""
        self._stop_serving(but=self)
        self.control.doing = f"the {op.noun} of {target.name}"
        operation = self._operation(target, op)
        self._steps.record(operation, torch.is_grad_enabled())
        if then is None:
            self._passes.record(operation)
        if not self._plan.has(target, op):
            if then is None:
                predicted = self._steps.predict() or self._predict_pass(op)
            else:
                predicted = [operation, *(self._operation(*each) for each in then[: LONGEST - 1])]
            while self._negotiate(self._working(predicted)) is None:
                continue
        while not self._plan.begins_with(target, op):
            self._plan.advance().discard()

    def add_service(self, model: int, service: Service) -> None:
        self._family[0]._services[model] = service

    def ask(self, model: int, request: bytes, call: str, job: bool) -> None:
        """Have all ranks serve a request. See Note [Requests].

        The shard group does so at its next negotiation. With `job`, all ranks do once none is in the middle of a pass.
        """
        mine = RankMessage(Status.OPTIONAL_BARRIER if job else Status.WORKING, call, job, model, request=request)
        self._stop_serving(but=self)
        if job:
            self._passes.end()
            self._steps.end(call)
            self._passes_ended, self._deferred_drain = 0, None
        else:
            self._steps.record_user_collective()
        self.control.doing, served = call, self._served
        while self._served == served:
            self._negotiate(mine)

    def _serve(self, messages: Collection[RankMessage], mine: RankMessage) -> bool:
        """Serve the requests whose time has come, and return whether there were any."""
        at_rest = all(each.status >= Status.OPTIONAL_BARRIER for each in messages)
        due = {
            (each.number, each.request, each.flag) for each in messages if each.request and (at_rest or not each.flag)
        }
        for model, request, job in sorted(due):
            doing = self.control.doing
            if job and self._outer is not None:
                self._outer.ask(model, request, doing, job)
            else:
                self._find(self._family[0]._services, model).serve(request)
            self.control.doing = doing
        self._served += (mine.number, mine.request, mine.flag) in due
        return bool(due)

    def _find(self, known: Mapping[int, T], number: int) -> T:
        if (found := known.get(number)) is None:
            error = RankError("Another rank is using a model that this rank has deleted. Keep it on every rank.")
            self.control.abort(error)
            raise error
        return found

    def end_pass(self, after: str) -> None:
        """Drain, or defer that if the plan covers more than this pass. See Note [Steady steps]."""
        self._stop_serving(but=self)
        self._passes.end()
        self._steps.record(END_OF_PASS, torch.is_grad_enabled())
        self._passes_ended += 1
        if self._plan.has(None):
            while (entry := self._plan.advance()).target is not None:
                entry.discard()
            self._deferred_drain = after
        else:
            self._wait(RankMessage(Status.DRAINING, after, flag=True, number=self._passes_ended))

    def drain(self, call: str, count: int = 0) -> int:
        """Serve the other ranks until none is in the middle of a pass. Return the largest `count` given in `call`."""
        messages, _ = self._end_step(RankMessage(Status.DRAINING, call, number=count))
        return max(message.number for message in messages if message.call == call)

    def barrier(
        self, call: str, flag: bool = False, count: int = 0, summand: Summand | None = None, note: int = 0
    ) -> Agreement:
        """Serve the other ranks until all of the job are in `call`. `summand` is called once the plan is finished."""
        if self._outer is None:
            return self.shard_group_barrier(call, flag, count, summand, note)
        inner = self.shard_group_barrier(call, flag, count)
        return self._outer.barrier(call, inner.flag, summand=summand, note=note)._replace(most=inner.most)

    def shard_group_barrier(
        self, call: str, flag: bool = False, count: int = 0, summand: Summand | None = None, note: int = 0
    ) -> Agreement:
        """Like `barrier`, for a call that does not concern the other shard groups of a mesh."""
        messages, total = self._end_step(RankMessage(Status.BARRIER, call, flag, count, note=note), summand)
        self._steady_barrier_at = self.negotiations if all(each.steady for each in messages) else -1
        notes = frozenset(each.note for each in messages)
        return Agreement(any(each.flag for each in messages), max(each.number for each in messages), total, notes)

    def optional_barrier(self, call: str) -> bool:
        """Like `shard_group_barrier`, but return False if other ranks are in another call."""
        messages, _ = self._end_step(RankMessage(Status.OPTIONAL_BARRIER, call))
        return len({message.call for message in messages}) == 1

    def defer_barrier(self, call: str, barrier: Callable[[], object]) -> bool:
        """Pass a barrier without waiting, if it directly follows another in a steady loop. Return whether it did.

        `barrier` makes it after all, should it turn out that some rank did something else first.
        """
        if deferring := self._steady_barrier_at == self.negotiations:
            self._deferred_barriers.append(barrier)
            self._steps.end(call)
        return deferring

    def confirm_barriers(self) -> None:
        """Make sure now that all ranks have passed the deferred barriers. The same exchange plans the step."""
        if self._deferred_barriers:
            self._stop_serving(but=self)
            self._negotiate(self._working(self._steps.predict())._replace(flag=True))

    def before_user_collective(self, call: str, ranks: Collection[int], timeout: float) -> None:
        """Serve the others until this rank may block in a collective of `ranks`. See Note [Users' collectives]."""
        serving = [each for each in self._family if each._models and each.control.size > 1]
        if not serving or self.control.failure:
            return
        for scheduler in reversed(self._family):  # a shard group before the whole job, as in `barrier`
            if (scheduler in serving or scheduler._outer is None) and all(
                r in ranks for r in scheduler.control.world_ranks
            ):
                with scheduler.control.waiting_at_least(timeout):
                    scheduler.shard_group_barrier(call)
        self._stop_serving()

    def before_exit(self) -> None:
        """Serve the others until they end too, or wait in a call that this rank will never make."""
        for scheduler in self._family:
            if scheduler._models and scheduler.control.size > 1 and not self.control.failure:
                scheduler.optional_barrier("the end of the program")

    def _stop_serving(self, but: CollectiveScheduler | None = None) -> None:
        """Do the waiting that was deferred. To one scheduler, the collectives of another mesh's are like the user's."""
        for scheduler in self._family:
            if scheduler is not but:
                scheduler._steps.record_user_collective()
                scheduler._catch_up()

    def _catch_up(self) -> None:
        if self.control.failure:
            return
        if self._deferred_drain is not None:
            # A rank that has left the plan drains after each pass, with its flag raised, and may be passes behind.
            mine, behind = RankMessage(Status.DRAINING, self._deferred_drain), True
            while behind:
                messages, _ = self._wait(mine)
                draining = (each for each in messages if each.status is Status.DRAINING and each.flag)
                behind = any(each.number < self._passes_ended for each in draining)
        elif self._deferred_barriers:
            self._negotiate(RankMessage(Status.DRAINING, "a collective outside naught"))

    def _operation(self, target: Schedulable, op: Op) -> int:
        return self._numbers[target] * len(Op) + op

    def _predict_pass(self, op: Op) -> list[int]:
        """A loop that calls a model's trunk has forward and backward as one pass. An evaluation has only the first."""
        predicted = self._passes.predict()
        if op.in_forward and not torch.is_grad_enabled() and private.backward_id() is None:
            return list(itertools.takewhile(lambda each: Op(each % len(Op)).in_forward, predicted))
        return predicted

    def _working(self, predicted: Sequence[int]) -> RankMessage:
        alive = [each for each in predicted if each == END_OF_PASS or each // len(Op) in self._targets]
        return RankMessage(Status.WORKING, operations=alive)

    def _end_step(self, mine: RankMessage, summand: Summand | None = None) -> _Outcome:
        self._stop_serving(but=self)
        self._passes.end()
        self._steps.end(mine.call)
        self._passes_ended = 0
        return self._wait(mine, summand)

    def _wait(self, mine: RankMessage, summand: Summand | None = None) -> _Outcome:
        self.control.doing, self._deferred_drain = mine.call, None
        while True:
            outcome = self._negotiate(mine, summand)
            summand = None  # what it sums may change while this rank serves the others
            if outcome is None:
                continue
            messages, total = outcome
            least = min(message.status for message in messages)
            if least is Status.WORKING:
                continue
            agreed = least is not Status.DRAINING and len({message.call for message in messages}) == 1
            if agreed or mine.status is least is not Status.BARRIER:
                return messages, total
            if least is Status.BARRIER:
                if self._outer is not None:  # raises the same on the ranks of the other groups
                    self._outer.barrier(mine.call)
                raise self._mismatch(messages)

    def _negotiate(self, mine: RankMessage, summand: Summand | None = None) -> _Outcome | None:
        """Finish the plan, exchange messages, and make the next plan. See Note [Negotiation].

        If the ranks have not deferred the same barriers, each makes its own now instead, and nothing is returned.
        Nor is anything after requests have been served.
        """
        while self._plan:
            self._plan.advance().discard()
        barriers, self._deferred_barriers, doing = self._deferred_barriers, [], self.control.doing
        message = mine._replace(deferred=len(barriers), steady=self._steps.steady).encode()
        with self._trace.span("wait", f"for the other ranks in {doing}"):
            received, total = self.control.exchange(message, summand and summand())
        self.negotiations += 1
        distinct = {data: RankMessage.decode(data) for data in set(received)}
        if len({each.deferred for each in distinct.values()}) > 1:
            for barrier in barriers:
                barrier()
            self.control.doing = doing
            return None
        if any(each.request for each in distinct.values()) and self._serve(distinct.values(), mine):
            return None
        # A working rank that raises its flag needs nothing yet. Its guess counts only if every rank begins alike.
        alike = len({tuple(each.operations[:1]) for each in distinct.values()}) == 1
        self._make_plan([each.operations for each in distinct.values() if each.operations and (alike or not each.flag)])
        return [distinct[data] for data in received], total

    def _make_plan(self, predictions: Sequence[Sequence[int]]) -> None:
        for operation in merge(predictions):
            number, op = divmod(operation, len(Op))
            target = None if operation == END_OF_PASS else self._find(self._targets, number)
            self._plan.append(PlanEntry(target, Op(op)))

    def _mismatch(self, messages: list[RankMessage]) -> RankError:
        by_call: dict[str, list[int]] = {}
        for rank, message in zip(self.control.world_ranks, messages, strict=True):
            by_call.setdefault(message.call, []).append(rank)
        story = "; ".join(f"{name_ranks(ranks)} in {call}" for call, ranks in by_call.items())
        return RankError(
            f"The ranks are in different calls: {story}. Every rank must make these calls, in the same order: "
            "move the call out of any `if rank == 0`, and give all ranks the same number of steps."
        )
