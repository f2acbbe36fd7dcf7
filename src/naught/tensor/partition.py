"""The paper's Pa: each tensor rank keeps one t-th of an activation checkpoint, which all of them have."""

from __future__ import annotations

from torch import Tensor, nn

from naught.comm.transport import Transport
from naught.tensor.plan import Plan


class Partition:
    def __init__(self, plan: Plan, transport: Transport) -> None:
        self._plan, self._transport = plan, transport

    def suits(self, unit: nn.Module, numel: int) -> bool:
        return numel >= self._transport.size**2 and self._plan.takes_whole_input(unit)

    def cut(self, flat: Tensor) -> Tensor:
        return flat.chunk(self._transport.size)[self._transport.rank]

    def join(self, piece: Tensor, numel: int) -> Tensor:
        rows = piece.new_empty(self._transport.size, -(-numel // self._transport.size))
        rows[self._transport.rank, : len(piece)] = piece
        self._transport.all_gather(rows.view(-1))
        return rows.view(-1)[:numel]
