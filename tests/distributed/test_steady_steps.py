"""A step that repeats is planned in one exchange, and the waiting that it defers is made up for when it matters."""

import gc

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import device, every_backend, sharding_stages
from harness.models import Stack, device_of, regression, sgd
from harness.oracle import OneRank, draw
from harness.ranks import transport_of

import naught
from naught.engine.lookup import engine_of

STEADY = 5  # steps after which a loop is


def along(model, generator, order=None):
    x, y = (torch.randn(5, width, generator=generator).to(device_of(model)) for width in (7, 1))
    return F.mse_loss(model(x, order), y)


def costs(rank, fields, micro_batches, steps, after_backward=lambda step: None):
    """The control plane's exchanges and the bytes sent in each step."""
    model, found = Stack(), []
    optimizer = sgd(model)
    naught.shard(model, optimizer, device=device(), **fields)
    control = engine_of(model).groups.control
    for step in range(steps):
        exchanges, sent = control.exchanges, naught.report(model).sent
        for micro in range(micro_batches):
            regression(model, draw(rank, step, micro)).backward()
            after_backward(step)
        naught.clip_grad_norm_(model, 1)
        optimizer.step()
        optimizer.zero_grad()
        model.zero_grad()
        found.append((control.exchanges - exchanges, naught.report(model).sent - sent))
    naught.close(model)
    return found


@every_backend
@sharding_stages
@pytest.mark.parametrize("micro_batches", [1, 3])
def test_a_steady_step_makes_three_exchanges_and_sends_no_more(ranks, backend, stage, micro_batches):
    fields = {"stage": stage, "transport": transport_of(backend)}
    for steps in ranks(2).run(costs, fields, micro_batches, STEADY + 2, backend=backend):
        assert steps[-2:] == [(3, steps[1][1])] * 2


@pytest.mark.parametrize(("period", "wasteful_steps"), [(1, 0), (7, 1)])
def test_a_users_collective_inside_a_step_does_not_keep_wasting_the_plan(ranks, period, wasteful_steps):
    def log(step):
        if step % period == period - 1:
            dist.all_reduce(torch.ones(1))

    for steps in ranks(2).run(costs, {"transport": "collective"}, 2, 22, log):
        assert sum(sent > steps[1][1] for _, sent in steps[1:]) == wasteful_steps


@every_backend
@sharding_stages
@pytest.mark.parametrize("collective_after", ["forward", "backward", "zero_grad"])
def test_a_users_collective_may_follow_the_pass_in_which_a_steady_loop_breaks(ranks, backend, stage, collective_after):
    def loop(run):
        def collective(place):
            if isinstance(run, OneRank) and (step, place) == (STEADY, collective_after):
                dist.all_reduce(torch.ones(1, device=run.device))

        model = Stack()
        optimizer = sgd(model)
        run.shard(model, optimizer)
        for step in range(STEADY + 2):
            for rank in run.ranks:
                loss = along(model, draw(rank, step), [3, 3, 0, 2, 1, 0] if (rank, step) == (1, STEADY) else None)
                collective("forward")
                run.backward(model, loss)
                collective("backward")
            optimizer.step()
            if step == STEADY and 0 in run.ranks:
                with torch.no_grad():
                    run.note_own(0, along(model, draw(0, step)))
            optimizer.zero_grad()
            collective("zero_grad")
        run.note_weights(model)

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)


@every_backend
@sharding_stages
def test_a_deferred_zero_grad_drops_what_a_slower_rank_adds_before_its_own(ranks, backend, stage):
    def loop(run):
        model = Stack()
        optimizer = sgd(model)
        run.shard(model, optimizer)
        for step in range(STEADY + 2):
            for rank in run.ranks:
                run.backward(model, along(model, draw(rank, step)))
            optimizer.step()
            if step == STEADY and 1 in run.ranks:
                run.backward(model, along(model, draw(1, step, 1)))
            optimizer.zero_grad()
        run.note_weights(model)

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)


def test_a_zero_grad_that_one_rank_skips_in_a_steady_loop_is_named(ranks):
    def task(rank):
        model = Stack()
        optimizer = sgd(model)
        naught.shard(model, optimizer, transport="collective")
        with pytest.raises(naught.RankError, match=r"rank 0 in zero_grad\(\); rank 1 in optimizer.step"):
            for step in range(STEADY + 2):
                regression(model, draw(rank, step)).backward()
                optimizer.step()
                if (rank, step) != (1, STEADY):
                    optimizer.zero_grad()
        naught.close(model)

    ranks(2).run(task)


@every_backend
def test_finite_gradients_whose_squares_overflow_are_clipped_and_not_skipped(ranks, backend):
    def task(rank):
        model = torch.nn.Linear(4, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        naught.shard(model, optimizer, device=device(), transport=transport_of(backend))
        model(torch.full((1, 4), 1e25, device=device())).sum().backward()
        norm = naught.clip_grad_norm_(model, 1)
        optimizer.step()
        return norm.item(), naught.full_state_dict(model)["weight"].tolist()

    for norm, weight in ranks(2).run(task, backend=backend):
        assert (norm, weight[0]) == (pytest.approx(2e25), pytest.approx([-0.5] * 4))


def test_a_model_that_only_one_rank_has_collected_is_not_planned_for(ranks):
    def task(rank):
        models = [Stack(), Stack()]
        optimizers = [naught.shard(model, sgd(model), stage=2, transport="collective")[1] for model in models]
        for step in range(STEADY):
            regression(models[0], draw(rank, step)).backward()
            optimizers[0].step()
            optimizers[0].zero_grad()
        if rank == 0:
            models[0] = optimizers[0] = None
        naught.clip_grad_norm_(models[1], 1)
        optimizers[1].zero_grad()
        gc.collect()
        regression(models[1], draw(rank, 0)).backward()
        return naught.clip_grad_norm_(models[1], 1).item()

    first, second = ranks(2).run(task)
    assert first == second > 0
