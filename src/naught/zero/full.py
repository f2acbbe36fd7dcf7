"""Puts one full tensor together from the ranks' shards, or scatters one to them, a tile at a time.

All ranks call these in the same order, after a barrier.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch

from naught.comm.transport import Transport
from naught.layout import Span
from naught.memory.store import tile_size
from naught.mesh import Split
from naught.zero.communicators import Communicators
from naught.zero.flat import ParamInfo

Reader = Callable[[Span, torch.Tensor], None]  # fills a tensor with a span of the flat buffer that this rank owns


def assemble(
    comms: Communicators,
    info: ParamInfo,
    read: Reader,
    dtype: torch.dtype,
    device: torch.device | None,
    owner: int | None = None,
) -> torch.Tensor | None:
    """Return the full tensor on `device`, wherever on the mesh it lies. A rank that gives none only takes part.

    Given `owner`, that rank of the shard group has all that the group has.
    """
    home = info.placement.homes[0]
    if not info.placement.tensor_split and comms.pipeline.size == 1:
        return from_shard_group(info, read, dtype, device, owner)
    place = device or torch.device("cpu")
    if comms.pipeline.rank == home:
        full = from_shard_group(info, read, dtype, place, owner)
        assert full is not None
        if info.split is not None and info.placement.tensor_split:
            full = _joined(comms.tensor, full, info.split)
    else:
        full = torch.empty(info.full_shape, dtype=dtype, device=place)
    if comms.pipeline.size > 1:
        for span, values in _broadcast_tiles(comms.pipeline, full, home):
            full.view(-1)[span.start : span.stop].copy_(values)
    return None if device is None else full


def from_shard_group(
    info: ParamInfo, read: Reader, dtype: torch.dtype, device: torch.device | None, owner: int | None = None
) -> torch.Tensor | None:
    """Return all that the shard group has of a tensor: its experts together, but only one tensor rank's shard."""
    place = device or (torch.device("cpu") if info.placement.expert else None)
    full = None if place is None else torch.empty(info.shape, dtype=dtype, device=place)
    for span, values in _tiles_of_shard_group(info, read, dtype, owner):
        if full is not None:
            full.view(-1)[span.within(info.span)].copy_(values)
    if full is not None and info.split and info.placement.expert and (experts := info.engine.comms.experts):
        full = _joined(experts, full, info.split)
    return None if device is None else full


def refresh_copies(info: ParamInfo) -> None:
    """Bring what each rank keeps of one weight up to date with the other ranks' shards."""
    flat = info.flat
    if flat.kept != flat.owned:
        for span, values in _tiles_of_shard_group(info, flat.read, flat.dtype):
            if not (span & flat.owned).size:
                flat.write(span, values)


def _tiles_of_shard_group(
    info: ParamInfo, read: Reader, dtype: torch.dtype, owner: int | None = None
) -> Iterator[tuple[Span, torch.Tensor]]:
    flat, transport = info.flat, info.flat.group.transport
    everywhere = flat.owned == flat.layout.full
    for rank, part in flat.layout.holders(info.span) if owner is None else [(owner, info.span)]:
        for span in part.tiles(tile_size(transport.device)):
            values = torch.empty(span.size, dtype=dtype, device=transport.device)
            if everywhere or rank == transport.rank:
                read(span, values)
            if not everywhere:
                transport.run(partial(transport.broadcast, values, rank), [] if rank == transport.rank else [values])
            yield span, values


def _joined(transport: Transport, own: torch.Tensor, split: Split) -> torch.Tensor:
    full = own.new_empty(split.shape)
    for each in map(split.of_rank, range(split.ranks)):
        given = own if each == split else torch.empty(each.tp_shard_shape, dtype=own.dtype, device="meta")
        sections = broadcast(transport, given, own.device, each.rank).chunk(split.sections, split.dim)
        for (start, stop), section in zip(each.ranges, sections, strict=True):
            full.narrow(split.dim, start, stop - start).copy_(section)
    return full


def _broadcast_tiles(transport: Transport, value: torch.Tensor, source: int) -> Iterator[tuple[Span, torch.Tensor]]:
    elements = value.detach().contiguous().view(-1) if transport.rank == source else None
    for span in Span(0, value.numel()).tiles(tile_size(transport.device)):
        if elements is None:
            values = torch.empty(span.size, dtype=value.dtype, device=transport.device)
        else:
            values = elements[span.start : span.stop].to(transport.device)
        transport.run(partial(transport.broadcast, values, source), [values] if elements is None else [])
        yield span, values


def scatter_from(
    world: Transport, info: ParamInfo, value: torch.Tensor, source: int = 0, changes_only: bool = False
) -> None:
    """Make the full `value` of the job's rank `source` the weights. The others' give only shape and dtype."""
    for span, values in _broadcast_tiles(world, value, source):
        info.flat.write(*info.share(span, values), changes_only)


def broadcast(transport: Transport, value: torch.Tensor, device: torch.device, source: int = 0) -> torch.Tensor:
    """Return a copy of rank 0's `value`, or of rank `source`'s, on `device`."""
    copy = torch.empty(value.shape, dtype=value.dtype, device=device)
    for span, values in _broadcast_tiles(transport, value, source):
        copy.view(-1)[span.start : span.stop].copy_(values)
    return copy
