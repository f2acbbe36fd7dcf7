"""accelerate's DummyOptim and DummyScheduler, which stand for sections of a DeepSpeed configuration."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler

from naught import deepspeed_config
from naught.errors import ConfigError


def replace(objects: Sequence[Any], source: deepspeed_config.Source | None, accelerator: Any) -> list[Any]:
    """Return `objects` with the configuration's optimizer and scheduler in the place of their dummies."""
    optimizer: Any = next((each for each in objects if isinstance(each, DummyOptim | torch.optim.Optimizer)), None)
    scheduler = next((each for each in objects if isinstance(each, DummyScheduler)), None)
    dummy = isinstance(optimizer, DummyOptim)
    if source is None and (dummy or scheduler):
        raise ConfigError("DummyOptim and DummyScheduler stand for sections of a DeepSpeed config. Pass it as naught=.")
    if optimizer is None and scheduler:
        raise ConfigError("A DummyScheduler must be prepared in the same call as its optimizer.")
    if source is None or optimizer is None:
        return list(objects)
    auto = (
        deepspeed_config.Auto(lr=optimizer.lr, weight_decay=optimizer.weight_decay)
        if dummy
        else deepspeed_config.Auto()
    )
    if scheduler is not None:
        # Loops for accelerate count every rank's batches, and DeepSpeed counts updates.
        total, ranks = scheduler.total_num_steps, 1 if accelerator.split_batches else accelerator.num_processes
        lr = optimizer.lr if dummy else optimizer.param_groups[0]["lr"]
        warmup = max(1, scheduler.warmup_num_steps)
        auto = dataclasses.replace(auto, lr=lr, warmup_steps=warmup, total_steps=total and -(-total // ranks))
    settings = deepspeed_config.read(source, auto)  # where they differ, the file wins
    build: Any = scheduler and scheduler.lr_scheduler_callable
    _check(settings, "optimizer", "DummyOptim", dummy)
    _check(settings, "scheduler", "DummyScheduler", scheduler is not None and not build)
    made = {id(optimizer): optimizer if settings.optimizer is None else settings.optimizer.build(optimizer.params)}
    if scheduler is not None:
        real = (build if settings.scheduler is None else settings.scheduler.build)(made[id(optimizer)])
        made[id(scheduler)] = prepared = accelerator.prepare_scheduler(real)
        prepared.split_batches = True  # or it would take a step for each rank
    return [made.get(id(each), each) for each in objects]


def _check(settings: deepspeed_config.Settings, section: str, dummy: str, given: bool) -> None:
    if given and getattr(settings, section) is None:
        raise ConfigError(f"{settings.origin} has no {section} for {dummy} to stand for. Prepare a real one.")
    if not given and getattr(settings, section) is not None:
        raise ConfigError(
            f"{settings.origin} has its own {section}. Prepare accelerate's {dummy} for it, in one call with the "
            "optimizer, or take the section out."
        )
