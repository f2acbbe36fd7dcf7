"""The gradients as all ranks see them together: which exist, how large they are, and when they are dropped."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from naught.zero.backward import Backward
from naught.zero.flat import Slot
from naught.zero.gradient import Tally
from naught.zero.resources import Resources

_DROP = "zero_grad()"


class Ledger:
    def __init__(self, slots: Sequence[Slot], backward: Backward, resources: Resources) -> None:
        self._slots, self._backward, self._resources = slots, backward, resources
        self.settlements = 0
        self._settled_at = self._dropped_at = 0  # in arrivals
        self._settled_since_drop = False
        self._quiet_since = (-1, -1)

    def tally(self, slot: Slot) -> Tally:
        return self._backward.gradients[slot.flat].tallies[slot]

    def settle(self, call: str) -> None:
        """Meet the other ranks in `call`, with every gradient reduced and each one's size and use known to all."""
        backward, resources = self._backward, self._resources
        backward.notice()
        backward.flush()
        news = resources.conductor.meet(call, flag=backward.arrivals != self._settled_at)
        resources.finish_reductions()
        self._settled_at, self._settled_since_drop = backward.arrivals, True
        if not news:
            return
        tallies = [self.tally(slot) for slot in self._slots]
        totals = torch.zeros(2, len(tallies), dtype=torch.float64)
        totals[0] = torch.tensor([tally.used for tally in tallies])
        if squares := [square for tally in tallies for square in tally.squares]:
            owners = torch.tensor([index for index, tally in enumerate(tallies) for _ in tally.squares])
            totals[1].index_add_(0, owners, torch.stack(squares).cpu().double())  # the step's one wait for a GPU
        resources.peers.control.add_up(totals)
        for tally, used, square in zip(tallies, *totals.tolist(), strict=True):
            tally.used, tally.square = used > 0, square
        self.settlements += 1

    def square(self, slots: Iterable[Slot]) -> float:
        """The squared norm of settled gradients."""
        return math.fsum(tally.square * tally.factor**2 for tally in map(self.tally, slots) if tally.used)

    def scale(self, slots: Iterable[Slot], factor: float) -> None:
        for slot in slots:
            self.tally(slot).factor *= factor

    def drop(self, slots: Iterable[Slot], to_none: bool, one_of_many: bool = False) -> None:
        """Forget gradients.

        A shard holds other ranks' parts too, so all ranks must pass this point together: else one could drop
        what another has made since. A rank with nothing of its own to drop may find the others elsewhere.
        `one_of_many` spares a loop over parameters all meetings but the first.
        """
        backward, conductor = self._backward, self._resources.conductor
        if not one_of_many or self._quiet_since != (conductor.rounds, backward.arrivals):
            backward.notice()
            if self._settled_since_drop or backward.arrivals != self._dropped_at:
                conductor.meet(_DROP)
            elif not conductor.offer(_DROP):
                return
            self._resources.finish_reductions()
            self._dropped_at, self._settled_since_drop = backward.arrivals, False
            self._quiet_since = conductor.rounds, backward.arrivals
        for slot in slots:
            backward.gradients[slot.flat].drop(slot, to_none)
