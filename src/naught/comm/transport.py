"""Moves weights and gradients between ranks through torch.distributed.

Apart from `submit` and `run`, a transport's methods are work for its stream: call them only from there. Those of
tensor, sequence and expert groups are the exception, since a layer has nothing to do until its data has arrived.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from naught import foreach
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


class Contribution(NamedTuple):
    """What this rank gives to one reduce-scatter: `columns` of every rank's shard, and zeros where no part lies."""

    parts: Sequence[Part]  # ascending
    layout: Layout
    columns: Span
    wire: torch.dtype  # the parts lose nothing that matters when they travel as this
    quantized: bool

    def pack(self, rows: torch.Tensor, ranks: Span, add: bool = False) -> None:
        """Fill `rows`, a row for each of `ranks`. With `add`, add to the row of a single rank."""
        first, pairs, gaps = int(rows.storage_offset()), [], []
        spans = tuple(part.span for part in self.parts)
        for index, shape, source, target in copies(self.layout, spans, self.columns, ranks):
            place = rows.as_strided(shape, (self.columns.size, 1)[-len(shape) :], first + target)
            if index is None:
                gaps.append(place)
            elif (values := self.parts[index].values).shape == shape:
                pairs.append((place, values))
            else:
                strides = (self.layout.width, 1)[-len(shape) :]
                pairs.append((place, values.as_strided(shape, strides, int(values.storage_offset()) + source)))
        if add:
            foreach.add(pairs)
        else:
            foreach.copy(pairs)
            foreach.zero(gaps)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.numel() else tensor.new_empty(0, dtype=torch.uint8)


