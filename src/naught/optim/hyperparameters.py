"""Checks that all ranks step with the same hyperparameters: each updates other slices of the same weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from naught.comm.control import ControlPlane, name_ranks
from naught.errors import RankError

_PER_MACHINE = {"params", "param_names", "fused", "foreach", "capturable", "device"}
_NUMBERS = {int, float, bool, str, type(None)}


def _plain(value: Any) -> Any:
    """What can be compared of an option without waiting for a GPU."""
    if type(value) in _NUMBERS:
        return value
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value[:8]]
    if isinstance(value, torch.Tensor):
        return value.item() if type(value) is torch.Tensor and value.is_cpu and value.numel() == 1 else None
    return float(value) if isinstance(value, float) else None


class Hyperparameters:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._skipped = set(_PER_MACHINE)
        self._counted: set[str] = set()  # by the optimizer itself, which a rank with nothing to update does not run

    def values(self) -> list[dict[str, Any]]:
        return [
            {key: _plain(value) for key, value in sorted(group.items()) if key not in self._skipped}
            for group in self._optimizer.param_groups
        ]

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        before = None if type(self._optimizer).__module__.startswith("torch.optim.") else self.values()
        yield
        for old, new in zip(before, self.values(), strict=False) if before else ():
            self._counted |= {key for key, value in new.items() if key not in old or old[key] != value}

    def compare(self, control: ControlPlane, edits: list[str]) -> None:
        """Raise on all ranks, naming what differs. `edits` are the parameters whose state this rank has changed."""
        by_rank = control.all_gather_object([self.values(), sorted(self._counted), edits])
        self._skipped |= {key for _, counted, _ in by_rank for key in counted}
        name = type(self._optimizer).__name__
        if len({len(groups) for groups, _, _ in by_rank}) > 1:
            raise RankError(f"{name} has more parameter groups on some ranks than on others. Add them on every rank.")
        for index, groups in enumerate(zip(*(groups for groups, _, _ in by_rank), strict=True)):
            for key in sorted({key for group in groups for key in group} - self._skipped):
                ranks: dict[str, list[int]] = {}
                for rank, group in enumerate(groups):
                    ranks.setdefault(repr(group.get(key)), []).append(rank)
                if len(ranks) > 1:
                    story = ", ".join(f"{value} on {name_ranks(each)}" for value, each in list(ranks.items())[:4])
                    raise RankError(
                        f"{name}.param_groups[{index}][{key!r}] differs between the ranks: {story}. Nothing was "
                        "updated. Set it alike on all, and give a scheduler that follows a metric the ranks' mean."
                    )
        if differing := {
            each for *_, edits in by_rank for each in edits if any(each not in other for *_, other in by_rank)
        }:
            raise RankError(
                f"Only some ranks have changed optimizer.state for {min(differing)}. Nothing was updated. Make the "
                "same change on every rank."
            )
