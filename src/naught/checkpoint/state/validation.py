"""Checks that a checkpoint matches the given models and optimizers, before a load changes anything."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch

from naught.checkpoint.format import values
from naught.checkpoint.format.reader import CheckpointReader
from naught.checkpoint.state.stateful import EXTRA_STATE, Model, Stateful, Weight
from naught.errors import CheckpointError
from naught.optim.elementwise import ElementwiseUpdate
from naught.zero.policy import is_real

# What a checkpoint must have of the model. Only with "none" may it also have names that the model lacks.
Required = Literal["all", "trainable", "none"]


def some(names: Iterable[str], limit: int = 5) -> str:
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def match_models(checkpoint: CheckpointReader, stateful: Stateful, required: Required) -> dict[Weight, str]:
    """Return the key of the tensor of each parameter that the checkpoint has."""
    records = checkpoint.contents["models"]
    if len(records) != len(stateful.models):
        raise CheckpointError(
            f"{checkpoint.folder} holds {len(records)} model(s), but naught.load got {len(stateful.models)}. "
            "Pass the same list as to naught.save."
        )
    keys: dict[Weight, str] = {}
    owners: dict[str, Weight] = {}
    for model, record in zip(stateful.models, records, strict=True):
        problems = _differences(checkpoint, model, record, required)
        for name, weight in model.weights.items() if not problems else ():
            if name not in record["parameters"]:
                continue
            key = record["parameters"][name]["tensor"]
            if keys.setdefault(weight, key) != key:
                problems.append(f"{name} is tied to {weight.name} in the model, but not in the checkpoint")
            elif owners.setdefault(key, weight) is not weight:
                problems.append(f"{name} is tied to {owners[key].name} in the checkpoint, but not in the model")
        if problems:
            listed = "; ".join(problems[:4]) + "; and more" * (len(problems) > 4)
            raise CheckpointError(
                f"{checkpoint.folder} is the checkpoint of a different model (a {record['class']}): {listed}. "
                "Build the model as it was when it was saved."
            )
    return keys


def _differences(
    checkpoint: CheckpointReader, model: Model, record: Mapping[str, Any], required: Required
) -> list[str]:
    problems = []
    trainable = {weight.name for weight in model.weights.values() if weight.parameter.requires_grad}
    for kind, ours, theirs in (
        ("parameter", model.weights, record["parameters"]),
        ("buffer", model.buffers, record["buffers"]),
    ):
        if required == "none":
            break
        if missing := [name for name in ours if name not in theirs and (required == "all" or name in trainable)]:
            problems.append(f"it lacks the {kind} {some(missing)}")
        if unknown := [name for name in theirs if name not in ours]:
            problems.append(f"the model lacks the {kind} {some(unknown)}")
    for name, weight in model.weights.items():
        if name in record["parameters"]:
            saved = checkpoint.tensors[record["parameters"][name]["tensor"]]
            problems += _mismatch(name, saved, weight.shape, weight.dtype)
    return problems + buffer_differences(checkpoint, model, record["buffers"])


def buffer_differences(checkpoint: CheckpointReader, model: Model, buffers: Mapping[str, Any]) -> list[str]:
    problems = []
    for name, buffer in model.buffers.items():
        if name in buffers and not name.endswith(EXTRA_STATE) and isinstance(buffer, torch.Tensor):
            key = buffers[name].get("tensor")
            saved = checkpoint.value(buffers[name]) if key is None else checkpoint.tensors[key]
            problems += _mismatch(name, saved, tuple(buffer.shape), buffer.dtype)
    return problems


def _mismatch(name: str, saved: Any, shape: tuple[int, ...], dtype: torch.dtype) -> list[str]:
    if tuple(saved.shape) != shape:
        return [f"{name} has the shape {tuple(saved.shape)} there and {shape} in the model"]
    if saved.dtype != dtype and not (is_real(saved.dtype) and is_real(dtype)):
        return [f"{name} is {saved.dtype} there and {dtype} in the model"]
    return []


def match_optimizers(checkpoint: CheckpointReader, stateful: Stateful, keys: Mapping[Weight, str]) -> list[str]:
    """Return warnings about parameters that were frozen or unfrozen since the save."""
    records, notes = checkpoint.contents["optimizers"], []
    if not stateful.optimizers:
        return []

    def refusal(problem: str) -> CheckpointError:
        return CheckpointError(
            f"{checkpoint.folder} {problem}. Build the optimizer as it was when it was saved, or pass optimizer=None "
            "to load the weights alone."
        )

    saved, given = [record["class"] for record in records], [type(each).__name__ for each in stateful.optimizers]
    if saved != given:
        raise refusal(f"holds {' and '.join(saved) or 'no optimizer'}, but naught.load got {' and '.join(given)}")
    names = {key: weight.name for weight, key in keys.items()}
    for kind, optimizer, record in zip(given, stateful.optimizers, records, strict=True):
        if (count := len(record["groups"])) != len(optimizer.param_groups):
            raise refusal(f"has {count} group(s) of parameters in {kind}, not {len(optimizer.param_groups)}")
        groups = {keys[weight]: group for group, weight in stateful.members(optimizer) if weight in keys}
        for key, group in groups.items():
            if record["parameters"].get(key, group) != group:
                raise refusal(f"has {names[key]} in group {record['parameters'][key]} of {kind}, not in group {group}")
        piecewise = isinstance(stateful.update_of(optimizer), ElementwiseUpdate)
        for key, state in record["state"].items():
            if any(
                checkpoint.tensors[each].shape != checkpoint.tensors[key].shape
                for each in state["elementwise"].values()
            ):
                raise ValueError(f"the state of {key} is misshapen")
            others = [checkpoint.tensors[each] for each in values.keys_in(state["other"])]
            if piecewise and key in groups and any(tensor.numel > 1 for tensor in others):
                raise CheckpointError(
                    f"{checkpoint.folder} has state for {names[key]} that is neither a number nor one value for each "
                    f"element, so {kind} cannot take it with elementwise=True. Leave elementwise out."
                )
        if new := [names[key] for key in groups if key not in record["parameters"]]:
            notes.append(f"{kind} did not train {some(new)} when it was saved, so their state starts afresh.")
        if gone := [names.get(key, key) for key in record["state"] if key not in groups]:
            notes.append(f"{kind} no longer trains {some(gone)}, so their saved state is not used.")
    return notes
