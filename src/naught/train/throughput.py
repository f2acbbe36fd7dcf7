"""Counts the floating-point operations of a step, for the model FLOPs utilisation (MFU)."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from naught.planning.machines import KNOWN, known_as
from naught.train.data.batches import TokenBatch
from naught.train.models.language import ModelShape


class Operations:
    """Counts matrix products and the causal half of attention, forward and backward, without recomputation."""

    def __init__(self, model: Any, shape: ModelShape) -> None:
        config = model.config.get_text_config() if hasattr(model, "config") else None
        chosen = getattr(config, "num_experts_per_tok", None)
        self._per_token, self._per_pair = 0.0, 6 * shape.layers * shape.width
        for name, module in model.named_modules():
            if isinstance(module, nn.Embedding) or name.endswith(".original_module"):  # peft never runs the latter
                continue
            for weight in (each for each in module.parameters(recurse=False) if each.ndim >= 2):
                share = chosen / weight.shape[0] if chosen and weight.ndim == 3 and "experts" in name else 1
                # A frozen weight needs no gradient of its own.
                self._per_token += (6 if weight.requires_grad else 4) * weight.numel() * min(share, 1)

    def of(self, batch: TokenBatch) -> float:
        return self._per_token * int(batch.lengths.sum()) + self._per_pair * batch.attended


def peak_flops(device: torch.device, half: bool) -> float | None:
    """Return the data sheet's rate, if the device is a GPU that the planner knows."""
    key = known_as(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return KNOWN[key].peak(half) if key else None
