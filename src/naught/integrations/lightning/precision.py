"""Lightning's precision plugin, less the parts that naught does itself: casting weights, scaling and clipping."""

from __future__ import annotations

from typing import Any

import torch
from lightning import fabric, pytorch
from torch import nn

from naught.config import Precision
from naught.errors import ConfigError
from naught.integrations import stepwise

_KNOWN = [
    getattr(plugins, f"{kind}Precision")
    for plugins in (pytorch.plugins, fabric.plugins)
    for kind in ("", "Mixed", "Half", "Double")
]
_HALVES: dict[str, Precision] = {"bf16-mixed": "bf16", "bf16-true": "bf16", "16-mixed": "fp16", "16-true": "fp16"}


class NaughtPrecision(pytorch.plugins.Precision):
    """Wraps the plugin that Lightning chose for its `precision` argument."""

    def __init__(self, chosen: Any) -> None:
        if type(chosen) not in _KNOWN:
            raise ConfigError(
                f"naught cannot honour the precision plugin {type(chosen).__name__}, as it casts the weights and "
                'scales the loss itself. Leave the plugin out, and set precision="bf16-mixed" or "16-mixed".'
            )
        self._chosen, self.precision = chosen, chosen.precision
        self.half = _HALVES.get(chosen.precision)

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Never casts to half precision: the master weights start from the full values."""
        double = self.precision == "64-true" and not stepwise.is_sharded(module)
        return self._chosen.convert_module(module) if double else module

    def tensor_init_context(self) -> Any:
        return self._chosen.tensor_init_context()

    def module_init_context(self) -> Any:
        return self._chosen.module_init_context()

    def forward_context(self) -> Any:
        return self._chosen.forward_context()

    def convert_input(self, data: Any) -> Any:
        return self._chosen.convert_input(data)

    def convert_output(self, data: Any) -> Any:
        return self._chosen.convert_output(data)

    def clip_grad_by_norm(self, optimizer: torch.optim.Optimizer, clip_val: float) -> None:
        stepwise.clip(stepwise.parameters_of(optimizer), clip_val)

    def clip_grad_by_value(self, optimizer: torch.optim.Optimizer, clip_val: float) -> None:
        stepwise.clip_by_value(stepwise.parameters_of(optimizer), clip_val)
