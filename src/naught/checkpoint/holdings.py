"""What this rank holds of a tensor, as pieces in global coordinates: to write them out, and to fill them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from naught.checkpoint import boxes
from naught.checkpoint.boxes import Box, Placement
from naught.checkpoint.files import CHUNK
from naught.checkpoint.reader import Checkpoint
from naught.layout import Span
from naught.memory.arena import Resident
from naught.memory.store import Stored
from naught.optim.update import Share
from naught.zero.flat import Slot, read_into, write_from

CPU = torch.device("cpu")


def placement_of(slot: Slot) -> Placement:
    """Where a parameter, as its shard group sees it, lies in the model's. All global coordinates come from here."""
    own, split = boxes.whole(slot.shape), slot.split
    blocks = [(own, own)]
    if split is not None:
        before, after = own[: split.dim], own[split.dim + 1 :]
        blocks = [
            ((*before, Span(0, span.size).shifted(index * span.size), *after), (*before, span, *after))
            for index, span in enumerate(split.ranges)
        ]
    return Placement(tuple(slot.whole_shape), tuple(slot.shape), tuple(blocks), spare=not slot.placement.counts)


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
    box = boxes.whole(tensor.shape)

    def chunks() -> Iterator[tuple[Box, torch.Tensor]]:
        return ((slab, tensor.detach()[boxes.within(slab, box)]) for slab in boxes.slabs(box, tensor.shape, CHUNK))

    return [Piece(key, box, tensor.dtype, chunks)] if tensor.numel() else []


def weights_of(slot: Slot) -> Share:
    """This rank's part of a parameter, at the best precision that is kept."""
    span = slot.owned.shifted(-slot.span.start) if slot.flat.here else Span(0, 0)
    return Share(slot.flat.precise, slot.owned.start - slot.flat.owned.start, span)


def pieces_of_share(key: str, slot: Slot, share: Share) -> list[Piece]:
    """The pieces that this rank has to write, of a tensor with the shape of `slot`."""
    placement, span, resources = placement_of(slot), share.span, slot.flat.resources
    if resources.policy.config.stage == 0:  # every rank has all of it
        span &= slot.flat.layout.shard(resources.transport.rank).shifted(-slot.span.start)

    def chunks(local: Box, box: Box) -> Iterator[tuple[Box, torch.Tensor]]:
        for slab in boxes.slabs(local, slot.shape, CHUNK):
            hull = boxes.hull(slab, slot.shape)
            if (flat := _view(share, hull)) is None:
                flat = torch.empty(hull.size, dtype=share.stored.dtype, device=CPU)
                read_into(flat, share.stored, share.position(hull))
            yield boxes.moved(slab, local, box), flat.as_strided(boxes.sizes(slab), boxes.strides(slot.shape))

    on_disk = _in_memory(share.stored) is None
    cover = () if placement.spare else placement.cover(span)
    return [Piece(key, box, share.stored.dtype, partial(chunks, local, box), on_disk) for local, box in cover]


def fill_share(checkpoint: Checkpoint, key: str, slot: Slot, share: Share, copy: Stored | None = None) -> None:
    """Read this rank's part of a tensor with the shape of `slot`. `copy` lies like it, and gets the values too."""
    placement = placement_of(slot)
    for span in share.span.pieces(CHUNK):
        view = _view(share, span)
        flat = torch.empty(span.size, dtype=share.stored.dtype, device=CPU) if view is None else view
        for local, box in placement.cover(span):
            first = flat[boxes.hull(local, slot.shape).start - span.start :]
            checkpoint.fill(key, box, first.as_strided(boxes.sizes(local), boxes.strides(slot.shape)))
        if view is None:
            write_from(flat, share.stored, share.position(span))
        if copy is not None:
            write_from(flat, copy, share.position(span))


def _in_memory(stored: Stored) -> torch.Tensor | None:
    return stored.tensor if isinstance(stored, Resident) else stored.view(CPU)


def _view(share: Share, span: Span) -> torch.Tensor | None:
    tensor = _in_memory(share.stored)
    return None if tensor is None else tensor.narrow(0, share.position(span), span.size)
