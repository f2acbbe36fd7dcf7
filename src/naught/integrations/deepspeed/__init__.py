"""Stands in for the `deepspeed` package in a training script: `import naught.integrations.deepspeed as deepspeed`."""

from typing import Any

from naught.integrations.deepspeed import accelerator, checkpointing, comm, importer, ops, zero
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

utils = importer.module("deepspeed.utils")


def __getattr__(name: str) -> Any:
    return getattr(importer.module("deepspeed"), name)
