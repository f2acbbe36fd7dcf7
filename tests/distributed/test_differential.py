"""Random programs of public calls give the result of one plain process.

`NAUGHT_SEEDS=100:600 pytest tests/distributed/test_differential.py` runs other and more seeds. A failure prints its
smallest case as Python, which `check` takes as it is.
"""

import os

import pytest
from harness import BACKENDS
from harness.differential.cases import Case, check
from harness.differential.shrinking import shrink

SEEDS = range(*map(int, os.environ.get("NAUGHT_SEEDS", "0:24").split(":")))
SHRINK_SECONDS = float(os.environ.get("NAUGHT_SHRINK_SECONDS", 60))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_gives_the_result_of_one_process(ranks, seed):
    case, backend = Case.draw(seed), BACKENDS[seed % len(BACKENDS)]
    try:
        return check(case, ranks, backend)
    except AssertionError as first:
        case, error = shrink(case, first, lambda case: check(case, ranks, backend), SHRINK_SECONDS)
    pytest.fail(f"On the backend {backend!r}:\n{case!r}\n\n{error}", pytrace=False)
