"""Makes the copies of a parameter on other tensor ranks, pipeline ranks and replicas agree on its gradient.

See Note [Copies].
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch

from naught.comm.transport import Transport
from naught.layout import Span
from naught.memory.store import piece
from naught.zero.flat import Flat, Slot
from naught.zero.gradient import Gradient
from naught.zero.policy import master_dtype
from naught.zero.resources import Resources

_Batch = list[tuple[Slot, Span]]


def reconcile(slots: Sequence[Slot], gradients: Mapping[Flat, Gradient], resources: Resources) -> None:
    """Average the reduced shards of these parameters over their copies. All ranks give the same parameters."""
    kinds: dict[tuple[tuple[int, ...], bool, torch.dtype], list[Slot]] = {}
    for slot in slots:
        if slot.placement.replicated or len(slot.placement.homes) > 1 or resources.replicas.size > 1:
            key = slot.placement.homes, slot.placement.replicated, master_dtype(slot.flat.dtype)
            kinds.setdefault(key, []).append(slot)
    for (homes, replicated, dtype), members in kinds.items():
        here = members[0].placement.here
        if here:
            for slot in members:
                gradients[slot.flat].begin_rewrite(slot)
        for batch in _batches(members, piece(resources.device)):
            sizes = [span.size * here for _, span in batch]
            values = torch.empty(sum(sizes), dtype=dtype, device=resources.device)
            parts = list(zip(batch, values.split(sizes), strict=True)) if here else []
            for (slot, span), part in parts:
                gradients[slot.flat].read(slot, span, part)
            for transport in [resources.tensor] * replicated + [resources.replicas]:
                if here and transport.size > 1:
                    transport.run(partial(transport.add_up, values))
                    values.div_(transport.size)
            if len(homes) > 1:
                _average(resources.pipeline, homes, values)
            for (slot, span), part in parts:
                gradients[slot.flat].rewrite(slot, span, part)


def _batches(slots: Sequence[Slot], most: int) -> Iterator[_Batch]:
    """Norms and biases are small and many, so they travel together."""
    batch: _Batch = []
    size = 0
    for slot in slots:
        for span in slot.owned.pieces(most):
            if size + span.size > most:
                yield batch
                batch, size = [], 0
            batch.append((slot, span))
            size += span.size
    if batch:
        yield batch


def _average(transport: Transport, homes: Sequence[int], values: torch.Tensor) -> None:
    """Pipeline ranks that are no home take part with nothing. The homes all add in one order."""
    others = [rank for rank in homes if rank != transport.rank] if transport.rank in homes else []
    arrived = {rank: torch.empty_like(values) for rank in others}
    sends = [[values] * (rank in others) for rank in range(transport.size)]
    receives = [[arrived[rank]] if rank in others else [] for rank in range(transport.size)]
    transport.run(partial(transport.exchange, sends, receives), list(arrived.values()))
    if others:
        torch.mean(torch.stack([arrived.get(rank, values) for rank in homes]), 0, out=values)
