"""`deepspeed.initialize`, and the flags that lead to it."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from naught import api, deepspeed_config
from naught.config import Config
from naught.deepspeed_config import autocast
from naught.errors import ConfigError
from naught.integrations.deepspeed.comm import get_local_rank, init_distributed
from naught.integrations.deepspeed.dataloader import check_dataset
from naught.integrations.deepspeed.engine import DeepSpeedEngine
from naught.integrations.deepspeed.zero import describe_parameters
from naught.zero.policy import DTYPES

Optimizer = torch.optim.Optimizer


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="a switch for the script's own use")
    group.add_argument("--deepspeed_config", metavar="FILE", help="the DeepSpeed configuration")
    return parser


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Iterable[Any]], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    config: deepspeed_config.Source | None = None,
    mesh_param: Any = None,
    config_params: deepspeed_config.Source | None = None,
    **fields: Any,
) -> tuple[DeepSpeedEngine, Optimizer | None, DataLoader[Any] | None, Any]:
    """Shard `model`, and return the engine, the optimizer, the loader of `training_data` and the scheduler.

    `optimizer` and `lr_scheduler`, or functions that make them, win over the config's. Further keywords are fields of
    `naught.Config`, and replace what the config says.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"initialize needs model=, an nn.Module, not a {type(model).__name__}.")
    if mpu is not None or mesh_param is not None:
        raise ConfigError(
            "naught makes its own groups of ranks, so it takes neither mpu nor mesh_param. For tensor parallelism, "
            "pass the ordinary model and set tensor_parallel.autotp_size."
        )
    if training_data is not None:
        check_dataset(training_data)
    source = _source(getattr(args, "deepspeed_config", None), config, config_params)
    init_distributed(dist_init_required=dist_init_required)
    own = [name for name, given in (("optimizer", optimizer), ("scheduler", lr_scheduler)) if given is not None]
    auto = deepspeed_config.Auto(precision=fields.get("precision"))
    settings = deepspeed_config.read(source, auto, without=[*own, autocast.SECTION])
    autocast_dtype = autocast.dtype_of(settings)
    if settings.optimizer is not None:
        fields.setdefault("elementwise", settings.optimizer.elementwise)
    sharding = Config.from_deepspeed(settings, **fields)
    sizes = settings.batch.over(max(1, dist.get_world_size() // sharding.ranks_per_batch))

    optimizer = _optimizer(optimizer, settings, model, model_parameters)
    scheduler = _scheduler(lr_scheduler, settings, optimizer)
    api.shard(model, optimizer, sharding)
    if sharding.stage == 3:
        describe_parameters(model)
    settings.warn(*(f"The script's own {name} replaces the config's." for name in own if name in settings.document))
    if hasattr(args, "local_rank"):
        args.local_rank = get_local_rank()
    engine = DeepSpeedEngine(
        model, optimizer, scheduler, settings, sizes, collate_fn, DTYPES[autocast_dtype] if autocast_dtype else None
    )
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, optimizer, engine.training_dataloader, scheduler


def _source(from_args: Any, config: Any, config_params: Any) -> deepspeed_config.Source:
    given = config if config is not None else config_params
    if given is not None and from_args is not None and given != from_args:
        raise ConfigError("initialize has two configs, args.deepspeed_config and config=. Keep one.")
    if given is None and from_args is None:
        raise ConfigError("initialize has no config. Pass config=, or start the script with --deepspeed_config FILE.")
    return from_args if given is None else given


def _optimizer(given: Any, settings: deepspeed_config.Settings, model: nn.Module, parameters: Any) -> Optimizer | None:
    if given is None and settings.optimizer is None:
        return None
    if settings.clip is None:
        raise ConfigError(f'{settings.origin}: gradient_clipping is "auto". Set it to a norm, or to 0 for no clipping.')
    parameters = model.parameters() if parameters is None else parameters
    if settings.optimizer is not None:
        return settings.optimizer.build(parameters, model)
    return given(list(parameters)) if callable(given) else given


def _scheduler(given: Any, settings: deepspeed_config.Settings, optimizer: Optimizer | None) -> Any:
    if optimizer is None:
        if given is not None or settings.scheduler is not None:
            raise ConfigError("There is a scheduler but no optimizer. Pass optimizer=, or add one to the config.")
        return None
    if settings.scheduler is not None:
        return settings.scheduler.build(optimizer)
    return given(optimizer) if callable(given) else given
