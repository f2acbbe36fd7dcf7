"""Moves weights and gradients between ranks through torch.distributed.

Apart from `submit` and `run`, a transport's methods are work for its stream: call them only from there. A tensor
group's is the exception, since a split layer has nothing to do until its sum has arrived.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from naught.comm import quantization
from naught.comm.groups import Group
from naught.layout import Layout, Span, copies
from naught.memory.arena import zeroed
from naught.memory.store import tile_size
from naught.streams import Pending
from naught.trace import Trace

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Part(NamedTuple):
    """This rank's contribution to a span of a flat buffer."""

    span: Span
    values: torch.Tensor


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.numel() else tensor.new_empty(0, dtype=torch.uint8)


def add_into(target: torch.Tensor, values: torch.Tensor) -> None:
    """A CPU converts another dtype into a temporary tensor first, so keep that small enough for the cache."""
    if values.dtype is target.dtype or target.device.type != "cpu":
        target.add_(values)
        return
    for start, stop in Span(0, target.numel()).tiles(2**17):
        target[start:stop].add_(values[start:stop])


def pack(box: torch.Tensor, parts: Sequence[Part], layout: Layout, columns: Span, own: int) -> None:
    """Fill a row of `box` for each other rank with `columns` of that rank's shard: zeros where no part lies."""
    first = int(box.storage_offset())
    for index, shape, source, target in copies(layout, tuple(part.span for part in parts), columns, own):
        tile = box.as_strided(shape, (columns.size, 1), first + target)
        if index is None:
            tile.zero_()
        else:
            values = parts[index].values
            tile.copy_(values.as_strided(shape, (layout.width, 1), int(values.storage_offset()) + source))


class _Traced(NamedTuple):
    pending: Pending
    trace: Trace
    name: str

    def wait(self) -> None:
        with self.trace.span("wait", self.name):
            self.pending.wait()


