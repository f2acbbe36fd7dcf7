"""What the two ways to update have in common: showing the optimizer other tensors than the user's parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from naught.optim.kinds import can_fuse
from naught.zero.flat import Flat, Slot

State = dict[str, Any]


class Update(Protocol):
    def adopt(self, states: Mapping[Slot, State]) -> None:
        """Take on parameters, with the whole state that the optimizer has for each so far."""

    def step(self, groups: Mapping[Slot, int]) -> Iterator[Flat]:
        """Update these parameters, each in its group. Yield each flat buffer that changed, alike on all ranks."""

    @property
    def scratch(self) -> int:
        """The bytes of temporary buffers that it keeps."""

    def bytes_by_tier(self) -> dict[str, int]: ...

    def close(self) -> None: ...


class StandIn(NamedTuple):
    """A tensor that takes a parameter's place in its group. `state` is replaced by what the step leaves."""

    tensor: torch.Tensor
    group: int
    state: State


@contextlib.contextmanager
def showing(optimizer: torch.optim.Optimizer, stand_ins: Sequence[StandIn]) -> Iterator[None]:
    """Let the optimizer see only `stand_ins`. Its own groups are changed in place, since wrappers share them."""
    groups = optimizer.param_groups
    own = [{key: group[key] for key in ("params", "fused") if key in group} for group in groups]
    for group in groups:
        group["params"] = []
        if can_fuse(optimizer, group):
            group["fused"] = True
    try:
        for tensor, index, state in stand_ins:
            groups[index]["params"].append(tensor)
            if "step" in state and (groups[index].get("fused") or groups[index].get("capturable")):
                state["step"] = torch.as_tensor(state["step"], dtype=torch.float32, device=tensor.device)
            if state:
                optimizer.state[tensor] = state
        yield
    finally:
        for group, kept in zip(groups, own, strict=True):
            group.update(kept)
        for tensor, _, state in stand_ins:
            if (left := optimizer.state.pop(tensor, state)) is not state:
                state.clear()
                state.update(left)
