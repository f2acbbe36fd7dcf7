"""Lays a model out in units, and moves its weights into them one unit at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from naught.comm.shared import Shared
from naught.comm.transport import Transport, tile_columns
from naught.engine.validation import ShardSpec
from naught.layout import Span
from naught.memory.arena import Arena, aligned
from naught.memory.store import tile_size
from naught.weights import Source, settle
from naught.zero import full
from naught.zero.communicators import Communicators
from naught.zero.flat import FlatBuffer, ParamInfo
from naught.zero.footprint import Allocation
from naught.zero.policy import master_dtype
from naught.zero.states import ModelStates
from naught.zero.stores import Stores
from naught.zero.unit import Unit

TINY_UNIT = 1 / 256  # of the largest unit: a final norm, say


def lay_out(spec: ShardSpec, comms: Communicators, stores: Stores) -> list[Unit]:
    """One unit for each scope. A parameter that several scopes use is a unit with those that share the same ones.

    Each set of experts is a unit of its own, which fewer ranks shard. Every rank lays out the whole model,
    the units of other pipeline ranks too.
    """
    placements = {id(parameter): spec.placement(parameter, comms.groups) for _, parameter in spec.parameters}
    users: dict[int, tuple[int, ...]] = {}
    for index, scope in enumerate(spec.scopes):
        for parameter in scope.parameters:
            users[id(parameter)] = (*users.get(id(parameter), ()), index)
    sets = {id(parameter): each for each in spec.experts.sets for parameter in each.parameters}
    by_unit: dict[tuple[Any, ...], dict[tuple[torch.dtype, bool], list[tuple[str, nn.Parameter]]]] = {}
    for name, parameter in spec.parameters:
        dtype, experts = spec.dtypes.of[id(parameter)], sets.get(id(parameter))
        scopes = () if experts else users.get(id(parameter), ())
        kinds = by_unit.setdefault((scopes, placements[id(parameter)].homes, experts), {})
        kinds.setdefault((dtype, parameter.requires_grad), []).append((name, parameter))
    laid_out = []
    for (scopes, _, experts), kinds in by_unit.items():
        group = comms.expert_shard if experts else comms.shard
        name = (
            experts.name if experts else spec.scopes[scopes[0]].name if scopes else ""
        ) or "the model's own parameters"
        flats = [
            FlatBuffer(name, named, [placements[id(parameter)] for _, parameter in named], dtype, group, stores)
            for (dtype, _), named in kinds.items()
        ]
        size = sum(info.span.size for flat in flats for info in flat.infos)
        laid_out.append((name, flats, bool(experts) or any(spec.scopes[index].is_block for index in scopes), size))
    # Expert ranks may hold different amounts, and all must find the same units tiny.
    largest = max((size for _, flats, _, size in laid_out if flats[0].group is comms.shard), default=0)
    return [Unit(name, flats, is_block, size < TINY_UNIT * largest) for name, flats, is_block, size in laid_out]


def allocate(states: ModelStates, units: Sequence[Unit], with_gradients: bool) -> None:
    """Reserve the long-lived memory of each tier in one block, and cut the units' flat buffers from it."""
    policy, stores, flats = states.policy, states.stores, [flat for unit in units if unit.here for flat in unit.flats]
    full_store = Arena(policy.device)
    in_one_copy = dict.fromkeys(flat for flat in flats if policy.one_copy and flat.group is states.comms.shard)
    if isinstance(near := states.comms.shard.transport.intra_node, Shared):
        widest = max((master_dtype(flat.dtype).itemsize for flat in states.flats), default=4)
        width = max((flat.layout.width for flat in states.flats if flat.group is states.comms.shard), default=0)
        columns = min(tile_columns(policy.device, policy.ranks), width)
        near.allocate_send_buffers(policy.hosts * columns * max(4, widest))
        if in_one_copy:
            full_store.adopt(near.allocate(sum(aligned(f.layout.full.size * f.dtype.itemsize) for f in in_one_copy)))
    footprints = [flat.footprint for flat in flats]
    weights = [flat.footprint.weights for flat in flats if flat not in in_one_copy]
    _reserve(stores, [each.master for each in footprints] + weights)
    for flat in flats:
        flat.allocate(full_store if flat in in_one_copy else stores.arena)
    if with_gradients:
        _reserve(stores, [each.accumulator for each in footprints] + [each.gradient for each in footprints])


def _reserve(stores: Stores, allocations: Sequence[Allocation]) -> None:
    for tier, store in stores.by_tier.items():
        store.reserve(sum(aligned(each.nbytes) for each in allocations if each.tier == tier))


def load(unit: Unit, spec: ShardSpec, world: Transport) -> None:
    """Fill a unit with rank 0's weights, and free the parameters' own memory."""
    for flat in unit.flats:
        for info in flat.infos:
            parameter = info.parameter
            if (source := spec.sources.pop(id(parameter), None)) is None:
                full.scatter_from(world, info, parameter.detach())
                parameter.grad = None
                if info.split:  # a graph from before may keep autograd's node for the whole shape; a new dtype drops it
                    parameter.data = torch.empty(0, dtype=torch.half if parameter.itemsize > 2 else torch.float)
            else:
                _create(info, source, world, id(parameter) not in spec.differing)
                settle(parameter, flat.placeholder(info))
            unit.show(info)
        flat.start_all_gather()
        flat.wait_all_gather()


def _create(info: ParamInfo, source: Source, transport: Transport, everywhere: bool) -> None:
    flat = info.flat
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


def load_buffers(spec: ShardSpec, world: Transport) -> None:
    """Give every rank rank 0's buffers, on the compute device and in their own precision."""
    for _, buffer in spec.buffers:
        source = spec.sources.pop(id(buffer), None)
        value = buffer if source is None else source.read(*Span(0, buffer.numel())).view(buffer.shape)
        if value.layout is torch.strided:
            value = full.broadcast(world, value, world.device)
        if source is None:
            buffer.data = value.to(world.device)
        else:
            settle(buffer, value)