class Transport:
    """The backend's own collectives: what NCCL runs. Whatever is `quantized` travels as int8."""

    name = "collective"
    shares_weights = False

    def __init__(self, groups: Group, device: torch.device) -> None:
        self.rank, self.size, self.device = groups.rank, groups.size, device
        self.sent = 0
        self._control, self._trace = groups.control, groups.trace
        self._group = groups.data_group(device)
        self._stream = groups.stream(device)
        self._boxes: dict[str, torch.Tensor] = {}

    @property
    def intra_node(self) -> Transport:
        """The level among the ranks of a host. A transport with one level is both."""
        return self

    @property
    def inter_node(self) -> Transport:
        """The level between hosts."""
        return self

    @property
    def columns(self) -> int:
        """The most elements of one shard that a reduction handles at once."""
        return max(1024, tile_size(self.device) // max(1, self.size - 1) // 1024 * 1024)

    @property
    def nbytes(self) -> int:
        return sum(box.numel() for box in list(self._boxes.values()))

    def submit(
        self, work: Callable[[], object], overwrites: Sequence[torch.Tensor] = (), kind: str = "send", name: str = ""
    ) -> Pending:
        """Start work on the stream. `kind` and `name` are for the trace."""

        def watched() -> None:
            try:
                with self._trace.span(kind, name, "transfers"):
                    work()
            except Exception as error:
                self._control.abort(error)
                raise

        pending = self._stream.submit(watched, overwrites)
        return _Traced(pending, self._trace, f"for {kind} {name}") if self._trace.on else pending

    def run(self, work: Callable[[], object], overwrites: Sequence[torch.Tensor] = ()) -> None:
        self.submit(work, overwrites).wait()

    def all_gather(self, whole: torch.Tensor, quantized: bool = False) -> None:
        """Fill in the other ranks' shards of `whole`, in place."""
        if self._group is None:
            return
        if not quantized:
            rows = as_bytes(whole).view(self.size, -1)
            with self._control.watching():
                self._gather(rows)
            self.sent += rows.shape[1] * (self.size - 1)
            return
        for rows in whole.view(self.size, -1).split(self.columns, 1):
            packed = self._rows("packed", self.size, quantization.quantized_bytes(rows.shape[1]), torch.uint8)
            quantization.encode(rows[self.rank], packed[self.rank])
            self.all_gather(packed.view(-1))
            for side in self._sides:
                quantization.decode(packed[side], rows[side])

    def reduce(
        self,
        parts: Sequence[Part],
        layout: Layout,
        columns: Span,
        out: torch.Tensor,
        wire: torch.dtype,
        quantized: bool = False,
    ) -> None:
        """Add to `out`, which is `columns` of this rank's shard, the other ranks' parts there.

        The parts ascend, and lose nothing that matters when they travel as `wire`.
        """
        if self.size > 1:
            box = self.outbox(columns.size, wire, out.dtype)
            pack(box, parts, layout, columns, self.rank)
            self.deliver(box, out, quantized)

    def outbox(self, columns: int, wire: torch.dtype, total: torch.dtype) -> torch.Tensor:
        """Return a row for each rank, to fill and `deliver` into a sum of dtype `total`."""
        return self._rows("out", self.size, columns, total)  # the backend adds on the way, so `wire` would lose

    def deliver(self, box: torch.Tensor, out: torch.Tensor, quantized: bool = False) -> None:
        """Give each other rank its row of `box`, and add the rows that they have for this rank to `out`."""
        with self._control.watching():
            if quantized:
                nbytes = quantization.quantized_bytes(box.shape[1])
                packed, arrived = (self._rows(role, self.size, nbytes, torch.uint8) for role in ("packed", "in"))
                for side in self._sides:
                    quantization.encode(box[side], packed[side])
                self._swap(box := packed, arrived)
                for side in self._sides:
                    quantization.add_decoded(arrived[side], out)
            else:
                self._deliver(box, out)
        self.sent += box[0].nbytes * (self.size - 1)

    def all_reduce(self, values: torch.Tensor) -> None:
        """Replace a contiguous tensor by its sum over the ranks, which is the same to the last bit on all."""
        if self.size > 1 and values.numel():
            with self._control.watching():
                self._add_up(values.view(-1))
            self.sent += 2 * values.nbytes * (self.size - 1) // self.size

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        if self._group is not None and tensor.numel():
            with self._control.watching():
                dist.broadcast(as_bytes(tensor), group=self._group, group_src=source)
            self.sent += tensor.nbytes * (self.size - 1) * (source == self._control.rank)

    def all_to_all(self, sends: Sequence[Sequence[torch.Tensor]], receives: Sequence[Sequence[torch.Tensor]]) -> None:
        """Send each rank its list of flat tensors, and fill each rank's list with what it sends here."""
        empty = torch.empty(0, dtype=torch.uint8, device=self.device)
        sizes, expected = ([sum(tensor.nbytes for tensor in each) for each in side] for side in (sends, receives))
        outbox = inbox = torch.cat([empty, *(as_bytes(tensor).to(self.device) for each in sends for tensor in each)])
        if self.size > 1:
            inbox = empty.new_empty(sum(expected))
            with self._control.watching():
                dist.all_to_all_single(inbox, outbox, expected, sizes, group=self._group)
        targets = [as_bytes(tensor) for each in receives for tensor in each]
        for target, arrived in zip(targets, inbox.split([len(target) for target in targets]), strict=False):
            target.copy_(arrived)
        self.sent += sum(sizes) - sizes[self._control.rank]

    def close(self) -> None:
        self._boxes.clear()
        if self.size == 1:
            self._stream.close()

    @property
    def _sides(self) -> list[slice]:
        """The other ranks' rows."""
        return [slice(*side) for side in Span(0, self.size).without(Span(self.rank, self.rank + 1))]

    def _rows(self, role: str, count: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        nbytes = count * columns * dtype.itemsize
        if role not in self._boxes or self._boxes[role].numel() < nbytes:
            self._boxes[role] = zeroed(nbytes, self.device)
        return self._boxes[role][:nbytes].view(dtype).view(count, -1)

    def _add_up(self, values: torch.Tensor) -> None:
        dist.all_reduce(values, group=self._group)

    def _gather(self, rows: torch.Tensor) -> None:
        _all_gather(rows.view(-1), rows[self.rank], group=self._group)

    def _swap(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
        """Trade a row with each other rank."""
        dist.all_to_all_single(incoming, outgoing, group=self._group)

    def _deliver(self, box: torch.Tensor, out: torch.Tensor) -> None:
        box[self.rank].zero_()
        _reduce_scatter(box[self.rank], box.view(-1), group=self._group)
        out.add_(box[self.rank])


class Pairwise(Transport):
    """Each rank sends straight to each other. Gloo's own gather and reduction copy more and take 3 times as long."""

    @property
    def _others(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    def outbox(self, columns: int, wire: torch.dtype, total: torch.dtype) -> torch.Tensor:
        return self._rows("out", self.size, columns, wire)

    def _trade(self, outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor]) -> None:
        """Send a tensor to each of the other ranks, and receive one from each."""
        assert self._group is not None
        started = [self._group.recv([tensor], rank, 0) for rank, tensor in zip(self._others, incoming, strict=True)]
        started += [self._group.send([tensor], rank, 0) for rank, tensor in zip(self._others, outgoing, strict=True)]
        for work in started:  # these alone do not follow the group's timeout
            work.wait(timedelta(seconds=self._control.timeout))

    def _add_up(self, values: torch.Tensor) -> None:
        if self.size == 2:  # one trade will do, since a + b is b + a
            other = self._rows("in", 1, len(values), values.dtype)[0]
            self._trade([values], [other])
            values.add_(other)
        elif len(values) < self.size:
            super()._add_up(values)
        else:
            parts = values.tensor_split(self.size)
            own, others = parts[self.rank], [parts[rank] for rank in self._others]
            arrived = self._rows("in", self.size - 1, len(own), values.dtype)
            self._trade(others, list(arrived))
            own.add_(arrived.sum(0))
            self._trade([own] * (self.size - 1), others)

    def _gather(self, rows: torch.Tensor) -> None:
        self._trade([rows[self.rank]] * (self.size - 1), [rows[rank] for rank in self._others])

    def _swap(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
        self._trade([outgoing[rank] for rank in self._others], [incoming[rank] for rank in self._others])

    def _deliver(self, box: torch.Tensor, out: torch.Tensor) -> None:
        arrived = list(self._rows("in", self.size - 1, box.shape[1], box.dtype))
        self._trade([box[rank] for rank in self._others], arrived)
        for row in arrived:
            add_into(out, row)
