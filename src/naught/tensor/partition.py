"""Partitioned activation checkpoints (the ZeRO paper's Pa): each tensor rank keeps a shard of a replicated input."""

from __future__ import annotations

from torch import Tensor, nn

from naught.comm.transport import Transport
from naught.tensor.plan import TensorPlan


class TensorPartition:
    """Shards a block's saved input over the tensor ranks, and all-gathers it for the recomputation."""

    def __init__(self, plan: TensorPlan, transport: Transport) -> None:
        self._plan, self._transport = plan, transport

    def suits(self, unit: nn.Module, numel: int) -> bool:
        return numel >= self._transport.size**2 and self._plan.takes_whole_input(unit)

    def cut(self, flat: Tensor) -> Tensor:
        return flat.chunk(self._transport.size)[self._transport.rank]

    def join(self, tp_shard: Tensor, numel: int) -> Tensor:
        rows = tp_shard.new_empty(self._transport.size, -(-numel // self._transport.size))
        rows[self._transport.rank, : len(tp_shard)] = tp_shard
        self._transport.all_gather(rows.view(-1))
        return rows.view(-1)[:numel]
