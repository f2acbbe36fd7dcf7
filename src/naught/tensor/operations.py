"""The collectives of a tensor group, as differentiable operations.

Note [Partial gradients]
Megatron all-reduces a replicated activation's gradient where it enters a split layer. That requires knowing every such
place, and every replicated parameter (a norm of the queries, say) that is used between split layers. Here each
collective has just its true derivative, as though the loss were the sum of the tensor ranks' losses. That takes as many
all-reduces as Megatron does, and is right wherever a tensor is used. In return, the gradient of a replicated activation
or parameter is the *mean* of the ranks' values, and that of a tp_shard is too large by the number of ranks.
Note [Copies] corrects both for parameters.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from naught.comm.transport import Transport
from naught.layout import Span
from naught.mesh import Split


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, transport: Transport) -> Tensor:
        ctx.transport = transport
        total = values.clone(memory_format=torch.contiguous_format)
        transport.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return summed(gradient, ctx.transport), None


class _GatherShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tp_shard: Tensor, split: Split, transport: Transport) -> Tensor:
        ctx.transport, ctx.mine = transport, split.ranges[0]
        widths = [split.of_rank(rank).ranges[0].size for rank in range(split.ranks)]
        tp_shards = tp_shard.new_empty(split.ranks, *tp_shard.shape[:-1], widths[0])
        tp_shards[split.rank, ..., : tp_shard.shape[-1]] = tp_shard
        if tp_shards.numel():
            transport.all_gather(tp_shards.view(-1))
        return torch.cat([each[..., :width] for each, width in zip(tp_shards, widths, strict=True)], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return features(summed(gradient, ctx.transport), ctx.mine), None, None


@torch.compiler.disable
def summed(values: Tensor, transport: Transport) -> Tensor:
    """All-reduce: the sum of the ranks' values."""
    return _AllReduce.apply(values, transport)


@torch.compiler.disable
def joined(tp_shard: Tensor, split: Split, transport: Transport) -> Tensor:
    """All-gather along the last dimension. Each rank has the features of its range of `split`."""
    return _GatherShards.apply(tp_shard, split, transport)


def features(values: Tensor, span: Span) -> Tensor:
    return values[..., span.start : span.stop]
