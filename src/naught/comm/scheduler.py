"""Makes all ranks start the same collectives in the same order, whatever path each one takes.

Note [Rounds]
In a round every rank says what it is doing: it is working and has an itinerary, or it is waiting. From the same
messages all ranks make the same plan, and each starts the plan's operations in order. It uses those that it
needs and only serves the others. A rank that needs something outside the plan finishes the plan and asks for
a new round. In a steady loop the itineraries are right, so a whole pass costs one round to plan and one to end.
"""

from __future__ import annotations

import enum
import itertools
import struct
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from naught.comm.control import ControlPlane, name_ranks
from naught.comm.prediction import LONGEST, Predictor, merge
from naught.errors import RankError
from naught.trace import Trace

_SIGHT = 8  # operations of the plan in which to look for a gather


class Op(enum.IntEnum):
    GATHER = 0
    REDUCE = 1  # gradients as autograd made them
    REDUCE_SUMS = 2  # gradients that were added up on their rank first, in their own precision
    HOLD = 3  # a gather that a pipeline's schedule has placed, so that it is not started any earlier


class Handle(Protocol):
    def discard(self) -> None:
        """This rank took part for the others' sake, and has no use for the result."""


class Schedulable(Protocol):
    """What an operation acts on: a unit."""

    name: str
    number: int
    slight: bool  # too small for its compute to hide the next gather

    def start(self, op: Op) -> Handle | None:
        """Start this rank's part, without waiting for other ranks to do theirs."""


class _State(enum.IntEnum):
    WORKING = 0
    PAUSING = 1  # goes on as soon as no rank is working
    OFFERING = 2  # in a call that it can skip if the others turn out not to make it
    MEETING = 3  # goes on when all ranks are in the same call


class _Message(NamedTuple):
    state: _State
    call: str = ""
    flag: bool = False
    operations: Sequence[int] = ()

    def encode(self) -> bytes:
        padding = [-1] * (LONGEST - len(self.operations))
        return _FORMAT.pack(self.state, self.call.encode(), self.flag, *self.operations, *padding)

    @staticmethod
    def decode(data: bytes) -> _Message:
        state, call, flag, *operations = _FORMAT.unpack(data)
        text = call.rstrip(b"\0").decode(errors="replace")
        return _Message(_State(state), text, flag, [each for each in operations if each >= 0])


_FORMAT = struct.Struct(f"<B222s?{LONGEST}i")


@dataclass
class _Entry:
    subject: Schedulable
    op: Op
    started: bool = False
    handle: Handle | None = None

    def start(self) -> None:
        if not self.started:
            self.handle = self.subject.start(self.op)
            self.started = True


def _operation(subject: Schedulable, op: Op) -> int:
    return subject.number * len(Op) + op


