"""Ranks that take different paths get the single-process result, with nothing declared."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import every_backend, every_stage, on_device, sharding_stages
from harness.models import VOCABULARY, Block, Stack, adamw, llama, regression, sgd
from harness.oracle import OneRank, draw
from torch import nn

import naught

pytestmark = [every_backend]


def routed(route):
    """The loss of a model that is told its path by `route(rank, step)`."""

    def loss(model, generator, rank, step):
        x, y = (on_device(torch.randn(5, width, generator=generator)) for width in (7, 1))
        return F.mse_loss(model(x, route(rank, step)), y)

    return loss


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Block(6) for _ in range(4))

    def forward(self, x, chosen):
        return sum(self.experts[index](x) for index in chosen)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(7, 6), nn.Linear(6, 1)
        self.layers = nn.ModuleList(Mixture() for _ in range(3))

    def forward(self, x, chosen):
        x = self.first(x)
        for layer in self.layers:
            x = torch.tanh(layer(x, chosen))
        return self.last(x)


@every_stage
@pytest.mark.parametrize("units", [None, Block], ids=["a layer is a unit", "an expert is a unit"])
@pytest.mark.parametrize("optimizer", [sgd, adamw])
def test_an_expert_that_no_rank_used_has_no_gradient_and_is_not_stepped(ranks, stage, backend, units, optimizer):
    def route(rank, step):  # expert 3 never, expert 2 in the second step alone
        return [2, rank] if step == 1 and rank == 0 else [rank % 2]

    ranks(2).trains_like_one_process(
        Experts, optimizer, routed(route), clip=1, stage=stage, backend=backend, units=units
    )


ROUTES = {
    "layers skipped": lambda rank, step: [index for index in range(4) if (index + rank + step) % 3],
    "once against three times": lambda rank, step: [0, *[1] * (1 + 2 * (rank == 1)), 2, 3],
    "different orders": lambda rank, step: [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1]][rank],
    "a steady loop that breaks": lambda rank, step: [3, 0] if (rank, step) == (2, 2) else [0, 1, 2, 3],
    "no block at all": lambda rank, step: [0, 1, 2, 3] * (rank == step),
}


@sharding_stages
@pytest.mark.parametrize("route", ROUTES)
def test_ranks_may_call_modules_in_any_order_and_number(ranks, stage, backend, route):
    ranks(3).trains_like_one_process(Stack, sgd, routed(ROUTES[route]), steps=4, stage=stage, backend=backend)


@every_stage
@pytest.mark.parametrize("seed", range(2))
def test_random_paths_and_random_numbers_of_micro_batches(ranks, stage, backend, seed):
    def loss(model, generator, rank, step):
        order = torch.randint(4, (int(torch.randint(6, (), generator=generator)),), generator=generator).tolist()
        return routed(lambda *_: order)(model, generator, rank, step)

    def count(rank, step):
        return int(torch.randint(4, (), generator=draw(rank, step, 50 + seed))) or int(rank == step % 3)

    ranks(3).trains_like_one_process(
        Stack, sgd, loss, steps=4, micro_batches=count, clip=1, stage=stage, backend=backend
    )


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower, self.text = Stack(depth=2), Stack(depth=2)

    def forward(self, x, has_image):
        return self.text(x + self.tower(x) if has_image else x)


@sharding_stages
def test_a_tower_that_only_some_batches_use(ranks, stage, backend):
    loss = routed(lambda rank, step: rank == step)
    ranks(2).trains_like_one_process(Captioner, adamw, loss, stage=stage, backend=backend)


@every_stage
def test_a_rank_may_have_no_micro_batch_at_all(ranks, stage, backend):
    def count(rank, step):
        return [[2, 0], [0, 3], [1, 1], [0, 0], [1, 2]][step][rank]

    ranks(2).trains_like_one_process(Stack, sgd, regression, steps=5, micro_batches=count, stage=stage, backend=backend)


@sharding_stages
@pytest.mark.parametrize("how", ["optimizer", "parameters"])
def test_a_late_zero_grad_does_not_drop_what_a_quicker_rank_has_sent(ranks, stage, backend, how):
    def loop(run):
        model = Stack()
        optimizer = sgd(model)
        run.shard(model, optimizer)
        for step in range(3):
            losses = [sum(regression(model, draw(rank, step, i)) for i in range(1 + 2 * rank)) for rank in run.ranks]
            if how == "optimizer":
                optimizer.zero_grad()
            else:
                for parameter in model.parameters():
                    parameter.grad = None
            for loss in losses:
                run.backward(model, loss)
            optimizer.step()
        run.note_weights(model)

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)


@sharding_stages
def test_generation_and_evaluation_may_end_at_different_times(ranks, stage, backend):
    def loop(run):
        model = llama(layers=2)
        optimizer = sgd(model)
        run.shard(model, optimizer)
        for step in range(2):
            for rank in run.ranks:
                ids = on_device(torch.randint(3, VOCABULARY, (1, 4), generator=draw(rank, step)))
                run.note_own(rank, model.generate(ids, max_new_tokens=2 + 3 * rank, do_sample=False, eos_token_id=None))
                with torch.no_grad():
                    for _ in range(2 - 2 * rank):
                        run.note_own(rank, model(ids).logits)
                run.backward(model, model(ids, labels=ids).loss)
            optimizer.step()
            optimizer.zero_grad()
        run.note_weights(model)

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)


@sharding_stages
def test_a_collective_of_the_users_own_may_follow_a_pass_or_an_uneven_block(ranks, stage, backend):
    def loop(run):
        def collective():
            if isinstance(run, OneRank):
                dist.barrier()

        model = Stack()
        optimizer = sgd(model)
        run.shard(model, optimizer)
        for step in range(3):
            for rank in run.ranks:
                loss = routed(lambda rank, step: [0, 1, 2, 3][: 4 - 3 * rank])(model, draw(rank, step), rank, step)
                collective()
                run.backward(model, loss)
                collective()
            optimizer.step()
            optimizer.zero_grad()
            with naught.uneven(model) if isinstance(run, OneRank) else torch.no_grad(), torch.no_grad():
                for rank in run.ranks:
                    for batch in range(3 * rank):
                        run.note_own(rank, regression(model, draw(rank, step, batch)))
            collective()

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)


@pytest.mark.parametrize("stage", [0, 1])
def test_equal_passes_may_have_a_collective_between_them_after_a_step_with_unequal_ones(ranks, stage, backend):
    def loop(run):
        model = Stack()
        optimizer = sgd(model)
        run.shard(model, optimizer)
        for step in range(2):
            for rank in run.ranks:
                for micro in range(2 if step else 1 + rank):
                    run.backward(model, regression(model, draw(rank, step, micro)))
                    if step and isinstance(run, OneRank):
                        dist.barrier()
            optimizer.step()
            optimizer.zero_grad()
        run.note_weights(model)

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)


@sharding_stages
@pytest.mark.parametrize("how", ["a submodule", "a wrapper"])
def test_zero_grad_drops_the_parts_of_experts_that_only_other_ranks_used(ranks, stage, backend, how):
    def loop(run):
        model = Experts()
        run.shard(model, sgd(model))
        for micro in range(2):
            for rank in run.ranks:
                run.backward(model, routed(lambda rank, _: [rank])(model, draw(rank, 0, micro), rank, 0))
            if micro == 0:
                (model.layers if how == "a submodule" else nn.Sequential(model)).zero_grad()
        run.note_gradients(model)

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)
