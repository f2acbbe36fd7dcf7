"""Where `shard` and `forward_backward` meet the pipeline."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from naught.engine.engine import Engine
from naught.engine.validation import ShardSpec
from naught.errors import UsageError
from naught.pipeline.cut import cut_model
from naught.pipeline.executor import Pipeline


def arrange(spec: ShardSpec) -> None:
    """Give each parameter its pipeline ranks."""
    if spec.config.pipeline_parallel > 1:
        spec.cut = cut_model(spec.roots, spec.scopes, spec.config)
        spec.homes |= spec.cut.holders()


def connect(engine: Engine, spec: ShardSpec) -> None:
    if spec.cut is not None:
        engine.pipeline = Pipeline(engine, spec.cut)


def listed_batches(micro_batches: Iterable[Any]) -> list[Any]:
    if isinstance(micro_batches, Tensor | Mapping | str) or not isinstance(micro_batches, Iterable):
        raise UsageError(
            f"micro_batches must be a list with one item for each call of loss_fn, not a "
            f"{type(micro_batches).__name__}. Pass [batch], or batch.chunk(n) for a tensor."
        )
    return list(micro_batches)