class CollectiveScheduler:
    """One for all the models that the same ranks shard, so that a rank busy with one still serves the others."""

    def __init__(self, control: ControlPlane, trace: Trace, outer: CollectiveScheduler | None = None) -> None:
        """On a mesh there is one for each shard group, and `outer` is that of all ranks."""
        self.control, self._trace, self._outer = control, trace, outer
        self.rounds = 0
        self._subjects: weakref.WeakValueDictionary[int, Schedulable] = weakref.WeakValueDictionary()
        self._enrolled = 0
        self._plan: deque[_Entry] = deque()
        self._forecast = Predictor()

    def enroll(self, subject: Schedulable) -> None:
        """Number a subject. All ranks enroll the same ones in the same order."""
        subject.number = self._enrolled
        self._subjects[subject.number] = subject
        self._enrolled += 1

    def dismiss(self, subjects: Sequence[Schedulable]) -> None:
        self._forecast.forget({_operation(subject, op) for subject in subjects for op in Op})
        for subject in subjects:
            self._subjects.pop(subject.number, None)
        if self.control.failure:
            self._plan.clear()

    def request(
        self, subject: Schedulable, op: Op, then: Sequence[tuple[Schedulable, Op]] | None = None
    ) -> Handle | None:
        """Have all ranks start an operation. `then` says what will follow, where the caller knows."""
        self.control.doing = f"the {'gather' if op in (Op.GATHER, Op.HOLD) else 'reduction'} of {subject.name}"
        if then is None:
            self._forecast.note(_operation(subject, op))
        if not any(entry.subject is subject and entry.op is op for entry in self._plan):
            if then is None:
                itinerary = [each for each in self._forecast.ahead() if each // len(Op) in self._subjects]
            else:
                itinerary = [_operation(*each) for each in [(subject, op), *then[: LONGEST - 1]]]
            self._round(_Message(_State.WORKING, operations=itinerary))
        while True:
            entry = self._advance()
            if entry.subject is subject and entry.op is op:
                return entry.handle
            if entry.handle:
                entry.handle.discard()

    def drain(self, after: str) -> list[str]:
        """Serve the other ranks until none is in the middle of a pass. Return where each one is."""
        return [message.call for message in self._wait(_Message(_State.PAUSING, after))]

    def barrier(self, call: str, flag: bool = False) -> bool:
        """Serve the other ranks until all of the job are in `call`. Return whether any raised its flag."""
        flag = self.shard_group_barrier(call, flag)
        return flag if self._outer is None else self._outer.barrier(call, flag)

    def shard_group_barrier(self, call: str, flag: bool = False) -> bool:
        """Like `meet`, for a call that does not concern the other shard groups of a mesh."""
        return any(message.flag for message in self._wait(_Message(_State.MEETING, call, flag)))

    def offer(self, call: str) -> bool:
        """Like `shard_group_barrier`, but return False if other ranks are in another call."""
        return len({message.call for message in self._wait(_Message(_State.OFFERING, call))}) == 1

    def _wait(self, mine: _Message) -> list[_Message]:
        self.control.doing = mine.call
        self._forecast.end_leg()
        while True:
            messages = self._round(mine)
            least = min(message.state for message in messages)
            if least is _State.WORKING:
                continue
            agreed = least is not _State.PAUSING and len({message.call for message in messages}) == 1
            if agreed or mine.state is least is not _State.MEETING:
                return messages
            if least is _State.MEETING:
                if self._outer is not None:  # raises the same on the ranks of the other groups
                    self._outer.barrier(mine.call)
                raise self._mismatch(messages)

    def _round(self, mine: _Message) -> list[_Message]:
        while self._plan:
            if handle := self._advance().handle:
                handle.discard()
        with self._trace.span("wait", f"for the other ranks in {self.control.doing}"):
            received = self.control.all_gather_bytes(mine.encode())
        self.rounds += 1
        distinct = {data: _Message.decode(data) for data in set(received)}
        for operation in merge([each.operations for each in distinct.values() if each.state is _State.WORKING]):
            number, op = divmod(operation, len(Op))
            if (subject := self._subjects.get(number)) is None:
                error = RankError("Another rank is using a model that this rank has deleted. Keep it on every rank.")
                self.control.abort(error)
                raise error
            self._plan.append(_Entry(subject, Op(op)))
        return [distinct[data] for data in received]

    def _advance(self) -> _Entry:
        """Start the next operation and the gather after it, which goes ahead of a reduction: compute waits for it."""
        entry = self._plan[0]  # it stays if there is no memory for it, so that a rank which goes on skips nothing
        if entry.op in (Op.GATHER, Op.HOLD):
            entry.start()
        if entry.op is not Op.HOLD:
            self._prefetch()
        entry.start()
        return self._plan.popleft()

    def _prefetch(self) -> None:
        near = itertools.islice(self._plan, 1, _SIGHT)
        for ahead in (each for each in near if each.op is Op.GATHER):
            ahead.start()
            if not ahead.subject.slight:
                break

    def _mismatch(self, messages: list[_Message]) -> RankError:
        by_call: dict[str, list[int]] = {}
        for rank, message in zip(self.control.world_ranks, messages, strict=True):
            by_call.setdefault(message.call, []).append(rank)
        story = "; ".join(f"{name_ranks(ranks)} in {call}" for call, ranks in by_call.items())
        return RankError(
            f"The ranks are in different calls: {story}. Every rank must make these calls, in the same order: "
            "move the call out of any `if rank == 0`, and give all ranks the same number of steps."
        )
