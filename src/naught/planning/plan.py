"""Builds the `Plan` that `naught.plan` returns: its figures, which it can print and plot."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from naught.planning.display import render
from naught.planning.memory import peak_memory
from naught.planning.plot import draw
from naught.planning.result import PlanResult, remedies
from naught.planning.search import OFFLOADS, Space, estimate
from naught.planning.states import model_states, on_device

FASTEST = 5  # configurations in a plan


class Plan(PlanResult):
    """Print it for tables. All sizes are bytes on one device, and all times are predictions."""

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the memory of each stage. The file's extension gives the format."""
        draw(self, path)

    def __repr__(self) -> str:
        return render(self)


def plan_of(space: Space, title: str, train_flags: Sequence[str] = ()) -> Plan:
    given = _as_given(space.fixed)
    space.setting(given)
    stages = {stage: space.setting(_at_stage(given, stage)) for stage in range(4)}
    fastest = space.fastest(FASTEST)
    return Plan(
        title=title,
        space=space,
        stages={stage: estimate(setting) for stage, setting in stages.items()},
        model_states={stage: max(map(on_device, model_states(setting))) for stage, setting in stages.items()},
        activations=dict(_activations(space, given)),
        fastest=fastest,
        remedies=[] if fastest else list(remedies(space)),
        train_flags=train_flags,
    )


def _as_given(fixed: Mapping[str, Any]) -> dict[str, Any]:
    """The fixed fields, with the recomputation that some of them need."""
    needed = fixed.get("offload_activations") or fixed.get("partition_activations")
    return {**({"recompute": True} if needed else {}), **fixed}


def _at_stage(fields: Mapping[str, Any], stage: int) -> dict[str, Any]:
    """Leave out what only a higher stage can do."""
    dropped = ["offload_parameters", "keep_gathered", "host_copy"] * (stage < 3)
    dropped += ["round_size"] * (stage < 2 and fields.get("round_size") == 1)
    kept = {name: value for name, value in fields.items() if name not in dropped}
    return {**kept, "stage": stage, **({} if "disk" in map(kept.get, OFFLOADS) else {"offload_folder": None})}


def _activations(space: Space, given: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    plain = {"recompute": False, "partition_activations": False, "offload_activations": None, "offload_folder": None}
    ways: dict[str, dict[str, Any]] = {"kept": {}, "recomputed": {"recompute": True}}
    if given.get("tensor_parallel", 1) > 1:
        ways["partitioned"] = {"recompute": True, "partition_activations": True}
    ways["offloaded"] = {"recompute": True, "offload_activations": "cpu" if space.machine.gpu else "disk"}
    for name, fields in ways.items():
        yield name, peak_memory(space.setting({**given, **plain, **fields})).most_activations
