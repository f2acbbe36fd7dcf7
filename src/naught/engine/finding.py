"""Finds the engines behind a model, a submodule or a list of them."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from naught.engine.admission import listed
from naught.engine.core import Engine
from naught.errors import UsageError
from naught.zero.flat import Slot
from naught.zero.guard import find_slot

Models = nn.Module | Sequence[nn.Module]


def slots_of(model: Models) -> dict[Engine, list[Slot]]:
    """The model's parameters by engine. Every one of them must be sharded."""
    found: dict[Engine, dict[Slot, None]] = {}
    unsharded = None
    for module in listed(model, nn.Module, "The model"):
        for name, parameter in module.named_parameters():
            if (slot := find_slot(parameter)) is None:
                unsharded = unsharded or name
            else:
                found.setdefault(slot.host, {})[slot] = None
    if not found:
        raise UsageError("This model is not sharded. Call naught.shard(model, optimizer) first.")
    if unsharded:
        raise UsageError(
            f"{unsharded} is not sharded, but the rest of the model is. Add or replace parameters before naught.shard."
        )
    return {engine: list(slots) for engine, slots in found.items()}


def engine_of(model: Models) -> Engine:
    """The first engine, for what all of them have in common."""
    return next(iter(slots_of(model)))
