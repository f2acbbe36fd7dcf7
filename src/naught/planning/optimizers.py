"""Finds out what state an optimizer keeps, by letting a copy of it update a tiny tensor."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from naught import private
from naught.engine.validation import listed
from naught.errors import ConfigError
from naught.optim.kinds import Kind, kind_of, state_precision_of
from naught.optim.sharded import foreign
from naught.optim.update import first_state

NAMED: Mapping[str, tuple[type, dict[str, Any]]] = {
    "adamw": (torch.optim.AdamW, {}),
    "adam": (torch.optim.Adam, {}),
    "sgd": (torch.optim.SGD, {}),
    "sgd-momentum": (torch.optim.SGD, {"momentum": 0.9}),
    "adagrad": (torch.optim.Adagrad, {}),
    "rmsprop": (torch.optim.RMSprop, {}),
    "adafactor": (torch.optim.Adafactor, {}),
    "muon": (torch.optim.Muon, {}),
}
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19)  # the probe's dimensions, so that a state's size shows which of them it spans


class StateSize(NamedTuple):
    """The size of an optimizer's state for one parameter, in values of the master's dtype."""

    per_element: int = 0  # for an elementwise optimizer
    total: int | None = None  # for one that needs full tensors
    exact: int = 0  # those of `per_element` that `state_precision` does not round


def hidden_matrices(model: Any) -> set[nn.Parameter]:
    """The matrices that Muon is for: neither embeddings nor the head."""
    outer = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    outer += filter(None, [model.get_output_embeddings()] if hasattr(model, "get_output_embeddings") else [])
    return {each for each in model.parameters() if each.ndim == 2} - {p for each in outer for p in each.parameters()}


def states_of(model: nn.Module, given: Any, elementwise: bool | None) -> dict[int, StateSize]:
    """By the id of each parameter that is updated. `given` is a name, an optimizer or a list of optimizers."""
    if isinstance(given, str):
        if given.lower() not in NAMED:
            raise ConfigError(f"There is no optimizer {given!r}. Choose one of {', '.join(NAMED)}.")
        named, settings = NAMED[given.lower()]
        own = hidden_matrices(model) if named is torch.optim.Muon else set(model.parameters())
        first, rest = named([torch.zeros(1, 1)], **settings), torch.optim.AdamW([torch.zeros(1)])
        members = [
            (each, {**each.param_groups[0], "params": [p for p in model.parameters() if (p in own) == (each is first)]})
            for each in (first, rest)
        ]
    else:
        members = [
            (each, g) for each in listed(given, torch.optim.Optimizer, "The optimizer") for g in each.param_groups
        ]
    found, known = {}, {id(parameter) for parameter in model.parameters()}
    for optimizer, group in members:
        kind = kind_of(optimizer, elementwise)
        # In lockstep, state with a value for each element is sharded evenly too.
        in_lockstep = kind is Kind.UNKNOWN and all(
            size == math.prod(_PRIMES[:2]) for _, size in _probe(optimizer, group, 2)
        )
        sharded = kind is Kind.ELEMENTWISE or in_lockstep
        sizes: dict[int, list[tuple[str, int]]] = {}
        for parameter in (each for each in group["params"] if each.requires_grad):
            if id(parameter) not in known:
                raise foreign(optimizer, parameter)
            shape = (parameter.numel(),) if sharded or not parameter.ndim else parameter.shape
            if len(shape) not in sizes:
                sizes[len(shape)] = _probe(optimizer, group, len(shape))
            values = sum(
                math.prod(length for length, prime in zip(shape, _PRIMES, strict=False) if size % prime == 0)
                for _, size in sizes[len(shape)]
            )
            exact = sum(in_lockstep or state_precision_of(key, "int8") == "fp32" for key, _ in sizes[len(shape)])
            found[id(parameter)] = StateSize(len(sizes[1]), exact=exact) if sharded else StateSize(total=values)
    if not found:
        raise ConfigError("No parameter is trained: all are frozen, or outside the optimizer. Unfreeze some.")
    return found


def _probe(optimizer: torch.optim.Optimizer, group: Mapping[str, Any], dimensions: int) -> list[tuple[str, int]]:
    """The key and size of each state of a tensor whose shape is the first primes. Scalars are left out."""
    tensor = torch.ones(_PRIMES[:dimensions], device="cpu")
    tensor.grad = torch.ones_like(tensor)
    probe: Any = object.__new__(type(optimizer))
    vars(probe).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    plain = {"fused": None, "foreach": None, "capturable": False, "param_names": ["probe"]}
    probe.param_groups = [{**group, **{key: plain[key] for key in plain if key in group}, "params": [tensor]}]
    probe.state = defaultdict(dict, {tensor: first_state(optimizer, tensor)})
    try:
        private.step_without_hooks(probe)
    except Exception as error:
        raise ConfigError(
            f"A copy of {type(optimizer).__name__} failed to update a small tensor on the CPU ({error}), so its state "
            f"is not known. Plan with the nearest of optimizer={', '.join(map(repr, NAMED))}."
        ) from error
    leaves = [(key, leaf) for key, value in probe.state[tensor].items() for leaf in private.tree_leaves(value)]
    return [(key, leaf.numel()) for key, leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.numel() > 1]
