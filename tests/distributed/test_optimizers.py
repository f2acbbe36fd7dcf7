"""Optimizers that are not elementwise get whole tensors, and give the unsharded update."""

import pytest
import torch
from harness import every_backend, every_stage, on_device, sharding_stages
from harness.models import Stack, language, llama, regression, sgd
from harness.oracle import OneRank, draw
from torch import nn

import naught
from naught import ConfigError, UsageError


class Lamb(torch.optim.Optimizer):
    """Unknown to naught. It needs each tensor's norm and shape, and counts its calls in its groups."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "calls": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["calls"] += 1
            for parameter in (p for p in group["params"] if p.grad is not None):
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                state["rows"] = state.get("rows", 0) + parameter.grad.square().mean(-1, keepdim=True)
                update = parameter.grad / (state["rows"] / state["count"] + 1e-3).sqrt()
                parameter.data = (
                    parameter - update * parameter.norm() * group["lr"] / group["calls"] / parameter.numel()
                )


class Lion(torch.optim.Optimizer):
    """Elementwise, but unknown. It makes its state anew in each step, and counts its calls."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "calls": 0})
        self.calls = 0

    def step(self, closure=None):
        self.calls += 1
        for group in self.param_groups:
            group["calls"] += 1
            for parameter in (p for p in group["params"] if p.grad is not None):
                mean = self.state[parameter]["mean"] = 0.9 * self.state[parameter].get("mean", 0) + parameter.grad
                parameter.data = parameter.data - group["lr"] * mean.tanh() / (group["calls"] + self.calls)


def muon_beside_adamw(model):
    hidden = [p for p in model.model.layers.parameters() if p.dim() == 2]
    rest = [p for p in model.parameters() if all(p is not each for each in hidden)]
    return [torch.optim.Muon(hidden, lr=0.02), torch.optim.AdamW(rest, lr=0.01, eps=1e-2)]


@every_backend
@every_stage
def test_muon_beside_adamw_gives_the_unsharded_update(ranks, stage, backend):
    def loop(run):
        model = llama(layers=2)
        optimizers = muon_beside_adamw(model)
        run.shard(model, optimizers)
        for step in range(3):
            # Muon works in bf16, which magnifies the last bit of a gradient: these gradients add up exactly.
            for rank in run.ranks:
                generator = draw(rank, step)
                terms = [
                    (p * on_device(torch.randint(-9, 9, p.shape, generator=generator))).sum()
                    for p in model.parameters()
                ]
                run.backward(model, sum(terms))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        run.note_weights(model)
        run.note("loss", language(model, draw(0, 0)))

    ranks(4).runs_like_one_process(loop, stage=stage, backend=backend)


def sometimes(model, generator, rank, step):
    return (
        model(on_device(torch.randn(5, 7, generator=generator)), [0, 1 + (step + rank) % 2 * (step > 0)])
        .square()
        .mean()
    )


@every_backend
@every_stage
@pytest.mark.parametrize(
    ("make", "elementwise"),
    [(torch.optim.Adafactor, None), (Lamb, None), (Lion, None), (Lion, True), (torch.optim.Adadelta, False)],
)
def test_state_and_step_counts_stay_per_tensor(ranks, stage, backend, make, elementwise):
    def optimizer(model):
        return make(model.parameters())

    fields = {"stage": stage, "backend": backend, "elementwise": elementwise}
    ranks(3).trains_like_one_process(Stack, optimizer, sometimes, micro_batches=2, clip=1, **fields)


def test_whole_tensors_are_balanced_over_the_owners(ranks):
    def task(rank):
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for width in (40, 30, 30, 20, 20, 20, 10, 10)))
        optimizer = torch.optim.Muon(model.parameters())
        naught.shard(model, optimizer, transport="collective")
        sum(parameter.sum() for parameter in model.parameters()).backward()
        optimizer.step()
        return naught.report(model).optimizer

    sizes = ranks(2).run(task)
    assert sum(sizes) == 4 * 4800 and max(sizes) - min(sizes) <= 4 * 200


@pytest.mark.parametrize("backend", ["shared", "collective"])  # the virtual GPU has no sparse tensors
@sharding_stages
def test_sparse_gradients_are_reduced_as_dense_ones(ranks, stage, backend):
    def build():
        return nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Linear(4, 1))

    def loss(model, generator, *_):
        return model(on_device(torch.randint(20, (3,), generator=generator))).square().mean()

    def optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    ranks(2).trains_like_one_process(build, optimizer, loss, stage=stage, backend=backend)


def test_step_hooks_run_once_for_each_step(ranks):
    def loop(run):
        model, calls = Stack(), []
        optimizer = sgd(model)
        optimizer.register_step_pre_hook(lambda *_: calls.append(1))
        run.shard(model, optimizer)
        optimizer.register_step_post_hook(lambda *_: calls.append(2))
        for rank in run.ranks:
            run.backward(model, regression(model, draw(rank, 0)))
        optimizer.step()
        run.note("calls", calls)
        if isinstance(run, OneRank):
            with pytest.raises(ConfigError, match="not in the model"):
                optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
            assert len(optimizer.param_groups) == 1

    ranks(2).runs_like_one_process(loop)


@pytest.mark.parametrize(
    ("make", "fields", "message"),
    [
        (torch.optim.LBFGS, {}, "LBFGS.*cannot be sharded"),
        (torch.optim.SparseAdam, {}, "SparseAdam needs sparse gradients"),
        (torch.optim.Adafactor, {"elementwise": True}, "Adafactor needs whole tensors"),
    ],
)
def test_an_optimizer_that_cannot_be_sharded_is_refused_by_name(make, fields, message):
    model = Stack()
    with pytest.raises(ConfigError, match=message):
        naught.shard(model, make(model.parameters()), **fields)


def test_a_false_claim_to_be_elementwise_is_caught_where_the_state_shows_it():
    class Factored(Lion):
        def step(self, closure=None):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter]["table"] = torch.zeros(2, 2)

    model = Stack()
    _, optimizer = naught.shard(model, Factored(model.parameters()), elementwise=True)
    regression(model, draw(0, 0)).backward()
    with pytest.raises(UsageError, match="Factored keeps the state 'table'"):
        optimizer.step()


def test_an_unknown_optimizer_sees_the_right_names_and_is_called_on_a_rank_that_has_nothing_to_update(ranks):
    class ByName(torch.optim.SGD):
        calls = 0

        def step(self):
            self.calls += 1
            for group in self.param_groups:
                for name, parameter in zip(group["param_names"], group["params"], strict=True):
                    if parameter.grad is not None:
                        parameter.data -= parameter.grad * len(name) * self.calls / 100

    def loss(model, generator, rank, step):
        return regression(model, generator) if step else model.last.bias.square().sum()

    ranks(3).trains_like_one_process(Stack, lambda model: ByName(model.named_parameters()), loss)
