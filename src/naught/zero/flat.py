"""A flat buffer of parameters with one dtype, and this rank's shard of its weights."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

import torch
from torch import nn

from naught import private
from naught.comm.shared import Shared
from naught.errors import UsageError
from naught.layout import Layout, Span
from naught.memory.arena import Arena, Resident
from naught.memory.codec import Cast, Codec
from naught.memory.store import Stored, read_into, tile_size, write_from
from naught.mesh import Placement, Split
from naught.streams import DONE, Pending
from naught.zero.communicators import ShardGroup
from naught.zero.footprint import Footprint, footprint
from naught.zero.policy import is_real, master_dtype
from naught.zero.stores import Stores

if TYPE_CHECKING:
    from naught.engine.engine import Engine
    from naught.zero.forward_writes import Alias


def refuse_to_copy(*_: Any) -> NoReturn:
    """The `__reduce_ex__` of what a sharded model's hooks and methods refer to."""
    raise UsageError(
        "This object refers to the engine of a sharded model, which cannot be pickled or copied. Copy the model "
        "itself or its state_dict(), or use naught.save."
    )


@dataclass(eq=False)
class ParamInfo:
    """A parameter's place in a flat buffer. Where a mesh splits it, `shape` and `span` are this rank's shard's."""

    name: str
    parameter: nn.Parameter
    shape: torch.Size
    given_dtype: torch.dtype
    flat: FlatBuffer = field(repr=False)
    span: Span
    placement: Placement
    engine: Engine = field(init=False, repr=False)  # set by `guard.register`
    lent: int = 0  # how many `naught.gathered` blocks the user holds it in
    written: torch.Tensor | None = None  # by this rank's forward pass. See Note [Writes in a forward pass]
    version: int | None = None  # the parameter's, unless a write that naught knows of has changed it
    aliases: tuple[Alias, ...] = ()  # what its `.data` gave in forward passes, which the program may have kept

    __reduce_ex__ = refuse_to_copy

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

    @cached_property
    def full_shape(self) -> torch.Size:
        return self.shape if self.split is None else torch.Size(self.split.shape)

    @property
    def wide_dtype(self) -> torch.dtype:
        """The dtype that the user gave it, unless it computes in one that is at least as precise."""
        wider = is_real(self.given_dtype) and self.given_dtype.itemsize > self.flat.dtype.itemsize
        return master_dtype(self.flat.dtype) if wider else self.flat.dtype

    def compute_weight(self) -> torch.Tensor:
        """The whole weight, while its unit is gathered."""
        return self.view(self.flat.exposed) if self.written is None else self.written

    def place(self, start: int) -> Place:
        """Where the weight lies in a storage of the compute dtype, if it begins at the element `start`."""
        dtype = self.flat.dtype
        return Place(
            self, start * dtype.itemsize, (start + self.span.size) * dtype.itemsize, None if self.split else dtype
        )

    def share(self, span: Span, values: torch.Tensor) -> tuple[Span, torch.Tensor]:
        """This tensor rank's share of the `values` in a span of the full tensor, and where it lies in the buffer."""
        if self.split is not None:
            boxes = [(values[box.span.within(span)].view(box.rows, -1), box) for box in self.split.boxes(span)]
            values = torch.cat([torch.cat([rows[:, at] for at in box.columns], 1).view(-1) for rows, box in boxes])
            span = self.split.local(span)
        return span.shifted(self.span.start), values

    def view(self, full: torch.Tensor) -> torch.Tensor:
        return full[self.span.start : self.span.stop].view(self.shape)


class Place(NamedTuple):
    """The bytes of a storage in which a weight lies. See Note [Kept views]."""

    info: ParamInfo
    start: int
    stop: int
    dtype: torch.dtype | None  # None unless they are the whole weight, in the order of its elements


Places = weakref.WeakKeyDictionary[torch.UntypedStorage, list[Place]]


def tp_shard_of(full: torch.Tensor, split: Split | None) -> torch.Tensor:
    """One tensor rank's shard of a tensor."""
    if split is None:
        return full
    parts = [full.narrow(split.dim, each.start, each.size) for each in split.ranges]
    return parts[0] if len(parts) == 1 else torch.cat(parts, split.dim)


