"""`--deepspeed FILE`: the file's explicit values win, and flags and defaults fill in the rest."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from naught import deepspeed_config
from naught.console.messages import flag
from naught.deepspeed_config import keys, syntax
from naught.deepspeed_config.values import AUTO
from naught.errors import ConfigError
from naught.train.options import BETAS, Options

# The fields of `deepspeed.Auto` that have a flag.
_FLAGS = {
    **{name: name for name in ("batch_size", "micro_batch", "clip", "precision", "lr", "weight_decay")},
    "warmup_steps": "warmup",
}
# Fields of `Config` that the reader fills in, or leaves out, whether or not the file spells out this key.
_KEYS = {
    "stage": keys.ZERO + "stage",
    "loss_scale": "fp16.loss_scale",
    "offload_optimizer": keys.ZERO + "offload_optimizer.device",
    "offload_parameters": keys.ZERO + "offload_param.device",
}


class DeepSpeedFile:
    """A DeepSpeed configuration combined with the flags of `naught train`."""

    def __init__(self, path: str, given: Mapping[str, Any]) -> None:
        """`given` are the flags. One that contradicts the file is refused."""
        self._path, self._given = path, given
        document = syntax.load(path)[1]
        self._source = path if os.path.isfile(path) else document  # A pipe can be read only once.
        self._own = self._read()
        self._written = keys.classify_keys(document).values
        self._flags = {name: given[each] for name, each in _FLAGS.items() if given.get(each) is not None}
        for conflict in self._read(**self._flags).conflicts:
            self._refuse(_FLAGS[conflict.name], f"has {conflict.key} {_spelled(conflict.value)}")
        self._check_schedule()
        for name in ("optimizer", "optimizer_args") if self._own.optimizer else ():
            if given.get(name):
                self._refuse(name, "has an optimizer")

    def _read(self, ranks: int | None = None, **auto: Any) -> deepspeed_config.Settings:
        return deepspeed_config.read(self._source, deepspeed_config.Auto(**auto), ranks=ranks)

    def _refuse(self, name: str, fact: str) -> NoReturn:
        raise ConfigError(
            f"{flag(name)} {_spelled(self._given[name])} contradicts {self._path}, which {fact}. "
            f"Leave {flag(name)} out, or change the file."
        )

    def _check_schedule(self) -> None:
        if (scheduler := self._own.scheduler) is None:
            return
        fact, peak = f"has the scheduler {scheduler.name}", scheduler.params.get("warmup_max_lr")
        if "lr_schedule" in self._given:
            self._refuse("lr_schedule", fact)
        if "warmup" in self._given and "warmup_num_steps" not in scheduler.params:
            self._refuse("warmup", f"{fact}, without a warm-up")
        own_rates = any(key.endswith(("max_lr", "min_lr")) for key in scheduler.params if "warmup" not in key)
        if "lr" in self._given and (own_rates or peak not in (None, AUTO, self._given["lr"])):
            self._refuse("lr", f"{fact}, with rates of its own")

    def sharding(self, usual_precision: str, ranks: int | None) -> dict[str, Any]:
        """Return the fields of `Config` that the file decides."""
        # Without a bf16 or fp16 section, DeepSpeed computes in fp32.
        usual = usual_precision if self._written.get("bf16.enabled") == AUTO else "fp32"
        settings = self._read(ranks, precision=self._flags.get("precision", usual))
        fields = {"precision": "fp32", **settings.fields}
        if settings.optimizer and settings.optimizer.elementwise:
            fields["elementwise"] = True
        for name in ("precision", "stage", "loss_scale"):
            # The reader has compared the precision. For an unset key it takes a default, which a flag overrides.
            if name in self._given and (name == "precision" or not self._spells_out(name)):
                fields.pop(name, None)
        for name, given in self._given.items():
            value = "dynamic" if isinstance(fields.get(name), Mapping) else fields.get(name)
            if value != given and (name in fields or self._spells_out(name)):
                self._refuse(name, f"means {flag(name)} {_spelled(value)}")
        return fields

    def _spells_out(self, name: str) -> bool:
        return name in _KEYS and self._written.get(_KEYS[name], AUTO) != AUTO

    def resolve(self, options: Options, data_ranks: int, default_batch: int, resumed_batch: int | None) -> Options:
        """Return `options` with the file's batch sizes, clipping, rate and length."""
        settings = self._read(**self._flags)
        changes: dict[str, Any] = {} if settings.clip is None else {"clip": settings.clip}
        batch = settings.batch
        if resumed_batch:
            # The batch stays whatever the number of ranks is now, so the accumulation gives way.
            changes.update(batch_size=batch.size or resumed_batch, micro_batch=batch.micro_batch)
            if batch.accumulation and not batch.micro_batch:
                changes["micro_batch"] = max(1, changes["batch_size"] // (data_ranks * batch.accumulation))
        elif self._own.batch != deepspeed_config.Batch():
            if batch.size is None and batch.micro_batch is None:
                rows = max(1, default_batch // (data_ranks * (batch.accumulation or 1)))
                batch = dataclasses.replace(batch, micro_batch=rows)
            size, micro_batch, accumulation = batch.over(data_ranks)
            # A pipeline chooses its own micro-batches where the file names none.
            chosen = accumulation == 1 and not batch.micro_batch and not batch.accumulation
            changes.update(batch_size=size, micro_batch=None if chosen else micro_batch)
        optimizer, schedule = (part.params if part else {} for part in (settings.optimizer, settings.scheduler))
        if settings.optimizer and "lr" not in optimizer:
            optimizer = _trial(dataclasses.replace(settings.optimizer, params={})).defaults
        rates = [rate for rate in (schedule.get("warmup_max_lr"), optimizer.get("lr")) if isinstance(rate, float)]
        if rates and options.lr is None:
            changes["lr"] = rates[0]
        if isinstance(total := schedule.get("total_num_steps"), int) and not (options.steps or options.epochs):
            changes["steps"] = total
        return dataclasses.replace(options, **changes)

    def parts(
        self, options: Options, lr: float, warmup: int, steps: int
    ) -> tuple[deepspeed_config.Optimizer | None, deepspeed_config.Scheduler | None]:
        """Return the file's optimizer and scheduler with every "auto" resolved, after a trial step."""
        auto: dict[str, Any] = {"lr": lr, "betas": BETAS, "eps": 1e-8, "weight_decay": options.weight_decay}
        settings = self._read(**auto, warmup_steps=warmup, total_steps=steps)
        optimizer, scheduler = settings.optimizer, settings.scheduler
        # A flag also overrides DeepSpeed's default for a key that the file leaves out.
        if optimizer:
            given: dict[str, Any] = {name: self._flags[name] for name in ("lr", "weight_decay") if name in self._flags}
            optimizer = dataclasses.replace(optimizer, params={**optimizer.params, **given})
        if scheduler and "warmup" in self._given:
            scheduler = dataclasses.replace(scheduler, params={**scheduler.params, "warmup_num_steps": warmup})
        if scheduler and steps > scheduler.params.get("total_num_steps", steps):
            total = scheduler.params["total_num_steps"]
            length = "steps" if "steps" in self._given else "epochs"
            self._refuse(length, f"has scheduler.params.total_num_steps {total}, so its schedule ends before the run")
        trial = _trial(optimizer or deepspeed_config.Optimizer("AdamW", {}))
        if scheduler:
            scheduler.build(trial)
        return optimizer, scheduler

    def remarks(self, ranks: int) -> list[str]:
        return [f"{self._path}: {remark}" for remark in self._read(ranks, **self._flags).remarks()]


def _trial(optimizer: deepspeed_config.Optimizer) -> torch.optim.Optimizer:
    return optimizer.build([torch.zeros(1, requires_grad=True)])


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
