"""What expert parallelism cannot do right, it refuses by name."""

import pytest
import torch
from harness.mixtures import mixture, own_mixture, with_lora
from harness.models import llama, regression
from harness.oracle import draw
from torch import nn

import naught
from naught.experts.plan import plan_experts


def changed(change, form="listed"):
    def build():
        change((model := own_mixture(form)).blocks[0])
        return model

    return build


@pytest.mark.parametrize(
    ("build", "plan", "ranks", "message"),
    [
        (llama, None, 2, "finds no experts: LlamaForCausalLM has no ep_plan"),
        (own_mixture, None, 2, r'expert_plan=\["experts"\]'),
        (own_mixture, "expert", 2, "expert_plan has 'expert'.*Did you mean 'experts'"),
        (own_mixture, "shared", 2, "blocks.0.shared, a Linear, does not suit"),
        (own_mixture, "experts", 8, "has 5 experts, too few for expert_parallel=8"),
        (changed(lambda b: b.experts[0].append(nn.BatchNorm1d(6))), "experts", 2, "has a BatchNorm1d"),
        (changed(lambda b: setattr(b.experts[1][0], "weight", b.experts[4][0].weight)), "experts", 2, "share a weight"),
        (changed(lambda b: setattr(b.shared, "bias", b.experts[0][3].bias)), "experts", 2, "shared.bias is tied"),
        (changed(lambda b: b.experts.add_module("norm", nn.LayerNorm(6)), "packed"), "experts", 2, "to no one expert"),
        (lambda: with_lora(mixture("qwen3_moe")), None, 3, r"LoRA on the 8 experts.*\[1, 2, 4\]"),
        (lambda: with_lora(mixture("gpt_oss")), None, 8, "LoRA on the 8 experts"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(build, plan, ranks, message):
    with pytest.raises(naught.ConfigError, match=message):
        plan_experts([("", build())], naught.Config(expert_parallel=ranks, expert_plan=plan))


def test_a_plan_without_expert_parallel_is_refused():
    with pytest.raises(naught.ConfigError, match="expert_plan is for expert parallelism"):
        naught.Config(expert_plan="experts")


def penalty(model):
    sum(each.square().sum() for each in model.parameters()).backward()


def second_derivative(model):
    x = torch.randn(3, 7, requires_grad=True)
    torch.autograd.grad(model(x).sum(), x, create_graph=True)


def returned_gradient(model):
    torch.autograd.grad(regression(model, draw(0, 0)), model.blocks[1].experts.up)


def inside_gathered(model):
    with naught.gathered(model):
        regression(model, draw(0, 0))


def new_adapter(model):
    model.blocks[0].experts.gain = nn.Parameter(torch.ones(5))
    regression(model, draw(0, 0))


def changed_weights(model):
    loss = model.blocks[0].experts(torch.randn(3, 6), torch.tensor([[0], [3], [4]]), torch.ones(3, 1)).sum()
    model.blocks[0].experts.up.data.mul_(2)
    loss.backward()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (penalty, "The loss uses blocks.1.experts.* outside its module"),
        (second_derivative, "create_graph=True needs a second derivative of blocks.1.experts"),
        (returned_gradient, "cannot return the gradient of blocks.1.experts.up"),
        (inside_gathered, "cannot take part in a backward pass inside naught.gathered"),
        (new_adapter, "blocks.0.experts.gain was added after naught.shard"),
        (changed_weights, "Backward needs blocks.0.experts.up as it was"),
    ],
)
def test_a_use_that_cannot_be_right_is_refused(ranks, misuse, message):
    def run(rank):
        model, _ = naught.shard(own_mixture(), expert_parallel=2, expert_plan="experts")
        with pytest.raises(naught.UsageError, match=message):
            misuse(model)
        naught.close(model)

    ranks(2).run(run)


def test_an_optimizer_of_whole_tensors_is_refused(ranks):
    def run(rank):
        model = mixture()
        with pytest.raises(naught.ConfigError, match="Adafactor is given whole tensors, but expert_parallel splits"):
            naught.shard(model, torch.optim.Adafactor(model.parameters()), expert_parallel=2)

    ranks(2).run(run)


def test_an_expert_that_draws_random_numbers_by_itself_stops_every_rank(fresh_ranks):
    def run(rank):
        model = own_mixture("listed")
        model.blocks[0].experts[0][1] = nn.RReLU()
        naught.shard(model, expert_parallel=2, expert_plan="experts")
        with pytest.raises(naught.NaughtError, match="An expert in blocks.0.experts draws random numbers"):
            model(torch.randn(50, 7))

    fresh_ranks(2).run(run)
