"""Runs other libraries' trainers in the harness's ranks, or in this process, as if a launcher had started them."""

import contextlib
import io
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

EXAMPLES = Path(__file__).parents[2] / "examples"


@contextlib.contextmanager
def launched(**variables):
    """Set a launcher's variables, and afterwards clear what the libraries keep for the whole process."""
    variables |= {"OMP_NUM_THREADS": "1", "CI": "1", "HF_HUB_OFFLINE": "1"}  # TRL sends no telemetry from CI
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        variables |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        variables |= {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with mock.patch.dict(os.environ, variables):
        try:
            yield
        finally:
            if state := sys.modules.get("accelerate.state"):
                state.AcceleratorState._reset_state(reset_partial_state=True)
                state.GradientState._reset_state()


def _call(rank, function, args, kwargs):
    with launched():
        return function(*args, **kwargs)


def on(job, function, *args, **kwargs):
    """Return what `function` gives on each of the job's ranks."""
    return job.run(_call, function, args, kwargs)


def alone(function, *args, **kwargs):
    return _call(0, function, args, kwargs)


def size():
    return dist.get_world_size() if dist.is_initialized() else 1


def example(name, *arguments):
    """Run an example, and return what it prints."""
    path = str(EXAMPLES / name)
    with mock.patch.object(sys, "argv", [path, *map(str, arguments)]), contextlib.redirect_stdout(io.StringIO()) as out:
        runpy.run_path(path, run_name="__main__")
    return out.getvalue()


@contextlib.contextmanager
def without_unpickling():
    with mock.patch.object(torch, "load", side_effect=AssertionError("torch.load was called")):
        yield


def same(seen, expected):
    torch.testing.assert_close(seen, expected, rtol=1e-5, atol=1e-5)
