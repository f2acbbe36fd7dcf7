"""The gradients as all ranks see them together: which exist, how large they are, and when they are dropped."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from naught.zero import copies
from naught.zero.backward import Backward
from naught.zero.flat import Slot
from naught.zero.gradient import Tally
from naught.zero.resources import Resources


class Ledger:
    def __init__(self, slots: Sequence[Slot], backward: Backward, resources: Resources) -> None:
        """`slots` are those of the whole model, on other pipeline ranks too."""
        self._slots, self._backward, self._resources = slots, backward, resources
        self._elsewhere = {slot: Tally() for slot in slots if not slot.flat.here}
        self.settlements = 0
        self._settled_at = self._dropped_at = 0  # in arrivals
        self._settled_since_drop = False
        self._quiet_since = (-1, -1)

    def tally(self, slot: Slot) -> Tally:
        return self._backward.gradients[slot.flat].tallies[slot] if slot.flat.here else self._elsewhere[slot]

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
        totals = torch.zeros(2, len(tallies), dtype=torch.float64, device="cpu")
        totals[0] = totals.new_tensor([tally.used for tally in tallies])
        control = resources.peers.everyone.control
        if not resources.peers.mesh.data_only:
            control.add_up(totals[0])
            in_use = [slot for slot, used in zip(self._slots, totals[0].tolist(), strict=True) if used]
            copies.reconcile(in_use, backward.gradients, resources)
        counted = [(index, tallies[index]) for index, slot in enumerate(self._slots) if slot.placement.counts]
        if squares := [square for _, tally in counted for square in tally.squares]:
            owners = torch.tensor([index for index, tally in counted for _ in tally.squares], device="cpu")
            totals[1].index_add_(0, owners, torch.stack(squares).cpu().double())  # the step's one wait for a GPU
            totals[1] *= totals.new_tensor([tally.factor**2 for tally in tallies])
        control.add_up(totals)
        for tally, used, square in zip(tallies, *totals.tolist(), strict=True):
            tally.used, tally.square = used > 0, square
        self.settlements += 1

    def square(self, slots: Iterable[Slot]) -> float:
        """The squared norm of settled gradients."""
        return math.fsum(tally.square for tally in map(self.tally, slots) if tally.used)

    def scale(self, slots: Iterable[Slot], factor: float) -> None:
        for tally in map(self.tally, slots):
            tally.factor *= factor
            tally.square *= factor**2

    def drop(self, slots: Iterable[Slot], to_none: bool, one_of_many: bool = False) -> None:
        """Forget gradients.

        A shard holds other ranks' parts too, so all ranks must pass this point together: else one could drop
        what another has made since. A rank with nothing of its own to drop may find the others elsewhere.
        `one_of_many` spares a loop over parameters all meetings but the first.
        """
        backward, conductor = self._backward, self._resources.conductor
        call = "`parameter.grad = None`" if one_of_many else "zero_grad()"
        if not one_of_many or self._quiet_since != (conductor.rounds, backward.arrivals):
            backward.notice()
            if self._settled_since_drop or backward.arrivals != self._dropped_at:
                conductor.meet_shard_group(call)
            elif not conductor.offer(call):
                return
            if one_of_many:
                self._share_use()
            self._dropped_at, self._settled_since_drop = backward.arrivals, False
            self._quiet_since = conductor.rounds, backward.arrivals
        for slot in slots:
            if slot.flat.here:
                backward.gradients[slot.flat].drop(slot, to_none)
            else:
                self._elsewhere[slot] = Tally(used=self._elsewhere[slot].used and not to_none)

    def _share_use(self) -> None:
        """A loop drops only the gradients that it sees, so each rank must see those that the others have made."""
        tallies = [self.tally(slot) for slot in self._slots]
        used = torch.tensor([tally.used for tally in tallies], dtype=torch.int32, device="cpu")
        self._resources.peers.control.add_up(used)
        for tally, users in zip(tallies, used.tolist(), strict=True):
            tally.used = users > 0
