import gc
import os

import pytest
import torch
from harness import sampling
from harness.ranks import GPU_ORACLE, Ranks

torch.set_num_threads(1)
if hasattr(os, "SCHED_BATCH"):
    # With more ranks than cores, a gloo thread that preempts the holder of its lock spins for a whole time slice.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="run whole tables of cases, and the tests marked slow")
    parser.addoption("--seed", dest="sample_seed", type=int, help="selects the sample (default: the commit's number)")


def pytest_configure(config):
    if config.option.sample_seed is None:
        config.option.sample_seed = sampling.commit(config.rootpath)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--every-case"):
        dropped = set(sampling.left_out(items, config.option.sample_seed))
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]
    gc.freeze()  # collections need not walk all that the imports have made


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--every-case"):
        terminalreporter.write_line(f"A sample of the cases ran. Repeat it with --seed {config.option.sample_seed}")


@pytest.fixture(scope="module", autouse=True)
def _jobs():
    """Ranks end with their test file: each gloo group of an idle one wakes a thread 100 times a second."""
    jobs = {}
    yield jobs
    for job in [*jobs.values(), GPU_ORACLE]:
        job.stop()


@pytest.fixture
def ranks_device():
    """`harness.every_device` overrides this."""
    return "cpu"


@pytest.fixture
def ranks(_jobs, ranks_device):
    """`ranks(n)` is a job of n real processes, which later tests of the file use again."""
    return lambda size: _jobs.setdefault(size, Ranks(size)).on(ranks_device)


@pytest.fixture
def fresh_ranks(ranks_device):
    """Like `ranks`, for a test that leaves its processes unfit for another, or gives options to `Ranks`."""
    jobs = []

    def start(size, **options):
        jobs.append(Ranks(size, **options))
        return jobs[-1].on(ranks_device)

    yield start
    for job in jobs:
        job.stop()
