"""The collectives of a tensor group, as operations that autograd can follow.

Note [Partial gradients]
Megatron sums a whole activation's gradient where it enters a split layer, which takes knowing every such place, and
every whole parameter (a norm of the queries, say) that is used between split layers. Here each collective has just
its true derivative, as though the loss were the sum of the tensor ranks' losses. That takes as many sums as Megatron
does, and is right wherever a tensor is used. In return, the gradient of a whole activation or parameter is the *mean*
of the ranks' values, and that of a piece is t times too large. Note [Copies] settles both for parameters.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from naught.comm.transport import Transport
from naught.layout import Span
from naught.mesh import Split


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, transport: Transport) -> Tensor:
        ctx.transport = transport
        total = values.clone(memory_format=torch.contiguous_format)
        transport.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return summed(gradient, ctx.transport), None


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, piece: Tensor, split: Split, transport: Transport) -> Tensor:
        ctx.transport, ctx.mine = transport, split.ranges[0]
        widths = [split.of_rank(rank).ranges[0].size for rank in range(split.ranks)]
        pieces = piece.new_empty(split.ranks, *piece.shape[:-1], widths[0])
        pieces[split.rank, ..., : piece.shape[-1]] = piece
        if pieces.numel():
            transport.all_gather(pieces.view(-1))
        return torch.cat([each[..., :width] for each, width in zip(pieces, widths, strict=True)], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return features(summed(gradient, ctx.transport), ctx.mine), None, None


class _Entered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, transport: Transport) -> Tensor:
        ctx.transport = transport
        return values.clone()  # a view could not be written to

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return summed(gradient, ctx.transport) / ctx.transport.size, None


@torch.compiler.disable
def summed(values: Tensor, transport: Transport) -> Tensor:
    """The sum of the ranks' values."""
    return _Summed.apply(values, transport)


@torch.compiler.disable
def joined(piece: Tensor, split: Split, transport: Transport) -> Tensor:
    """The ranks' features side by side. Each has those of its piece of `split`."""
    return _Joined.apply(piece, split, transport)


def entered(values: Tensor, transport: Transport) -> Tensor:
    """A model's input. Its gradient leaves the model as the true one, on every rank."""
    return _Entered.apply(values, transport)


def features(values: Tensor, span: Span) -> Tensor:
    return values[..., span.start : span.stop]
