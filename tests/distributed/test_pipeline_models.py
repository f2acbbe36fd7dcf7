"""Models that do more than call one block after another: each is either right, or refused by name on every rank."""

import collections
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness.models import Block, Stack, classification, convnet, gpt2, llama
from harness.oracle import draw
from harness.pipelines import language_loss, pipeline_trains_like_one_process, points, squared_error, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

import naught
from naught.train.models.gpt import GPT

Result = collections.namedtuple("Result", "hidden penalty")


class Flexible(Block):
    def forward(self, x, scale=1, penalty=None, into=None):
        x = super().forward(x) * scale
        if into is not None:
            into.append(x.square().mean())
        return x if penalty is None else Result(x, penalty + x.square().mean())


class Stashing(Block):
    def forward(self, x):
        self.penalty = x.square().mean()
        return super().forward(x)


class Wired(nn.Module):
    """The head is defined first, and `wiring(model, x)` is all that runs between the ends."""

    def __init__(self, wiring, first_block=Flexible):
        super().__init__()
        self.last, self.first, self.condition = nn.Linear(6, 1), nn.Linear(7, 6), nn.Linear(6, 6)
        self.position = nn.Parameter(torch.randn(6))
        self.blocks = nn.ModuleList([first_block(6), *(Flexible(6) for _ in range(3))])
        self.wiring = wiring

    def forward(self, x):
        return self.last(self.wiring(self, self.first(x) + self.position))


def chain(model, x, **arguments):
    for block in model.blocks:
        x = block(x, **arguments)
    return x


def residuals_between_blocks(model, x):
    for block in model.blocks:
        x = x + block(x.mul_(0.5)).tanh()
    return x


def penalty_passed_along(model, x):
    penalty = x.new_zeros(())
    for block in model.blocks:
        result = block(x, penalty=penalty)
        x, penalty = result.hidden, result.penalty
    return x + penalty


def checkpointed(model, x, reentrant=False):
    for block in model.blocks:
        x = checkpoint(block, x, use_reentrant=reentrant)
    return x


def block_called_twice_and_one_skipped(model, x):
    for index in 0, 0, 1, 3:
        x = model.blocks[index](x)
    return x


RIGHT = {
    "residuals between blocks": residuals_between_blocks,
    "an argument from other weights": lambda model, x: chain(model, x, scale=model.condition(x).sigmoid()),
    "a parameter as an argument": lambda model, x: chain(model, x, scale=model.position),
    "an auxiliary loss passed along": penalty_passed_along,
    "checkpoints": checkpointed,
    "a block called twice and one skipped": block_called_twice_and_one_skipped,
}


@pytest.mark.parametrize("wiring", RIGHT)
def test_a_users_own_wiring_equals_the_oracle(ranks, wiring):
    build = partial(Wired, RIGHT[wiring])
    pipeline_trains_like_one_process(ranks(4), build, squared_error, points, steps=1, pipeline_parallel=4)
    pipeline_trains_like_one_process(ranks(4), build, squared_error, points, steps=1, chunks=2)


def test_rotary_tables_and_a_head_that_is_never_called_equal_the_oracle(ranks):
    def loss(model, batch):
        return naught.chunked_cross_entropy(model(batch["input_ids"], logits=False), model.head, batch["labels"])

    pipeline_trains_like_one_process(ranks(2), partial(GPT, 4, 32), loss, tokens, steps=1)


def test_batch_norm_statistics_come_from_the_rank_that_ran_them(ranks):
    def loss(model, seed):
        return classification(model, draw(0, seed))

    pipeline_trains_like_one_process(ranks(2), convnet, loss, lambda generator: generator.initial_seed(), steps=1)


def test_blocks_that_share_a_weight_across_middle_ranks_equal_the_oracle(ranks):
    def build():
        model = Stack(4)
        model.blocks[1].up.weight = model.blocks[2].up.weight
        model.blocks[0].requires_grad_(False)
        model.first.requires_grad_(False)
        return model

    pipeline_trains_like_one_process(ranks(4), build, squared_error, points, pipeline_parallel=4)


def test_transformers_own_checkpointing_equals_the_oracle(ranks):
    def build():
        model = llama(4)
        model.gradient_checkpointing_enable()
        return model

    pipeline_trains_like_one_process(ranks(2), build, language_loss, tokens, steps=1)


def test_random_draws_in_loss_fn_are_the_same_for_all_chunks(ranks):
    def train(rank):
        seen = []

        def loss(model, x):
            noise = torch.randn_like(x) * random.random()
            seen.append(noise.sum().item())
            return F.mse_loss(model(x + noise), noise[:, :1])

        torch.manual_seed(rank)
        model, _ = naught.shard(nn.Sequential(nn.Linear(7, 7), nn.Dropout(), Stack(3)), pipeline_parallel=2, stage=1)
        state = random.getstate()
        for _ in range(2):
            naught.forward_backward(model, loss, [torch.ones(2, 7)] * 2)
        assert random.getstate() == state
        naught.close(model)
        return seen

    first, last = ranks(2).run(train)
    assert first == last and len(set(first)) == 4


