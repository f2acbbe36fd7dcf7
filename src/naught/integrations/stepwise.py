"""Sharding in the order of other libraries' trainers, which name a model first and its optimizer at any later time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from naught import api
from naught.config import Config, Precision, configured
from naught.engine.changes import shard_if_added
from naught.engine.lookup import engine_of, extend
from naught.errors import ConfigError
from naught.hardware import compute_device
from naught.optim import sharded
from naught.zero.guard import find_info

Optimizer = torch.optim.Optimizer


def fitted(config: Config, device: torch.device, precision: Precision | None, asked_as: str) -> Config:
    """Return `config` with a trainer's device and precision. `asked_as` is how the user asked for that precision."""
    config = configured(config, {"precision": config.precision or precision})
    if config.pipeline_parallel > 1:
        raise ConfigError(
            f"pipeline_parallel={config.pipeline_parallel} needs all micro-batches of a step at once, but a trainer "
            "runs them one by one. Leave it out, or write the loop with naught.forward_backward."
        )
    if precision is not None and config.precision not in (None, precision):
        raise ConfigError(f'{asked_as} contradicts naught\'s precision="{config.precision}". Leave one of them out.')
    device = compute_device(device, ())
    if config.device is not None and compute_device(config.device, ()) != device:
        raise ConfigError(f"device={config.device!r}, but the trainer puts batches on {device}. Leave device out.")
    return dataclasses.replace(config, device=device, precision=precision or config.precision)


def is_sharded(model: nn.Module) -> bool:
    return any(find_info(parameter) is not None for parameter in model.parameters())


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def as_module(parameters: Iterable[torch.Tensor]) -> nn.Module:
    """Some parameters, for the calls that take a module."""
    return nn.ParameterList(parameters)


def handle(optimizer: Optimizer) -> nn.Module:
    """Stands for the model that an optimizer trains, where any one parameter will do: a whole model is slow to walk."""
    return as_module(parameters_of(optimizer)[:1])


def shard(models: Sequence[nn.Module], optimizers: Sequence[Optimizer], config: Config) -> None:
    """Shard whatever is not sharded yet. An optimizer may belong to these models, or to one from an earlier call."""
    new = [model for model in models if next(model.parameters(), None) is not None and not is_sharded(model)]
    for model in (model for model in models if is_sharded(model)):
        extend(model, None, None, {})
    waiting = [optimizer for optimizer in optimizers if not sharded.is_sharded(optimizer)]
    own = {id(parameter) for model in new for parameter in model.parameters()}
    joint = [optimizer for optimizer in waiting if own.intersection(map(id, parameters_of(optimizer)))]
    if new:
        for model in new:
            _move_stateless(model, config)
        api.shard(new, joint, config)
    for optimizer in (optimizer for optimizer in waiting if optimizer not in joint):
        _attach(optimizer)


def _move_stateless(module: nn.Module, config: Config) -> None:
    """A metric keeps tensors that are neither parameters nor buffers, and only its own `to` finds them."""
    if next(module.parameters(), None) is None:
        module.to(config.device)
    else:
        for child in module.children():
            _move_stateless(child, config)


def _attach(optimizer: Optimizer) -> None:
    for parameter in parameters_of(optimizer):
        shard_if_added(parameter)
    if not is_sharded(model := handle(optimizer)):
        raise ConfigError(
            f"{type(optimizer).__name__} trains a model that is not sharded yet. Hand the model over together with "
            "its optimizer, or before it."
        )
    engine_of(model).add_optimizer(optimizer)


def retire_optimizers(model: nn.Module) -> None:
    """Free the state of a sharded model's optimizers, because new ones take their place."""
    engine_of(model).optimizers.remove_all()


def skipped(optimizer: Optimizer) -> int:
    """How many steps of this optimizer's model had a gradient that was not finite."""
    return engine_of(handle(optimizer)).optimizers.skipped


def catch_up(models: Iterable[nn.Module]) -> None:
    """Serve the ranks that are still generating or evaluating, so that a trainer's own collective may follow."""
    for model in models:
        first = next(model.parameters(), None)
        if first is not None and (info := find_info(first)) is not None and not info.engine.closed:
            with api.uneven(as_module([first])):  # a rank that waits serves all its models
                return


def from_all(model: nn.Module, call: str, value: Any) -> list[Any]:
    """Each rank's `value`, once all are in `call`. A rank that waits serves the others."""
    engine = engine_of(as_module([next(model.parameters())]))
    engine.barrier(call)
    return engine.groups.world.control.all_gather_object(value)


def restore_scheduler(scheduler: Any, state: dict[str, Any]) -> None:
    """`load_state_dict`, also for a state from DeepSpeed, which has dropped the optimizer's empty groups."""
    groups, now = scheduler.optimizer.param_groups if hasattr(scheduler, "optimizer") else [], scheduler.state_dict()
    used = [index for index, group in enumerate(groups) if group["params"]]
    for key in "base_lrs", "_last_lr", "lr_lambdas", "min_lrs":
        if len(state.get(key, groups)) == len(used) < len(now.get(key, ())):
            saved = dict(zip(used, state[key], strict=True))
            state = state | {key: [saved.get(index, value) for index, value in enumerate(now[key])]}
    scheduler.load_state_dict(state)


def clip(parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2) -> torch.Tensor:
    if float(norm_type) == 2:
        return api.clip_grad_norm_(as_module(parameters), max_norm)
    return nn.utils.clip_grad_norm_(_with_gradients(parameters), max_norm, norm_type)


def clip_by_value(parameters: Iterable[torch.Tensor], clip_value: float) -> None:
    """A gradient that is not finite is left so, or the step would not be skipped."""
    if (parameters := _with_gradients(parameters)) and math.isfinite(
        api.clip_gradients(as_module(parameters), math.inf)
    ):
        nn.utils.clip_grad_value_(parameters, clip_value)


def _with_gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The same on all ranks, also on one that has had no batch in this step."""
    api.clip_gradients(model := as_module(parameters), math.inf)
    return [parameter for parameter in model.parameters() if parameter.grad is not None]
