"""Decides when a read of a gradient needs the other ranks, and warns of a read whose answer turns out wrong.

Note [Reads of gradients]
A rank cannot know how many micro-batches the others have, so a read waits until they are at rest. If they all read,
that is one process's answer. If one reads alone, the others have gone on to their next collective call, and only what
the reader does next tells whether their later passes belonged in the answer:

    the reader has run passes   it sees all of the others'     wrong if it runs another one before the step
    the reader has run none     it sees no gradient            wrong if it runs none before the step

A lone look before the first pass would make the ranks take turns, so each line of the program waits for that once.
"""

from __future__ import annotations

import enum
import warnings
from collections.abc import Hashable, Mapping

from naught.errors import NaughtWarning
from naught.zero.flat import ParamInfo

_LATER = (
    "This rank read a gradient alone in the middle of an accumulation, so the value included later micro-batches of "
    "other ranks. Training is not affected. Read it on all ranks, or after the step's last backward pass."
)
_EARLIER = (
    "This rank read `.grad` without the other ranks, which have run more backward passes, so it did not see their "
    "gradients. Call `naught.clip_grad_norm_(model, math.inf)` on all ranks before the read."
)


def warn_of_later_passes() -> None:
    warnings.warn(_LATER, NaughtWarning, stacklevel=1)


class _Assumed(enum.Enum):
    """What an answer that this rank has given still depends on."""

    OTHERS_DONE = enum.auto()  # the others have run no pass since all ranks last agreed on the gradients
    OWN_PASS_FOLLOWS = enum.auto()  # the read came before the step's passes, and this rank is not just idle
    OWN_PASSES_DONE = enum.auto()  # this rank runs no further pass in this step


class GradReads:
    """This rank's reads of one model's gradients. `GradSync` tells it what happens to them."""

    def __init__(self) -> None:
        # Whether each has a `.grad`, of those that were cleared for a step in which this rank has run no pass yet.
        self.cleared: dict[ParamInfo, bool] = {}
        self.looked = False  # at a `.grad`, since this rank's last pass
        self.arrivals = 0  # finalizations that have brought new gradients
        self.stepped = False  # whether the gradients are those of a finished step
        self._assumed: set[_Assumed] = set()
        self._lone_lines: set[Hashable] = set()
        self._loop: tuple[Hashable, set[ParamInfo]] = None, set()  # the line that has asked last, and what it has seen

    def _forget(self) -> set[_Assumed]:
        assumed, self._assumed, self._loop, self.looked = self._assumed, set(), (None, set()), False
        return assumed

    # What happens to the gradients

    def pass_begins(self) -> None:
        self.cleared, self.stepped = {}, False
        if _Assumed.OWN_PASSES_DONE in self._forget():
            warn_of_later_passes()

    def add(self, info: ParamInfo) -> None:
        """This rank has a gradient. One from before `shard` comes without a pass."""
        self.cleared.pop(info, None)

    def clear(self, used: Mapping[ParamInfo, bool]) -> None:
        self.cleared.update(used)
        self._forget()

    def arrived(self) -> None:
        self.cleared, self.stepped = {}, False
        self.arrivals += 1

    def before_write(self, news: bool) -> None:
        """`news` says that the write's barrier has brought gradients of which this rank had seen no sign."""
        if news and _Assumed.OTHERS_DONE in self._forget():
            warnings.warn(_EARLIER, NaughtWarning, stacklevel=1)
        self._assumed.discard(_Assumed.OTHERS_DONE)

    def step_ends(self, only_others_ran: bool) -> None:
        self.cleared, self.stepped = {}, True
        if _Assumed.OWN_PASS_FOLLOWS in self._forget() and only_others_ran:
            warnings.warn(_EARLIER, NaughtWarning, stacklevel=1)

    # The reads

    def look(self) -> None:
        self.looked = True

    def answer_alone(self, info: ParamInfo) -> None:
        self._assumed.add(_Assumed.OTHERS_DONE)
        if self.stepped or info in self.cleared:
            self._assumed.add(_Assumed.OWN_PASS_FOLLOWS)

    def saw_later_passes(self) -> None:
        """A lone read has included passes that the others have run beyond this rank's."""
        self._assumed.add(_Assumed.OWN_PASSES_DONE)

    def must_ask(self, line: Hashable, info: ParamInfo) -> bool:
        """Whether a look at a cleared `.grad` needs the others. One answer serves a loop over the parameters."""
        if line in self._lone_lines:
            self.answer_alone(info)
            return False
        asks = self._loop[0] != line or info in self._loop[1]
        if asks:
            self._loop = line, set()
        self._loop[1].add(info)
        return asks

    def looked_alone(self, line: Hashable, cleared: dict[ParamInfo, bool]) -> None:
        """The others have made gradients and not read them, so this rank goes on seeing those that were `cleared`."""
        self.cleared = cleared
        self._lone_lines.add(line)
        self._assumed.add(_Assumed.OWN_PASS_FOLLOWS)
