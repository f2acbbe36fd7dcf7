"""A job's optimizer and learning rate schedule: the command's own, or those of a DeepSpeed file."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from naught.train.job import Job
from naught.train.optimizers import optimizers_for
from naught.train.options import OPTIMIZERS


def optimizers_of(job: Job, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
    if job.optimizer:
        return [job.optimizer.build([parameter for parameter in model.parameters() if parameter.requires_grad])]
    return optimizers_for(model, job.options, job.lr)


class Updates:
    def __init__(self, job: Job, model: torch.nn.Module) -> None:
        self._job = job
        self._schedulers: list[torch.optim.lr_scheduler.LRScheduler] = []
        self.made = 0  # A step that is skipped makes no update.
        self.optimizers = optimizers_of(job, model)
        self._groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @contextlib.contextmanager
    def keeping_options(self) -> Iterator[None]:
        """Undo what loading a checkpoint does to the hyperparameters, so that flags count in a resumed run too."""
        options = self._job.options
        # An imported class may keep state in its groups, as Prodigy does, so only what a flag sets is undone.
        flags = {"lr", "initial_lr", "weight_decay", *options.optimizer_settings()}

        def keys(group: dict[str, Any]) -> set[str]:
            return group.keys() - {"params"} if options.optimizer.lower() in OPTIMIZERS else group.keys() & flags

        kept = [{key: group[key] for key in keys(group)} for group in self._groups]
        yield
        for group, values in zip(self._groups, kept, strict=True):
            for key in keys(group) - values.keys():
                del group[key]
            group.update(values)

    def begin(self, made: int) -> None:
        """Advance the schedule by `made` updates."""
        if self._job.scheduler:
            self._schedulers = [self._job.scheduler.build(optimizer) for optimizer in self.optimizers]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch wants to see the optimizer's steps too.
            for _ in range(made):
                self.count()

    def set_rate(self, step: int) -> float:
        if not self._schedulers:
            for group in self._groups:
                group["lr"] = self._job.learning_rate(step)
        return float(self._groups[0]["lr"])

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def count(self) -> None:
        self.made += 1
        for scheduler in self._schedulers:
            scheduler.step()
