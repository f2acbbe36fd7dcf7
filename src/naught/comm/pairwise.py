"""The transport for CPUs: each rank sends straight to each other.

Gloo's own all-gather and reduce-scatter copy more, and take 3 times as long. Half-precision gradients travel as they
are, and are added in the shard's precision.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

import torch

from naught import foreach, private
from naught.comm.transport import Contribution, Transport
from naught.layout import Span


class Pairwise(Transport):
    @property
    def _others(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    def reduce_scatter(self, mine: Contribution, out: torch.Tensor, add: bool) -> None:
        """This rank's own row goes straight to `out`, which spares a pass over it."""
        if self.size == 1 or mine.quantized:
            super().reduce_scatter(mine, out, add)
            return
        mine.pack(out, Span(self.rank, self.rank + 1), add)
        rows = self.send_buffer(mine.columns.size, mine.wire, out.dtype)
        for side in self._sides:
            mine.pack(rows[side], Span(side.start, side.stop))
        with self._control.watching():
            self._add_others(rows, out)
        self._count_rows(rows)

    def send_buffer(self, columns: int, wire: torch.dtype, total: torch.dtype) -> torch.Tensor:
        return self._rows("send", self.size, columns, wire)

    def _reduce_rows(self, rows: torch.Tensor, out: torch.Tensor, add: bool) -> None:
        (foreach.add if add else foreach.copy)([(out, rows[self.rank])])
        self._add_others(rows, out)

    def _add_others(self, rows: torch.Tensor, out: torch.Tensor) -> None:
        """Give each other rank its row, and add the rows that they have for this rank to `out`."""
        arrived = list(self._rows("receive", self.size - 1, rows.shape[1], rows.dtype))
        self._send_and_receive([rows[rank] for rank in self._others], arrived)
        foreach.add([(out, row) for row in arrived])

    def _send_and_receive(self, outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor]) -> None:
        """Send a tensor to each of the other ranks, and receive one from each."""
        backend = private.cpu_backend(self._group)
        started = [backend.recv([tensor], rank, 0) for rank, tensor in zip(self._others, incoming, strict=True)]
        started += [backend.send([tensor], rank, 0) for rank, tensor in zip(self._others, outgoing, strict=True)]
        for work in started:  # these alone do not follow the group's timeout
            work.wait(timedelta(seconds=self._control.timeout))

    def _all_reduce(self, values: torch.Tensor) -> None:
        if self.size == 2:  # one exchange will do, since a + b is b + a
            other = self._rows("receive", 1, len(values), values.dtype)[0]
            self._send_and_receive([values], [other])
            values.add_(other)
        elif len(values) < self.size:
            super()._all_reduce(values)
        else:
            parts = values.tensor_split(self.size)
            own, others = parts[self.rank], [parts[rank] for rank in self._others]
            arrived = self._rows("receive", self.size - 1, len(own), values.dtype)
            self._send_and_receive(others, list(arrived))
            own.add_(arrived.sum(0))
            self._send_and_receive([own] * (self.size - 1), others)

    def _all_gather(self, rows: torch.Tensor) -> None:
        self._send_and_receive([rows[self.rank]] * (self.size - 1), [rows[rank] for rank in self._others])

    def _all_to_all_rows(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
        self._send_and_receive([outgoing[rank] for rank in self._others], [incoming[rank] for rank in self._others])
