"""The transport for several hosts with several ranks each: a byte crosses the link between two hosts once.

Note [Rails]
The ranks that have the same place on their hosts form a *rail*, and only they talk across the link. Shards are
numbered rail by rail, so a rail's shards lie side by side, and both levels of a gather work in place: each rail
completes its own part, and then the ranks of a host trade their parts. A reduction goes the other way.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from naught.comm.groups import Group
from naught.comm.transport import Contribution, Transport
from naught.layout import Span


class Hierarchical(Transport):
    """`rank` is the number of this rank's shard, and so is every rank in its methods' arguments."""

    def __init__(self, group: Group, intra_node: Transport, inter_node: Transport, lane: str) -> None:
        super().__init__(group, intra_node.device, lane)
        self._intra_node, self._inter_node = intra_node, inter_node
        self.rank = intra_node.rank * inter_node.size + inter_node.rank
        self.name, self.shares_weights = f"two-level {intra_node.name}", intra_node.shares_weights

    @property
    def intra_node(self) -> Transport:
        return self._intra_node

    @property
    def inter_node(self) -> Transport:
        return self._inter_node

    def all_gather(self, full: torch.Tensor, quantized: bool = False) -> None:
        self._inter_node.all_gather(full.view(self._intra_node.size, -1)[self._intra_node.rank], quantized)
        self._intra_node.all_gather(full)

    def reduce_scatter(self, mine: Contribution, out: torch.Tensor, add: bool) -> None:
        intra_node, inter_node, columns = self._intra_node, self._inter_node, mine.columns.size
        by_rail = intra_node.send_buffer(inter_node.size * columns, mine.wire, out.dtype)
        mine.pack(by_rail, Span(0, self.size))
        of_host = inter_node.send_buffer(columns, out.dtype, out.dtype)
        intra_node.reduce_rows(by_rail, of_host.view(-1), add=False)
        inter_node.reduce_rows(of_host, out, add, mine.quantized)

    def _group_rank(self, shard: int) -> int:
        """The rank in the process group that has a shard."""
        rail, host = divmod(shard, self._inter_node.size)
        return host * self._intra_node.size + rail

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        super().broadcast(tensor, self._group_rank(source))

    def all_to_all(self, sends: Sequence[Sequence[torch.Tensor]], receives: Sequence[Sequence[torch.Tensor]]) -> None:
        shards = sorted(range(self.size), key=self._group_rank)
        super().all_to_all([sends[shard] for shard in shards], [receives[shard] for shard in shards])
