"""`deepspeed.checkpointing`: activation checkpointing of the functions that a model's own code names."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from naught.errors import NaughtWarning


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)


non_reentrant_checkpoint = checkpoint


def configure(mpu_: Any = None, deepspeed_config: Any = None, **options: Any) -> None:
    """DeepSpeed's options say where the saved inputs lie. Here they stay on the device."""
    if asked := [name for name in ("partition_activations", "checkpoint_in_cpu") if options.get(name)]:
        warnings.warn(
            f"checkpointing.checkpoint keeps its inputs whole and on the device, despite {' and '.join(asked)}. Pass "
            "initialize recompute=True, with partition_activations or offload_activations, to move them.",
            NaughtWarning,
            stacklevel=2,
        )


def is_configured() -> bool:
    return True
