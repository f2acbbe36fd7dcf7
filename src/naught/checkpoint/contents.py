"""Builds each rank's record for the manifest from its models and optimizers, and merges the records on rank 0."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import torch

import naught
from naught.checkpoint.export.description import describe
from naught.checkpoint.format import files, values
from naught.checkpoint.format.reader import tensor_from
from naught.checkpoint.state import frozen, randomness, shards
from naught.checkpoint.state.shards import Piece
from naught.checkpoint.state.stateful import Model, Stateful, Weight, key_of
from naught.errors import CheckpointError
from naught.optim.lockstep import LockstepUpdate
from naught.optim.update import Share, Update, is_elementwise, own_state
from naught.proxy.tensor import Proxy

# Options that choose an optimizer's implementation for the current machine, so a load must not overwrite them.
UNSAVED_OPTIONS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
Tensors = dict[str, torch.Tensor]


def pieces_of_weight(weight: Weight, rank: int) -> list[Piece]:
    """The pieces of a parameter that this rank writes."""
    if weight.info is not None:
        return shards.pieces_of_share(weight.key, weight.info, shards.weights_of(weight.info))
    return shards.pieces_of_tensor(weight.key, weight.parameter) if rank == 0 else []


class Contents:
    """This rank's `record` for the manifest, and the `pieces` that it has to write. Constructing it is a collective."""

    def __init__(self, stateful: Stateful, extra: Any, failed: str, with_frozen: bool = True) -> None:
        self._stateful, self._extra = stateful, extra
        self.pieces: list[Piece] = []
        self.record: dict[str, Any] = {"tensors": {}}
        self._digests = stateful.run_on_all_ranks(self._survey, failed)
        self._exports = [describe(index, model) for index, model in enumerate(stateful.models)]
        stateful.barrier()
        self._left_out = [] if with_frozen else frozen.leave_out(stateful, [each for each, _ in self._exports], failed)
        in_lockstep = [
            each for each in map(stateful.update_of, stateful.optimizers) if isinstance(each, LockstepUpdate)
        ]
        try:
            for update in in_lockstep:
                update.gather_for_checkpoint()
            stateful.run_on_all_ranks(self._collect, failed)
        finally:
            for update in in_lockstep:
                update.forget_gathered()

    def _survey(self) -> list[str]:
        self._stateful.survey()
        return [self._digest(encode) for encode in (self._buffers, self._extras)]

    def _buffers(self, prefix: str, tensors: Tensors) -> Any:
        return [
            {
                name: values.encode(value, f"The model's {name}", prefix + key_of(index, name), tensors)
                for name, value in model.buffers.items()
            }
            for index, model in enumerate(self._stateful.models)
        ]

    def _extras(self, prefix: str, tensors: Tensors) -> Any:
        return values.encode(self._extra, "extra", f"{prefix}extra", tensors)

    def _digest(self, encode: Any) -> str:
        """A hash of this rank's values. They are saved only if it differs from rank 0's."""
        tensors: Tensors = {}
        digest = hashlib.sha256(json.dumps(encode("", tensors)).encode())
        for key, tensor in tensors.items() if self._stateful.size > 1 else ():
            digest.update(f"{tensor.dtype}{tensor.shape}".encode())
            for piece in shards.pieces_of_tensor(key, tensor):
                for _, chunk in piece.chunks():
                    digest.update(files.bytes_of(chunk))
        return digest.hexdigest()

    def _collect(self) -> None:
        stateful, record, rank = self._stateful, self.record, self._stateful.rank
        tensors: Tensors = {}
        for weight in stateful.weights.values():
            self._add(weight.key, weight.dtype, weight.shape, pieces_of_weight(weight, rank))
        record["optimizers"] = []
        for index, optimizer in enumerate(stateful.optimizers):
            record["optimizers"].append(outer := self._optimizer(str(index), optimizer, tensors))
            for path, inner in stateful.inner(optimizer).items():
                shared = inner.state is optimizer.state
                outer.setdefault("inner", {})[path] = self._optimizer(f"{index}.{path}", inner, tensors, not shared)
        own = {
            "random": values.encode(randomness.capture(stateful.device), "random", f"rank/{rank}/random", tensors),
            "mesh": stateful.mesh,
            "passes": [model.engine and model.engine.states.grad_sync.expected_passes for model in stateful.models],
        }
        if self._digests[rank][0] != self._digests[0][0]:
            own["buffers"] = self._buffers(f"rank/{rank}/", tensors)
        if self._digests[rank][1] != self._digests[0][1] and self._extra is not None:
            own["extra"] = self._extras(f"rank/{rank}/", tensors)
        record["ranks"] = [own]
        if rank == 0:
            record["writer"] = {"naught": naught.__version__, "torch": str(torch.__version__)}
            record["layout"] = self._layout()
            record["extra"] = self._extras("", tensors)
            record["models"] = []
            for model, buffers, (export, made) in zip(
                stateful.models, self._buffers("", tensors), self._exports, strict=True
            ):
                record["models"].append(_model(model) | {"buffers": buffers, "export": export})
                tensors |= made
            for described, left_out in zip(record["models"], self._left_out, strict=False):
                described |= left_out
        for key, tensor in tensors.items():
            self._add(key, tensor.dtype, tensor.shape, shards.pieces_of_tensor(key, tensor))

    def _add(self, key: str, dtype: torch.dtype, shape: Sequence[int], pieces: list[Piece]) -> None:
        if dtype not in files.DTYPE_NAMES:
            raise CheckpointError(f"{key} is a tensor of {dtype}, which safetensors cannot hold. Nothing was saved.")
        self.record["tensors"][key] = {"dtype": files.DTYPE_NAMES[dtype], "shape": list(shape), "pieces": []}
        self.pieces += pieces

    def _layout(self) -> dict[str, Any]:
        """The parallel layout, for `naught inspect`. Loading does not use it."""
        layout: dict[str, Any] = {"ranks": self._stateful.size, "device": self._stateful.device.type}
        for engine in self._stateful.engines[:1]:
            layout |= {"stage": engine.config.stage, "transport": engine.comms.shard.transport.name}
            for field in (
                "precision",
                "offload_optimizer",
                "offload_parameters",
                "tensor_parallel",
                "pipeline_parallel",
                "sequence_parallel",
            ):
                layout |= {field: value} if (value := getattr(engine.config, field)) not in (None, 1) else {}
        return layout

    def _optimizer(
        self, index: str, optimizer: torch.optim.Optimizer, tensors: Tensors, with_state: bool = True
    ) -> dict[str, Any]:
        kind, key, update = type(optimizer).__name__, f"optimizer/{index}", self._stateful.update_of(optimizer)
        record: dict[str, Any] = {"class": kind, "parameters": {}, "state": {}}
        for group, weight in self._stateful.members(optimizer):
            record["parameters"][weight.key] = group
            if with_state and (state := self._state(f"{key}/{weight.key}", optimizer, update, weight, tensors)):
                record["state"][weight.key] = state
        if self._stateful.rank == 0:
            groups = [
                {name: value for name, value in group.items() if name not in UNSAVED_OPTIONS and not callable(value)}
                for group in optimizer.param_groups
            ]
            # An optimizer may keep counters as attributes, or state that belongs to no parameter.
            numbers = {
                name: value
                for name, value in vars(optimizer).items()
                if type(value) in (int, float, torch.Tensor, Proxy)
            }
            shared = {name: value for name, value in own_state(optimizer).items() if isinstance(name, str)}
            if isinstance(update, LockstepUpdate):
                numbers, shared = update.gathered((numbers, shared))
            record["groups"] = values.encode(groups, f"{kind}.param_groups", f"{key}/groups", tensors)
            record["attributes"] = values.encode(numbers, kind, f"{key}/attributes", tensors)
            record["shared"] = values.encode(shared, f"{kind}.state", f"{key}/shared", tensors)
        return record

    def _state(
        self, key: str, optimizer: torch.optim.Optimizer, update: Update | None, weight: Weight, tensors: Tensors
    ) -> dict[str, Any] | None:
        """Add this rank's pieces of one parameter's state. One of the ranks that hold it returns its record."""
        info = weight.info
        if update is None or info is None:
            reports = self._stateful.rank == 0
            state = optimizer.state.get(weight.parameter, {}) if reports else {}
        else:
            reports = info.placement.first and update.speaks_for(info)
            state = update.held(info) or {}
        elementwise, other = {}, {}
        for name, value in state.items():
            if isinstance(value, Share) and info is not None:
                elementwise[name] = inner = f"{key}/{name}"
                self._add(inner, value.stored.dtype, weight.shape, shards.pieces_of_share(inner, info, value))
            elif update is None and is_elementwise(name, value, weight.shape):
                elementwise[name] = f"{key}/{name}"
                tensors[elementwise[name]] = value
            else:
                other[name] = value
        if not state or not reports:
            return None
        what = f"{type(optimizer).__name__}.state[{weight.name}]"
        return {"elementwise": elementwise, "other": values.encode(other, what, key, tensors)}


