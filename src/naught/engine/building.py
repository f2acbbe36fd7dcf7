"""Lays a model out in units, and moves its weights into them one unit at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from naught.comm.shared import Shared
from naught.engine.validation import ShardSpec
from naught.layout import Span
from naught.memory.arena import Arena, aligned
from naught.memory.store import tile_size
from naught.weights import Source, settle
from naught.zero import full
from naught.zero.flat import FlatBuffer, ParamInfo
from naught.zero.policy import master_dtype
from naught.zero.resources import Resources
from naught.zero.unit import Unit

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_SLIGHT = 1 / 256  # of the largest unit: a final norm, say


def lay_out(spec: ShardSpec, resources: Resources) -> list[Unit]:
    """One unit for each scope. A parameter that several scopes use is a unit with those that share the same ones.

    Every rank lays out the whole model, the units of other pipeline ranks too.
    """
    placements = {id(parameter): spec.placement(parameter, resources.groups) for _, parameter in spec.parameters}
    users: dict[int, tuple[int, ...]] = {}
    for index, scope in enumerate(spec.scopes):
        for parameter in scope.parameters:
            users[id(parameter)] = (*users.get(id(parameter), ()), index)
    norms = [m for _, root in spec.roots for m in root.modules() if isinstance(m, _BATCH_NORMS)]
    in_batch_norm = {id(parameter) for module in norms for parameter in module.parameters()}
    groups: dict[tuple[tuple[int, ...], ...], dict[tuple[torch.dtype, bool], list[tuple[str, nn.Parameter]]]] = {}
    for name, parameter in spec.parameters:
        dtype = resources.policy.compute_dtype(parameter.dtype, id(parameter) in in_batch_norm)
        kinds = groups.setdefault((users.get(id(parameter), ()), placements[id(parameter)].homes), {})
        kinds.setdefault((dtype, parameter.requires_grad), []).append((name, parameter))
    units = []
    for (scopes, _), kinds in groups.items():
        name = (spec.scopes[scopes[0]].name if scopes else "") or "the model's own parameters"
        flats = [
            FlatBuffer(name, named, [placements[id(parameter)] for _, parameter in named], dtype, resources)
            for (dtype, _), named in kinds.items()
        ]
        units.append(Unit(name, flats, resources))
    sizes = [sum(info.span.size for info in unit.infos) for unit in units]
    largest = max(sizes)
    for unit, size in zip(units, sizes, strict=True):
        unit.slight = size < _SLIGHT * largest
    return units


def allocate(flats: Sequence[FlatBuffer], resources: Resources) -> None:
    """Reserve each kind of long-lived memory in one piece, and cut the flat buffers from it."""
    policy, transport = resources.policy, resources.transport
    whole_store = Arena(resources.device) if policy.one_copy else resources.arena
    wholes = sum(aligned(flat.layout.full.size * flat.dtype.itemsize) for flat in flats)
    if isinstance(near := transport.intra_node, Shared):
        widest = max((master_dtype(flat.dtype).itemsize for flat in flats), default=4)
        columns = min(transport.columns, max((flat.layout.width for flat in flats), default=0))
        near.make_boxes(policy.hosts * columns * max(4, widest))
    needs = dict.fromkeys([resources.arena, resources.weight_store, resources.optimizer_store], 0)
    if isinstance(near, Shared) and policy.one_copy:
        whole_store.adopt(near.share(wholes))
    elif policy.resident:
        needs[resources.arena] += wholes
    for flat in flats:
        if not policy.resident:
            needs[resources.weight_store] += aligned(flat.kept.size * flat.dtype.itemsize)
        if flat.trainable and policy.has_master(flat.dtype):
            needs[resources.optimizer_store] += aligned(flat.owned.size * master_dtype(flat.dtype).itemsize)
    for store, nbytes in needs.items():
        store.reserve(nbytes)
    for flat in flats:
        flat.allocate(whole_store)


def reserve_gradients(flats: Sequence[FlatBuffer], resources: Resources) -> None:
    policy = resources.policy
    needs = dict.fromkeys([resources.arena, resources.optimizer_store], 0)
    for flat in (flat for flat in flats if flat.trainable):
        itemsize = policy.gradient_dtype(flat.dtype).itemsize
        if policy.holds_gradients:
            needs[resources.arena] += aligned(flat.layout.full.size * itemsize)
        if not policy.gradient_in_place:
            needs[resources.optimizer_store] += aligned(flat.owned.size * itemsize)
    for store, nbytes in needs.items():
        store.reserve(nbytes)


def load(unit: Unit, spec: ShardSpec) -> None:
    """Fill a unit with rank 0's weights, and free the parameters' own memory."""
    for flat in unit.flats:
        for info in flat.infos:
            parameter = info.parameter
            if (source := spec.sources.pop(id(parameter), None)) is None:
                full.scatter_from(info, parameter.detach())
                parameter.grad = None
                if info.split:  # a graph from before may keep autograd's node for the whole shape; a new dtype drops it
                    parameter.data = torch.empty(0, dtype=torch.half if parameter.itemsize > 2 else torch.float)
            else:
                _create(info, source, id(parameter) not in spec.differing)
                settle(parameter, flat.placeholder(info))
            unit.show(info)
        flat.publish()
        flat.await_copy()


def _create(info: ParamInfo, source: Source, everywhere: bool) -> None:
    flat, transport = info.flat, info.flat.resources.world
    mine = info.owned.shifted(-info.span.start)
    wanted = mine if everywhere and info.split is None else Span(0, info.full_shape.numel())
    for span in wanted.tiles(tile_size(torch.device("cpu"))):
        if everywhere and not (flat.here and (mine & (info.split.local(span) if info.split else span)).size):
            continue
        if everywhere or transport.rank == 0:
            values = source.read(*span).to(transport.device)
        else:
            values = torch.empty(span.size, dtype=info.given_dtype, device=transport.device)
        flat.write(*info.share(span, values if everywhere else full.broadcast(transport, values, transport.device)))


def load_buffers(spec: ShardSpec, resources: Resources) -> None:
    """Give every rank rank 0's buffers, on the compute device and in their own precision."""
    for _, buffer in spec.buffers:
        source = spec.sources.pop(id(buffer), None)
        value = buffer if source is None else source.read(*Span(0, buffer.numel())).view(buffer.shape)
        if value.layout is torch.strided:
            value = full.broadcast(resources.world, value, resources.device)
        if source is None:
            buffer.data = value.to(resources.device)
        else:
            settle(buffer, value)
