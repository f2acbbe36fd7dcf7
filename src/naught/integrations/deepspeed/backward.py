"""Backward passes that the script starts itself. DeepSpeed divides their gradients by the accumulation steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from naught import private
from naught.zero.loss_scale import LossScaler


class BareBackward:
    """Declares such a pass to be scaled by the accumulation steps, so that the engine divides each gradient once."""

    def __init__(self, scaler: LossScaler, accumulation: Callable[[], int]) -> None:
        self._scaler, self._accumulation = scaler, accumulation
        self._pass = contextlib.ExitStack()

    def watch(self, outputs: Any) -> None:
        """Notice a backward pass that reaches these outputs of a forward pass."""
        if private.backward_id() is None:
            self._pass.close()  # a pass that raised never ran its final callback
        # In fp16 the engine refuses a pass whose loss was not scaled.
        if torch.is_grad_enabled() and self._accumulation() > 1 and not self._scaler.enabled:
            for output in private.tree_leaves(outputs):
                if isinstance(output, torch.Tensor) and output.grad_fn is not None:
                    output.register_hook(self._on_output)

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        """`loss` times the loss scale."""
        scale = self._scaler.value
        scaled = loss.float() * scale
        scaled.register_hook(lambda grad: self._begin(scale))
        return scaled

    def _on_output(self, grad: torch.Tensor) -> None:
        if not LossScaler.is_applied():
            self._begin(1.0)

    def _begin(self, scale: float) -> None:
        self._pass.enter_context(LossScaler.applied(scale * self._accumulation()))
        private.after_backward(self._pass.close)
