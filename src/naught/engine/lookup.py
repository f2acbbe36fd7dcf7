"""Finds the engines behind a model, a submodule or a list of them."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from naught.engine.engine import Engine
from naught.engine.validation import listed
from naught.errors import UsageError
from naught.zero.flat import ParamInfo
from naught.zero.guard import find_info

Models = nn.Module | Sequence[nn.Module]


def infos_of(model: Models) -> dict[Engine, list[ParamInfo]]:
    """The model's parameters by engine. Every one of them must be sharded."""
    found: dict[Engine, dict[ParamInfo, None]] = {}
    unsharded = None
    for module in listed(model, nn.Module, "The model"):
        for name, parameter in module.named_parameters():
            if (info := find_info(parameter)) is None:
                unsharded = unsharded or name
            else:
                found.setdefault(info.engine, {})[info] = None
    if not found:
        raise UsageError("This model is not sharded. Call naught.shard(model, optimizer) first.")
    if unsharded:
        raise UsageError(
            f"{unsharded} is not sharded, but the rest of the model is. Add or replace parameters before naught.shard."
        )
    return {engine: list(infos) for engine, infos in found.items()}


def engine_of(model: Models) -> Engine:
    """The first engine, for what all of them have in common."""
    return next(iter(infos_of(model)))
