"""Lays a model out in units, and moves its weights into them one unit at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from naught.comm.shared import Shared
from naught.engine.admission import Order
from naught.layout import Span
from naught.memory.arena import Arena, aligned
from naught.memory.store import piece
from naught.weights import Source, settle
from naught.zero import whole
from naught.zero.flat import Flat, Slot
from naught.zero.policy import master_dtype
from naught.zero.resources import Resources
from naught.zero.unit import Unit

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_SLIGHT = 1 / 256  # of the largest unit: a final norm, say


def lay_out(order: Order, resources: Resources) -> list[Unit]:
    """One unit for each scope. A parameter that several scopes use is a unit with those that share the same ones.

    Every rank lays out the whole model, the units of other pipeline ranks too.
    """
    placements = {id(parameter): order.placement(parameter, resources.peers) for _, parameter in order.parameters}
    users: dict[int, tuple[int, ...]] = {}
    for index, scope in enumerate(order.scopes):
        for parameter in scope.parameters:
            users[id(parameter)] = (*users.get(id(parameter), ()), index)
    norms = [m for _, root in order.roots for m in root.modules() if isinstance(m, _BATCH_NORMS)]
    in_batch_norm = {id(parameter) for module in norms for parameter in module.parameters()}
    groups: dict[tuple[tuple[int, ...], ...], dict[tuple[torch.dtype, bool], list[tuple[str, nn.Parameter]]]] = {}
    for name, parameter in order.parameters:
        dtype = resources.policy.compute_dtype(parameter.dtype, id(parameter) in in_batch_norm)
        kinds = groups.setdefault((users.get(id(parameter), ()), placements[id(parameter)].homes), {})
        kinds.setdefault((dtype, parameter.requires_grad), []).append((name, parameter))
    units = []
    for (scopes, _), kinds in groups.items():
        name = (order.scopes[scopes[0]].name if scopes else "") or "the model's own parameters"
        flats = [
            Flat(name, named, [placements[id(parameter)] for _, parameter in named], dtype, resources)
            for (dtype, _), named in kinds.items()
        ]
        units.append(Unit(name, flats, resources))
    sizes = [sum(slot.span.size for slot in unit.slots) for unit in units]
    largest = max(sizes)
    for unit, size in zip(units, sizes, strict=True):
        unit.slight = size < _SLIGHT * largest
    return units


def allocate(flats: Sequence[Flat], resources: Resources) -> None:
    """Reserve each kind of long-lived memory in one piece, and cut the flat buffers from it."""
    policy, transport = resources.policy, resources.transport
    whole_store = Arena(resources.device) if policy.one_copy else resources.arena
    wholes = sum(aligned(flat.layout.whole.size * flat.dtype.itemsize) for flat in flats)
    if isinstance(near := transport.within, Shared):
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


def reserve_gradients(flats: Sequence[Flat], resources: Resources) -> None:
    policy = resources.policy
    needs = dict.fromkeys([resources.arena, resources.optimizer_store], 0)
    for flat in (flat for flat in flats if flat.trainable):
        itemsize = policy.gradient_dtype(flat.dtype).itemsize
        if policy.holds_gradients:
            needs[resources.arena] += aligned(flat.layout.whole.size * itemsize)
        if not policy.gradient_in_place:
            needs[resources.optimizer_store] += aligned(flat.owned.size * itemsize)
    for store, nbytes in needs.items():
        store.reserve(nbytes)


def load(unit: Unit, order: Order) -> None:
    """Fill a unit with rank 0's weights, and free the parameters' own memory."""
    for flat in unit.flats:
        for slot in flat.slots:
            parameter = slot.parameter
            if (source := order.sources.pop(id(parameter), None)) is None:
                whole.deal(slot, parameter.detach())
                parameter.grad = None
                if slot.split:  # a graph from before may keep autograd's node for the whole shape; a new dtype drops it
                    parameter.data = torch.empty(0, dtype=torch.half if parameter.itemsize > 2 else torch.float)
            else:
                _create(slot, source, id(parameter) not in order.differing)
                settle(parameter, flat.placeholder(slot))
            unit.show(slot)
        flat.publish()
        flat.await_copy()


def _create(slot: Slot, source: Source, everywhere: bool) -> None:
    flat, transport = slot.flat, slot.flat.resources.everyone
    mine = slot.owned.shifted(-slot.span.start)
    wanted = mine if everywhere and slot.split is None else Span(0, slot.whole_shape.numel())
    for span in wanted.pieces(piece(torch.device("cpu"))):
        if everywhere and not (flat.here and (mine & (slot.split.local(span) if slot.split else span)).size):
            continue
        if everywhere or transport.rank == 0:
            values = source.read(*span).to(transport.device)
        else:
            values = torch.empty(span.size, dtype=slot.given_dtype, device=transport.device)
        flat.write(*slot.share(span, values if everywhere else whole.first_ranks(transport, values, transport.device)))


def load_buffers(order: Order, resources: Resources) -> None:
    """Give every rank rank 0's buffers, on the compute device and in their own precision."""
    for _, buffer in order.buffers:
        source = order.sources.pop(id(buffer), None)
        value = buffer if source is None else source.read(*Span(0, buffer.numel())).view(buffer.shape)
        if value.layout is torch.strided:
            value = whole.first_ranks(resources.everyone, value, resources.device)
        if source is None:
            buffer.data = value.to(resources.device)
        else:
            settle(buffer, value)
