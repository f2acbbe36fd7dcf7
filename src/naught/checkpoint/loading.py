"""`naught.load`: all ranks check everything first, and then each reads what it holds."""

from __future__ import annotations

import contextlib
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch

from naught import private
from naught.checkpoint import background
from naught.checkpoint.foreign import matching
from naught.checkpoint.foreign.reader import open_checkpoint
from naught.checkpoint.format import boxes, folder
from naught.checkpoint.state import frozen, randomness, shards, validation
from naught.checkpoint.state.stateful import EXTRA_STATE, Model, Stateful, Weight, plain_name
from naught.errors import CheckpointError, NaughtWarning
from naught.optim.update import State, Update, first_state, own_state
from naught.zero.policy import master_dtype

_ATTEMPTS = 10  # to open the same checkpoint on all ranks, while another job saves to the folder


def load(
    where: folder.Folder, model: Any, optimizer: Any, required: validation.Required = "all", random: bool = True
) -> Any:
    """`required` is what the checkpoint must have of the model. Without `random` the random states stay as they are."""
    path = folder.path_of(where)
    stateful = Stateful(model, optimizer, "naught.load()")
    with contextlib.closing(_Loader(stateful, path, required, random)) as loader:
        _load(stateful, loader, path)
    for note in loader.notes:
        warnings.warn(note, NaughtWarning, stacklevel=3)
    return loader.extra


def _load(stateful: Stateful, loader: _Loader, path: Path) -> None:
    control = stateful.control
    failed = f"Could not load {path}"
    stateful.run_on_all_ranks(background.finish, failed)
    if all(len(set(stateful.run_on_all_ranks(loader.match, failed))) > 1 for _ in range(_ATTEMPTS)):
        raise CheckpointError(f"The ranks see different checkpoints in {path}. Give all the same, shared folder.")
    loader.check_base()
    stateful.run_on_all_ranks(loader.verify, failed)
    stateful.run_on_all_ranks(loader.read_own, failed)
    infos = {
        each: [w.info for w in stateful.weights.values() if w.info and w.info.engine is each]
        for each in stateful.engines
    }
    for engine in stateful.engines:
        engine.begin_load(infos[engine])
    try:
        stateful.run_on_all_ranks(loader.apply, failed)
    except CheckpointError as error:
        raise CheckpointError(f"{error} The model is partly loaded: load a checkpoint before you use it.") from error
    finally:
        if not control.failure:
            for engine in stateful.engines:
                engine.end_load(infos[engine])


