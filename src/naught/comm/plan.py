"""The collectives that the ranks have agreed on, which each rank starts in order. See Note [Negotiation]."""

from __future__ import annotations

import enum
import itertools
from collections import deque
from dataclasses import dataclass
from typing import Any, Protocol, cast

_LOOKAHEAD = 8  # operations of the plan in which to look for an all-gather to prefetch
_READ_AHEAD = 3  # operations that have not started, and may already read what they need from a disk


class Op(enum.IntEnum):
    ALL_GATHER = 0
    ALL_GATHER_IN_TURN = 1  # placed by a pipeline's schedule, so never prefetched
    REDUCE_SCATTER = 2  # gradients as autograd made them
    REDUCE_SCATTER_ACCUMULATED = 3  # gradients that were added up on their rank first, in their own precision
    ALL_TO_ALL = 4  # activations, inside a unit
    ALL_TO_ALL_BACKWARD = 5  # their gradients

    @property
    def gathers(self) -> bool:
        return self <= Op.ALL_GATHER_IN_TURN

    @property
    def exchanges(self) -> bool:
        return self >= Op.ALL_TO_ALL

    @property
    def in_forward(self) -> bool:
        """Whether a pass without gradients may need it."""
        return self.gathers or self is Op.ALL_TO_ALL

    @property
    def noun(self) -> str:
        return "gather" if self.gathers else "all-to-all" if self.exchanges else "reduction"


class Handle(Protocol):
    def discard(self) -> None:
        """This rank took part for the others' sake, and has no use for the result."""


class Gatherable(Protocol):
    """A `Unit`. Like a `Reducible`, it starts this rank's part of a collective without waiting for the other ranks."""

    name: str
    tiny: bool  # too small for its compute to hide the next all-gather

    def start_all_gather(self) -> Handle: ...

    def read_ahead(self) -> None: ...


class Reducible(Protocol):
    """A `GradBuffer`."""

    name: str

    def start_reduce_scatter(self, accumulated: bool) -> None: ...

    def read_ahead(self) -> None: ...


class Exchangeable(Protocol):
    """The activations that ranks trade inside a unit. See Note [All-to-alls]."""

    name: str

    def start_all_gather(self) -> Handle | None:
        """Start to gather the weights that the exchange computes with, if it needs any."""

    def all_to_all(self, backward: bool, mine: Any, weights: Handle | None) -> bool:
        """Do this rank's part, for its own input `mine` or, with None, for the others'. Return whether it is done."""

    def read_ahead(self) -> None: ...


Schedulable = Gatherable | Reducible | Exchangeable


@dataclass
class PlanEntry:
    """An operation of the plan. Without a target it marks the end of a pass."""

    target: Schedulable | None
    op: Op
    started: bool = False
    handle: Handle | None = None
    done: bool = True  # False after an all-to-all that a rank which it needs was not ready for

    def start(self) -> None:
        if self.started or self.target is None:
            return
        if self.op.gathers or self.op.exchanges:
            self.handle = cast(Gatherable | Exchangeable, self.target).start_all_gather()
        else:
            cast(Reducible, self.target).start_reduce_scatter(self.op is Op.REDUCE_SCATTER_ACCUMULATED)
        self.started = True

    def discard(self) -> None:
        if self.handle is not None:
            self.handle.discard()


class CollectivePlan(deque[PlanEntry]):
    def has(self, target: Schedulable | None, op: Op | None = None) -> bool:
        return any(entry.target is target and op in (None, entry.op) for entry in self)

    def begins_with(self, target: Schedulable, op: Op) -> bool:
        return self[0].target is target and self[0].op is op

    def advance(self, mine: Any = None) -> PlanEntry:
        """Start the next operation and prefetch. The prefetch goes ahead of a reduction, since compute waits for it.

        `mine` is this rank's input to an all-to-all.
        """
        entry = self[0]  # it stays if there is no memory for it, so that a rank which goes on skips nothing
        if entry.op.gathers or entry.op.exchanges:
            entry.start()
        if entry.op is not Op.ALL_GATHER_IN_TURN and entry.target is not None:
            self._prefetch()
        entry.start()
        self._read_ahead()
        self.popleft()
        if entry.op.exchanges and entry.target is not None:
            weights, entry.handle = entry.handle, None
            entry.done = cast(Exchangeable, entry.target).all_to_all(entry.op is Op.ALL_TO_ALL_BACKWARD, mine, weights)
        return entry

    def _prefetch(self) -> None:
        """Start the next all-gather of this pass."""
        near = itertools.takewhile(lambda each: each.target is not None, itertools.islice(self, 1, _LOOKAHEAD))
        for entry in (each for each in near if each.op is Op.ALL_GATHER or each.op.exchanges):
            entry.start()
            if entry.handle is not None and (entry.op.exchanges or not cast(Gatherable, entry.target).tiny):
                return

    def _read_ahead(self) -> None:
        """Announce the coming reads of offloaded shards. That takes no device memory, so it may cross passes."""
        coming = (each.target for each in self if each.target is not None and not each.started)
        for target in itertools.islice(coming, _READ_AHEAD):
            target.read_ahead()
