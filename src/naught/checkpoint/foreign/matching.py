"""Fills in, from the live model and optimizers, what an imported checkpoint does not say.

Other systems do not save which tensors are buffers, every tie, or the optimizer's class, and may know a parameter by
its position alone. The manifest is changed in memory, and then validated like any other.
"""

from __future__ import annotations

from typing import Any

import torch

from naught.checkpoint.format.reader import CheckpointReader
from naught.checkpoint.state.stateful import Model, Stateful
from naught.errors import CheckpointError
from naught.optim.update import is_elementwise

_MOMENTS = {"exp_avg", "exp_avg_sq"}
# By class: the tensors that it keeps for each parameter, and those that it keeps with some options.
_STATES: dict[str, tuple[set[str], set[str]]] = {
    **dict.fromkeys(("Adam", "AdamW", "NAdam", "RAdam", "Lamb"), (_MOMENTS, {"max_exp_avg_sq"})),
    "Adadelta": ({"square_avg", "acc_delta"}, set()),
    "Adagrad": ({"sum"}, set()),
    "Adamax": ({"exp_avg", "exp_inf"}, set()),
    "Lion": ({"exp_avg"}, set()),
    "RMSprop": ({"square_avg"}, {"momentum_buffer", "grad_avg"}),
    "SGD": ({"momentum_buffer"}, set()),
}


def fit(checkpoint: CheckpointReader, stateful: Stateful) -> None:
    contents = checkpoint.contents
    if "imported" not in contents or len(stateful.models) != 1:
        return
    if stateful.optimizers and (reason := contents["imported"]["unreadable"]):
        raise CheckpointError(
            f"The optimizer in {checkpoint.folder} cannot be read: {reason}. Load the weights alone, with "
            "optimizer=None or load_module_only=True."
        )
    (model,), (record,) = stateful.models, contents["models"]
    _fit_model(model, record, {key for each in contents["optimizers"] for key in each["parameters"]})
    if len(contents["optimizers"]) == len(stateful.optimizers):
        for optimizer, saved in zip(stateful.optimizers, contents["optimizers"], strict=True):
            named = record["parameters"]
            members = [
                (group, named.get(weight.name, {}).get("tensor")) for group, weight in stateful.members(optimizer)
            ]
            _name_positions(checkpoint, saved, [key for _, key in members])
            _fit_groups(optimizer, saved, members)
            _fit_state(checkpoint, optimizer, saved)


def _fit_model(model: Model, record: dict[str, Any], trained: set[str]) -> None:
    parameters = record["parameters"]
    for name in model.buffers.keys() & parameters.keys():
        record["buffers"][name] = {"tensor": parameters.pop(name)["tensor"]}
    names: dict[int, list[str]] = {}
    for name, weight in model.weights.items():
        names.setdefault(id(weight), []).append(name)
    for tied in names.values():
        entries = [parameters[name] for name in tied if name in parameters]
        own = {entry["tensor"]: entry for entry in entries if entry["tensor"] in trained}
        if entries and len(own) < 2:  # or they were trained apart, which validation reports
            parameters |= dict.fromkeys(tied, next(iter(own.values()), entries[0]))


def _name_positions(checkpoint: CheckpointReader, saved: dict[str, Any], keys: list[Any]) -> None:
    if not any(key.startswith("#") for key in saved["parameters"]):
        return
    if len(saved["parameters"]) != len(keys):
        raise CheckpointError(
            f"The optimizer in {checkpoint.folder} knows its {len(saved['parameters'])} parameters by position, but "
            f"this one has {len(keys)}. Give it the same parameters in the same order."
        )
    named = dict(zip(saved["parameters"], keys, strict=True))
    for part in "parameters", "state":
        saved[part] = {named[position]: value for position, value in saved[part].items()}


def _fit_groups(optimizer: torch.optim.Optimizer, saved: dict[str, Any], members: list[tuple[int, Any]]) -> None:
    """DeepSpeed drops empty groups, and a flattened state has one for each parameter. Others stay, for validation."""
    group_of, count = saved["parameters"], len(optimizer.param_groups)
    pairs = {(group_of[key], group) for group, key in members if key in group_of}
    theirs = {group: index for index, group in pairs}
    ours = dict(pairs)
    if saved["ungrouped"]:
        fits = all(saved["groups"][index] == saved["groups"][theirs[group]] for index, group in pairs)
    else:
        fits = len(pairs) == len(theirs) == len(ours) and len(saved["groups"]) != count
    if fits:
        saved["groups"] = [
            saved["groups"][theirs[group]] if group in theirs else {"dict": []} for group in range(count)
        ]
        saved["parameters"] = {key: ours[index] for key, index in group_of.items() if index in ours}


def _fit_state(checkpoint: CheckpointReader, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    saved["class"] = kind = type(optimizer).__name__
    known = [base for base in type(optimizer).__mro__ if base.__module__.startswith(("torch.", "naught."))]
    needed, optional = next((_STATES[base.__name__] for base in known if base.__name__ in _STATES), (None, set()))
    for key, state in saved["state"].items():
        shape, other = checkpoint.tensors[key].shape, dict(state["other"]["dict"])
        tensors = state["elementwise"] | {
            name: value["tensor"] for name, value in other.items() if isinstance(value, dict) and "tensor" in value
        }
        state["elementwise"] = {
            name: each
            for name, each in tensors.items()
            if is_elementwise(name, torch.empty(checkpoint.tensors[each].shape, device="meta"), shape)
        }
        if needed and (found := set(state["elementwise"])) and not needed <= found <= needed | optional:
            raise CheckpointError(
                f"The optimizer in {checkpoint.folder} kept {' and '.join(sorted(found))}, but {kind} keeps "
                f"{' and '.join(sorted(needed))}. Use the same kind of optimizer, or load the weights alone."
            )
        other |= {name: {"tensor": each} for name, each in tensors.items()}
        if needed and type(other.get("step")) in (int, float):  # DeepSpeed's own optimizers count in a number
            other["step"] = {"count": other["step"]}
        state["other"] = {"dict": [[name, value] for name, value in other.items() if name not in state["elementwise"]]}
