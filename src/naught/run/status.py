"""Tells the user what is sharded and how, or that nothing was."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from typing import Any

from torch import nn

from naught import api
from naught.config import Config
from naught.console.progress import counted
from naught.engine.lookup import engine_of
from naught.sizes import in_parameters

_UNSAID = ("stage", "precision", "device", "timeout", "elementwise", "loss_scale", "units", "keep_fp32", "tensor_plan")


class ShardingStatus:
    """Watches `naught.shard`, which every integration calls. The first rank prints."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        shard = api.shard

        @functools.wraps(shard)
        def watched(model: Any, *args: Any, **kwargs: Any) -> Any:
            result = shard(model, *args, **kwargs)
            self._say(_summary([model] if isinstance(model, nn.Module) else list(model)))
            return result

        api.shard = watched

    def _say(self, line: str) -> None:
        if line not in self._said and os.environ["RANK"] == "0":
            print(line, file=sys.stderr, flush=True)
        self._said.add(line)

    def warn_if_unused(self) -> None:
        if not self._said:
            self._say(
                "warning: The program ended without sharding anything. naught takes over deepspeed.initialize, "
                "transformers' Trainer, accelerate's Accelerator and Lightning. In your own loop, call naught.shard."
            )


def _summary(models: list[nn.Module]) -> str:
    engine = engine_of(models)
    config, default = engine.config, Config()
    count = sum(parameter.numel() for model in models for parameter in model.parameters())
    options = [f"stage {config.stage}", *([config.precision] if config.precision else [])]
    for name in (field.name for field in dataclasses.fields(Config) if field.name not in _UNSAID):
        if (value := getattr(config, name)) != getattr(default, name):
            options.append(name if value is True else f"{name}={value}")
    where = counted(engine.groups.world.size, "GPU" if engine.device.type == "cuda" else "CPU rank")
    names = " and ".join(type(model).__name__ for model in models)
    return f"naught: sharding {names} ({in_parameters(count)} parameters) over {where}: {', '.join(options)}"
