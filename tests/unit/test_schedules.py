"""Schedules, their prices and the cut, which are all pure."""

import dataclasses
import itertools
import random
from xml.etree import ElementTree

import pytest
from harness.models import Block, Stack, gpt2, llama
from torch import nn

import naught
from naught.pipeline.cut import balanced, cut_model
from naught.pipeline.drawing import draw
from naught.pipeline.schedule import Action, Do, check, make_schedule
from naught.pipeline.simulator import Chunk, Network, simulate
from naught.zero.scopes import find_scopes

CHUNK = Chunk(forward=1, backward=2, units=4, weights=8, gradients=8, optimizer=16, activations=1, output=1)


def shapes():
    """Every small pipeline, and a draw of those up to 16 ranks: ranks, chunks, micro-batches and round size."""
    for ranks, chunks, micro_batches in itertools.product([2, 3, 4, 5], [1, 2, 3], range(12)):
        yield ranks, chunks, micro_batches, ranks + micro_batches % 2
    draw = random.Random(0)
    for ranks in range(6, 17):
        for micro_batches in ranks + 1, draw.randint(1, 3 * ranks):
            yield ranks, draw.randint(1, 4), micro_batches, draw.choice([ranks, draw.randint(ranks, 2 * ranks)])


def most_held(*arguments, **keywords):
    return [max(each) for each in zip(*check(make_schedule(*arguments, **keywords)), strict=True)]


def count(schedule, do):
    return max(sum(action.do is do for action in actions) for actions in schedule.actions)


def test_rounds_are_complete_never_deadlock_and_keep_their_bounds():
    for p, v, m, u in shapes():
        activations, weights, gradients = most_held("rounds", p, v, m, 3, u)
        assert activations <= (v - 1) * u + 2 * p - 1 and weights <= 2 and gradients <= 1, (p, v, m, u)
        schedule, rounds = make_schedule("rounds", p, v, m, 3, u), -(-m // u)
        assert count(schedule, Do.GATHER) <= 2 * rounds * v and count(schedule, Do.REDUCE) <= rounds * v
        assert most_held("rounds", p, v, m, 2)[1:] == [0, min(m, 1)]
        assert most_held("rounds", p, v, m, 3, u, training=False) == [0, min(v, 2) * (m > 0), 0]


def test_the_other_schedules_are_complete_never_deadlock_and_keep_their_bounds():
    for p, v, m, _ in (shape for shape in shapes() if shape[2]):
        assert most_held("1f1b", p, 1, m, 1) == [min(p, m), 0, 1]
        assert most_held("1f1b", p, 1, m, 3, 1) == [min(p, m), 1, 1]
        assert most_held("breadth-first", p, v, m, 3) == [m * v, min(v, 2), 1]
        activations, weights, _ = most_held("interleaved", p, v, m, 3)
        assert activations <= (v - 1) * (p if m % p == 0 else 2 * p - 1) + 2 * p - 1 and weights == v
        kept = make_schedule("interleaved", p, v, m, 3)
        assert count(kept, Do.GATHER) == count(kept, Do.REDUCE) == v


def altered(rank, change):
    schedule = make_schedule("rounds", 2, 2, 4, 3)
    actions = [list(each) for each in schedule.actions]
    change(actions[rank])
    return dataclasses.replace(schedule, actions=tuple(map(tuple, actions)))


def moved_first(action):
    return lambda actions: actions.insert(0, actions.pop(actions.index(action)))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (moved_first(Action(Do.BACKWARD, 0, 0)), "Deadlock: rank 0 at the backward of chunk 0"),
        (moved_first(Action(Do.FORWARD, 0, 1)), "another order"),
        (lambda actions: actions.remove(Action(Do.GATHER, 0)), "not gathered"),
        (lambda actions: actions.append(Action(Do.GATHER, 0)), "ends with chunk 0"),
        (lambda actions: actions.append(Action(Do.FORWARD, 0, 0)), "another order"),
    ],
)
def test_the_checker_finds_a_broken_schedule(change, complaint):
    with pytest.raises(ValueError, match=complaint):
        check(altered(0, change))


def test_rounds_that_overlap_have_a_quarter_of_the_bubble_of_rounds_that_drain():
    assert simulate(make_schedule("rounds", 4, 4, 16, 3, 4), CHUNK).bubble == pytest.approx(3 / 64)
    assert simulate(make_schedule("rounds", 4, 4, 4, 3, 4), CHUNK).bubble == pytest.approx(3 / 16)


def test_the_bubble_is_that_of_the_formula():
    for p, v, rounds in itertools.product([2, 3, 8], [1, 2, 4], [1, 3]):
        for name in "interleaved", "breadth-first", "rounds":
            price = simulate(make_schedule(name, p, v, p * rounds, 3), CHUNK)
            assert price.bubble == pytest.approx((p - 1) / (p * rounds * v))


