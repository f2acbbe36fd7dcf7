"""Stands in for the `deepspeed` package in a training script: `import naught.integrations.deepspeed as deepspeed`."""

from types import SimpleNamespace
from typing import Any

from naught.api import full_grad
from naught.errors import UsageError
from naught.integrations.deepspeed import accelerator, checkpointing, comm, ops, zero
from naught.integrations.deepspeed.accelerator import get_accelerator
from naught.integrations.deepspeed.comm import init_distributed
from naught.integrations.deepspeed.dataloader import RepeatingLoader
from naught.integrations.deepspeed.engine import DeepSpeedEngine
from naught.integrations.deepspeed.entry import add_config_arguments, initialize

__all__ = [
    "DeepSpeedEngine",
    "RepeatingLoader",
    "accelerator",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "ops",
    "utils",
    "zero",
]

utils = SimpleNamespace(RepeatingLoader=RepeatingLoader, safe_get_full_grad=full_grad)

_ABSENT = {
    **dict.fromkeys(
        ("PipelineModule", "PipelineEngine", "pipe"),
        "Shard the ordinary model with pipeline_parallel, and train it with naught.forward_backward.",
    ),
    "init_inference": "For a model that one device cannot hold, call initialize at stage 3 without an optimizer.",
    "tp_model_init": "Set tensor_parallel.autotp_size in the config, and call initialize alone.",
    "moe": "Use ordinary modules as experts: they are sharded like other weights.",
}


def __getattr__(name: str) -> Any:
    if name in _ABSENT:
        raise UsageError(f"naught has no counterpart of deepspeed.{name}. {_ABSENT[name]}")
    raise AttributeError(f"naught's stand-in for DeepSpeed has no {name!r}. It has {', '.join(__all__)}.")
