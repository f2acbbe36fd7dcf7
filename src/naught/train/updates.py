"""A job's optimizer and learning rate schedule: the command's own, or those of a DeepSpeed file."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import torch

from naught.train.job import Job
from naught.train.options import BETAS


class Updates:
    def __init__(self, job: Job, model: torch.nn.Module) -> None:
        self._job = job
        self._scheduler: torch.optim.lr_scheduler.LRScheduler | None = None
        self.made = 0  # A step that is skipped makes no update.
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if job.optimizer:
            self.optimizer = job.optimizer.build(trained)
            return
        # Biases and norms do not decay.
        groups = [
            {"params": [each for each in trained if (each.ndim >= 2) == decays], "weight_decay": decay}
            for decays, decay in ((True, job.options.weight_decay), (False, 0.0))
        ]
        self.optimizer = torch.optim.AdamW([group for group in groups if group["params"]], job.lr, BETAS)

    @contextlib.contextmanager
    def keeping_options(self) -> Iterator[None]:
        """Undo what loading a checkpoint does to the hyperparameters, so that flags count in a resumed run too."""
        kept = [{key: group[key] for key in group.keys() - {"params"}} for group in self.optimizer.param_groups]
        yield
        for group, options in zip(self.optimizer.param_groups, kept, strict=True):
            for key in group.keys() - options.keys() - {"params"}:
                del group[key]
            group.update(options)

    def begin(self, made: int) -> None:
        """Advance the schedule by `made` updates."""
        self.made = made
        if self._job.scheduler:
            self._scheduler = self._job.scheduler.build(self.optimizer)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch wants to see the optimizer's steps too.
                for _ in range(made):
                    self._scheduler.step()

    def set_rate(self, step: int) -> float:
        if self._scheduler is None:
            for group in self.optimizer.param_groups:
                group["lr"] = self._job.learning_rate(step)
        return float(self.optimizer.param_groups[0]["lr"])

    def count(self) -> None:
        self.made += 1
        if self._scheduler is not None:
            self._scheduler.step()
