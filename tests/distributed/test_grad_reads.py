"""Ranks that have run different numbers of passes read the same `.grad`, or are told. See Note [Reads of gradients]."""

import warnings

import pytest
import torch
from harness import every_backend, every_stage
from harness.models import Stack, language, llama, regression, sgd
from harness.oracle import OneRank, assert_same, draw
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import naught
from naught import NaughtWarning, RankError
from naught.engine.lookup import engine_of


def by_hand(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.zero_()


ZEROING = {"none": nn.Module.zero_grad, "zeros": lambda model: model.zero_grad(set_to_none=False), "by hand": by_hand}


def halves(model):
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return torch.stack([gradient.mul_(0.5).max() for gradient in gradients])


USES = [
    lambda model: clip_grad_norm_(model.parameters(), 0.05),
    lambda model: clip_grad_norm_(model.parameters(), 0.05, 1, foreach=False),
    lambda model: clip_grad_value_(model.parameters(), 0.01),
    halves,
    by_hand,
]


def with_idle_ranks(zeroing, uses=USES, build=lambda: Stack(depth=1), loss=regression, looks=2):
    """In each step one data rank has no micro-batch. Before the passes, all look at the first `looks` gradients."""

    def loop(run):
        model = build()
        run.shard(model, optimizer := sgd(model))
        ranks = [naught.data_rank(model)] if isinstance(run, OneRank) else run.ranks
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "This rank read", NaughtWarning)
            for step, use in enumerate(uses):
                run.note("before", [p.grad is None or not p.grad.any() for p in list(model.parameters())[:looks]])
                for rank in (rank for rank in ranks if rank != step % 2):
                    run.backward(model, loss(model, draw(rank, step)))
                run.note("result", use(model))
                optimizer.step()
                ZEROING[zeroing](model)
        run.note_weights(model)

    return loop


@every_backend
@every_stage
@pytest.mark.parametrize("zeroing", ZEROING)
def test_a_rank_without_a_micro_batch_clips_edits_and_zeroes_like_the_others(ranks, stage, backend, zeroing):
    ranks(2).runs_like_one_process(with_idle_ranks(zeroing), stage=stage, backend=backend)


@pytest.mark.halved
@pytest.mark.parametrize("zeroing", ZEROING)
def test_so_it_does_as_a_replica(ranks, zeroing):
    ranks(2).runs_like_one_process(with_idle_ranks(zeroing), replicas=2)


@pytest.mark.slow
def test_tensor_ranks_without_a_micro_batch_clip_like_the_others(ranks):
    loop = with_idle_ranks("none", USES[:3], lambda: llama(1), language, looks=0)
    assert_same(ranks(4).play(loop, tensor_parallel=2), ranks(4).expected(loop, 2, "collective", {}), 1e-4)


def test_a_lone_look_before_the_first_pass_sees_nothing_and_waits_only_once(ranks):
    def task(rank):
        model, exchanges = Stack(), []
        _, optimizer = naught.shard(model, sgd(model), transport="collective")
        control = engine_of(model).groups.control
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for step in range(3):
                before = control.exchanges
                assert rank or all(parameter.grad is None for parameter in model.parameters())
                exchanges.append(control.exchanges - before)
                regression(model, draw(rank, step)).backward()
                optimizer.step()
                optimizer.zero_grad()
        naught.close(model)
        return exchanges[1:]

    assert ranks(2).run(task) == [[0, 0]] * 2


def warnings_of(ranks, work, **fields):
    """For each rank, what it is told of its reads in `work(rank, model, backward)` and the step after it."""

    def task(rank):
        model = Stack()
        _, optimizer = naught.shard(model, sgd(model), transport="collective", **fields)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            work(rank, model, lambda: regression(model, draw(rank, 0)).backward())
            optimizer.step()
        naught.close(model)
        return " ".join(str(each.message) for each in caught)

    return ranks(2).run(task)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_read_that_includes_later_micro_batches_or_misses_earlier_ones_is_named(ranks, stage):
    def accumulating(readers):
        def work(rank, model, backward):
            backward()
            if rank in readers:
                model.first.weight.grad.norm()
            backward()

        return work

    def idle(rank, model, backward):
        assert backward() is None if rank else model.first.weight.grad is None

    def clips_after_an_uneven_pass(rank, model, backward):
        backward()
        model.first.weight.grad.norm()
        if rank:
            backward()
        clip_grad_norm_(model.parameters(), 0.01)

    first, second = warnings_of(ranks, accumulating([0]), stage=stage)
    assert "included later micro-batches" in first and not second
    assert warnings_of(ranks, accumulating([0, 1]), stage=stage) == ["", ""]
    for work in idle, clips_after_an_uneven_pass:
        first, second = warnings_of(ranks, work, stage=stage)
        assert "did not see their gradients" in first and not second


def test_a_shard_that_the_next_pass_has_added_to_is_named(ranks):
    def work(rank, model, backward):
        backward()
        naught.clip_grad_norm_(model, torch.inf)
        if rank == 0:
            model.first.weight.grad.clone()
        backward()

    first, second = warnings_of(ranks, work, stage=1)
    assert "included later micro-batches" in first and not second


@pytest.mark.parametrize("axis", ["tensor_parallel", pytest.param("pipeline_parallel", marks=pytest.mark.slow)])
def test_a_lone_read_on_a_mesh_is_served_in_a_step_and_named_before_the_next_pass(fresh_ranks, axis):
    def task(rank):
        torch.manual_seed(0)
        model = llama(2)
        _, optimizer = naught.shard(model, sgd(model), **{axis: 2})
        weight = model.model.layers[0].mlp.up_proj.weight

        def backward():
            naught.forward_backward(model, lambda model, _: language(model, draw(0, 0)), [0])

        assert rank or weight.grad is None
        backward()
        alone = None if rank else weight.grad.clone()
        optimizer.step()
        together = naught.full_grad(weight)
        assert rank or torch.equal(alone, together)
        with pytest.raises(RankError, match="a read of the gradient of .*up_proj.* gone on to its next forward pass"):
            backward() if rank else weight.grad.clone()

    fresh_ranks(2).run(task)
