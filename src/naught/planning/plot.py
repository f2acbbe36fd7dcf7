"""Draws the memory of each stage as stacked bars, as the ZeRO paper's Figure 1 does."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from naught.errors import ConfigError, require
from naught.planning.memory import KINDS
from naught.planning.result import PlanResult
from naught.sizes import in_bytes, in_parameters

_COLOURS = ("#3b75af", "#ef8636", "#519e3e", "#b39ddb", "#e0a3c8", "#9e9e9e", "#d6d6d6")
_STAGES = ("stage 0\nnothing sharded", "stage 1\noptimizer", "stage 2\n+ gradients", "stage 3\n+ parameters")


def blank_figure(path: str | os.PathLike[str]) -> Any:
    """Return an empty figure. Raises ConfigError if it could not be saved to `path`."""
    figure = require("matplotlib.figure", "plot", "A plot").Figure(figsize=(9, 4), layout="constrained")
    file = Path(path)
    if file.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ConfigError(f"The plot's format follows from its name, so end {os.fspath(path)!r} in .png, .svg or .pdf.")
    if not file.parent.is_dir() or file.is_dir():
        raise ConfigError(f"The plot cannot be written to {file}. Name a file in a folder that exists.")
    return figure


def draw(plan: PlanResult, path: str | os.PathLike[str]) -> None:
    figure, machine = blank_figure(path), plan.space.machine
    axes, memories = figure.subplots(), [each.memory for each in plan.stages.values()]
    left = [0.0] * len(memories)
    for kind, colour in zip(KINDS, _COLOURS, strict=True):
        widths = [getattr(memory, kind) / 1e9 for memory in memories]
        bars = axes.barh(_STAGES, widths, left=left, color=colour, label=kind, height=0.6)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.bar_label(
        bars,
        [f"{in_bytes(each.model_states)} of states\n{in_bytes(each.peak)} in all" for each in memories],
        padding=4,
        fontsize=9,
        backgroundcolor="white",
    )
    if machine.memory:
        axes.axvline(machine.memory / 1e9, color="#c62828", linestyle="--", label=f"device, {in_bytes(machine.memory)}")
    axes.set_xlim(0, 1.22 * max(*left, (machine.memory or 0) / 1e9))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("GB on each device, predicted")
    size = in_parameters(plan.space.workload.size)
    axes.set_title(f"{size} parameters on {machine.devices:,} x {machine.name}\n{plan.title}", parse_math=False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=150)
