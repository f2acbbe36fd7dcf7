"""The example runs as users start it."""

import os
import re
from pathlib import Path

from harness.forking import run_python

ROOT = Path(__file__).parents[2]


def test_the_plain_loop_learns_under_torchrun():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = run_python(*launcher, "examples/plain_loop.py", env=environment, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", done.stdout))
    assert last < first / 2
    assert "18817 parameters" in done.stdout and "rank 0 of 2" in done.stdout
