"""Waits that no other test would miss: without them, memory that is in use would be read, freed or piled up."""

import contextlib
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness.models import Stack, regression, sgd
from harness.oracle import draw

import naught
from naught.memory.pool import Pool
from naught.zero.flat import FlatBuffer
from naught.zero.gradient import GradBuffer
from naught.zero.unit import Unit


@contextlib.contextmanager
def under_way(owner, work):
    """Yield a list of how many of `owner`'s transfers were unfinished, after each start and each end."""
    counts, start, run = [0], owner.start_reduce_scatter, getattr(owner, work)
    events = []

    def started(self, how):
        result = start(self, how)
        events.append(1)
        counts.append(sum(events))
        return result

    def ran(self, *args):
        run(self, *args)
        events.append(-1)
        counts.append(sum(events))

    with mock.patch.object(owner, "start_reduce_scatter", started), mock.patch.object(owner, work, ran):
        yield counts


def test_two_reductions_at_most_are_under_way_and_none_after_backward_or_close(ranks):
    def task(rank):
        model = Stack(depth=8)
        naught.shard(model, sgd(model), stage=2, transport="collective")
        with under_way(GradBuffer, "_reduce_scatter") as counts:
            for step in range(2):
                regression(model, draw(rank, step)).backward()
                assert counts[-1] == 0 and max(counts) == 2
            model.blocks[2].register_full_backward_hook(lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):  # it leaves reductions under way
                regression(model, draw(rank, 2)).backward()
            naught.close(model)
            assert counts[-1] == 0

    ranks(2).run(task, backend="late")


def test_a_rank_that_only_serves_gathers_returns_no_buffer_that_is_still_being_filled(ranks):
    def task(rank):
        model, filled = Stack(depth=8), set()
        naught.shard(model, transport="collective")
        fill, take_back = Unit._all_gather, Pool.take_back

        def filling(unit, wholes):
            fill(unit, wholes)
            filled.update(whole.data_ptr() for whole in wholes)

        def taking_back(pool, tensor):
            filled.remove(tensor.data_ptr())
            take_back(pool, tensor)

        with mock.patch.object(Unit, "_all_gather", filling), mock.patch.object(Pool, "take_back", taking_back):
            with naught.uneven(model), torch.no_grad():
                for step in range(2 * rank):
                    regression(model, draw(rank, step))
            assert not filled

    ranks(2).run(task, backend="late")


def test_no_rank_reads_shared_weights_before_a_slow_rank_has_written_its_shard(ranks):
    class Slow(torch.optim.SGD):
        def step(self):
            time.sleep(0.02 * (dist.is_initialized() and dist.get_rank()))
            super().step()

    def loop(run):
        model = Stack()
        optimizer = Slow(model.parameters(), lr=0.1)
        run.shard(model, optimizer, elementwise=True)
        for rank in run.ranks:
            run.backward(model, regression(model, draw(rank, 0)))
        optimizer.step()
        run.note("output", model(torch.ones(1, 7)))

    ranks(2).runs_like_one_process(loop, backend="shared")


def test_the_next_forward_runs_beside_the_gathers_that_end_a_step(ranks):
    def task(rank):
        model, released = Stack(), threading.Event()
        optimizer, publish = sgd(model), FlatBuffer._all_gather_copy
        naught.shard(model, optimizer, stage=2, transport="collective")
        regression(model, draw(rank, 0)).backward()
        model.blocks[3].register_forward_hook(lambda *_: released.set())

        def held_back(flat):
            assert flat.name != "last" or released.wait(30)
            publish(flat)

        with mock.patch.object(FlatBuffer, "_all_gather_copy", held_back):
            optimizer.step()
            return model(torch.ones(1, 7)).item()

    first, second = ranks(2).run(task)
    assert first == second
