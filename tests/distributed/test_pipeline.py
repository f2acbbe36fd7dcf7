"""A pipeline gives the losses, gradients and weights of one plain process."""

from functools import partial

import pytest
import torch
from harness import every_device, every_stage
from harness.models import Stack, gpt2, llama, mlp
from harness.oracle import draw
from harness.pipelines import language_loss, pipeline_trains_like_one_process, points, squared_error, tokens
from torch import nn

import naught
from naught.engine.lookup import engine_of
from naught.pipeline.schedule import make_schedule
from naught.pipeline.simulator import Chunk, Network, simulate

FAMILIES = {
    "llama": (partial(llama, 4), language_loss, tokens),
    "gpt2": (partial(gpt2, 4), language_loss, tokens),
    "sequential": (mlp, squared_error, points),
}
STACK = partial(Stack, 8), squared_error, points
SMALL = Stack, squared_error, points


@every_stage
@pytest.mark.parametrize("family", FAMILIES)
@every_device
def test_two_pipelines_of_an_unmodified_model_equal_the_oracle(ranks, family, stage):
    pipeline_trains_like_one_process(ranks(4), *FAMILIES[family], micro_batches=5, stage=stage)


@pytest.mark.halved
@pytest.mark.parametrize(("stage", "backend"), [(0, "cuda"), (1, "shared"), (2, "cuda"), (3, "shared"), (3, "cuda")])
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


@pytest.mark.parametrize(("pipeline", "stage"), [(2, 3), (4, 2)])
@pytest.mark.parametrize("schedule", SCHEDULES)
@every_device
def test_every_schedule_equals_the_oracle(ranks, schedule, pipeline, stage):
    fields = {"pipeline_parallel": pipeline, "stage": stage, **SCHEDULES[schedule]}
    pipeline_trains_like_one_process(ranks(4), *STACK, micro_batches=5, steps=1, **fields)


@pytest.mark.parametrize("fields", [{"stage": 1}, {"stage": 3}, {"round_size": 1}], ids=str)
def test_pipelines_may_have_different_numbers_of_micro_batches(ranks, fields):
    pipeline_trains_like_one_process(ranks(4), *SMALL, micro_batches=[1, 5], steps=1, **fields)


@pytest.mark.parametrize("size", [1, 2])
def test_without_a_pipeline_it_is_plain_accumulation(ranks, size):
    pipeline_trains_like_one_process(ranks(size), *SMALL, calls=2, pipeline_parallel=1)


@pytest.mark.parametrize(
    "fields",
    [{"precision": "fp16", "loss_scale": 64.0, "tolerance": 5e-3}, {"recompute": True}, {"offload_optimizer": "cpu"}],
    ids=str,
)
@every_device
def test_a_pipeline_works_with(ranks, fields):
    pipeline_trains_like_one_process(ranks(4), *SMALL, steps=1, **fields)


def test_rounds_send_what_the_simulator_says_and_hold_no_more_than_three_chunks(ranks):
    def measure(_, fields):
        model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(16)))
        naught.shard(model, pipeline_parallel=2, transport="collective", **fields)
        naught.forward_backward(model, lambda model, x: model(x).sum(), torch.ones(8, 32).chunk(8))
        engine = engine_of(model)
        sent = engine.comms.shard.transport.sent, engine.comms.pipeline.sent, engine.states.stores.pool.nbytes
        naught.close(model)
        return sent

    unit = 32 * 32 * 4
    naive = ranks(4).run(measure, {"round_size": 1})
    rounds = ranks(4).run(measure, {"round_size": 4, "chunks": 4})
    chunk = Chunk(forward=1, backward=2, weights=2 * unit, gradients=2 * unit, output=32 * 4)
    price = simulate(make_schedule("rounds", 2, 4, 8, 3, 4), chunk, Network(data_ranks=2))
    for rank, (data, pipeline, pooled) in enumerate(rounds):
        assert (data, pipeline) == (price.ranks[rank // 2].data_sent, price.ranks[rank // 2].pipeline_sent)
        assert data <= naive[rank][0] / 4
        assert pooled <= 3 * 2 * unit


def test_a_direct_call_and_odd_micro_batches_are_refused(ranks):
    def misuse(rank):
        model, _ = naught.shard(Stack(), pipeline_parallel=2)
        batches = [points(draw(0, 0))] * 2
        with pytest.raises(naught.UsageError, match=r"cannot be called directly. Use naught\.forward_backward"):
            model(batches[0][0])
        with pytest.raises(naught.UsageError, match="not a Tensor"):
            naught.forward_backward(model, squared_error, batches[0][0])
        with pytest.raises(naught.UsageError, match="they have 2 to train on, 1 to train on"):
            naught.forward_backward(model, squared_error, batches[rank:])
        assert naught.forward_backward(model, squared_error, []).isnan()
        with torch.inference_mode():
            loss = naught.forward_backward(model, squared_error, iter(batches))
        with naught.gathered(model), torch.no_grad():
            torch.testing.assert_close(squared_error(model, batches[0]), loss)
        naught.close(model)

    ranks(2).run(misuse)


def test_an_error_on_one_rank_ends_the_wait_of_the_others(fresh_ranks):
    def fail(rank):
        def loss(model, batch):
            return squared_error(model, batch) + 1 // (rank - 1)

        model, _ = naught.shard(Stack(), pipeline_parallel=2, timeout=60)
        expected = (ZeroDivisionError, "zero") if rank else (naught.RankError, "rank 1 failed in the forward of chunk")
        with pytest.raises(expected[0], match=expected[1]):
            naught.forward_backward(model, loss, [points(draw(0, 0))] * 4)
        naught.close(model)

    fresh_ranks(2).run(fail)