class RunningUpdate(Pending, Protocol):
    """The optimizer's update of a flat buffer, on another thread. Any thread may wait for it, any number of times."""

    @property
    def running(self) -> bool: ...


class FlatBuffer:
    """`weights` and `master` hold the span `owned`, and `copy` the span `kept` around it, as `codec` stores them.
    `full` is all the weights in `dtype`, while they are gathered.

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
        group: ShardGroup,
        stores: Stores,
    ) -> None:
        self.name, self.dtype, self.group, self.stores = name, dtype, group, stores
        self.policy, self.device = group.policy, group.policy.device
        # The shard sums the gradients of all these ranks' losses, whether they came as gradients or as tokens.
        self.grad_divisor = group.groups.size
        self.here = placements[0].here
        placed = [(name, parameter, each) for (name, parameter), each in zip(named, placements, strict=True)]
        self.layout = Layout(tuple(at.split.room if at.split else p.numel() for _, p, at in placed), group.size)
        self.owned = self.policy.owned(self.layout, group.rank)
        self.kept = self.policy.kept(self.layout, group.rank)
        self.infos: list[ParamInfo] = []
        for (name, parameter, at), (start, _) in zip(placed, self.layout.spans, strict=True):
            shape = torch.Size(at.split.tp_shard_shape) if at.split else parameter.shape
            span = Span(start, start + shape.numel())
            self.infos.append(ParamInfo(name, parameter, shape, parameter.dtype, self, span, at))
        self.trainable = any(parameter.requires_grad for _, parameter in named)
        self._stored_dtype = self.policy.stored_dtype(dtype, self.trainable)
        self.codec: Codec = Cast(self._stored_dtype)
        self.master: Stored | None = None
        self.full: torch.Tensor | None = None
        self._alias: torch.Tensor | None = None
        with torch.inference_mode(False):
            self._nothing = torch.full((), torch.nan if is_real(dtype) else 0, device=self.device).to(dtype)
        self.weights = self.copy = Resident(self._nothing.new_empty(0))
        self._refreshing: Pending = DONE
        self._update: RunningUpdate | None = None

    def set_update(self, update: RunningUpdate) -> None:
        self._update = update

    @property
    def in_transit(self) -> bool:
        """Whether an all-gather or an overlapped update may still be writing the weights."""
        return self._refreshing is not DONE or self._update is not None

    def wait_update(self) -> None:
        """Call this before any access to the weights, the gradient's shard or the optimizer's state."""
        if self._update is not None:
            self._update.wait()

    @cached_property
    def places(self) -> list[Place]:
        """Where the weights lie in the storage of `exposed`."""
        return [info.place(info.span.start) for info in self.infos]

    @property
    def exposed(self) -> torch.Tensor:
        """`full`, in a storage of its own, whose count of users tells whether the program keeps a view of it."""
        assert self.full is not None
        if not self.policy.resident:
            return self.full
        if self._alias is None:
            start = int(self.full.storage_offset()) * self.dtype.itemsize
            with torch.inference_mode(False):
                self._alias = self.full.new_empty(0).set_(self.full.untyped_storage()[start : start + self.full.nbytes])
        return self._alias

    @property
    def is_viewed(self) -> bool:
        """Whether anything but the parameters views resident weights, while those show them."""
        shown = sum(not info.lent and info.written is None for info in self.infos)
        return private.storage_users(self.exposed.untyped_storage()) > 2 + shown

    def drop_alias(self) -> torch.UntypedStorage:
        """Resident weights have moved. Return the storage that the parameters have shown until now."""
        storage, self._alias = self.exposed.untyped_storage(), None
        return storage

    @property
    def footprint(self) -> Footprint:
        return footprint(self.policy, self.layout, self.dtype, self.trainable, self._stored_dtype)

    @property
    def precise(self) -> Stored:
        """The owned weights at the best precision that is kept: what the optimizer updates."""
        self.wait_update()
        return self.weights if self.master is None else self.master

    def placeholder(self, info: ParamInfo) -> torch.Tensor:
        """The data of a released parameter: the true shape on one element, so that even a stray read is safe."""
        return self._nothing.expand(info.shape)

    def allocate(self, full_store: Arena) -> None:
        if self.policy.resident:
            self.full = full = full_store.allocate(self.layout.full.size, self.dtype).tensor
            self.weights = self.copy = Resident(full[self.kept.start : self.kept.stop])
        else:
            self.weights = self.copy = self.codec.allocate(self.stores.weights, self.kept.size)
        if self.kept != self.owned:
            self.weights = Resident(self._copy_here()[self.owned.within(self.kept)])
        if self.trainable and self.policy.has_master(self.weights.dtype):
            self.master = self.stores.optimizer.allocate(self.owned.size, master_dtype(self.dtype))

    def _copy_here(self) -> torch.Tensor:
        copy = self.copy.view(self.device)
        assert copy is not None, "only a bare shard is offloaded"
        return copy

    def unfreeze(self) -> None:
        """Give weights that were frozen at first their master copy."""
        if not self.trainable:
            self.trainable = True
            if self.here and self.policy.has_master(self.weights.dtype):
                self.master = self.stores.optimizer.allocate(self.owned.size, master_dtype(self.dtype))
                for each in Span(0, self.owned.size).tiles(tile_size(self.device)):
                    values = torch.empty(each.size, dtype=self.dtype, device=self.device)
                    self.codec.decode(self.weights, values, each.start)
                    write_from(values, self.master, each.start)

    def read(self, span: Span, out: torch.Tensor) -> None:
        """Fill `out` with the weights that a pass computes with, in a span that this rank owns."""
        self.wait_update()
        self.codec.decode(self.weights, out, span.start - self.owned.start)

    def read_precise(self, span: Span, out: torch.Tensor) -> None:
        if self.master is None:
            self.read(span, out)
        else:
            read_into(out, self.precise, span.start - self.owned.start)

    def write(self, span: Span, values: torch.Tensor, changes_only: bool = False) -> None:
        """Set a span of the weights, in every copy that this rank answers for.

        With `changes_only`, an element that equals its compute weight keeps its more precise master.
        """
        self.wait_update()
        if self.here and (mine := span & self.owned).size:
            start, own = mine.start - self.owned.start, values[mine.within(span)]
            if changes_only and self.precise.dtype != self.dtype:
                self.read_precise(mine, precise := torch.empty_like(own, dtype=self.precise.dtype))
                own = torch.where(own == precise.to(self.dtype), precise, own)
            if self.master is not None:
                write_from(own, self.master, start)
            self.codec.encode(own, self.weights, start)
        for side in (span & self.kept).without(self.owned) if self.here else ():
            self._copy_here()[side.within(self.kept)].copy_(values[side.within(span)])
        if self.full is not None and not self.policy.resident:
            self.full[span.start : span.stop].copy_(values)

    def start_all_gather(self) -> None:
        """Start to bring `copy` up to date with the other ranks' shards. All ranks call it in one order.

        The next forward pass runs beside it, and calls `wait_all_gather` unit by unit.
        """
        if self.here and self.kept != self.owned:
            stale = [self._copy_here()[side.within(self.kept)] for side in self.kept.without(self.owned)]
            self._refreshing = self.group.transport.submit(self._all_gather_copy, stale, "gather", self.name)

    def _all_gather_copy(self) -> None:
        transport = self.group.transport
        level = transport if self.kept == self.layout.full else transport.inter_node
        level.all_gather(self._copy_here(), self.policy.quantizes_weights(self.dtype))
        if self.policy.one_copy and isinstance(transport.intra_node, Shared):
            transport.intra_node.barrier()  # the other rails' parts of the shared copy are then there too

    def wait_all_gather(self) -> None:
        self.wait_update()
        self._refreshing.wait()
        self._refreshing = DONE

    def read_ahead(self) -> None:
        if self._update is None or not self._update.running:  # or it would read weights that are about to change
            self.copy.read_ahead(0, self.copy.numel, self.device)

    def all_gather_into(self, full: torch.Tensor) -> None:
        """Gather all the weights. It is work for the stream, so it follows any `start_all_gather`."""
        transport = self.group.transport
        self.wait_update()
        self.codec.decode(self.copy, full[self.kept.start : self.kept.stop])
        if self.kept == self.owned:
            transport.all_gather(full, self.policy.quantizes_weights(self.dtype))
        else:
            transport.intra_node.all_gather(full)

    def close(self) -> None:
        self.weights = self.copy = Resident(self._nothing.new_empty(0))
        self.master = self.full = self._alias = self._update = None
        self._refreshing = DONE
