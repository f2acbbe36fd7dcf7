"""`keep_gathered`, which is exact, and `quantize`, which is not."""

import random

import pytest
import torch
from harness.hosts import pretending
from harness.loops import LOOPS, looping
from harness.models import Stack, regression, sgd
from harness.oracle import OneProcess, draw, play, training
from harness.ranks import transport_of

import naught
from naught.comm import quantization

wired = pytest.mark.parametrize("backend", ["collective", "cuda"])
BLOCK_BYTES = 4 * 4304  # of a `Stack` of width 32, with its padding


@pytest.mark.halved
@wired
def test_kept_units_are_never_stale(ranks, backend):
    for one_step in LOOPS.values() if backend == "collective" else list(LOOPS.values())[:4]:
        if one_step.__name__ != "autocast":
            ranks(2).runs_like_one_process(looping(one_step, 2), backend, keep_gathered=1500)


@pytest.mark.parametrize("training_pass", [True, False])
def test_each_kept_unit_spares_a_gather_in_each_pass_and_the_budget_bounds_the_memory(ranks, training_pass):
    def task(rank, kept):
        model = Stack(8, 32).blocks
        model = torch.nn.Sequential(*model)
        naught.shard(
            model, sgd(model), transport="collective", keep_gathered=int((kept + 0.5) * BLOCK_BYTES) * bool(kept)
        )
        for _ in range(3):
            before = naught.report(model).sent
            with torch.set_grad_enabled(training_pass):
                loss = model(torch.ones(2, 32, requires_grad=True)).mean()
            if training_pass:
                loss.backward()
        return naught.report(model).sent - before, naught.report(model).buffers

    (sent, buffers), (sent_3, buffers_3) = (ranks(2).run(task, kept)[0] for kept in (0, 3))
    spared = (sent - sent_3) / (BLOCK_BYTES / 2)
    assert spared == pytest.approx(6 if training_pass else 3, abs=0.1)
    assert buffers_3 - buffers <= 3.5 * BLOCK_BYTES


def test_keep_gathered_is_refused_in_a_pipeline():
    with pytest.raises(naught.ConfigError, match="raise round_size"):
        naught.Config(keep_gathered=1, pipeline_parallel=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_errs_by_half_a_step_of_each_blocks_own_scale(dtype):
    chance, generator = random.Random(0), draw(0, 0)
    for _ in range(30):
        rows, numel = chance.randint(1, 3), 8 * chance.randint(1, 120)
        values = torch.randn(rows, numel, generator=generator).to(dtype)
        values[:, : quantization.BLOCK] *= chance.choice([0, 1e-20, 1e20])
        packed = torch.empty(rows, quantization.quantized_bytes(numel), dtype=torch.uint8)
        quantization.encode(values, packed)
        quantization.decode(packed, back := torch.empty(rows, numel))
        for given, got in zip(
            values.float().split(quantization.BLOCK, 1), back.split(quantization.BLOCK, 1), strict=True
        ):
            assert ((given - got).abs() <= given.abs().amax(1, keepdim=True) / 127 * 0.501).all()
        quantization.add_decoded(packed, total := torch.zeros(numel))
        assert torch.equal(total, back.sum(0))


@pytest.mark.parametrize("backend", ["shared", "collective", "cuda"])
@pytest.mark.parametrize(
    "fields",
    [{"quantize": True}, {"quantize": "weights", "host_copy": True}, {"quantize": "gradients", "stage": 0}],
    ids=str,
)
def test_quantized_gradients_are_near_the_exact_ones_and_the_stored_weights_are_not_rounded(ranks, backend, fields):
    def loop(run):
        with pretending("aabb"):
            training(Stack, lambda model: torch.optim.SGD(model.parameters(), lr=0), regression, steps=1)(run)

    def joined(seen, kind):
        return torch.cat([value.flatten() for label, value in seen if label.startswith(kind)])

    exact, _ = play(loop, OneProcess(4))
    for seen, _ in ranks(4).play(loop, backend, **fields):
        error = (joined(seen, "gradient") - joined(exact, "gradient")).norm() / joined(exact, "gradient").norm()
        assert 1e-4 < error < 0.05
        assert torch.equal(joined(seen, "weights"), joined(exact, "weights"))


@wired
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_an_overflow_survives_quantization_and_skips_the_step(ranks, backend, poison):
    def task(rank):
        model = Stack()
        optimizer = sgd(model)
        naught.shard(model, optimizer, quantize=True, transport=transport_of(backend))
        if rank == 0:  # the last parameter of a block lies in rank 1's shard
            model.blocks[1].down.bias.register_hook(lambda gradient: gradient + poison)
        regression(model, draw(rank, 0)).backward()
        with pytest.warns(naught.NaughtWarning, match="skipped this step"):
            optimizer.step()

    ranks(2).run(task, backend=backend)
