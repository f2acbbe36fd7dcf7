"""The transport for several hosts with several ranks each: a byte crosses the link between two hosts once.

Note [Rails]
The ranks that have the same place on their hosts form a *rail*, and only they talk across the link. Shards are
numbered rail by rail, so a rail's shards lie side by side, and both levels of a gather work in place: each rail
completes its own part, and then the ranks of a host trade their parts. A reduction goes the other way.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from naught.comm.peers import Group
from naught.comm.transport import Part, Transport, pack
from naught.layout import Layout, Span


class TwoLevel(Transport):
    """`rank` is the number of this rank's shard, and so is every rank in its methods' arguments."""

    def __init__(self, peers: Group, within: Transport, between: Transport) -> None:
        super().__init__(peers, within.device)
        self._within, self._between = within, between
        self.rank = within.rank * between.size + between.rank
        self.name, self.shares_weights = f"two-level {within.name}", within.shares_weights

    @property
    def within(self) -> Transport:
        return self._within

    @property
    def between(self) -> Transport:
        return self._between

    def gather(self, whole: torch.Tensor, rounded: bool = False) -> None:
        self._between.gather(whole.view(self._within.size, -1)[self._within.rank], rounded)
        self._within.gather(whole)

    def reduce(
        self,
        parts: Sequence[Part],
        layout: Layout,
        columns: Span,
        out: torch.Tensor,
        wire: torch.dtype,
        rounded: bool = False,
    ) -> None:
        within, between = self._within, self._between
        by_rail = within.outbox(between.size * columns.size, wire, out.dtype)
        by_shard = by_rail.view(self.size, -1)
        pack(by_shard, parts, layout, columns, self.rank)
        by_shard[self.rank].zero_()
        of_host = between.outbox(columns.size, out.dtype, out.dtype)
        within.deliver(by_rail, of_host.view(-1).copy_(by_rail[within.rank]))
        out.add_(of_host[between.rank])
        between.deliver(of_host, out, rounded)

    def _seat(self, shard: int) -> int:
        """The rank in the process group that has a shard."""
        rail, host = divmod(shard, self._between.size)
        return host * self._within.size + rail

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        super().broadcast(tensor, self._seat(source))

    def exchange(self, sends: Sequence[Sequence[torch.Tensor]], receives: Sequence[Sequence[torch.Tensor]]) -> None:
        shards = sorted(range(self.size), key=self._seat)
        super().exchange([sends[shard] for shard in shards], [receives[shard] for shard in shards])
