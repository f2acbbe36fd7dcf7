"""What a rank expects to need next, and how the ranks' expectations become one plan. No effects.

An operation is a number that means the same on every rank. A leg is the operations between two points
at which the ranks wait for each other: one forward pass, say.
"""

from __future__ import annotations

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


class Forecast:
    """Expects each leg to go as the last leg that began the same way."""

    def __init__(self) -> None:
        self._known: dict[int, list[int]] = {}
        self._leg: list[int] = []

    def note(self, operation: int) -> None:
        if len(self._leg) >= _LONGEST_LEG:
            self.end_leg()
        self._leg.append(operation)

    def end_leg(self) -> None:
        if self._leg:
            self._known[self._leg[0]], self._leg = self._leg, []

    def ahead(self) -> list[int]:
        """The operation noted last, and those that are likely to follow it."""
        leg, known = self._leg, self._known.get(self._leg[0], [])
        if known[: len(leg)] == leg:
            return known[len(leg) - 1 :][:LONGEST]
        if leg[-1] in known:
            return known[known.index(leg[-1]) :][:LONGEST]
        return leg[-1:]

    def forget(self, operations: set[int]) -> None:
        self._leg = []
        self._known = {first: leg for first, leg in self._known.items() if operations.isdisjoint(leg)}
