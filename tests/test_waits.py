"""Waits whose absence would not change a number on a CPU, but would free or pile up memory in use on a GPU."""

import contextlib
from unittest import mock

import torch

import naught
from harness.models import Stack, regression, sgd
from harness.oracle import draw
from naught.memory.pool import Pool
from naught.zero.gradient import Gradient
from naught.zero.unit import Unit


@contextlib.contextmanager
def under_way(owner, work):
    """Yield a list of how many of `owner`'s transfers were unfinished, after each start and each end."""
    counts, start, run = [0], owner.start, getattr(owner, work)
    events = []

    def started(self, verb):
        result = start(self, verb)
        events.append(1)
        counts.append(sum(events))
        return result

    def ran(self, *args):
        run(self, *args)
        events.append(-1)
        counts.append(sum(events))

    with mock.patch.object(owner, "start", started), mock.patch.object(owner, work, ran):
        yield counts


def test_two_reductions_at_most_are_under_way_and_none_after_backward_or_close(ranks):
    def task(rank):
        model = Stack(depth=8)
        naught.shard(model, sgd(model), stage=2, transport="collective")
        with under_way(Gradient, "_reduce") as counts:
            for step in range(2):
                regression(model, draw(rank, step)).backward()
                assert counts[-1] == 0 and max(counts) == 2
            if rank == 0:  # rank 1 serves this pass from inside close
                regression(model, draw(rank, 2)).backward()
            naught.close(model)
            assert counts[-1] == 0

    ranks(2).run(task, backend="late")


def test_a_rank_that_only_serves_gathers_returns_no_buffer_that_is_still_being_filled(ranks):
    def task(rank):
        model, filled = Stack(depth=8), set()
        naught.shard(model, transport="collective")
        fill, take_back = Unit._fill, Pool.take_back

        def filling(unit, wholes):
            fill(unit, wholes)
            filled.update(whole.data_ptr() for whole in wholes)

        def taking_back(pool, tensor):
            filled.remove(tensor.data_ptr())
            take_back(pool, tensor)

        with mock.patch.object(Unit, "_fill", filling), mock.patch.object(Pool, "take_back", taking_back):
            with naught.uneven(model), torch.no_grad():
                for step in range(2 * rank):
                    regression(model, draw(rank, step))
            assert not filled

    ranks(2).run(task, backend="late")


def test_held_gradients_are_not_added_to_while_a_served_reduction_reads_them(ranks):
    def loop(run):
        model = Stack()
        optimizer = sgd(model)
        run.shard(model, optimizer)
        # Rank 1 expects to reduce in its first pass, and rank 0, which holds two by then, serves that in `uneven`.
        for step, rounds in enumerate([[(4, 1)], [(2, 1), (2, 0)]]):
            for index, counts in enumerate(rounds):
                with naught.uneven(model) if len(run.ranks) == 1 else contextlib.nullcontext():
                    for rank in run.ranks:
                        for micro in range(counts[rank]):
                            run.backward(model, regression(model, draw(rank, step, 10 * index + micro)))
            run.note_gradients(model)
            optimizer.step()
            optimizer.zero_grad()

    for stage in 0, 1:
        ranks(2).runs_like_one_process(loop, stage=stage, backend="late")
