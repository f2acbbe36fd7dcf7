"""Sharded training gives the losses, gradients and weights of one plain process."""

import warnings

import pytest
import torch
from harness import BACKENDS, every_backend, every_device, every_stage
from harness.models import FAMILIES, Stack, adamw, mlp, regression, sgd
from harness.oracle import draw, training


@every_backend
@every_stage
@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_training_with_accumulation_and_clipping_equals_the_oracle(ranks, family, size, stage, backend):
    build, loss = FAMILIES[family]
    ranks(size).trains_like_one_process(build, sgd, loss, micro_batches=2, clip=0.5, stage=stage, backend=backend)


@pytest.mark.parametrize("backend", [*BACKENDS, "late"])
@every_stage
@pytest.mark.parametrize("family", FAMILIES)
def test_adam_with_one_micro_batch_and_no_clipping_equals_the_oracle(ranks, family, stage, backend):
    build, loss = FAMILIES[family]
    ranks(3).trains_like_one_process(build, adamw, loss, stage=stage, backend=backend)


OPTIMIZERS = {
    "Adam": {"lr": 0.01, "eps": 1e-2, "weight_decay": 0.1, "amsgrad": True},
    "AdamW": {"lr": 0.01, "eps": 1e-2, "foreach": True},
    "SGD": {"lr": 0.1},
    "RMSprop": {"lr": 0.01, "eps": 1e-2, "momentum": 0.5, "centered": True},
    "Adagrad": {"lr": 0.1, "eps": 1e-2, "lr_decay": 0.1, "initial_accumulator_value": 0.3},
    "Adadelta": {},
    "Adamax": {"eps": 1e-2},
    "ASGD": {"t0": 1},
    "NAdam": {"eps": 1e-2},
    "RAdam": {"eps": 1e-2},
    "Rprop": {},
}


@pytest.mark.parametrize(("stage", "backend"), [(0, "shared"), (1, "collective"), (2, "shared"), (3, "cuda")])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_elementwise_optimizer_of_torch_gives_its_own_update(ranks, name, stage, backend):
    def optimizer(model):
        return getattr(torch.optim, name)(model.parameters(), **OPTIMIZERS[name])

    ranks(2).trains_like_one_process(mlp, optimizer, regression, steps=4, stage=stage, backend=backend)


@every_backend
@every_stage
def test_tensors_larger_than_a_piece_are_reduced_and_updated_in_pieces(ranks, stage, backend):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(7, 1601), torch.nn.Linear(1601, 2003), torch.nn.Linear(2003, 1))

    def optimizer(model):
        return torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-2)

    def loop(run):
        model = build()
        adam = optimizer(model)
        run.shard(model, adam)
        for step in range(2):
            for rank in run.ranks:
                for micro in range(2):
                    run.backward(model, regression(model, draw(rank, step, micro)))
            run.note("gradient", run.gradient(model[1].weight)[::7, ::3])
            adam.step()
            adam.zero_grad()
        run.note("weights", run.weights(model)["1.weight"][::7, ::3])

    ranks(3).runs_like_one_process(loop, stage=stage, backend=backend)


@every_stage
@pytest.mark.parametrize("scheduler_first", [True, False])
@every_device
def test_groups_and_a_scheduler_built_before_or_after_shard_are_followed(ranks, stage, scheduler_first):
    def loop(run):
        model = Stack()
        matrices, others = ([p for p in model.parameters() if (p.dim() == 2) == flag] for flag in (True, False))
        groups = [{"params": matrices, "weight_decay": 0.5}, {"params": others, "lr": 0.02, "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-2)
        if not scheduler_first:
            run.shard(model, optimizer)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.02], total_steps=6)
        if scheduler_first:
            run.shard(model, optimizer)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for step in range(4):
                for rank in run.ranks:
                    run.backward(model, regression(model, draw(rank, step)))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        assert optimizer.param_groups[0]["params"][0] is model.first.weight
        run.note_weights(model)

    ranks(2).runs_like_one_process(loop, stage=stage)


@every_stage
@pytest.mark.parametrize("name", ["AdamW", "Adagrad", "Adafactor"])
def test_an_optimizer_that_has_stepped_before_shard_keeps_its_state(ranks, stage, name):
    def loop(run):
        model = mlp()
        options = {} if name == "Adafactor" else {"eps": 1e-2}
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)
        regression(model, draw(9, 9)).backward()
        optimizer.step()
        run.shard(model, optimizer)  # the gradient is still there, too
        for rank in run.ranks:
            run.backward(model, regression(model, draw(rank, 0)))
        optimizer.step()
        run.note_weights(model)

    ranks(2).runs_like_one_process(loop, stage=stage)


@every_backend
@every_stage
def test_a_run_repeats_bit_for_bit(ranks, stage, backend):
    build, loss = FAMILIES["llama"]
    loop = training(build, adamw, loss, micro_batches=2, clip=0.5)
    first, second = (ranks(3).play(loop, backend, stage=stage, precision="bf16") for _ in range(2))
    for (seen, _), (again, _) in zip(first, second, strict=True):
        assert all(torch.equal(one, other) for (_, one), (_, other) in zip(seen, again, strict=True))