def test_dropout_does_not_depend_on_the_cut(ranks):
    def loss(_, fields):
        torch.manual_seed(0)
        model, _ = naught.shard(gpt2(4, resid_pdrop=0.5, embd_pdrop=0.5), pipeline_parallel=2, **fields)
        losses = [naught.forward_backward(model, language_loss, [tokens(draw(0, 0))] * 2).item() for _ in range(2)]
        naught.close(model)
        return losses

    one, two = (ranks(2).run(loss, {"chunks": chunks})[0] for chunks in (1, 2))
    assert one == pytest.approx(two, rel=1e-6) and abs(one[0] - one[1]) > 1e-4


def penalties_summed_outside(model, x):
    total = torch.zeros(())
    for block in model.blocks:
        x, penalty = block(x, penalty=0)
        total += penalty
    return x + total


def penalties_from_hooks(model, x):
    found = []
    hooks = [block.up.register_forward_hook(lambda *call: found.append(call[-1].mean())) for block in model.blocks]
    try:
        return chain(model, x) + sum(found)
    finally:
        for hook in hooks:
            hook.remove()


def early_exit(model, x):
    for block in model.blocks:
        x = x if x.abs().max() > 1e9 else block(x)
    return x


def swallowing(model, x):
    try:
        x = x if x.sum() > 1e9 else x + 1
    except Exception:
        x = x - 1
    return chain(model, x)


def checkpointed_with_residuals(model, x):
    for block in model.blocks:
        x = x + checkpoint(block, x, use_reentrant=False)
    return x


def wired(wiring, *more):
    return partial(Wired, wiring, *more), squared_error, points


def hidden_state_loss(model, batch):
    return model(**batch, output_hidden_states=True).hidden_states[1].square().mean()


REFUSED = {
    "a skip connection": (*wired(lambda model, x: x + chain(model, x)), "last needs the result of first"),
    "auxiliary losses summed outside": (*wired(penalties_summed_outside), "needs the result of blocks.0"),
    "auxiliary losses from hooks": (*wired(penalties_from_hooks), "no block returned"),
    "auxiliary losses in a list": (*wired(lambda model, x: chain(model, x, into=[])), "blocks.0 changes a list"),
    "an auxiliary loss in an attribute": (
        *wired(lambda model, x: chain(model, x) + getattr(model.blocks[0], "penalty", 0), Stashing),
        "the attribute blocks.0.penalty",
    ),
    "a branch on values": (*wired(early_exit), r"__bool__\(\) outside the blocks needs the values"),
    "a swallowed refusal": (*wired(swallowing), "outside the blocks needs the values"),
    "a reentrant checkpoint": (*wired(partial(checkpointed, reentrant=True)), "use_reentrant=False"),
    "a checkpoint that saved a stand-in": (*wired(checkpointed_with_residuals), "checkpoint"),
    "a weight of another chunk": (
        *wired(lambda model, x: chain(model, x) + model.blocks[0].norm.bias),
        "the parameter blocks.0.norm.bias",
    ),
    "another order": (Stack, lambda m, b: m(b[0], [3, 2, 1, 0]).sum(), points, "blocks.1 runs after blocks.2"),
    "two calls": (Stack, lambda m, b: (m(b[0]) - m(-b[0])).sum(), points, "call the model once"),
    "no call": (Stack, lambda m, b: b[0].sum(), points, "without calling blocks.2"),
    "no number": (Stack, lambda m, b: m(b[0]), points, "must return one number"),
    "an early hidden state": (partial(llama, 4), hidden_state_loss, tokens, "the result of model.layers.0"),
    "data by process": (Stack, squared_error, lambda _: points(draw(torch.distributed.get_rank(), 0)), "data_rank"),
    "data from elsewhere": (
        Stack,
        lambda m, b: m(b[0] + torch.distributed.get_rank()).sum(),
        points,
        "differ in the model's inputs",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_would_be_wrong_is_refused_on_every_rank(ranks, case):
    def attempt(_, build, loss, batch, complaint):
        torch.manual_seed(0)
        model, _ = naught.shard(build(), pipeline_parallel=2, chunks=1, transport="collective")
        with pytest.raises(naught.UsageError, match=complaint):
            naught.forward_backward(model, loss, [batch(draw(0, 0, index)) for index in range(3)])
        naught.close(model)

    ranks(2).run(attempt, *REFUSED[case])
