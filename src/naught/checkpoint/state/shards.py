"""What this rank holds of a tensor, as pieces in global coordinates: to write them out, and to fill them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from naught.checkpoint.format import boxes
from naught.checkpoint.format.boxes import Box, GlobalPlacement
from naught.checkpoint.format.files import CHUNK
from naught.checkpoint.format.reader import CheckpointReader
from naught.layout import Span
from naught.memory.arena import Resident
from naught.memory.store import Stored, read_into, write_from
from naught.optim.update import Share
from naught.zero.flat import ParamInfo

CPU = torch.device("cpu")


def placement_of(info: ParamInfo) -> GlobalPlacement:
    """Where a parameter, as its shard group sees it, lies in the model's. All global coordinates come from here."""
    own, split = boxes.full(info.shape), info.split
    blocks = [(own, own)]
    if split is not None:
        before, after = own[: split.dim], own[split.dim + 1 :]
        blocks = [
            ((*before, Span(0, span.size).shifted(index * span.size), *after), (*before, span, *after))
            for index, span in enumerate(split.ranges)
        ]
    return GlobalPlacement(tuple(info.full_shape), tuple(info.shape), tuple(blocks), spare=not info.placement.counts)


class Piece(NamedTuple):
    """A box of the tensor under `key`. `chunks` yields it in row-major order, as smaller boxes with their values."""

    key: str
    box: Box
    dtype: torch.dtype
    chunks: Callable[[], Iterator[tuple[Box, torch.Tensor]]]
    on_disk: bool = False

    @property
    def nbytes(self) -> int:
        return boxes.volume(self.box) * self.dtype.itemsize


def pieces_of_tensor(key: str, tensor: torch.Tensor) -> list[Piece]:
    box = boxes.full(tensor.shape)

    def chunks() -> Iterator[tuple[Box, torch.Tensor]]:
        return ((slab, tensor.detach()[boxes.within(slab, box)]) for slab in boxes.slabs(box, tensor.shape, CHUNK))

    return [Piece(key, box, tensor.dtype, chunks)] if tensor.numel() else []


def weights_of(info: ParamInfo) -> Share:
    """This rank's part of a parameter, at the best precision that is kept."""
    span = info.owned.shifted(-info.span.start) if info.flat.here else Span(0, 0)
    return Share(info.flat.precise, info.owned.start - info.flat.owned.start, span)


def pieces_of_share(key: str, info: ParamInfo, share: Share) -> list[Piece]:
    """The pieces that this rank has to write, of a tensor with the shape of `info`."""
    placement, span = placement_of(info), share.span
    if info.flat.policy.config.stage == 0:  # every rank has all of it
        span &= info.flat.layout.shard(info.flat.group.rank).shifted(-info.span.start)

    def chunks(local: Box, box: Box) -> Iterator[tuple[Box, torch.Tensor]]:
        for slab in boxes.slabs(local, info.shape, CHUNK):
            hull = boxes.hull(slab, info.shape)
            if (flat := _view(share, hull)) is None:
                flat = torch.empty(hull.size, dtype=share.stored.dtype, device=CPU)
                read_into(flat, share.stored, share.position(hull))
            yield boxes.moved(slab, local, box), flat.as_strided(boxes.sizes(slab), boxes.strides(info.shape))

    on_disk = _in_memory(share.stored) is None
    cover = () if placement.spare else placement.cover(span)
    return [Piece(key, box, share.stored.dtype, partial(chunks, local, box), on_disk) for local, box in cover]


def fill_share(
    checkpoint: CheckpointReader, key: str, info: ParamInfo, share: Share, copy: Stored | None = None
) -> None:
    """Read this rank's part of a tensor with the shape of `info`. `copy` lies like it, and gets the values too."""
    placement = placement_of(info)
    for span in share.span.tiles(CHUNK):
        view = _view(share, span)
        flat = torch.empty(span.size, dtype=share.stored.dtype, device=CPU) if view is None else view
        for local, box in placement.cover(span):
            first = flat[boxes.hull(local, info.shape).start - span.start :]
            checkpoint.fill(key, box, first.as_strided(boxes.sizes(local), boxes.strides(info.shape)))
        if view is None:
            write_from(flat, share.stored, share.position(span))
        if copy is not None:
            write_from(flat, copy, share.position(span))


def _in_memory(stored: Stored) -> torch.Tensor | None:
    return stored.tensor if isinstance(stored, Resident) else stored.view(CPU)


def _view(share: Share, span: Span) -> torch.Tensor | None:
    tensor = _in_memory(share.stored)
    return None if tensor is None else tensor.narrow(0, share.position(span), span.size)
