"""Where `shard` and `forward_backward` meet the pipeline."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from naught.engine.admission import Order
from naught.engine.core import Engine
from naught.errors import UsageError
from naught.pipeline.cut import cut_model
from naught.pipeline.executor import Pipeline


def arrange(order: Order) -> None:
    """Give each parameter its pipeline ranks."""
    if order.config.pipeline_parallel > 1:
        order.cut = cut_model(order.roots, order.scopes, order.config)
        order.homes |= order.cut.holders()


def connect(engine: Engine, order: Order) -> None:
    if order.cut is not None:
        engine.pipeline = Pipeline(engine, order.cut)


def listed_batches(micro_batches: Iterable[Any]) -> list[Any]:
    if isinstance(micro_batches, Tensor | Mapping | str) or not isinstance(micro_batches, Iterable):
        raise UsageError(
            f"micro_batches must be a list with one item for each call of loss_fn, not a "
            f"{type(micro_batches).__name__}. Pass [batch], or batch.chunk(n) for a tensor."
        )
    return list(micro_batches)
