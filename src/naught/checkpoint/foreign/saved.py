"""What another system has saved, by name and in global coordinates. The large tensors stay in their files."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from naught.checkpoint.foreign.archive import Archive, FileTensor, in_memory
from naught.checkpoint.format import boxes
from naught.checkpoint.format.boxes import Box
from naught.checkpoint.state.stateful import plain_name
from naught.layout import Span


class Elements(Protocol):
    def read(self, span: Span, out: torch.Tensor) -> None:
        """Fill a flat CPU tensor of the stored dtype with a row-major range."""


class Concatenated:
    """Ranges of flat tensors, end to end."""

    def __init__(self, parts: Sequence[tuple[FileTensor, Span]]) -> None:
        self.parts = parts
        self.starts = list(itertools.accumulate((span.size for _, span in parts), initial=0))

    def cut(self, span: Span) -> Concatenated:
        parts = []
        for index in range(
            bisect.bisect_right(self.starts, span.start) - 1, bisect.bisect_left(self.starts, span.stop)
        ):
            (tensor, own), start = self.parts[index], self.starts[index]
            if (common := span.shifted(own.start - start) & own).size:
                parts.append((tensor, common))
        return Concatenated(parts)

    def read(self, span: Span, out: torch.Tensor) -> None:
        wanted = self.cut(span)
        for (tensor, part), start in zip(wanted.parts, wanted.starts, strict=False):
            tensor.read(part, out[start : start + part.size])


@dataclass(frozen=True, eq=False)
class Scattered:
    """A global tensor, as boxes that tile it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: list[tuple[Box, Elements]]

    @staticmethod
    def whole(dtype: torch.dtype, shape: Sequence[int], elements: Elements) -> Scattered:
        return Scattered(dtype, tuple(shape), [(boxes.full(shape), elements)])

    def load(self) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for box, elements in self.pieces:
            elements.read(Span(0, boxes.volume(box)), flat := tensor.new_empty(boxes.volume(box)))
            tensor[boxes.within(box, boxes.full(self.shape))] = flat.view(boxes.sizes(box))
        return tensor


def scattered(value: Any) -> Any:
    """A tensor of a file as a `Scattered`, and anything else as plain data."""
    if isinstance(value, FileTensor):
        return Scattered.whole(value.dtype, value.shape, value)
    return value if isinstance(value, Scattered) else in_memory(value)


def original_name(name: str) -> str:
    """A name without the levels that torch.compile and torch's wrappers add."""
    return plain_name(name).replace("_checkpoint_wrapped_module.", "").replace("_fsdp_wrapped_module.", "")


@dataclass
class SavedOptimizer:
    """A parameter is known by its name or, in a plain `optimizer.state_dict()`, by its position."""

    groups: list[dict[str, Any]] = field(default_factory=list)  # the options
    members: dict[str | int, int] = field(default_factory=dict)  # the group of each parameter
    state: dict[str | int, dict[str, Any]] = field(default_factory=dict)
    ungrouped: bool = False  # each parameter has options of its own, and its group was not saved

    @staticmethod
    def of_state_dict(saved: Mapping[str, Any]) -> SavedOptimizer:
        def named(parameter: str | int) -> str | int:
            return original_name(parameter) if isinstance(parameter, str) else parameter

        groups = saved["param_groups"]
        return SavedOptimizer(
            [{name: scattered(value) for name, value in group.items() if name != "params"} for group in groups],
            {named(parameter): index for index, group in enumerate(groups) for parameter in group["params"]},
            {
                named(parameter): {name: scattered(value) for name, value in state.items()}
                for parameter, state in saved.get("state", {}).items()
            },
        )


@dataclass
class Saved:
    writer: dict[str, str]
    layout: dict[str, Any]
    archives: list[Archive]
    weights: dict[str, Any] = field(default_factory=dict)  # a state_dict. Tied names share one `Scattered`
    optimizers: list[SavedOptimizer] = field(default_factory=list)
    unreadable: str | None = None  # why there is no optimizer, if one was saved
    loss_scale: dict[str, Any] | None = None
    skipped: int = 0
    extra: dict[Any, Any] = field(default_factory=dict)
    random: list[dict[str, Any]] = field(default_factory=list)  # for each rank
