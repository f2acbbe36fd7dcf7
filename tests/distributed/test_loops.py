"""Any loop that plain PyTorch runs gives the same result when sharded."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from harness import every_backend, on_device, sharding_stages
from harness.loops import LOOPS, Net, batch, looping
from harness.models import Stack, adamw, language, llama, mlp, regression, sgd
from harness.oracle import OneRank, draw
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = [every_backend, sharding_stages]


@pytest.mark.parametrize("name", LOOPS)
def test_a_kind_of_loop_equals_the_oracle(ranks, stage, backend, name):
    ranks(2).runs_like_one_process(looping(LOOPS[name], steps=4), stage=stage, backend=backend)


@pytest.mark.parametrize("reentrant", [True, False])
def test_transformers_gradient_checkpointing(ranks, stage, backend, reentrant):
    def build():
        model = llama(tie_word_embeddings=True)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    ranks(2).trains_like_one_process(build, sgd, language, micro_batches=2, stage=stage, backend=backend)


def test_a_checkpoint_inside_a_block_or_around_the_model(ranks, stage, backend):
    class Inner(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down, self.gain = nn.Linear(7, 9), nn.Linear(9, 7), nn.Parameter(torch.ones(7))
            self.gain.requires_grad_(False)

        def forward(self, x):
            return x + checkpoint(lambda x: self.down(self.up(x).tanh()) * self.gain, x, use_reentrant=False)

    def loss(model, generator, rank, step):
        x = on_device(torch.randn(5, 7, generator=generator))
        return (checkpoint(model, x, use_reentrant=False) if step % 2 else model(x)).square().mean()

    def build():
        return nn.Sequential(Inner(), Inner(), Inner())

    ranks(2).trains_like_one_process(build, sgd, loss, stage=stage, backend=backend)


@dataclass
class Output:
    values: dict


def test_outputs_may_hide_in_any_object(ranks, stage, backend):
    class Boxed(nn.Linear):
        def forward(self, box):
            return Output({"x": [super().forward(box.values["x"][0]).tanh()]})

    def loss(model, generator, *_):
        return model(Output({"x": [on_device(torch.randn(5, 7, generator=generator))]})).values["x"][0].square().mean()

    def build():
        return nn.Sequential(Boxed(7, 7), Boxed(7, 7), Boxed(7, 3))

    ranks(2).trains_like_one_process(build, sgd, loss, stage=stage, backend=backend)


def test_a_parameter_group_added_later_is_trained(ranks, stage, backend):
    def loop(run):
        model = Stack()
        model.blocks.requires_grad_(False)
        optimizer = torch.optim.AdamW([*model.first.parameters(), *model.last.parameters()], lr=0.01, eps=1e-2)
        run.shard(model, optimizer)
        for step in range(5):
            if step in (1, 3):
                added = (model.blocks[1].up if step == 1 else model.blocks[1].down).requires_grad_()
                optimizer.add_param_group({"params": added.parameters(), "lr": 0.03})
            for rank in run.ranks:
                run.backward(model, regression(model, draw(rank, step)))
            run.note_gradients(model)
            optimizer.step()
            optimizer.zero_grad()
        run.note_weights(model)

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)


@pytest.mark.parametrize("together", [False, True], ids=["two calls", "one call"])
def test_a_gan(ranks, stage, backend, together):
    def loop(run):
        generator, critic = nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 7)), Stack(depth=2)
        for_generator, for_critic = adamw(generator), sgd(critic)
        if together:
            run.shard([generator, critic], [for_generator, for_critic])
        else:
            run.shard(generator, for_generator)
            run.shard(critic, for_critic)
        for step in range(3):
            fakes = {rank: generator(batch(rank, step)) for rank in run.ranks}
            critic.zero_grad()
            for rank, fake in fakes.items():
                run.backward(critic, F.softplus(-critic(batch(rank, step, 1))).mean())
                run.backward(critic, F.softplus(critic(fake.detach())).mean())
            for_critic.step()
            generator.zero_grad()
            for fake in fakes.values():
                run.backward(generator, F.softplus(-critic(fake)).mean())
            run.note("norm", run.clip(generator, 0.01))
            for_generator.step()
        run.note_weights(generator)
        run.note_weights(critic)

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)


def test_a_frozen_teacher_that_only_one_rank_asks(ranks, stage, backend):
    def loop(run):
        student = Stack()
        teacher = copy.deepcopy(student).requires_grad_(False)
        optimizer = sgd(student)
        run.shard(student, optimizer)
        run.shard(teacher)
        for step in range(3):
            for rank in run.ranks:
                target = teacher(batch(rank, step) + 1) if rank == step % 2 else on_device(torch.ones(5, 1))
                run.backward(student, F.mse_loss(student(batch(rank, step)), target))
            optimizer.step()
            optimizer.zero_grad()
        run.note_weights(student)
        run.note_weights(teacher)

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)


def test_one_optimizer_over_two_models_that_share_a_layer(ranks, stage, backend):
    def loop(run):
        models = [Stack(depth=2), Stack(depth=1)]
        models[1].first = models[0].first
        optimizer = sgd(nn.ModuleList(models))
        run.shard(models, optimizer)
        for step in range(3):
            for rank in run.ranks:
                run.backward(models, (models[0](batch(rank, step)) * models[1](batch(rank, step, 1))).mean())
            run.note_gradients(models[1])
            optimizer.step()
            optimizer.zero_grad()
        for model in models:
            run.note_weights(model)

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)


def test_two_optimizers_over_one_model(ranks, stage, backend):
    def optimizers(model):
        weights, biases = ([p for name, p in model.named_parameters() if end in name] for end in ("weight", "bias"))
        return [torch.optim.AdamW(weights, lr=0.01, eps=1e-2), torch.optim.SGD(biases, lr=0.1, momentum=0.9)]

    ranks(3).trains_like_one_process(mlp, optimizers, regression, clip=0.5, stage=stage, backend=backend)


def test_a_forward_that_fails_on_one_rank_alone_can_be_left_out(ranks, stage, backend):
    def loop(run):
        model = Net()
        optimizer = sgd(model)
        run.shard(model, optimizer)
        for step in range(3):
            for rank in run.ranks:
                try:
                    run.backward(model, model(batch(rank, step), fail="forward" * (rank == step)).mean())
                except ArithmeticError:
                    if isinstance(run, OneRank):
                        optimizer.zero_grad()  # as handlers do; this rank has nothing to drop
            optimizer.step()
            optimizer.zero_grad()
        run.note_weights(model)

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)


def test_gradients_with_respect_to_chosen_weights_through_a_checkpoint(ranks, stage, backend):
    def loop(run):
        model = Stack()
        run.shard(model, sgd(model))
        for rank in run.ranks:
            weights = [model.first.weight, model.blocks[0].up.bias, model.last.bias]

            def loss(x=batch(rank, 0)):  # noqa: B008
                return checkpoint(model.blocks[0].up, model.first(x), use_reentrant=False).square().mean()

            for slope in torch.autograd.grad(loss(), weights, materialize_grads=True):
                run.note_own(rank, slope)
            run.backward(model, loss(), inputs=weights[:1])
        run.note_gradients(model)

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)