@pytest.mark.parametrize(
    ("name", "stage", "round_size", "copies"),
    [
        ("interleaved", 1, None, 2),
        ("interleaved", 3, None, 2),
        ("interleaved", 3, 1, 3 * 16),
        ("interleaved", 2, 1, 16 + 1),
        ("rounds", 2, 4, 4 + 1),
        ("breadth-first", 3, None, 2.5),  # the last two of the 4 chunks stay gathered for backward
    ],
)
def test_traffic_is_so_many_copies_of_a_ranks_weights(name, stage, round_size, copies):
    price = simulate(make_schedule(name, 4, 4, 16, stage, round_size), CHUNK, Network(data_ranks=2))
    assert [rank.data_sent for rank in price.ranks] == [copies * 4 * CHUNK.weights / 2] * 4


def test_a_slow_link_costs_rounds_less_than_the_naive_schedule():
    def time(name, round_size, speed):
        network = Network(data_ranks=2, data_speed=speed)
        return simulate(make_schedule(name, 4, 4, 16, 3, round_size), CHUNK, network).time

    assert time("rounds", 4, 4) < 1.1 * time("rounds", 4, 1e9)
    assert time("interleaved", 1, 1) > 3 * time("rounds", 4, 1) > 3 * time("rounds", 4, 4)


def test_a_timeline_has_a_box_for_every_event():
    price = simulate(make_schedule("rounds", 2, 2, 4, 3), CHUNK, Network(data_ranks=2, data_speed=4))
    picture = ElementTree.fromstring(draw(price, "p < 3 & so on"))
    boxes = [each for each in picture if each.tag.endswith("rect") and each.get("height") in ("18", "6")]
    assert len(boxes) == sum(len(rank.events) for rank in price.ranks) > 32
    assert max(float(box.get("x")) + float(box.get("width")) for box in boxes) == pytest.approx(990, abs=1)


def test_no_cut_has_a_cheaper_dearest_part():
    draw = random.Random(0)
    for _ in range(200):
        costs = [draw.randint(0, 20) for _ in range(draw.randint(1, 8))]
        runs = balanced(costs, parts := draw.randint(1, len(costs)))
        assert [index for run in runs for index in run] == list(range(len(costs))) and all(runs) and len(runs) == parts
        others = (itertools.pairwise([0, *at, None]) for at in itertools.combinations(range(1, len(costs)), parts - 1))
        best = min(max(sum(costs[start:stop]) for start, stop in other) for other in others)
        assert max(sum(costs[run.start : run.stop]) for run in runs) == best


def homes(model, **fields):
    roots = [("", model)]
    cut = cut_model(roots, find_scopes(roots), naught.Config(**{"pipeline_parallel": 2} | fields))
    return {scope.name: cut.chunks_of[scope.module] for scope in cut.scopes}


def test_a_large_head_leaves_its_rank_fewer_blocks():
    found = homes(llama(8, vocab_size=600), chunks=1)
    assert [found[f"model.layers.{index}"] for index in range(8)] == [(0,)] * 6 + [(1,)] * 2
    assert (found["model.embed_tokens"], found["model.norm"], found["lm_head"]) == ((0,), (1,), (1,))


def test_by_default_a_rank_has_as_many_chunks_as_keep_the_loads_even():
    assert homes(gpt2(16))["lm_head"] == (7,)
    assert homes(gpt2(16), stage=1)["lm_head"] == (1,)
    assert homes(Stack(2))["last"] == (1,)


def test_too_few_blocks_are_refused():
    with pytest.raises(naught.ConfigError, match=r"chunks=3 needs 6 blocks .* but Stack has 4"):
        homes(Stack(4), chunks=3)
    with pytest.raises(naught.ConfigError, match=r"but Block has 0.*nn.ModuleList"):
        homes(Block(4))
    with pytest.raises(naught.ConfigError, match="cuts one model, but 2"):
        cut_model([("0", nn.Linear(1, 1)), ("1", nn.Linear(1, 1))], [], naught.Config(pipeline_parallel=2))


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"pipeline_parallel": 1, "chunks": 2}, "is for a pipeline"),
        ({"schedule": "1F1B"}, "Did you mean '1f1b'"),
        ({"schedule": "1f1b", "chunks": 2}, "one chunk on each rank"),
        ({"chunks": 0}, "whole number"),
        ({"round_size": 3}, "4 or more"),
        ({"round_size": 1, "schedule": "rounds"}, "4 or more"),
        ({"round_size": 1, "stage": 1}, "saves nothing"),
        ({"round_size": 8, "schedule": "breadth-first"}, "has no rounds of 8"),
    ],
)
def test_options_that_contradict_each_other_are_refused(fields, complaint):
    with pytest.raises(naught.ConfigError, match=complaint):
        naught.Config(**{"pipeline_parallel": 4} | fields)
