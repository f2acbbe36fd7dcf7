"""What a rank expects to need next, and how the ranks' expectations become one plan. No effects.

An operation is a number that means the same on every rank. A leg is the operations between two points
at which the ranks wait for each other: one forward pass, say.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

LONGEST = 200  # operations in one itinerary
_LONGEST_LEG = 100_000


def merge(itineraries: Sequence[Sequence[int]]) -> list[int]:
    """The plan: as far as all itineraries agree, or else the one operation that each rank needs now."""
    firsts = sorted({itinerary[0] for itinerary in itineraries})
    if len(firsts) != 1:
        return firsts
    plan = []
    for operations in zip(*itineraries, strict=False):
        if len(set(operations)) > 1:
            break
        plan.append(operations[0])
    return plan


class Predictor:
    """Expects each leg to go as the last leg that began the same way, if possible after the same kind of leg.

    With a tied head and a loss outside the model, forward and backward both begin by gathering the embedding.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], list[int]] = {}
        self._leg: list[int] = []
        self._before: tuple[int, ...] = ()  # how the last leg began

    def note(self, operation: int) -> None:
        if len(self._leg) >= _LONGEST_LEG:
            self.end_leg()
        self._leg.append(operation)

    def end_leg(self) -> None:
        if leg := self._leg:
            self._known[leg[0],] = self._known[(*self._before, leg[0])] = leg
            self._leg, self._before = [], tuple(leg[:2])

    def ahead(self) -> list[int]:
        """The operation noted last, and those that are likely to follow it."""
        leg = self._leg
        known = self._known.get((*self._before, leg[0])) or self._known.get((leg[0],), [])
        if known[: len(leg)] == leg:
            return known[len(leg) - 1 :][:LONGEST]
        # All that is planned is sent, so a leg that has strayed twice in a row is not guessed at again.
        strayed = len(leg) > 2 and set(itertools.pairwise(leg[-3:])).isdisjoint(itertools.pairwise(known))
        if leg[-1] in known and not strayed:
            return known[known.index(leg[-1]) :][:LONGEST]
        return leg[-1:]

    def forget(self, operations: set[int]) -> None:
        self._leg, self._before = [], ()
        self._known = {key: leg for key, leg in self._known.items() if operations.isdisjoint([*key, *leg])}
