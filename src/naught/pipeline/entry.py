"""Where `shard` and `forward_backward` meet the pipeline and its rounds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from naught.engine.engine import Engine
from naught.engine.validation import ShardSpec
from naught.errors import UsageError
from naught.pipeline.cut import cut_model
from naught.pipeline.executor import Pipeline
from naught.pipeline.micro_batches import MicroBatches
from naught.pipeline.rounds import Rounds


def arrange(spec: ShardSpec) -> None:
    """Give each parameter its pipeline ranks."""
    if spec.config.pipeline_parallel > 1:
        spec.cut = cut_model(spec.roots, spec.scopes, spec.config)
        spec.homes |= spec.cut.holders()


def connect(engine: Engine, spec: ShardSpec) -> None:
    if spec.cut is not None:
        engine.set_pipeline(Pipeline(engine, spec.cut))
    elif (size := spec.config.round_size or 1) > 1:
        engine.set_pipeline(Rounds(engine, size))


def forward_backward(engines: Sequence[Engine], loss_fn: Callable[[Any], Any], micro_batches: Iterable[Any]) -> Tensor:
    if isinstance(micro_batches, Tensor | Mapping | str) or not isinstance(micro_batches, Iterable):
        raise UsageError(
            f"micro_batches must be a list with one item for each call of loss_fn, not a "
            f"{type(micro_batches).__name__}. Pass [batch], or batch.chunk(n) for a tensor."
        )
    for engine in engines:
        engine.states.check_open()
        if isinstance(engine.pipeline, Pipeline):
            if len(engines) > 1:
                raise UsageError("A pipeline runs one model at a time. Pass naught.forward_backward that model alone.")
            return engine.pipeline.run(loss_fn, list(micro_batches))
    for engine in engines:
        if isinstance(engine.pipeline, Rounds):
            return engine.pipeline.run(loss_fn, list(micro_batches), [each for each in engines if each is not engine])
    batches = MicroBatches(engines, loss_fn, list(micro_batches))
    batches.run_in_turn()
    return batches.mean_loss()
