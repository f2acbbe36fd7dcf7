"""What `naught.forward_backward` does with or without a pipeline: weigh each micro-batch's loss, and average them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from naught.engine.engine import Engine
from naught.pipeline.passes import check_loss
from naught.zero.loss_scale import LossScaler


class MicroBatches:
    def __init__(self, engines: Sequence[Engine], loss_fn: Callable[[Any], Any], batches: Sequence[Any]) -> None:
        self.loss_fn, self.batches = loss_fn, batches
        self._scalers, self._device = [engine.states.scaler for engine in engines], engines[-1].device
        self._losses: list[Tensor] = []

    @property
    def weight(self) -> float:
        """What backward starts from at each loss, inside `scaled`."""
        return LossScaler.common(self._scalers) / len(self.batches)

    def scaled(self) -> contextlib.AbstractContextManager[None]:
        return LossScaler.applied(LossScaler.common(self._scalers))

    def record(self, loss: Tensor) -> None:
        self._losses.append(loss.detach())

    def mean_loss(self) -> Tensor:
        if not self._losses:
            return torch.full((), torch.nan, device=self._device)
        return torch.stack(self._losses).mean().to(self._device)

    def run_in_turn(self) -> None:
        """The schedule without a pipeline or rounds: each micro-batch's forward pass, and then its backward pass."""
        for batch in self.batches:
            self.run_one(batch)

    def run_one(self, batch: Any, before_backward: Callable[[Tensor], None] = lambda _: None) -> None:
        loss = check_loss(self.loss_fn(batch))
        self.record(loss)
        if torch.is_grad_enabled():
            before_backward(loss)
            LossScaler.backward(self._scalers, loss / len(self.batches))
