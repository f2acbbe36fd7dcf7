"""A sample of a table of cases is small, has every value of every axis, and rotates through all cases."""

import itertools
import math

import pytest
from harness.sampling import SHARE, is_pinned, sample

tables = pytest.mark.parametrize("sizes", [(4, 4, 4, 3), (18, 3, 3), (2, 2, 4, 3), (7, 2)], ids=str)


@tables
def test_a_sample_has_the_pinned_cases_and_every_value_of_every_axis(sizes):
    cases = list(itertools.product(*map(range, sizes)))
    for seed in range(10):
        chosen = sample(sizes, {1, 2}, SHARE, seed)
        assert {1, 2} <= chosen and len(chosen) <= 2 + max(*sizes, math.ceil(SHARE * len(cases)))
        assert tuple(len(set(axis)) for axis in zip(*(cases[number] for number in chosen), strict=True)) == sizes


@tables
def test_a_seed_fixes_the_sample_and_ten_seeds_in_a_row_reach_every_case(sizes):
    assert sample(sizes, set(), SHARE, 1) == sample(sizes, set(), SHARE, 1) != sample(sizes, set(), SHARE, 2)
    assert len(set().union(*(sample(sizes, set(), SHARE, seed) for seed in range(10)))) == math.prod(sizes)


def test_stage_3_on_the_virtual_gpu_is_pinned():
    assert all(map(is_pinned, [{"backend": "cuda", "stage": 3}, {"backend": "cuda"}]))
    assert is_pinned({"ranks_device": "cuda", "stage": 3})
    assert not any(map(is_pinned, [{"backend": "cuda", "stage": 2}, {"backend": "shared", "stage": 3}]))
