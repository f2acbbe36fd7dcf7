"""Code that naught runs more than once, in recomputation or in a pipeline's chunks, acts as if it ran once."""

import random

import numpy as np
import pytest
import torch
import virtual_gpu
from harness import every_backend
from harness.models import Block, Stack, regression, sgd
from harness.oracle import draw
from harness.pipelines import pipeline_trains_like_one_process, points, squared_error
from torch import nn

import naught


def test_a_gpu_finds_a_second_run_that_differs_before_the_update_and_without_another_wait(ranks):
    def task(rank):
        waits, gain = [], [1.0]
        for recompute in False, True:
            model = Stack(depth=2)
            model.blocks[1].up.register_forward_pre_hook(lambda _, args: args[0] * gain[0])
            _, optimizer = naught.shard(model, sgd(model), recompute=recompute, device="cuda")
            x = torch.randn(5, 7, device="cuda")
            for _ in range(2):
                with virtual_gpu.recording() as step:
                    model(x).sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()
            waits.append(len(step.host_waits))
        assert waits[0] == waits[1]
        before, loss = naught.full_state_dict(model), regression(model, draw(rank, 0))
        gain[0] = 1.01
        loss.backward()
        with pytest.raises(naught.UsageError, match="ran a Block again, but got other activations"):
            optimizer.step()
        torch.testing.assert_close(naught.full_state_dict(model), before, rtol=0, atol=0)

    ranks(2).run(task, backend="cuda")


class NoisyBlock(Block):
    def __init__(self, width):
        super().__init__(width)
        self.generator = random.Random(1)

    def forward(self, x):
        return super().forward(x * (0.5 + (random.random() + np.random.rand() + self.generator.random()) / 3))


class Between(Stack):
    """It draws and keeps statistics before, between and after its blocks."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(NoisyBlock(6) for _ in range(4))
        self.before, self.after = torch.Generator(), np.random.default_rng(0)
        self.norms = nn.ModuleList(nn.BatchNorm1d(width, affine=False) for width in (7, 6, 6, 6, 6))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        gain = 1 + torch.rand((), generator=self.before).item()
        x = self.first(self.norms[0](x))
        for block, norm in zip(self.blocks, self.norms[1:], strict=True):
            x = norm(block(x) + random.random())
        return self.last(x) * gain * self.after.random() * random.random() * np.random.rand() / self.calls.clone()


@every_backend
@pytest.mark.parametrize(("chunks", "recompute"), [(1, False), (2, True)])
def test_a_pipeline_draws_the_numbers_and_keeps_the_statistics_of_one_process(ranks, backend, chunks, recompute):
    def loss(model, batch):
        random.seed(len(batch[0])), np.random.seed(len(batch[0]))
        return squared_error(model, batch)

    fields = {"chunks": chunks, "recompute": recompute, "backend": backend}
    pipeline_trains_like_one_process(ranks(2), Between, loss, points, steps=1, tolerance=1e-4, **fields)


def test_chunks_that_share_a_generator_never_draw_a_number_twice(ranks):
    def task(rank):
        model, drawn, shared = Stack(), [], random.Random(0)
        for block in model.blocks:
            block.generator = shared
            block.up.register_forward_pre_hook(lambda *_: drawn.append(shared.random()))
        naught.shard(model, sgd(model), pipeline_parallel=2, chunks=2)
        for step in range(2):
            naught.forward_backward(model, squared_error, [points(draw(0, step, micro)) for micro in range(3)])
        return drawn

    first, second = ranks(2).run(task)
    assert len({*first, *second}) == 4 * 3 * 2
