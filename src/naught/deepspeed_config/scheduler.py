"""The scheduler of a DeepSpeed configuration, as a pure function of the number of updates made.

DeepSpeed's own counter is that number less one, so a warm-up spends its first two updates at the lowest rate.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from naught.deepspeed_config.params import check_resolved, checked_params, constructed, kinds_of, typed
from naught.deepspeed_config.values import Kind, by_group, flag, number, one_of, whole
from naught.errors import ConfigError

if TYPE_CHECKING:
    import torch

_NEEDED = object()
_WARMUP = {"warmup_num_steps": (whole(0), 1000), "warmup_type": (one_of("log", "linear"), "log")}
_FROM = {**_WARMUP, "warmup_min_lr": (by_group, 0.0)}
_TOTAL = {"total_num_steps": (whole(0), _NEEDED)}

# Each parameter's kind and default.
_OWN: Mapping[str, Mapping[str, tuple[Kind, Any]]] = {
    "WarmupLR": {**_FROM, "warmup_max_lr": (by_group, None)},
    "WarmupDecayLR": {**_FROM, **_TOTAL, "warmup_max_lr": (by_group, 1e-3)},
    "WarmupCosineLR": {**_WARMUP, **_TOTAL, "warmup_min_ratio": (number, 0.0), "cos_min_ratio": (number, 1e-4)},
    "LRRangeTest": {
        "lr_range_test_min_lr": (by_group, 1e-3),
        "lr_range_test_step_size": (whole(1), 2000),
        "lr_range_test_step_rate": (number, 1.0),
        "lr_range_test_staircase": (flag, False),
    },
    "OneCycle": {
        "cycle_min_lr": (by_group, _NEEDED),
        "cycle_max_lr": (by_group, _NEEDED),
        "cycle_first_step_size": (whole(1), 2000),
        "cycle_second_step_size": (whole(0), None),
        "cycle_first_stair_count": (whole(-1), 0),
        "cycle_second_stair_count": (whole(-1), None),
        "cycle_momentum": (flag, True),
        "cycle_min_mom": (by_group, 0.8),
        "cycle_max_mom": (by_group, 0.9),
        "decay_step_size": (whole(0), 0),
        "decay_lr_rate": (number, 0.0),
        "decay_mom_rate": (number, 0.0),
    },
}
# Those of torch's whose arguments JSON can hold.
_TORCH = (
    *("ConstantLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "CyclicLR", "ExponentialLR", "LinearLR"),
    *("MultiStepLR", "OneCycleLR", "PolynomialLR", "StepLR"),
)


@dataclass(frozen=True)
class Scheduler:
    """One of DeepSpeed's schedules with all its parameters, or one of torch's. A value may still be "auto"."""

    name: str
    params: Mapping[str, Any]

    def build(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
        """Return a torch scheduler, which has set the first rate. Step it after each update that was not skipped."""
        import torch

        from naught.deepspeed_config.lr_scheduler import DeepSpeedScheduler

        check_resolved("scheduler", self.params)
        if self.name in _TORCH:
            return constructed("scheduler", getattr(torch.optim.lr_scheduler, self.name), optimizer, self.params)
        groups = len(optimizer.param_groups)
        for key, value in self.params.items():
            if isinstance(value, tuple) and len(value) != groups:
                raise ConfigError(
                    f"scheduler.params.{key} has {len(value)} values, but the optimizer has {groups} groups. "
                    "Give one value, or one for each group."
                )
        return DeepSpeedScheduler(optimizer, self.options)

    def options(self, done: int, lr: float, group: int = 0) -> dict[str, Any]:
        """Return the options after `done` updates of a group whose own rate is `lr`. Not for torch's types."""
        params = {key: value[group] if isinstance(value, tuple) else value for key, value in self.params.items()}
        if self.name == "OneCycle":
            return _one_cycle(params, done)
        if self.name == "LRRangeTest":
            rises = done / params["lr_range_test_step_size"]
            rises = math.floor(rises) if params["lr_range_test_staircase"] else rises
            return {"lr": params["lr_range_test_min_lr"] * (1 + params["lr_range_test_step_rate"] * rises)}
        return {"lr": _warm_up(self.name, params, done - 1, lr)}


def _warm_up(name: str, params: Mapping[str, Any], counter: int, lr: float) -> float:
    steps, now = max(2, params["warmup_num_steps"]), max(0, counter)
    share = min(1.0, math.log(now + 1, steps) if params["warmup_type"] == "log" else now / steps)
    if name == "WarmupCosineLR":
        floor = params["warmup_min_ratio"]
        if now >= steps:
            progress = min(1, (now - steps + 1) / max(1, params["total_num_steps"] - steps))
            floor, share = params["cos_min_ratio"], (1 + math.cos(math.pi * progress)) / 2
        return lr * (floor + (1 - floor) * share) if counter >= 0 else 0.0
    if name == "WarmupDecayLR" and now >= steps:
        share = max(0, params["total_num_steps"] - now) / max(1, params["total_num_steps"] - steps)
    low, high = params["warmup_min_lr"], params["warmup_max_lr"]
    return low + ((lr if high is None else high) - low) * share


def _one_cycle(params: Mapping[str, Any], done: int) -> dict[str, Any]:
    up, stairs = params["cycle_first_step_size"], params["cycle_first_stair_count"]
    down = up if params["cycle_second_step_size"] is None else params["cycle_second_step_size"]
    low, high, least, most = (params[f"cycle_{key}"] for key in ("min_lr", "max_lr", "min_mom", "max_mom"))
    if done > up + down:
        decays = (done - up - down) / params["decay_step_size"] if params["decay_step_size"] else 0
        lr, momentum = low / (1 + params["decay_lr_rate"] * decays), most * (1 + params["decay_mom_rate"] * decays)
    else:
        along, slope = done % (up + down), up
        if along > up:
            along, slope = up + down - along, down
            stairs = stairs if params["cycle_second_stair_count"] is None else params["cycle_second_stair_count"]
        height = along * stairs // slope / stairs if stairs > 0 else along / slope
        # DeepSpeed starts the momentum at its least, although the cycle starts from the top.
        lr, momentum = low + (high - low) * height, most - (most - least) * height if done else least
    return {"lr": lr, "betas": (momentum, 0.99)} if params["cycle_momentum"] else {"lr": lr}


def scheduler_of(name: str, given: Any) -> Scheduler:
    name = typed("scheduler", name, [*_OWN, *_TORCH])
    if name in _TORCH:
        import torch

        kinds = kinds_of(getattr(torch.optim.lr_scheduler, name))
        return Scheduler(name, checked_params("scheduler", name, given, kinds))
    kinds = {key: kind for key, (kind, _) in _OWN[name].items()} | {"last_batch_iteration": whole(-1)}
    params = {key: default for key, (_, default) in _OWN[name].items()}
    params |= checked_params("scheduler", name, given, kinds)
    if params.pop("last_batch_iteration", -1) != -1:
        raise ConfigError("scheduler.params.last_batch_iteration must be -1. A checkpoint restores the scheduler.")
    for key, value in params.items():
        if value is _NEEDED:
            raise ConfigError(f"{name} needs scheduler.params.{key}. Add it.")
    return Scheduler(name, params)