def tile_columns(device: torch.device, ranks: int) -> int:
    """The elements of each shard for which the other ranks' rows together are one tile."""
    return max(1024, tile_size(device) // max(1, ranks - 1) // 1024 * 1024)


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

    def __init__(self, group: Group, device: torch.device, lane: str = "") -> None:
        """Each `lane` has a stream and a communicator of its own, so that it does not queue behind the others."""
        self.rank, self.size, self.device = group.rank, group.size, device
        self.sent = 0
        self._control, self._trace = group.control, group.trace
        self._group = group.data_group(device, lane)
        self._stream = group.stream(device, lane)
        self._track = lane or "transfers"
        self._buffers: dict[str, torch.Tensor] = {}
        self._buffer_bytes: dict[str, int] = {}

    @property
    def intra_node(self) -> Transport:
        """The level among the ranks of a host. A transport with one level is both."""
        return self

    @property
    def inter_node(self) -> Transport:
        """The level between hosts."""
        return self

    @property
    def nbytes(self) -> int:
        """The bytes of its send and receive buffers, at their most."""
        return sum(list(self._buffer_bytes.values()))

    def submit(
        self, work: Callable[[], object], overwrites: Sequence[torch.Tensor] = (), kind: str = "send", name: str = ""
    ) -> Pending:
        """Start work on the stream. `kind` and `name` are for the trace."""

        def watched() -> None:
            try:
                with self._trace.span(kind, name, self._track):
                    work()
            except Exception as error:
                self._control.abort(error)
                raise

        pending = self._stream.submit(watched, overwrites)
        return _Traced(pending, self._trace, f"for {kind} {name}") if self._trace.on else pending

    def run(self, work: Callable[[], object], overwrites: Sequence[torch.Tensor] = ()) -> None:
        self.submit(work, overwrites).wait()

    def all_gather(self, full: torch.Tensor, quantized: bool = False) -> None:
        """Fill in the other ranks' shards of `full`, in place."""
        if self.size == 1:
            return
        if not quantized:
            rows = as_bytes(full).view(self.size, -1)
            with self._control.watching():
                self._all_gather(rows)
            self.sent += rows.shape[1] * (self.size - 1)
            return
        for rows in full.view(self.size, -1).split(tile_columns(self.device, self.size), 1):
            packed = self._rows("packed", self.size, quantization.quantized_bytes(rows.shape[1]), torch.uint8)
            quantization.encode(rows[self.rank], packed[self.rank])
            self.all_gather(packed.view(-1))
            for side in self._sides:
                quantization.decode(packed[side], rows[side])

    def reduce_scatter(self, mine: Contribution, out: torch.Tensor, add: bool) -> None:
        """Set `out` to the sum of all ranks' contributions to this rank's shard or, with `add`, add that to it."""
        if self.size == 1:
            mine.pack(out, Span(0, 1), add)
            return
        rows = self.send_buffer(mine.columns.size, mine.wire, out.dtype)
        mine.pack(rows, Span(0, self.size))
        self.reduce_rows(rows, out, add, mine.quantized)

    def send_buffer(self, columns: int, wire: torch.dtype, total: torch.dtype) -> torch.Tensor:
        """Return a row for each rank, to fill and give to `reduce_rows` for a sum of dtype `total`."""
        return self._rows("send", self.size, columns, total)  # the backend adds on the way, so `wire` would lose

    def reduce_rows(self, rows: torch.Tensor, out: torch.Tensor, add: bool, quantized: bool = False) -> None:
        """Like `reduce_scatter`, from a send buffer that is filled."""
        with self._control.watching():
            if quantized:
                (foreach.add if add else foreach.copy)([(out, rows[self.rank])])
                nbytes = quantization.quantized_bytes(rows.shape[1])
                packed, arrived = (self._rows(role, self.size, nbytes, torch.uint8) for role in ("packed", "receive"))
                for side in self._sides:
                    quantization.encode(rows[side], packed[side])
                self._all_to_all_rows(rows := packed, arrived)
                for side in self._sides:
                    quantization.add_decoded(arrived[side], out)
            else:
                self._reduce_rows(rows, out, add)
        self._count_rows(rows)

    def all_reduce(self, values: torch.Tensor) -> None:
        """Replace a contiguous tensor by its sum over the ranks, which is the same to the last bit on all."""
        if self.size > 1 and values.numel():
            with self._control.watching():
                self._all_reduce(values.view(-1))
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
        outgoing = torch.cat([empty, *(as_bytes(tensor).to(self.device) for each in sends for tensor in each)])
        incoming = outgoing
        if self.size > 1:
            incoming = empty.new_empty(sum(expected))
            with self._control.watching():
                self._all_to_all_bytes(outgoing, sizes, incoming, expected)
        targets = [as_bytes(tensor) for each in receives for tensor in each]
        for target, arrived in zip(targets, incoming.split([len(target) for target in targets]), strict=False):
            target.copy_(arrived)
        self.sent += sum(sizes) - sizes[self._control.rank]

    def all_to_all_rows(self, outgoing: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        """Send each rank its count of consecutive rows of a tensor. Return the rows that arrive, by rank."""
        outgoing, incoming = outgoing.contiguous(), outgoing.new_empty(sum(received), *outgoing.shape[1:])
        row = math.prod(outgoing.shape[1:]) * outgoing.itemsize
        sizes, expected = ([count * row for count in side] for side in (sent, received))
        with self._control.watching():
            self._all_to_all_bytes(as_bytes(outgoing.view(-1)), sizes, as_bytes(incoming.view(-1)), expected)
        self.sent += sum(sizes) - sizes[self.rank]
        return incoming

    def reset_count(self) -> None:
        self.sent = 0

    def close(self) -> None:
        self._buffers.clear()
        self._buffer_bytes.clear()
        if self.size == 1:
            self._stream.close()

    @property
    def _sides(self) -> list[slice]:
        """The other ranks' rows."""
        return [slice(*side) for side in Span(0, self.size).without(Span(self.rank, self.rank + 1))]

    def _count_rows(self, rows: torch.Tensor) -> None:
        self.sent += rows.nbytes // self.size * (self.size - 1)

    def _rows(self, role: str, count: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        """A temporary matrix. A GPU's allocator caches memory; on a CPU new pages are slow, so it is kept here."""
        nbytes = count * columns * dtype.itemsize
        self._buffer_bytes[role] = max(nbytes, self._buffer_bytes.get(role, 0))
        if self.device.type != "cpu":
            return torch.empty(count, columns, dtype=dtype, device=self.device)
        if role not in self._buffers or self._buffers[role].numel() < nbytes:
            self._buffers[role] = zeroed(nbytes, self.device)
        return self._buffers[role][:nbytes].view(dtype).view(count, -1)

    def _all_reduce(self, values: torch.Tensor) -> None:
        dist.all_reduce(values, group=self._group)

    def _all_gather(self, rows: torch.Tensor) -> None:
        _all_gather(rows.view(-1), rows[self.rank], group=self._group)

    def _all_to_all_rows(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
        dist.all_to_all_single(incoming, outgoing, group=self._group)

    def _all_to_all_bytes(
        self, outgoing: torch.Tensor, sizes: list[int], incoming: torch.Tensor, expected: list[int]
    ) -> None:
        dist.all_to_all_single(incoming, outgoing, expected, sizes, group=self._group)

    def _reduce_rows(self, rows: torch.Tensor, out: torch.Tensor, add: bool) -> None:
        _reduce_scatter(rows[self.rank] if add else out, rows.view(-1), group=self._group)
        if add:
            out.add_(rows[self.rank])
