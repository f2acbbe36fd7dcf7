"""Runs the micro-batches of a Trainer's step in rounds. Each is the Trainer's own `training_step`, unchanged."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from naught.config import Config
from naught.engine.lookup import engine_of
from naught.errors import ConfigError
from naught.patching import Patches
from naught.pipeline.rounds import Rounds


@contextlib.contextmanager
def in_rounds(trainer: Any, config: Config) -> Iterator[None]:
    """With `round_size`, the first `training_step` of a step runs them all, and the others return their losses."""
    with Patches() as patches:
        if (config.round_size or 1) > 1:
            if type(trainer)._prepare_inputs is not transformers.Trainer._prepare_inputs:
                raise ConfigError(
                    f"{type(trainer).__name__} cannot run in rounds: it has its own _prepare_inputs, which may rely on "
                    "the previous micro-batch being finished. Leave round_size out."
                )
            step = _Step(trainer)
            patches.replace(trainer, "get_batch_samples", step.get_batch_samples)
            patches.replace(trainer, "training_step", step.training_step)
        yield


class _Step:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._get_batch_samples, self._training_step = trainer.get_batch_samples, trainer.training_step
        self._batches: list[Any] = []
        self._losses: deque[torch.Tensor] = deque()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._batches, count = self._get_batch_samples(*args, **kwargs)
        self._losses.clear()
        return self._batches, count

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        batches, self._batches = self._batches, []
        if not batches:
            return self._losses.popleft() if self._losses else self._training_step(model, inputs, *args, **kwargs)
        rounds, accelerator = engine_of(model).pipeline, self._trainer.accelerator
        assert isinstance(rounds, Rounds)
        plain_backward = accelerator.backward
        losses: dict[int, torch.Tensor] = {}

        def backward(loss: torch.Tensor, **options: Any) -> None:
            rounds.before_backward(loss)
            plain_backward(loss, **options)

        def run(index: int) -> None:
            losses[index] = self._training_step(model, batches[index], *args, **kwargs)

        model.train()  # or each micro-batch would keep every module's mode as its own
        with Patches() as patches:
            patches.replace(accelerator, "backward", backward)
            rounds.interleave([partial(run, index) for index in range(len(batches))])
        self._losses.extend(losses[index] for index in range(len(batches)))
        return self._losses.popleft()
