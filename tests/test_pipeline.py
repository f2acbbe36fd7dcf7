"""A pipeline gives the losses, gradients and weights of one plain process."""

from functools import partial

import pytest
from harness import every_stage
from harness.models import Stack, gpt2, llama, mlp
from harness.pipelines import language_loss, pipeline_trains_like_one_process, points, squared_error, tokens

FAMILIES = {
    "llama": (partial(llama, 4), language_loss, tokens),
    "gpt2": (partial(gpt2, 4), language_loss, tokens),
    "sequential": (mlp, squared_error, points),
}
STACK = partial(Stack, 8), squared_error, points


@every_stage
@pytest.mark.parametrize("family", FAMILIES)
def test_two_pipelines_of_an_unmodified_model_equal_the_oracle(ranks, family, stage):
    pipeline_trains_like_one_process(ranks(4), *FAMILIES[family], micro_batches=5, stage=stage)


@pytest.mark.parametrize(("stage", "backend"), [(0, "late"), (1, "shared"), (2, "late"), (3, "shared"), (3, "late")])
def test_tied_embeddings_get_their_summed_gradient_over_several_calls(ranks, stage, backend):
    pipeline_trains_like_one_process(
        ranks(4), *FAMILIES["gpt2"], micro_batches=2, calls=2, stage=stage, backend=backend
    )


SCHEDULES = {
    "1f1b": {"schedule": "1f1b"},
    "naive": {"round_size": 1},
    "naive interleaved": {"round_size": 1, "chunks": 2},
    "interleaved": {"schedule": "interleaved", "chunks": 2},
    "breadth-first": {"schedule": "breadth-first", "chunks": 2},
    "rounds": {"round_size": 4, "chunks": 2},
}


@pytest.mark.parametrize(("pipeline", "stage"), [(2, 2), (2, 3), (4, 3)])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_equals_the_oracle(ranks, schedule, pipeline, stage):
    fields = {"pipeline_parallel": pipeline, "stage": stage, **SCHEDULES[schedule]}
    pipeline_trains_like_one_process(ranks(4), *STACK, micro_batches=5, **fields)
