"""Makes the gradients final before the program reads or writes one. See Note [Reads of gradients]."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from types import FrameType
from typing import TYPE_CHECKING

import torch

from naught.zero.flat import ParamInfo
from naught.zero.grad_reads import warn_of_later_passes
from naught.zero.gradient import GradState
from naught.zero.states import ModelStates

if TYPE_CHECKING:
    from naught.proxy.access import TensorAccess

SERVICE = "final"
_CALL = "a read of the gradients"


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("naught.zero.", "naught.proxy."))


class GradAccess:
    def __init__(self, states: ModelStates, access: TensorAccess) -> None:
        self._states, self._access, self._groups = states, access, states.comms.groups
        self._sync, self._reads = states.grad_sync, states.grad_sync.reads
        self._data_only = self._groups.mesh.data_only

    def state_of(self, info: ParamInfo) -> GradState | None:
        """None where `parameter.grad` is."""
        state, cleared = self._sync.state(info), self._reads.cleared.get(info)
        if cleared is None:
            self._reads.look()
            if state.used and self._data_only:
                return state
        if not (self._states.closed or self._access.lockstep or not info.flat.trainable or self._access.computing):
            if cleared is None:
                self.before_read([info])
            elif not (cleared or self._others_have_gradients(info)):
                return None
            state = self._sync.state(info)
        return state if state.used else None

    def _others_have_gradients(self, info: ParamInfo) -> bool:
        """For a rank that has run no pass: whether the others have, and read their gradients too."""
        reads, mesh = self._reads, self._groups.mesh
        if mesh.size == 1 or self._groups.control.failure or not torch.distributed.is_initialized():
            return False
        caller = next(frame for frame, _ in traceback.walk_stack(None) if not _is_ours(frame))
        # Ranks that compute one pass together need this one for it, so it can wait only in a call that all make.
        if mesh.readers < mesh.size and caller.f_globals is not vars(torch.nn.utils.clip_grad):
            reads.answer_alone(info)
            return False
        line, cleared = (caller.f_code, caller.f_lineno), reads.cleared
        if reads.must_ask(line, info) and self._access.ask(SERVICE, _CALL, True):
            reads.looked_alone(line, cleared)
        return info not in reads.cleared

    def before_read(self, infos: Sequence[ParamInfo]) -> None:
        """One rank may call it alone."""
        if self._sync.is_final and self._reads.cleared.keys().isdisjoint(infos):
            self._reads.answer_alone(infos[0])
            return
        self._states.track_backward()
        self._sync.send_rest()
        if self._access.ask(SERVICE, _CALL, True):
            self._reads.saw_later_passes()

    def serve(self, wanted: bool) -> bool:
        """Finalize the gradients. Return whether a rank that does not read has run more passes than this one."""
        looked = wanted or self._reads.looked
        if self._states.finalize(_CALL, digest=looked):
            return False
        passes = self._groups.world.control.all_gather_object(0 if looked else self._sync.passes)
        return max(passes) > self._sync.passes

    def before_serving(self, wanted: bool, infos: Sequence[ParamInfo], job: bool) -> None:
        """A rank may have gone on to its next pass before it serves a read, and have added that to its shard."""
        if infos and (job or self._states.policy.gradient_in_place):
            control = (self._groups.world if job else self._groups).control
            if any(control.all_gather_object(any(map(self._sync.has_changed, infos)))) and wanted:
                warn_of_later_passes()

    def before_write(self, call: str) -> None:
        """A barrier in `call`."""
        was_final, arrivals = self._sync.is_final, self._reads.arrivals
        self._states.finalize(call, norms=False)
        self._reads.before_write(was_final and self._reads.arrivals != arrivals)
        if self._reads.stepped and len(self._reads.cleared) < len(self._states.infos):  # as by `grad.zero_()`
            self._sync.mark_cleared(self._states.infos.values())
