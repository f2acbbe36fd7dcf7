"""The optimizers that DeepSpeed has and torch lacks, with DeepSpeed's arguments and defaults."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch


class ByParameter(torch.optim.Optimizer, abc.ABC):
    @abc.abstractmethod
    def _update(self, weight: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        """Update one weight in place."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(weight, weight.grad, self.state[weight], group)
        return loss


class Lion(ByParameter):
    """Moves each weight by the learning rate, against the sign of its momentum (Chen et al., arXiv 2302.06675)."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def _update(self, weight: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        if not state:
            state["exp_avg"] = torch.zeros_like(weight)
        # DeepSpeed counts a zero as negative.
        sign = state["exp_avg"].lerp(grad, 1 - group["betas"][0]).gt_(0).mul_(2).sub_(1)
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(sign, alpha=group["lr"])
        state["exp_avg"].lerp_(grad, 1 - group["betas"][1])


class Lamb(ByParameter):
    """Adam's update, scaled for each tensor by the ratio of its norm to the update's (You et al., arXiv 1904.00962)."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0,
        max_coeff: float = 10,
        min_coeff: float = 0.01,
    ) -> None:
        adam = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        own = {"eps_inside_sqrt": eps_inside_sqrt, "max_coeff": max_coeff, "min_coeff": min_coeff}
        super().__init__(params, adam | own)

    def _update(self, weight: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        (first, second), eps, steps = group["betas"], group["eps"], int(state["step"].add_(1))
        mean = state["exp_avg"].lerp_(grad, 1 - first)
        square = state["exp_avg_sq"].lerp_(grad.square(), 1 - second)
        spread = (square + eps).sqrt_() if group["eps_inside_sqrt"] else square.sqrt().add_(eps)
        update = (mean / spread).add_(weight, alpha=group["weight_decay"])
        size, length = weight.norm(), update.norm()
        trust = torch.where((size > 0) & (length > 0), (size / length).clamp(group["min_coeff"], group["max_coeff"]), 1)
        # Unlike the paper, DeepSpeed corrects the bias after it has taken the ratio.
        correction = math.sqrt(1 - second**steps) / (1 - first**steps) if group["bias_correction"] else 1
        weight.sub_(update.mul_(trust), alpha=group["lr"] * correction)
