"""Finds the engines behind a model, a submodule or a list of them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from naught.config import Config, configured
from naught.engine.changes import shard_if_added
from naught.engine.engine import Engine
from naught.engine.validation import listed
from naught.errors import ConfigError, UsageError
from naught.optim.sharded import is_sharded
from naught.zero.flat import ParamInfo
from naught.zero.guard import find_info

Models = nn.Module | Sequence[nn.Module]


def _survey(model: Models) -> tuple[dict[Engine, list[ParamInfo]], str | None]:
    """The model's sharded parameters by engine, and the name of the first other one."""
    found: dict[Engine, dict[ParamInfo, None]] = {}
    unsharded = None
    for module in listed(model, nn.Module, "The model"):
        for name, parameter in module.named_parameters():
            if (info := find_info(parameter)) is None:
                unsharded = unsharded or name
            else:
                found.setdefault(info.engine, {})[info] = None
    return {engine: list(infos) for engine, infos in found.items()}, unsharded


def infos_of(model: Models, local: bool = False) -> dict[Engine, list[ParamInfo]]:
    """The model's parameters by engine. All ranks call it, since it shards new ones; `local` leaves those out."""
    found, unsharded = _survey(model)
    if unsharded and not local:
        for engine in found:
            engine.follow_changes(True)
        for module in () if found else listed(model, nn.Module, "The model"):
            for parameter in itertools.islice(module.parameters(), 1):
                shard_if_added(parameter)
        found, unsharded = _survey(model)
    if not found:
        raise UsageError("This model is not sharded. Call naught.shard(model, optimizer) first.")
    if unsharded and not local:
        raise UsageError(
            f"{unsharded} is not sharded, because it lies outside the module that naught.shard was given. "
            "Call naught.shard again, with this model."
        )
    return found


def engine_of(model: Models) -> Engine:
    """The first engine, for what all of them have in common."""
    return next(iter(infos_of(model, local=True)))


def extend(model: Any, optimizer: Any, config: Config | None, fields: Mapping[str, Any]) -> bool:
    """Serve a second `shard` of a model that has new parameters or a new optimizer. Return whether this is one."""
    models = list(model) if isinstance(model, list | tuple) else [model]
    if not all(isinstance(each, nn.Module) for each in models):
        return False
    found, unsharded = _survey(models)
    modules = {module for each in models for module in each.modules()}
    if len(found) != 1 or (engine := next(iter(found))).closed or modules.isdisjoint(root for _, root in engine.roots):
        return False
    optimizers = [] if optimizer is None else listed(optimizer, torch.optim.Optimizer, "The optimizer")
    optimizers = [each for each in optimizers if not is_sharded(each)]
    if not unsharded and not optimizers:
        return False
    asked = configured(config or engine.config, fields)
    for name in (field.name for field in dataclasses.fields(Config) if field.name != "device"):
        if getattr(asked, name) != getattr(engine.config, name):
            raise ConfigError(
                f"This model is sharded already with {name}={getattr(engine.config, name)!r}, which cannot become "
                f"{getattr(asked, name)!r}. Leave {name} out."
            )
    engine.extend(models, optimizers)
    return True
