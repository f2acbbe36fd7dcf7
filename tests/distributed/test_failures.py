"""Bad input and lost ranks end in one named error on every rank, never in a hang."""

import contextlib
import itertools
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness.models import Stack, mlp, regression, sgd
from harness.oracle import draw
from torch import nn

import naught
from naught import Config, ConfigError, LossScale, RankError, UsageError
from naught.memory.pool import Pool

transports = pytest.mark.parametrize("transport", ["shared", "collective"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stge": 2}, "no option 'stge'. Did you mean 'stage'"),
        ({"stage": 4}, "stage=4 is not one of 0, 1, 2, 3"),
        ({"stage": True}, "stage=True is not one of"),
        ({"precision": "BF16"}, "Did you mean 'bf16'"),
        ({"transport": "nccl"}, "transport='nccl' is not one of"),
        ({"timeout": 0}, "timeout must be"),
        ({"loss_scale": 8}, "applies to fp16 alone"),
        ({"precision": "fp16", "loss_scale": -1}, "loss_scale must be"),
        ({"grad_precision": "fp16"}, "needs the loss scale"),
        ({"units": "Block"}, "units must be"),
        ({"units": nn.Conv2d}, "picks no module.*Linear"),
        ({"device": "gpu"}, "is not a device"),
        ({"device": "cuda:99"}, "this machine has"),
        ({"config": {"stage": 2}}, "must be a naught.Config"),
    ],
)
def test_a_bad_option_is_named_and_leaves_the_model_as_it_was(fields, message):
    model = mlp()
    with pytest.raises(ConfigError, match=message):
        naught.shard(model, sgd(model), **fields)
    assert type(model[0].weight) is nn.Parameter and regression(model, draw(0, 0)).isfinite()


def test_keywords_replace_the_fields_of_a_config():
    model, _ = naught.shard(mlp(), config=Config(stage=1, precision="bf16"), stage=2)
    assert "stage 2" in str(naught.report(model)) and model[0].weight.dtype == torch.bfloat16
    with pytest.raises(ConfigError, match="window must be"):
        LossScale(window=0)


class Odd(nn.Parameter):
    pass


def with_weight(weight):
    model = mlp()
    model[0].weight = weight(model)
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: "gpt2", "must be a Module"),
        (nn.ReLU, "no parameters"),
        (lambda: nn.LazyLinear(3), "weight belongs to a lazy module"),
        (lambda: nn.Linear(2, 2, device="meta"), "weight cannot be sharded.*meta"),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), "weight is a torch.complex64"),
        (lambda: with_weight(lambda _: Odd(torch.ones(13, 7))), "0.weight is a Odd"),
        (lambda: with_weight(lambda model: nn.Parameter(model[2].weight.data[:7])), "same memory"),
        (lambda: nn.DataParallel(mlp()), "wrapped in DataParallel"),
    ],
)
def test_a_model_that_cannot_be_sharded_is_refused_by_name(build, message):
    with pytest.raises(ConfigError, match=message):
        naught.shard(build())


def test_misuse_of_the_calls_is_named():
    model = mlp()
    with pytest.raises(UsageError, match="not sharded"):
        naught.clip_grad_norm_(model, 1)
    with pytest.raises(ConfigError, match=r"SGD holds a parameter of shape \(13, 7\) that is not in the model"):
        naught.shard(model, sgd(mlp()))
    naught.shard(model, sgd(model))
    with pytest.raises(UsageError, match=r"0\.weight is sharded already"):
        naught.shard(model)
    with pytest.raises(UsageError, match="max_norm must be"):
        naught.clip_grad_norm_(model, -1)
    with pytest.raises(UsageError, match="the ranks are 0 to 0"):
        naught.full_state_dict(model, rank=1)
    with pytest.raises(UsageError, match=r"1\.weight is not sharded.*Call naught.shard again"):
        naught.full_state_dict(nn.Sequential(model, nn.Linear(1, 1)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            lambda rank: (Stack(width=6 + rank), {}),
            r"rank 0 has the parameter first.weight of shape \(6, 7\).*rank 1 .*7, 7",
        ),
        (lambda rank: (Stack(depth=2 + rank), {}), "last.weight.*where rank 1 has the parameter blocks.2"),
        (lambda rank: (Stack().requires_grad_(rank == 0), {}), "rank 1 has the frozen parameter first.weight"),
        (lambda rank: (Stack(), {"stage": 1 + rank}), "rank 0 has stage=1 where rank 1 has stage=2"),
        (lambda rank: (Stack(), {"stage": 1 + 8 * rank}), "stage=9 is not one of"),
    ],
)
def test_ranks_that_differ_all_hear_how(ranks, arguments, message):
    def task(rank):
        model, fields = arguments(rank)
        with pytest.raises(ConfigError, match=message):
            naught.shard(model, **fields)

    ranks(2).run(task)


