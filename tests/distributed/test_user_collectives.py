"""A rank goes on serving its shard while it waits in a collective of the program's own."""

import time

import pytest
import torch
import torch.distributed as dist
from harness import device, every_backend, sharding_stages
from harness.models import Stack, regression, sgd
from harness.oracle import OneRank, draw
from harness.ranks import transport_of

import naught
from naught.engine.lookup import engine_of

COLLECTIVES = {
    "barrier": lambda: dist.barrier(),
    "gather_object": lambda: dist.gather_object("text", [None] * 2 if dist.get_rank() == 0 else None),
    "asynchronous broadcast": lambda: dist.broadcast(torch.ones(2, device=device()), 0, async_op=True).wait(),
    "DistributedDataParallel": lambda: (
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device()))(torch.ones(1, device=device()))
        .sum()
        .backward()
    ),
}


@every_backend
@sharding_stages
def test_collectives_may_follow_any_number_of_passes(ranks, backend, stage):
    def loop(run):
        model = Stack()
        optimizer = sgd(model)
        run.shard(model, optimizer)
        for step, collective in enumerate(COLLECTIVES.values()):
            for rank in run.ranks:
                for micro in range(2 * ((rank + step) % 2)):
                    run.backward(model, regression(model, draw(rank, step, micro)))
            if isinstance(run, OneRank):
                collective()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                for rank in run.ranks:
                    for batch in range(3 * rank):
                        run.note_own(rank, regression(model, draw(rank, step, batch)))
            if isinstance(run, OneRank):
                collective()
        run.note_weights(model)

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)


@every_backend
def test_a_collective_inside_a_block_may_follow_different_paths(ranks, backend):
    def loop(run):
        model = Stack()
        optimizer = sgd(model)
        run.shard(model, optimizer)
        if isinstance(run, OneRank):
            model.last.register_forward_hook(lambda *_: dist.all_reduce(torch.ones(1, device=run.device)))
            model.first.register_full_backward_hook(lambda *_: dist.all_reduce(torch.ones(1, device=run.device)))
        for step in range(3):
            for rank in run.ranks:
                x = torch.randn(5, 7, generator=draw(rank, step)).to(run.device).requires_grad_()
                run.backward(model, model(x, [0, 1, 2, 3][: 4 - 3 * rank]).mean())
            optimizer.step()
            optimizer.zero_grad()
        run.note_weights(model)

    ranks(2).runs_like_one_process(loop, backend=backend)


def test_a_collective_of_the_job_serves_the_shard_groups_of_a_mesh(ranks):
    def task(rank):
        model, _ = naught.shard(Stack(), replicas=2, transport="collective")
        with torch.no_grad():
            losses = [regression(model, draw(0, 0)).item() for _ in range(2 * (rank == 3))]
        dist.all_gather_object(everyones := [None] * 4, losses)
        naught.close(model)
        return [len(each) for each in everyones]

    assert ranks(4).run(task) == [[0, 0, 0, 2]] * 4


def test_sends_and_a_subgroups_collectives_do_not_wait_for_the_other_ranks(ranks):
    def task(rank):
        model, _ = naught.shard(Stack(), transport="collective")
        pair, store, value = dist.new_group([0, 1]), dist.group.WORLD.get_group_store(), torch.tensor(rank + 1.0)
        if rank < 2:
            dist.all_reduce(value, group=pair)
            dist.send(2 * value, 1) if rank == 0 else dist.recv(value, 0)
            store.set(f"the pair is done {rank}", "")
        store.wait(["the pair is done 0", "the pair is done 1"])
        naught.close(model)
        return value.item()

    assert ranks(3).run(task) == [3, 6, 3]


@every_backend
def test_a_collective_that_one_rank_calls_alone_is_named(ranks, backend):
    def task(rank):
        model = Stack()
        _, optimizer = naught.shard(model, sgd(model), device=device(), transport=transport_of(backend))
        regression(model, draw(rank, 0)).backward()
        with pytest.raises(
            naught.RankError, match=r"rank 0 in torch.distributed's allreduce; rank 1 in optimizer.step"
        ):
            dist.all_reduce(torch.ones(1, device=device())) if rank == 0 else optimizer.step()
        naught.close(model)

    ranks(2).run(task, backend=backend)


def test_a_collective_waits_as_long_as_its_own_process_group_allows(ranks):
    def task(rank):
        model, _ = naught.shard(Stack(), transport="collective")
        engine_of(model).groups.set_timeout(0.5)
        time.sleep(1.5 * rank)
        dist.all_reduce(total := torch.ones(1))
        naught.close(model)
        return total.item()

    assert ranks(2).run(task) == [2, 2]
