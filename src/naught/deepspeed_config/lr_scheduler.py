"""One of DeepSpeed's learning-rate schedules as a torch scheduler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


class DeepSpeedScheduler(torch.optim.lr_scheduler.LRScheduler):
    """`options(updates made, a group's own rate, its index)` gives the group's options. The state is plain data."""

    def __init__(self, optimizer: torch.optim.Optimizer, options: Callable[[int, float, int], dict[str, Any]]) -> None:
        self._options = options
        super().__init__(optimizer)

    @property
    def last_batch_iteration(self) -> int:
        """DeepSpeed's counter."""
        return self.last_epoch - 1

    def _current(self) -> list[dict[str, Any]]:
        return [self._options(self.last_epoch, float(lr), index) for index, lr in enumerate(self.base_lrs)]

    def get_lr(self) -> list[Any]:
        return [options["lr"] for options in self._current()]

    def step(self, epoch: int | None = None) -> None:
        """Count one update, or set DeepSpeed's counter to `epoch`."""
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch + 1
        for group, options in zip(self.optimizer.param_groups, self._current(), strict=True):
            for key in options.keys() & group.keys():
                group[key] = group[key].fill_(options[key]) if torch.is_tensor(group[key]) else options[key]
        self._last_lr = self.get_lr()

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step(state_dict["last_batch_iteration"])
