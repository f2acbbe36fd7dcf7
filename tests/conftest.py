import gc
import os

import pytest
import torch
from harness import sampling
from harness.ranks import Ranks

torch.set_num_threads(1)
if hasattr(os, "SCHED_BATCH"):
    # With more ranks than cores, a gloo thread that preempts the holder of its lock spins for a whole time slice.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="run whole tables of cases, and the tests marked slow")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--every-case"):
        dropped = set(sampling.left_out(items))
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]
    gc.freeze()  # collections need not walk all that the imports have made


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is a job of n real processes, which later tests use again."""
    jobs = {}
    yield lambda size: jobs.setdefault(size, Ranks(size))
    for job in jobs.values():
        job.stop()


@pytest.fixture
def fresh_ranks():
    """Like `ranks`, for a test that leaves its processes unfit for another, or gives options to `Ranks`."""
    jobs = []

    def start(size, **options):
        jobs.append(Ranks(size, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.stop()