def _model(model: Model) -> dict[str, Any]:
    engine = model.engine
    return {
        "class": type(getattr(model.module, "_orig_mod", model.module)).__name__,
        "parameters": {
            name: {"tensor": weight.key, "trainable": weight.parameter.requires_grad}
            for name, weight in model.weights.items()
        },
        "loss_scale": None if engine is None else engine.states.scaler.state_dict(),
        "skipped": 0 if engine is None else engine.optimizers.skipped,
    }


def merge(records: list[dict[str, Any]]) -> dict[str, Any]:
    """The manifest's contents from each rank's record. Raises if the ranks' pieces do not cover a tensor."""
    merged = records[0]
    for record in records[1:]:
        merged["files"] += record["files"]
        merged["ranks"] += record["ranks"]
        for ours, theirs in zip(merged["optimizers"], record["optimizers"], strict=True):
            ours["parameters"] |= theirs["parameters"]
            ours["state"] |= theirs["state"]
            for path, inner in theirs.get("inner", {}).items():
                ours["inner"][path]["state"] |= inner["state"]
        for key, tensor in record["tensors"].items():
            if (known := merged["tensors"].setdefault(key, tensor)) is not tensor:
                if not known["pieces"]:  # a pipeline rank without the tensor does not know its master's dtype
                    known["dtype"] = tensor["dtype"]
                known["pieces"] += tensor["pieces"]
    for key, tensor in merged["tensors"].items():
        try:
            tensor_from(tensor)
        except ValueError:
            raise CheckpointError(
                f"The ranks' pieces do not make up {key}, so nothing was saved. Pass the same models and optimizers, "
                "in the same order, on every rank."
            ) from None
    return merged
