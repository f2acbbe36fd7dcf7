"""Predicts the order of a rank's collectives, and merges the ranks' predictions into one plan. No effects.

An operation is a number that means the same on every rank.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

END_OF_PASS = -1  # in a predicted step: a forward or backward pass ends here
_USER_COLLECTIVE = -2

LONGEST = 200  # operations in the prediction of a pass
_LONGEST_HISTORY = 100_000
_MOST_REPEATS = 64


def merge(predictions: Sequence[Sequence[int]]) -> list[int]:
    """The plan: as far as all predictions agree, or else the one operation that each rank needs now."""
    firsts = sorted({prediction[0] for prediction in predictions})
    if len(firsts) != 1:
        return firsts
    plan = []
    for operations in zip(*predictions, strict=False):
        if len(set(operations)) > 1:
            break
        plan.append(operations[0])
    return plan


class PassPredictor:
    """Expects a pass to go as the last one that began the same way, if possible after the same kind of pass.

    With a tied head and a loss outside the model, forward and backward both begin by gathering the embedding.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], list[int]] = {}
        self._current: list[int] = []
        self._before: tuple[int, ...] = ()  # how the last pass began

    def record(self, operation: int) -> None:
        if len(self._current) >= _LONGEST_HISTORY:
            self.end()
        self._current.append(operation)

    def end(self) -> None:
        if current := self._current:
            self._known[current[0],] = self._known[(*self._before, current[0])] = current
            self._current, self._before = [], tuple(current[:2])

    def predict(self) -> list[int]:
        """The operation recorded last, and those that are likely to follow it."""
        current = self._current
        known = self._known.get((*self._before, current[0])) or self._known.get((current[0],), [])
        if known[: len(current)] == current:
            return known[len(current) - 1 :][:LONGEST]
        # All that is planned is sent, so a pass that has deviated twice in a row is not predicted any further.
        deviated = len(current) > 2 and set(itertools.pairwise(current[-3:])).isdisjoint(itertools.pairwise(known))
        if current[-1] in known and not deviated:
            return known[known.index(current[-1]) :][:LONGEST]
        return current[-1:]

    def forget(self, operations: set[int]) -> None:
        self._current, self._before = [], ()
        self._known = {key: known for key, known in self._known.items() if operations.isdisjoint([*key, *known])}


@dataclass
class _History:
    operations: list[int]
    repeats: int = 1
    required: int = 2  # repeats after which it is trusted

    @property
    def steady(self) -> bool:
        return self.repeats >= self.required


class StepPredictor:
    """Predicts all the passes from one barrier to the next, once they have repeated exactly.

    A wrong prediction costs the traffic of the rest of the step, so after each one more repeats are required.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[str, bool], _History] = {}
        self._key = "", False  # the barrier before, and whether autograd was recording at the first operation
        self._current: list[int] = []
        self._predicted = False
        self.steady = False  # whether the last passes were a trusted repeat

    def record(self, operation: int, grad_enabled: bool) -> None:
        if not self._current:
            self._key = self._key[0], grad_enabled
        if len(self._current) < _LONGEST_HISTORY:
            self._current.append(operation)

    def record_user_collective(self) -> None:
        """A plan must not reach past a collective of the user's that follows a pass: it would be abandoned there."""
        if self._current[-1:] == [END_OF_PASS]:
            self._current[-1] = _USER_COLLECTIVE

    def end(self, barrier: str) -> None:
        current, self._current = self._current, []
        if END_OF_PASS in current or _USER_COLLECTIVE in current:
            history = self._known.setdefault(self._key, _History(current, repeats=0))
            if history.operations == current:
                history.repeats += 1
            else:
                if self._predicted and current[: len(history.operations)] != history.operations:
                    history.required = min(4 * history.required, _MOST_REPEATS)
                history.operations, history.repeats = current, 1
            self.steady = history.steady
        self._key, self._predicted = (barrier, False), False

    def predict(self) -> list[int]:
        """The rest of a steady step from the operation recorded last, if that one begins a pass. Else nothing."""
        current, history = self._current, self._known.get(self._key)
        if history is None or not history.steady or len(history.operations) >= _LONGEST_HISTORY:
            return []
        if (len(current) > 1 and current[-2] >= 0) or history.operations[: len(current)] != current:
            return []
        self._predicted = True
        rest = history.operations[max(0, len(current) - 1) :]
        return rest[: rest.index(_USER_COLLECTIVE)] if _USER_COLLECTIVE in rest else rest

    def forget(self, operations: set[int]) -> None:
        self._current, self.steady = [], False
        self._known = {key: known for key, known in self._known.items() if operations.isdisjoint(known.operations)}
