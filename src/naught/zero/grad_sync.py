"""The gradients as all ranks see them together: which exist, how large they are, and when they are dropped."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from naught.zero import copies
from naught.zero.backward import Backward
from naught.zero.flat import ParamInfo
from naught.zero.gradient import GradState
from naught.zero.resources import Resources


class GradSync:
    def __init__(self, infos: Sequence[ParamInfo], backward: Backward, resources: Resources) -> None:
        """`infos` are those of the whole model, on other pipeline ranks too."""
        self._infos, self._backward, self._resources = infos, backward, resources
        self._elsewhere = {info: GradState() for info in infos if not info.flat.here}
        self.settlements = 0
        self._settled_at = self._dropped_at = 0  # in arrivals
        self._settled_since_drop = False
        self._quiet_since = (-1, -1)

    def tally(self, info: ParamInfo) -> GradState:
        return self._backward.gradients[info.flat].tallies[info] if info.flat.here else self._elsewhere[info]

    def finalize(self, call: str) -> None:
        """Meet the other ranks in `call`, with every gradient reduced and each one's size and use known to all."""
        backward, resources = self._backward, self._resources
        backward.notice()
        backward.flush()
        news = resources.scheduler.barrier(call, flag=backward.arrivals != self._settled_at)
        resources.finish_reductions()
        self._settled_at, self._settled_since_drop = backward.arrivals, True
        if not news:
            return
        tallies = [self.tally(info) for info in self._infos]
        totals = torch.zeros(2, len(tallies), dtype=torch.float64, device="cpu")
        totals[0] = totals.new_tensor([tally.used for tally in tallies])
        control = resources.groups.world.control
        if not resources.groups.mesh.data_only:
            control.all_reduce(totals[0])
            in_use = [info for info, used in zip(self._infos, totals[0].tolist(), strict=True) if used]
            copies.reconcile(in_use, backward.gradients, resources)
        counted = [(index, tallies[index]) for index, info in enumerate(self._infos) if info.placement.counts]
        if squares := [square for _, tally in counted for square in tally.squares]:
            owners = torch.tensor([index for index, tally in counted for _ in tally.squares], device="cpu")
            totals[1].index_add_(0, owners, torch.stack(squares).cpu().double())  # the step's one wait for a GPU
            totals[1] *= totals.new_tensor([tally.factor**2 for tally in tallies])
        control.all_reduce(totals)
        for tally, used, square in zip(tallies, *totals.tolist(), strict=True):
            tally.used, tally.square = used > 0, square
        self.settlements += 1

    def square(self, infos: Iterable[ParamInfo]) -> float:
        """The squared norm of settled gradients."""
        return math.fsum(tally.square for tally in map(self.tally, infos) if tally.used)

    def scale(self, infos: Iterable[ParamInfo], factor: float) -> None:
        for tally in map(self.tally, infos):
            tally.factor *= factor
            tally.square *= factor**2

    def drop(self, infos: Iterable[ParamInfo], to_none: bool, one_of_many: bool = False) -> None:
        """Forget gradients.

        A shard holds other ranks' parts too, so all ranks must pass this point together: else one could drop
        what another has made since. A rank with nothing of its own to drop may find the others elsewhere.
        `one_of_many` spares a loop over parameters all meetings but the first.
        """
        backward, scheduler = self._backward, self._resources.scheduler
        call = "`parameter.grad = None`" if one_of_many else "zero_grad()"
        if not one_of_many or self._quiet_since != (scheduler.rounds, backward.arrivals):
            backward.notice()
            if self._settled_since_drop or backward.arrivals != self._dropped_at:
                scheduler.shard_group_barrier(call)
            elif not scheduler.offer(call):
                return
            if one_of_many:
                self._share_use()
            self._dropped_at, self._settled_since_drop = backward.arrivals, False
            self._quiet_since = scheduler.rounds, backward.arrivals
        for info in infos:
            if info.flat.here:
                backward.gradients[info.flat].drop(info, to_none)
            else:
                self._elsewhere[info] = GradState(used=self._elsewhere[info].used and not to_none)

    def _share_use(self) -> None:
        """A loop drops only the gradients that it sees, so each rank must see those that the others have made."""
        tallies = [self.tally(info) for info in self._infos]
        used = torch.tensor([tally.used for tally in tallies], dtype=torch.int32, device="cpu")
        self._resources.groups.control.all_reduce(used)
        for tally, users in zip(tallies, used.tolist(), strict=True):
            tally.used = users > 0