def train(model, optimizer, rank, steps=2):
    for step in range(steps):
        regression(model, draw(rank, step)).backward()
        optimizer.step()
        optimizer.zero_grad()


def started(rank, **fields):
    model = Stack()
    optimizer = sgd(model)
    naught.shard(model, optimizer, **fields)
    train(model, optimizer, rank)
    return model, optimizer


@transports
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_call_that_one_rank_makes_alone_says_which_rank_was_doing_what(ranks, transport, stage):
    def task(rank):
        model, optimizer = started(rank, transport=transport, stage=stage)
        with pytest.raises(RankError, match=r"rank 0 in naught.full_state_dict.*; ranks 1, 2 in optimizer.step"):
            naught.full_state_dict(model) if rank == 0 else train(model, optimizer, rank)
        naught.close(model)

    ranks(3).run(task)


@transports
@pytest.mark.parametrize(
    ("stage", "when"), [(1, "between steps"), (2, "in backward"), (3, "in forward"), (3, "in backward")]
)
def test_a_rank_that_dies_is_named_within_seconds(fresh_ranks, transport, stage, when):
    def task(rank):
        model, optimizer = started(rank, transport=transport, stage=stage)
        if rank == 1 and when == "between steps":
            os._exit(1)
        if rank == 1:
            layer = model.blocks[2].up
            register = layer.register_forward_hook if when == "in forward" else layer.register_full_backward_hook
            register(lambda *_: os._exit(1))
        start = time.monotonic()
        with pytest.raises(RankError, match=r"connection was lost: .*waited in .*rank 1 did not answer"):
            train(model, optimizer, rank)
        naught.close(model)
        return time.monotonic() - start

    assert max(filter(None, fresh_ranks(3).run(task, may_die=[1]))) < 30  # the timeout is 1800


@transports
@pytest.mark.parametrize("when", ["before forward", "in backward"])
def test_a_rank_that_is_stuck_is_named_at_the_timeout(fresh_ranks, transport, when):
    def task(rank):
        started(rank, transport=transport)  # nothing is slow for the first time under the short timeout
        model, optimizer = started(rank, transport=transport, timeout=2)
        naught.shard(mlp())  # another model, with a timeout of its own
        store = dist.group.WORLD.get_group_store()
        if rank == 1 and when == "before forward":
            store.wait(["go on"])
        elif rank == 1:
            model.blocks[2].up.register_full_backward_hook(lambda *_: store.wait(["go on"]))
        message = "No answer in 2 s: rank 0 waited in .*rank 1 did not answer.*naught.uneven"
        with pytest.raises(RankError, match="ranks? 0.* waited in" if rank else message):
            train(model, optimizer, rank)
        if rank == 0:
            store.set("go on", "")

    fresh_ranks(2).run(task)


@transports
def test_a_timeout_of_years_is_taken(ranks, transport):
    def task(rank):
        model, _ = started(rank, transport=transport, timeout=1e8)
        norm = sum(weight.norm() for weight in naught.full_state_dict(model).values())
        naught.close(model)
        return float(norm)

    first, second = ranks(2).run(task)
    assert first == second


@transports
def test_an_optimizer_that_fails_on_one_rank_ends_the_others_with_its_error(fresh_ranks, transport):
    class Broken(torch.optim.SGD):
        def step(self):
            if dist.get_rank() == 1:
                raise KeyError("no such state")

    def task(rank):
        model = Stack()
        _, optimizer = naught.shard(model, Broken(model.parameters()), transport=transport)
        with pytest.raises(KeyError if rank else RankError, match="no such state"):
            train(model, optimizer, rank)

    fresh_ranks(2).run(task)


@pytest.mark.parametrize("failing", range(1, 5))
def test_a_rank_that_runs_out_of_memory_in_a_gather_can_try_again(ranks, failing):
    def task(rank):
        torch.manual_seed(0)
        model, _ = started(rank, transport="collective")
        lend, calls = Pool.lend, itertools.count(1)

        def lend_or_fail(*args):
            if rank == 1 and next(calls) == failing:
                raise torch.OutOfMemoryError
            return lend(*args)

        with torch.no_grad(), naught.uneven(model):
            expected = regression(model, draw(0, 0))
            with mock.patch.object(Pool, "lend", lend_or_fail), contextlib.suppress(torch.OutOfMemoryError):
                assert regression(model, draw(0, 0)) == expected and rank == 0
            assert regression(model, draw(0, 0)) == expected
        naught.close(model)

    ranks(2).run(task)


def test_the_default_device_does_not_matter():
    model = mlp()
    _, optimizer = naught.shard(model, torch.optim.Adagrad(model.parameters()))
    regression(model, draw(0, 0)).backward()
    with torch.device("meta"):
        norm = naught.clip_grad_norm_(model, 1)
        optimizer.step()
    assert norm > 0
