"""Layouts, packing, units and plans, without a process group."""

import random

import pytest
import torch
from harness.models import Block, Stack, gpt2, llama
from torch import nn

from naught.comm.prediction import PassPredictor, merge
from naught.comm.transport import Contribution, Part
from naught.layout import ALIGNMENT, Layout, Span, balance
from naught.zero.scopes import find_scopes


def layouts(count):
    for seed in range(count):
        pick = random.Random(seed)
        sizes = tuple(pick.choice([0, 1, pick.randrange(20), pick.randrange(400)]) for _ in range(pick.randint(1, 7)))
        yield pick, Layout(sizes, pick.randint(1, 9))


def test_every_element_lies_on_exactly_one_rank_and_padding_is_small():
    for _, layout in layouts(300):
        assert [span.size for span in layout.spans] == list(layout.sizes)
        assert all(span.start % ALIGNMENT == 0 and span.stop <= layout.full.stop for span in layout.spans)
        elements = [index for span in layout.spans for index in range(*span)]
        held = [(rank, index) for span in layout.spans for rank, part in layout.holders(span) for index in range(*part)]
        assert held == [(index // layout.width, index) for index in sorted(set(elements))]
        assert layout.full.size <= sum(layout.sizes) + ALIGNMENT * (len(layout.sizes) + layout.ranks)


def test_packing_gives_each_rank_its_columns_with_zeros_for_what_is_missing():
    for pick, layout in layouts(300):
        flat = torch.zeros(layout.full.size)
        parts = [Part(span, torch.rand(span.size + 3)[3:]) for span in layout.spans if pick.random() < 0.7]
        for span, values in parts:
            flat[slice(*span)] = values
        first = pick.randrange(layout.ranks)
        some = Span(first, pick.randint(first + 1, layout.ranks))
        for columns in Span(0, layout.width).tiles(pick.randint(5, 200)):
            mine, rows = (
                Contribution(parts, layout, columns, flat.dtype, False),
                torch.full((some.size, columns.size), -1.0),
            )
            mine.pack(rows, some)
            expected = flat.view(layout.ranks, -1)[slice(*some), slice(*columns)]
            assert torch.equal(rows, expected)
            mine.pack(rows[0], Span(first, first + 1), add=True)
            assert torch.equal(rows[0], 2 * expected[0])


def test_no_owner_holds_more_than_one_tensor_above_another():
    for _, layout in layouts(300):
        loads = [0] * layout.ranks
        for size, owner in zip(layout.sizes, balance(layout.sizes, loads), strict=True):
            loads[owner] += size
        assert max(loads) - min(loads) <= max(layout.sizes)


def test_a_plan_gives_every_rank_what_it_needs_now_whatever_the_order_of_the_ranks():
    for seed in range(300):
        pick = random.Random(seed)
        itineraries = [[pick.randrange(2) for _ in range(pick.randint(1, 5))] for _ in range(pick.randint(1, 4))]
        plan = merge(itineraries)
        assert all(itinerary[0] in plan for itinerary in itineraries) and plan == merge(itineraries[::-1])
    assert merge([[1, 2, 3, 4], [1, 2, 5, 4]]) == [1, 2] and merge([]) == []


def test_a_leg_is_expected_to_go_as_the_last_one_that_began_alike():
    predictor = PassPredictor()

    def walk(leg):
        expected = []
        for operation in leg:
            predictor.record(operation)
            expected.append(predictor.predict())
        predictor.end()
        return expected

    assert walk([1, 2, 3, 1]) == [[1], [2], [3], [1]]
    assert walk([7, 8]) == [[7], [8]]
    assert walk([1, 2, 3, 1]) == [[1, 2, 3, 1], [2, 3, 1], [3, 1], [1]]
    assert walk([1, 3, 9]) == [[1, 2, 3, 1], [3, 1], [9]]

    # A tied head: both passes begin with the embedding, and backward visits the same units in reverse.
    predictor, forward, backward = PassPredictor(), [0, 1, 2, 3, 4], [0, 4, 3, 2, 1]
    assert walk(forward) == [[each] for each in forward]
    assert walk(backward)[2:] == [[3], [2], [1]]
    walk(forward)
    assert [walk(leg)[0] for leg in (backward, forward, backward)] == [backward, forward, backward]


def names(model, units=None):
    return [scope.name for scope in find_scopes([("", model)], units)]


def test_the_blocks_of_a_stack_and_the_modules_around_it_are_units():
    assert names(llama(2)) == ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
    assert [name.removeprefix("transformer.") for name in names(gpt2(1))] == ["wte", "wpe", "h.0", "ln_f", "lm_head"]
    assert names(nn.Linear(2, 2)) == [""]


def test_a_model_with_no_stack_is_cut_at_its_children():
    model = nn.Module()
    model.body = nn.Module()
    for name in "abc":
        model.body.add_module(name, Block(4))
    assert names(model) == ["body.a", "body.b", "body.c"]


@pytest.mark.parametrize("units", [nn.Linear, (nn.Linear, nn.Conv1d), lambda module: hasattr(module, "in_features")])
def test_the_user_may_choose_the_units(units):
    assert names(Stack(depth=1), units) == ["first", "blocks.0.norm", "blocks.0.up", "blocks.0.down", "last"]
