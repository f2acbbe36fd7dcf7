"""Makes the copies of a parameter on other tensor ranks, pipeline ranks and replicas agree on its gradient.

See Note [Copies].
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch

from naught.comm.transport import Transport
from naught.layout import Span
from naught.memory.store import tile_size
from naught.zero.communicators import Communicators
from naught.zero.flat import FlatBuffer, ParamInfo
from naught.zero.gradient import GradBuffer
from naught.zero.policy import master_dtype

_Batch = list[tuple[ParamInfo, Span]]


def reconcile(infos: Sequence[ParamInfo], gradients: Mapping[FlatBuffer, GradBuffer], comms: Communicators) -> None:
    """Average the reduced shards of these parameters over their copies. All ranks give the same parameters."""
    kinds: dict[tuple[tuple[int, ...], bool, torch.dtype], list[ParamInfo]] = {}
    for info in infos:
        if info.placement.replicated or len(info.placement.homes) > 1 or comms.replicas.size > 1:
            key = info.placement.homes, info.placement.replicated, master_dtype(info.flat.dtype)
            kinds.setdefault(key, []).append(info)
    for (homes, replicated, dtype), members in kinds.items():
        here = members[0].placement.here
        if here:
            for info in members:
                gradients[info.flat].begin_write(info)
        for batch in _batches(members, tile_size(comms.device)):
            sizes = [span.size * here for _, span in batch]
            values = torch.empty(sum(sizes), dtype=dtype, device=comms.device)
            parts = list(zip(batch, values.split(sizes), strict=True)) if here else []
            for (info, span), part in parts:
                gradients[info.flat].read(info, span, part)
            for transport in [comms.tensor] * replicated + [comms.replicas]:
                if here and transport.size > 1:
                    transport.run(partial(transport.all_reduce, values))
                    values.div_(transport.size)
            if len(homes) > 1:
                _average(comms.pipeline, homes, values)
            for (info, span), part in parts:
                gradients[info.flat].write(info, span, part)


def _batches(infos: Sequence[ParamInfo], most: int) -> Iterator[_Batch]:
    """Norms and biases are small and many, so they travel together."""
    batch: _Batch = []
    size = 0
    for info in infos:
        for span in info.owned.tiles(most):
            if size + span.size > most:
                yield batch
                batch, size = [], 0
            batch.append((info, span))
            size += span.size
    if batch:
        yield batch


def _average(transport: Transport, homes: Sequence[int], values: torch.Tensor) -> None:
    """Pipeline ranks that are no home take part with nothing. The homes all add in one order."""
    others = [rank for rank in homes if rank != transport.rank] if transport.rank in homes else []
    arrived = {rank: torch.empty_like(values) for rank in others}
    sends = [[values] * (rank in others) for rank in range(transport.size)]
    receives = [[arrived[rank]] if rank in others else [] for rank in range(transport.size)]
    transport.run(partial(transport.all_to_all, sends, receives), list(arrived.values()))
    if others:
        torch.mean(torch.stack([arrived.get(rank, values) for rank in homes]), 0, out=values)
