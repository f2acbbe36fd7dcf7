"""DeepSpeed's "Muon": orthogonalized momentum (Jordan et al., 2024) for hidden matrices, and Adam for the rest."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from naught.deepspeed_config.lion_lamb import ByParameter
from naught.errors import ConfigError

_DEFAULTS: Mapping[bool, Mapping[str, Any]] = {
    True: {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.0},
    False: {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10, "weight_decay": 0.0, "adam_w_mode": True},
}
_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 5


def build(parameters: Iterable[Any], model: torch.nn.Module | None, params: Mapping[str, Any]) -> MuonWithAdam:
    """Each group of `parameters` becomes one for Muon and one for Adam."""
    if model is None:
        raise ConfigError(
            "optimizer.type is Muon, which naught builds only for deepspeed.initialize and the trainers. Take the "
            "section out, and pass torch.optim.Muon and AdamW yourself."
        )
    named = ((name.lower(), weight) for name, weight in model.named_parameters())
    hidden = {
        id(weight) for name, weight in named if weight.dim() > 1 and "embed" not in name and "lm_head" not in name
    }
    given = list(parameters)
    groups = []
    for group in given if given and isinstance(given[0], dict) else [{"params": given}]:
        trained = [weight for weight in group["params"] if weight.requires_grad]
        for use_muon, rate in (True, "muon_lr"), (False, "adam_lr"):
            stated = {**params, **({"lr": params[rate]} if rate in params else {}), **group}
            options = {key: stated.get(key, default) for key, default in _DEFAULTS[use_muon].items()}
            if weights := [weight for weight in trained if (id(weight) in hidden) == use_muon]:
                groups.append({"params": weights, "use_muon": use_muon, **options})
    return MuonWithAdam(groups, {})


class MuonWithAdam(ByParameter):
    def _update(self, weight: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        if group["use_muon"] or group["adam_w_mode"]:
            weight.mul_(1 - group["lr"] * group["weight_decay"])
        else:
            grad = grad.add(weight, alpha=group["weight_decay"])
        weight.sub_((_muon if group["use_muon"] else _adam)(grad, state, group), alpha=group["lr"])


def _muon(grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> torch.Tensor:
    if not state:
        state["momentum_buffer"] = torch.zeros_like(grad)
    ahead = grad.lerp(state["momentum_buffer"].lerp_(grad, 1 - group["momentum"]), group["momentum"])
    matrix = ahead.flatten(1) if ahead.dim() == 4 else ahead  # a convolution's filters are its rows
    rows, columns = matrix.shape[-2:]
    result = _orthogonalized(matrix.mT).mT if rows > columns else _orthogonalized(matrix)
    return result.to(grad.dtype).reshape(grad.shape) * math.sqrt(max(1, rows / columns))


def _orthogonalized(wide: torch.Tensor) -> torch.Tensor:
    """Newton-Schulz iterations, which push every singular value towards 1. A GPU runs them in bf16."""
    wide = wide / (torch.linalg.matrix_norm(wide, keepdim=True) + 1e-7)
    wide = wide.bfloat16() if wide.is_cuda else wide
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = wide @ wide.mT
        wide = linear * wide + (cubic * gram + quintic * (gram @ gram)) @ wide
    return wide


def _adam(grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> torch.Tensor:
    if not state:
        state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(grad), exp_avg_sq=torch.zeros_like(grad))
    (first, second), steps = group["betas"], int(state["step"].add_(1))
    spread = state["exp_avg_sq"].lerp_(grad.square(), 1 - second).div(1 - second**steps).sqrt_().add_(group["eps"])
    return state["exp_avg"].lerp_(grad, 1 - first).div(1 - first**steps).div_(spread)
