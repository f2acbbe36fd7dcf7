"""DeepSpeed's `safe_get_*` and `safe_set_*`: a parameter's master weight, gradient and optimizer state.

All ranks make each call, the `local` ones too. A local part is DeepSpeed's at stage 3: this rank's of equal parts of
the flattened tensor, with zeros after its end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from naught import api
from naught.errors import UsageError
from naught.zero.flat import ParamInfo
from naught.zero.guard import find_info

__all__ = [
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_get_local_fp32_param",
    "safe_get_local_grad",
    "safe_get_local_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "safe_set_local_fp32_param",
    "safe_set_local_grad",
    "safe_set_local_optimizer_state",
    "safe_update_full_grad_vectorized",
]

Tensor = torch.Tensor


def _info(param: Tensor) -> ParamInfo:
    if (info := find_info(param)) is None:
        raise UsageError("This parameter is not sharded yet. Call initialize first, or write to it directly.")
    return info


def safe_get_full_fp32_param(param: nn.Parameter) -> Tensor | None:
    if (info := find_info(param)) is None:
        return None
    info.engine.barrier(f"safe_get_full_fp32_param({info.name})")
    return info.engine.weights.full_weight(info, info.engine.device)


def safe_set_full_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    param.data.copy_(value.detach().reshape(_info(param).full_shape))


def safe_get_full_grad(parameter: nn.Parameter | None = None, *, param: Any = None) -> Any:
    """`param` is DeepSpeed's name for the argument, and `parameter` the one that naught released."""
    param = param if parameter is None else parameter
    return param.grad if find_info(param) is None else api.full_grad(param)


@torch.no_grad()
def safe_set_full_grad(param: nn.Parameter, value: Tensor) -> None:
    if param.grad is None:
        raise UsageError(f"{_info(param).name} has no gradient to set. Call this between backward and step.")
    param.grad.copy_(value.reshape(param.shape))


def safe_update_full_grad_vectorized(param_list: Iterable[nn.Parameter], update_func: Callable[..., Tensor]) -> None:
    for param in param_list:
        if (grad := safe_get_full_grad(param)) is not None:
            safe_set_full_grad(param, update_func(grad, param))


def _state(param: nn.Parameter, key: str) -> Any:
    info = _info(param)
    state: Any = next(
        (each.optimizer.state[param] for each in info.engine.optimizers.all if info in each.group_of()), {}
    )
    if key not in state:
        has = f"It has {', '.join(state)}." if state else "An optimizer makes its state in its first step."
        raise UsageError(f"{info.name} has no optimizer state {key!r}. {has}")
    return state[key]


@torch.no_grad()
def safe_get_full_optimizer_state(param: nn.Parameter, optim_state_key: str) -> Tensor | None:
    if find_info(param) is None:
        return None
    state = _state(param, optim_state_key)
    return torch.empty(state.shape, dtype=state.dtype, device=_info(param).engine.device).copy_(state)


@torch.no_grad()
def safe_set_full_optimizer_state(param: nn.Parameter, value: Tensor, optim_state_key: str) -> None:
    state = _state(param, optim_state_key)
    state.copy_(value.reshape(state.shape).to(state.device))


def _part(whole: Tensor | None) -> Tensor | None:
    if whole is None:
        return None
    ranks = dist.get_world_size()
    return F.pad(whole.flatten(), (0, -whole.numel() % ranks)).view(ranks, -1)[dist.get_rank()].clone()


def _joined(param: nn.Parameter, part: Tensor) -> Tensor:
    engine = _info(param).engine
    engine.barrier("safe_set_local_*()")
    parts = [part.new_empty(part.numel(), device=engine.device) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, part.detach().flatten().to(engine.device))
    return torch.cat(parts)[: param.numel()]


def safe_get_local_fp32_param(param: nn.Parameter) -> Tensor | None:
    return _part(safe_get_full_fp32_param(param))


def safe_get_local_grad(param: nn.Parameter) -> Tensor | None:
    return _part(safe_get_full_grad(param))


def safe_get_local_optimizer_state(param: nn.Parameter, optim_state_key: str) -> Tensor | None:
    return _part(safe_get_full_optimizer_state(param, optim_state_key))


def safe_set_local_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    safe_set_full_fp32_param(param, _joined(param, value))


def safe_set_local_grad(param: nn.Parameter, value: Tensor) -> None:
    safe_set_full_grad(param, _joined(param, value))


def safe_set_local_optimizer_state(param: nn.Parameter, value: Tensor, optim_state_key: str) -> None:
    safe_set_full_optimizer_state(param, _joined(param, value), optim_state_key)
