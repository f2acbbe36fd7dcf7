"""`deepspeed.ops.adam`. Both return torch's own Adam or AdamW, which naught runs fused on the shard."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from naught.deepspeed_config.optimizer import optimizer_of


def FusedAdam(params: Iterable[Any], lr: float = 1e-3, **options: Any) -> torch.optim.Optimizer:
    return optimizer_of("Adam", {"lr": lr, **options}).build(params)


def DeepSpeedCPUAdam(model_params: Iterable[Any], lr: float = 1e-3, **options: Any) -> torch.optim.Optimizer:
    return FusedAdam(model_params, lr, **options)