class _Loader:
    def __init__(self, stateful: Stateful, path: Path, required: validation.Required, random: bool) -> None:
        self._stateful, self._path, self._required, self._with_random = stateful, path, required, random
        self._opened = contextlib.ExitStack()

    def close(self) -> None:
        self._opened.close()

    def match(self) -> str:
        stateful = self._stateful
        stateful.survey()
        self._checkpoint = checkpoint = open_checkpoint(self._path)
        self._opened.callback(checkpoint.close)
        with checkpoint.parsing():
            self._left_out = frozen.take_left_out(checkpoint, stateful)
            matching.fit(checkpoint, stateful)
            self._keys = validation.match_models(checkpoint, stateful, self._required)
            self.notes = validation.match_optimizers(checkpoint, stateful, self._keys)
        return checkpoint.contents["data"]

    def check_base(self) -> None:
        frozen.check_left_out(self._checkpoint, self._stateful, self._left_out)

    def verify(self) -> None:
        self._checkpoint.verify(self._stateful.rank, self._stateful.size)

    def read_own(self) -> None:
        """Decode the plain data. A rank gets back what was its own if the mesh is the same."""
        stateful, checkpoint, contents = self._stateful, self._checkpoint, self._checkpoint.contents
        with checkpoint.parsing():
            own = contents["ranks"][stateful.rank] if len(contents["ranks"]) == stateful.size else {}
            own = own if own.get("mesh", [stateful.size, 1, 1]) == stateful.mesh else {}
            self.extra = checkpoint.value(own.get("extra", contents["extra"]))
            self._random = checkpoint.value(own.get("random")) if self._with_random else None
            self._passes = own.get("passes", [None] * len(stateful.models))
            self._buffers = [record["buffers"] for record in contents["models"]]
            for index, buffers in enumerate(own.get("buffers", [])):
                if not validation.buffer_differences(checkpoint, stateful.models[index], buffers):
                    self._buffers[index] = self._buffers[index] | buffers
            self._optimizers = []  # each with its record, and whether its state is its own
            for outer, record in zip(stateful.optimizers, contents["optimizers"], strict=False):
                self._optimizers.append((outer, record, True))
                for path, inner in stateful.inner(outer).items():
                    if path in record.get("inner", {}):
                        self._optimizers.append((inner, record["inner"][path], inner.state is not outer.state))
            self._settings = [
                [checkpoint.value(record[part]) for part in ("groups", "attributes", "shared")]
                for _, record, _ in self._optimizers
            ]

    def apply(self) -> None:
        stateful, contents = self._stateful, self._checkpoint.contents
        for (optimizer, record, with_state), settings in zip(self._optimizers, self._settings, strict=True):
            update = stateful.update_of(optimizer)
            _set_options(optimizer, *settings)
            for group, weight in stateful.members(optimizer) if with_state else ():
                if weight in self._keys:
                    self._load_state(optimizer, update, group, weight, record["state"].get(self._keys[weight]))
        for weight, key in self._keys.items():
            if (info := weight.info) is None:
                self._checkpoint.fill(key, boxes.full(weight.shape), weight.parameter.detach())
                torch.autograd.graph.increment_version(weight.parameter)
                weight.parameter.grad = None
            else:
                copy = None if info.flat.master is None else info.flat.weights
                shards.fill_share(self._checkpoint, key, info, shards.weights_of(info), copy)
        for model, *saved in zip(stateful.models, contents["models"], self._buffers, self._passes, strict=True):
            self._load_rest(model, *saved)
        if self._random is not None:
            randomness.restore(self._random, stateful.device)

    def _load_state(
        self, optimizer: torch.optim.Optimizer, update: Update | None, group: int, weight: Weight, record: Any
    ) -> None:
        checkpoint, info = self._checkpoint, weight.info
        keys: dict[str, str] = record["elementwise"] if record else {}
        if update is not None and info is not None:
            if record:
                info.flat.unfreeze()  # it was trained once, and its master must not be rounded
            if update.held(info) is None:
                return
            dtype, device = master_dtype(info.flat.dtype), info.flat.policy.update_device
        else:
            dtype, device = weight.parameter.dtype, weight.parameter.device
        # State in the parameter's dtype follows the parameter to another.
        dtypes = {checkpoint.tensors[self._keys[weight]].dtype: dtype}
        options = optimizer.param_groups[group]
        other: State = checkpoint.value(record["other"]) if record else {}
        for name, value in other.items():
            if name != "step" or options.get("fused") or options.get("capturable"):
                other[name] = private.tree_map(partial(_placed, device, dtypes), value)
        kinds = {name: dtypes.get(saved := checkpoint.tensors[key].dtype, saved) for name, key in keys.items()}
        if update is not None and info is not None:
            shares = update.reset(info, other, kinds)
            for name, key in keys.items():
                shards.fill_share(checkpoint, key, info, shares[name])
            return
        optimizer.state.pop(weight.parameter, None)
        for name, key in keys.items():
            other[name] = torch.empty_like(weight.parameter, dtype=kinds[name])
            checkpoint.fill(key, boxes.full(weight.shape), other[name])
        if other := other or first_state(optimizer, weight.parameter):
            optimizer.state[weight.parameter] = other

    def _load_rest(self, model: Model, record: dict[str, Any], buffers: dict[str, Any], passes: int | None) -> None:
        modules = {
            plain_name(f"{name}.").lstrip("."): module
            for name, module in model.module.named_modules(remove_duplicate=False)
        }
        for name, buffer in model.buffers.items():
            if name not in buffers:
                continue
            if name.endswith(EXTRA_STATE):
                modules[name.removesuffix(EXTRA_STATE)].set_extra_state(self._checkpoint.value(buffers[name]))
            elif isinstance(buffer, torch.Tensor):
                with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                    if "tensor" in buffers[name]:
                        self._checkpoint.fill(buffers[name]["tensor"], boxes.full(buffer.shape), buffer.detach())
                    else:
                        buffer.copy_(self._checkpoint.value(buffers[name]))
        if model.engine is not None:
            model.engine.resume(record["skipped"], passes, record["loss_scale"])


def _placed(device: torch.device, dtypes: dict[torch.dtype, torch.dtype], value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(device, dtypes.get(value.dtype, value.dtype) if value.dim() else value.dtype)


def _set_options(optimizer: torch.optim.Optimizer, groups: list[State], attributes: State, shared: State) -> None:
    """In place, because schedulers and compiled steps hold on to the groups, and to a learning rate's tensor."""
    for group, options in zip(optimizer.param_groups, groups, strict=True):
        for name, value in options.items():
            if isinstance(now := group.get(name), torch.Tensor) and isinstance(value, torch.Tensor | float):
                now.copy_(torch.as_tensor(value, dtype=now.dtype))
            else:
                group[name] = value
    vars(optimizer).update({name: value for name, value in attributes.items() if type(value) in (int, float)})
    for name, value in attributes.items():
        if isinstance(value, torch.Tensor):
            now = vars(optimizer).get(name)
            vars(optimizer)[name] = value.to(now.device) if isinstance(now, torch.Tensor) else value
    state = own_state(optimizer)
    for name in [name for name in state if isinstance(name, str)]:
        del state[name]
    device = next((each.device for group in optimizer.param_groups for each in group["params"]), None)
    state.update(private.tree_map_only(torch.Tensor, lambda each: each.to(device) if each.dim() else each, shared))
