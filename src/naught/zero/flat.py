"""A flat buffer of parameters with one dtype, and this rank's share of its weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from naught.comm.shared import Shared
from naught.layout import Layout, Span
from naught.memory.arena import Arena, Resident
from naught.memory.store import Access, Stored, piece, walk
from naught.mesh import Placement, Split
from naught.streams import DONE, Pending
from naught.zero.policy import is_real, master_dtype
from naught.zero.resources import Resources


@dataclass(eq=False)
class Slot:
    """A parameter's place in a flat buffer. Where tensor ranks split it, `shape` and `span` are this rank's piece."""

    name: str
    parameter: nn.Parameter
    shape: torch.Size
    given_dtype: torch.dtype
    flat: Flat = field(repr=False)
    span: Span
    placement: Placement
    host: Any = field(default=None, repr=False)  # the engine, which the parameter's guard calls
    lent: int = 0  # how many `naught.gathered` blocks the user holds it in

    @cached_property
    def owned(self) -> Span:
        """The part that this rank updates, in the coordinates of the flat buffer."""
        return self.span & self.flat.owned

    @property
    def first_rank(self) -> int:
        """The rank in whose shard it begins."""
        return min(self.span.start // self.flat.layout.width, self.flat.layout.ranks - 1)

    @property
    def split(self) -> Split | None:
        return self.placement.split

    @property
    def whole_shape(self) -> torch.Size:
        return self.shape if self.split is None else torch.Size(self.split.shape)

    def share(self, span: Span, values: torch.Tensor) -> tuple[Span, torch.Tensor]:
        """This tensor rank's share of the `values` in a span of the whole tensor, and where it lies in the buffer."""
        if self.split is not None:
            boxes = [(values[box.span.within(span)].view(box.rows, -1), box) for box in self.split.boxes(span)]
            values = torch.cat([torch.cat([rows[:, at] for at in box.columns], 1).view(-1) for rows, box in boxes])
            span = self.split.local(span)
        return span.shifted(self.span.start), values

    def view(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[self.span.start : self.span.stop].view(self.shape)


def piece_of(whole: torch.Tensor, split: Split | None) -> torch.Tensor:
    """One tensor rank's piece of a tensor."""
    if split is None:
        return whole
    parts = [whole.narrow(split.dim, each.start, each.size) for each in split.ranges]
    return parts[0] if len(parts) == 1 else torch.cat(parts, split.dim)


def read_into(out: torch.Tensor, stored: Stored, start: int = 0) -> None:
    """Fill `out` from `stored`, beginning at its element `start`."""
    if (view := stored.view(out.device)) is not None:
        out.copy_(view[start : start + out.numel()])
        return
    span = Span(start, start + out.numel())
    pieces = list(span.pieces(piece(out.device)))
    for (values,), each in zip(walk(([Access(stored, *each)] for each in pieces), out.device), pieces, strict=True):
        out[each.within(span)].copy_(values)


def write_from(values: torch.Tensor, stored: Stored, start: int = 0) -> None:
    """Store `values`, beginning at the element `start` of `stored`."""
    span = Span(start, start + values.numel())
    for each in span.pieces(piece(values.device)):
        window = stored.open(*each, values.device, read=False)
        window.get().copy_(values[each.within(span)])
        window.close(True)


class Flat:
    """`weights` and `master` hold the span `owned`, and `copy` the span `kept` around it. `whole` is all the weights,
    while they are at hand.

    A flat buffer that is not `here`, but on other pipeline ranks, has the same layout and no memory.
    """

    weights: Stored
    copy: Stored

    def __init__(
        self,
        name: str,
        named: Sequence[tuple[str, nn.Parameter]],
        placements: Sequence[Placement],
        dtype: torch.dtype,
        resources: Resources,
    ) -> None:
        self.name, self.dtype, self.resources = name, dtype, resources
        self.here = placements[0].here
        placed = [(name, parameter, each) for (name, parameter), each in zip(named, placements, strict=True)]
        # Pieces may differ in size. All get the room of the largest, so that tensor ranks cut their shards alike.
        self.layout = Layout(
            tuple(at.split.room if at.split else p.numel() for _, p, at in placed), resources.peers.size
        )
        self.owned = resources.policy.owned(self.layout, resources.transport.rank)
        self.kept = resources.policy.kept(self.layout, resources.transport.rank)
        self.slots: list[Slot] = []
        for (name, parameter, at), (start, _) in zip(placed, self.layout.spans, strict=True):
            shape = torch.Size(at.split.piece_shape) if at.split else parameter.shape
            self.slots.append(
                Slot(name, parameter, shape, parameter.dtype, self, Span(start, start + shape.numel()), at)
            )
        self.trainable = any(parameter.requires_grad for _, parameter in named)
        self.master: Stored | None = None
        self.whole: torch.Tensor | None = None
        with torch.inference_mode(False):
            self._nothing = torch.full((), torch.nan if is_real(dtype) else 0, device=resources.device).to(dtype)
        self.weights = self.copy = Resident(self._nothing.new_empty(0))
        self._publishing: Pending = DONE

    @property
    def precise(self) -> Stored:
        """The owned weights at the best precision that is kept: what the optimizer updates."""
        return self.weights if self.master is None else self.master

    def placeholder(self, slot: Slot) -> torch.Tensor:
        """The data of a released parameter: the true shape on one element, so that even a stray read is safe."""
        return self._nothing.expand(slot.shape)

    def allocate(self, whole_store: Arena) -> None:
        resources = self.resources
        if resources.policy.resident:
            self.whole = whole = whole_store.allocate(self.layout.whole.size, self.dtype).tensor
            self.weights = self.copy = Resident(whole[self.kept.start : self.kept.stop])
        else:
            self.weights = self.copy = resources.weight_store.allocate(self.kept.size, self.dtype)
        if self.kept != self.owned:
            self.weights = Resident(self._copy_here()[self.owned.within(self.kept)])
        if self.trainable and resources.policy.has_master(self.dtype):
            self.master = resources.optimizer_store.allocate(self.owned.size, master_dtype(self.dtype))

    def _copy_here(self) -> torch.Tensor:
        copy = self.copy.view(self.resources.device)
        assert copy is not None, "only a bare shard is offloaded"
        return copy

    def thaw(self) -> None:
        """Give weights that were frozen at first their master copy."""
        if not self.trainable:
            self.trainable = True
            if self.here and self.resources.policy.has_master(self.dtype):
                self.master = self.resources.optimizer_store.allocate(self.owned.size, master_dtype(self.dtype))
                for each in Span(0, self.owned.size).pieces(piece(self.resources.device)):
                    values = torch.empty(each.size, dtype=self.dtype, device=self.resources.device)
                    read_into(values, self.weights, each.start)
                    write_from(values, self.master, each.start)

    def write(self, span: Span, values: torch.Tensor, changes_only: bool = False) -> None:
        """Set a span of the weights, in every copy that this rank answers for.

        With `changes_only`, an element that equals its compute weight keeps its more precise master.
        """
        if self.here and (mine := span & self.owned).size:
            start, own = mine.start - self.owned.start, values[mine.within(span)]
            if self.master is not None:
                precise = own
                if changes_only:
                    before, precise = torch.empty_like(own), torch.empty_like(own, dtype=self.master.dtype)
                    read_into(before, self.weights, start)
                    read_into(precise, self.master, start)
                    precise = torch.where(own == before, precise, own)
                write_from(precise, self.master, start)
            write_from(own, self.weights, start)
        for side in (span & self.kept).without(self.owned) if self.here else ():
            self._copy_here()[side.within(self.kept)].copy_(values[side.within(span)])
        if self.whole is not None and not self.resources.policy.resident:
            self.whole[span.start : span.stop].copy_(values)

    def publish(self) -> None:
        """Start to bring every rank's copy up to date with the shards. All ranks call it in one order.

        The next forward pass runs beside it, and calls `await_copy` unit by unit.
        """
        if self.here and self.kept != self.owned:
            stale = [self._copy_here()[side.within(self.kept)] for side in self.kept.without(self.owned)]
            self._publishing = self.resources.transport.submit(self._publish, stale, "gather", self.name)

    def _publish(self) -> None:
        policy, transport = self.resources.policy, self.resources.transport
        level = transport if self.kept == self.layout.whole else transport.between
        level.gather(self._copy_here(), policy.rounds_weights(self.dtype))
        if policy.one_copy and isinstance(transport.within, Shared):
            transport.within.ring()  # the other rails' parts of the shared copy are then there too

    def await_copy(self) -> None:
        self._publishing.wait()
        self._publishing = DONE

    def fill(self, whole: torch.Tensor) -> None:
        """Gather all the weights into `whole`. It is work for the stream, so it follows any publishing."""
        transport = self.resources.transport
        read_into(whole[self.kept.start : self.kept.stop], self.copy)
        if self.kept == self.owned:
            transport.gather(whole, self.resources.policy.rounds_weights(self.dtype))
        else:
            transport.within.gather(whole)

    def close(self) -> None:
        self.weights = self.copy = Resident(self._nothing.new_empty(0))
        self.master = self.whole = None
        self._publishing = DONE
