"""A sample of a table of cases leaves no combination of all but one of its axes out."""

import itertools
import math

import pytest
from harness.sampling import kept


@pytest.mark.parametrize("sizes", [(4, 4, 4, 3), (18, 3, 3), (2, 2, 4, 3)])
def test_any_values_of_all_but_one_axis_meet_in_a_sample(sizes):
    sample = list(itertools.compress(itertools.product(*map(range, sizes)), kept(sizes)))
    assert sample[-1] == tuple(size - 1 for size in sizes)
    assert len(sample) <= math.prod(sizes) / 2
    for axis, size in enumerate(sizes):
        assert len({case[:axis] + case[axis + 1 :] for case in sample}) == math.prod(sizes) / size
