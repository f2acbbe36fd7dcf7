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
from naught.memory.store import Stored, read_into, tile_size, write_from
from naught.mesh import Placement, Split
from naught.streams import DONE, Pending
from naught.zero.policy import is_real, master_dtype
from naught.zero.resources import Resources


@dataclass(eq=False)
class ParamInfo:
    """A parameter's place in a flat buffer. Where tensor ranks split it, `shape` and `span` are this rank's piece."""

    name: str
    parameter: nn.Parameter
    shape: torch.Size
    given_dtype: torch.dtype
    flat: FlatBuffer = field(repr=False)
    span: Span
    placement: Placement
    engine: Any = field(default=None, repr=False)  # the engine, which the parameter's guard calls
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
    def full_shape(self) -> torch.Size:
        return self.shape if self.split is None else torch.Size(self.split.shape)

    def share(self, span: Span, values: torch.Tensor) -> tuple[Span, torch.Tensor]:
        """This tensor rank's share of the `values` in a span of the whole tensor, and where it lies in the buffer."""
        if self.split is not None:
            boxes = [(values[box.span.within(span)].view(box.rows, -1), box) for box in self.split.boxes(span)]
            values = torch.cat([torch.cat([rows[:, at] for at in box.columns], 1).view(-1) for rows, box in boxes])
            span = self.split.local(span)
        return span.shifted(self.span.start), values

    def view(self, full: torch.Tensor) -> torch.Tensor:
        return full[self.span.start : self.span.stop].view(self.shape)


def tp_shard_of(full: torch.Tensor, split: Split | None) -> torch.Tensor:
    """One tensor rank's piece of a tensor."""
    if split is None:
        return full
    parts = [full.narrow(split.dim, each.start, each.size) for each in split.ranges]
    return parts[0] if len(parts) == 1 else torch.cat(parts, split.dim)


class FlatBuffer:
    """`weights` and `master` hold the span `owned`, and `copy` the span `kept` around it. `full` is all the weights,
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
            tuple(at.split.room if at.split else p.numel() for _, p, at in placed), resources.groups.size
        )
        self.owned = resources.policy.owned(self.layout, resources.transport.rank)
        self.kept = resources.policy.kept(self.layout, resources.transport.rank)
        self.infos: list[ParamInfo] = []
        for (name, parameter, at), (start, _) in zip(placed, self.layout.spans, strict=True):
            shape = torch.Size(at.split.tp_shard_shape) if at.split else parameter.shape
            self.infos.append(
                ParamInfo(name, parameter, shape, parameter.dtype, self, Span(start, start + shape.numel()), at)
            )
        self.trainable = any(parameter.requires_grad for _, parameter in named)
        self.master: Stored | None = None
        self.full: torch.Tensor | None = None
        with torch.inference_mode(False):
            self._nothing = torch.full((), torch.nan if is_real(dtype) else 0, device=resources.device).to(dtype)
        self.weights = self.copy = Resident(self._nothing.new_empty(0))
        self._publishing: Pending = DONE

    @property
    def precise(self) -> Stored:
        """The owned weights at the best precision that is kept: what the optimizer updates."""
        return self.weights if self.master is None else self.master

    def placeholder(self, info: ParamInfo) -> torch.Tensor:
        """The data of a released parameter: the true shape on one element, so that even a stray read is safe."""
        return self._nothing.expand(info.shape)

    def allocate(self, whole_store: Arena) -> None:
        resources = self.resources
        if resources.policy.resident:
            self.full = full = whole_store.allocate(self.layout.full.size, self.dtype).tensor
            self.weights = self.copy = Resident(full[self.kept.start : self.kept.stop])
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
                for each in Span(0, self.owned.size).tiles(tile_size(self.resources.device)):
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
        if self.full is not None and not self.resources.policy.resident:
            self.full[span.start : span.stop].copy_(values)

    def publish(self) -> None:
        """Start to bring every rank's copy up to date with the shards. All ranks call it in one order.

        The next forward pass runs beside it, and calls `await_copy` unit by unit.
        """
        if self.here and self.kept != self.owned:
            stale = [self._copy_here()[side.within(self.kept)] for side in self.kept.without(self.owned)]
            self._publishing = self.resources.transport.submit(self._publish, stale, "gather", self.name)

    def _publish(self) -> None:
        policy, transport = self.resources.policy, self.resources.transport
        level = transport if self.kept == self.layout.full else transport.inter_node
        level.all_gather(self._copy_here(), policy.quantizes_weights(self.dtype))
        if policy.one_copy and isinstance(transport.intra_node, Shared):
            transport.intra_node.ring()  # the other rails' parts of the shared copy are then there too

    def await_copy(self) -> None:
        self._publishing.wait()
        self._publishing = DONE

    def fill(self, full: torch.Tensor) -> None:
        """Gather all the weights into `full`. It is work for the stream, so it follows any publishing."""
        transport = self.resources.transport
        read_into(full[self.kept.start : self.kept.stop], self.copy)
        if self.kept == self.owned:
            transport.all_gather(full, self.resources.policy.quantizes_weights(self.dtype))
        else:
            transport.intra_node.all_gather(full)

    def close(self) -> None:
        self.weights = self.copy = Resident(self._nothing.new_empty(0))
        self.master = self.full = None
        self._publishing = DONE
