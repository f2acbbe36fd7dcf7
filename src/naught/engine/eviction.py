"""`naught.offload_states`: moves a model's states from the GPU to CPU memory for a while, such as a rollout.

Each tensor keeps its identity and gets other `data`, so whatever refers to it follows. A stored tensor is read through
windows wherever it lies, so gathers, saves and loads go on working. Only training needs the states back.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch

from naught import private
from naught.engine.engine import Engine
from naught.memory.arena import Resident
from naught.optim.tensorwise import TensorwiseUpdate
from naught.zero.flat import FlatBuffer

STATE_KINDS = ("parameters", "gradients", "optimizer")


class _Movable(NamedTuple):
    kind: str | None  # None for weights that the parameters show, which stay on the device
    tensors: list[torch.Tensor]  # an allocation, and then the views of it


def _tensors(*held: Any) -> list[torch.Tensor]:
    found = [each.tensor if isinstance(each, Resident) else each for each in held]
    return list({id(each): each for each in found if isinstance(each, torch.Tensor) and each.numel()}.values())


def _weights(flat: FlatBuffer) -> _Movable:
    if flat.policy.resident:
        return _Movable(None, _tensors(flat.full, flat.copy, flat.weights))
    return _Movable("parameters" if flat.kept == flat.owned else None, _tensors(flat.copy, flat.weights))


def _movables(engine: Engine) -> Iterator[_Movable]:
    states = engine.states
    known = [_weights(flat) for flat in states.flats]
    for buffer in states.grad_sync.buffers.values():
        own = _tensors(buffer.accumulator if buffer.flat.policy.accumulates_locally else None, buffer.shard)
        together = [own] if buffer.flat.policy.gradient_in_place else [[each] for each in own]
        known += [_Movable("gradients", each) for each in together]
    yield from known
    listed = {id(tensor) for each in known for tensor in each.tensors}
    rest = [tensor for tensor in states.stores.arena.tensors() if id(tensor) not in listed]
    for optimizer in engine.optimizers.all:
        if isinstance(optimizer.update, TensorwiseUpdate):
            rest += _tensors(*private.tree_leaves(list(optimizer.update.states.values())))
    yield from (_Movable("optimizer", [tensor]) for tensor in rest if tensor.dim())


def _move(tensors: list[torch.Tensor], device: torch.device, pin_memory: bool = False) -> None:
    whole, *views = tensors
    copy = torch.empty_like(whole, device=device, pin_memory=pin_memory).copy_(whole)
    for view in views:
        view.data = copy.narrow(0, int(view.storage_offset() - whole.storage_offset()), view.numel())
    whole.data = copy


@torch.inference_mode(False)
@torch.no_grad()
def offload(engine: Engine, kinds: Collection[str], pin_memory: bool) -> None:
    states, device = engine.states, engine.device
    engine.barrier(f"naught.offload_states({sorted(kinds)})")
    if device.type != "cuda":
        return
    states.grad_sync.wait()
    torch.cuda.synchronize(device)
    on_device = [each for each in _movables(engine) if each.tensors and each.tensors[0].is_cuda]
    leaving = [each.tensors for each in on_device if each.kind in kinds]
    blocks = {tensors[0].untyped_storage().data_ptr() for tensors in leaving}
    neighbours = [
        each.tensors
        for each in on_device
        if each.kind not in kinds and each.tensors[0].untyped_storage().data_ptr() in blocks
    ]
    for tensors in leaving:
        _move(tensors, torch.device("cpu"), pin_memory)
        states.offloaded.append(tensors)
    states.stores.arena.end_block()
    for tensors in neighbours:  # they would keep the whole block alive
        _move(tensors, device)
    for flat in (flat for flat in states.flats if flat.policy.resident):
        states.residency.leave(flat.drop_alias(), flat.places)
        for info in flat.infos:
            states.unit_of(info).show(info)
    states.end_write([])  # the program's views of the weights would keep the old block
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()


@torch.inference_mode(False)
@torch.no_grad()
def reload(engine: Engine) -> None:
    engine.barrier("naught.reload_states()")
    offloaded = engine.states.offloaded
    while offloaded:
        _move(offloaded[-1], engine.device)
        offloaded.pop()
