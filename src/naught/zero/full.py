"""Puts one whole tensor together from the ranks' shards, or deals one out to them, a piece at a time.

All ranks call these in the same order, after they have met.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch

from naught.comm.transport import Transport
from naught.layout import Span
from naught.memory.store import Stored, read_into, tile_size
from naught.mesh import Split
from naught.zero.flat import ParamInfo

Reader = Callable[[Span, torch.Tensor], None]  # fills a tensor with a span of the flat buffer that this rank owns


def reader(info: ParamInfo, stored: Stored) -> Reader:
    return lambda span, out: read_into(out, stored, span.start - info.flat.owned.start)


def tiles_of(info: ParamInfo, read: Reader, dtype: torch.dtype) -> Iterator[tuple[Span, torch.Tensor]]:
    """Yield what the shard group holds of a tensor in order, as its own spans with values on the compute device."""
    flat, transport = info.flat, info.flat.resources.transport
    everywhere = flat.owned == flat.layout.full
    for rank, part in flat.layout.holders(info.span):
        for span in part.tiles(tile_size(transport.device)):
            values = torch.empty(span.size, dtype=dtype, device=transport.device)
            if everywhere or rank == transport.rank:
                read(span, values)
            if not everywhere:
                transport.run(partial(transport.broadcast, values, rank), [] if rank == transport.rank else [values])
            yield span.shifted(-info.span.start), values


def assemble(info: ParamInfo, read: Reader, dtype: torch.dtype, device: torch.device | None) -> torch.Tensor | None:
    """Return the whole tensor on `device`, wherever on the mesh it lies. A rank that gives none only takes part."""
    resources, home = info.flat.resources, info.placement.homes[0]
    if info.split is None and resources.pipeline.size == 1:
        return _assemble_piece(info, read, dtype, device)
    place = device or torch.device("cpu")
    if resources.pipeline.rank == home:
        whole = _assemble_piece(info, read, dtype, place)
        assert whole is not None
        if info.split is not None:
            whole = _joined(resources.tensor, whole, info.split)
    else:
        whole = torch.empty(info.full_shape, dtype=dtype, device=place)
    if resources.pipeline.size > 1:
        for span, values in _from_rank(resources.pipeline, whole, home):
            whole.view(-1)[span.start : span.stop].copy_(values)
    return None if device is None else whole


def _joined(transport: Transport, own: torch.Tensor, split: Split) -> torch.Tensor:
    whole = own.new_empty(split.shape)
    for each in map(split.of_rank, range(split.ranks)):
        given = own if each == split else torch.empty(each.tp_shard_shape, dtype=own.dtype, device="meta")
        sections = broadcast(transport, given, own.device, each.rank).chunk(split.sections, split.dim)
        for (start, stop), section in zip(each.ranges, sections, strict=True):
            whole.narrow(split.dim, start, stop - start).copy_(section)
    return whole


def _assemble_piece(
    info: ParamInfo, read: Reader, dtype: torch.dtype, device: torch.device | None
) -> torch.Tensor | None:
    whole = None if device is None else torch.empty(info.shape, dtype=dtype, device=device)
    for span, values in tiles_of(info, read, dtype):
        if whole is not None:
            whole.view(-1)[span.start : span.stop].copy_(values)
    return whole


def _from_rank(transport: Transport, value: torch.Tensor, source: int) -> Iterator[tuple[Span, torch.Tensor]]:
    elements = value.detach().contiguous().view(-1) if transport.rank == source else None
    for span in Span(0, value.numel()).tiles(tile_size(transport.device)):
        if elements is None:
            values = torch.empty(span.size, dtype=value.dtype, device=transport.device)
        else:
            values = elements[span.start : span.stop].to(transport.device)
        transport.run(partial(transport.broadcast, values, source), [values] if elements is None else [])
        yield span, values


def scatter_from(info: ParamInfo, value: torch.Tensor, source: int = 0, changes_only: bool = False) -> None:
    """Make the whole `value` of the job's rank `source` the weights. The others' give only shape and dtype."""
    for span, values in _from_rank(info.flat.resources.world, value, source):
        info.flat.write(*info.share(span, values), changes_only)


def broadcast(transport: Transport, value: torch.Tensor, device: torch.device, source: int = 0) -> torch.Tensor:
    """Return a copy of rank 0's `value`, or of rank `source`'s, on `device`."""
    copy = torch.empty(value.shape, dtype=value.dtype, device=device)
    for span, values in _from_rank(transport, value, source):
        copy.view(-1)[span.start : span.stop].copy_(values)
    return copy
