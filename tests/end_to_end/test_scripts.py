"""The example runs as users start it."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def output_of(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_plain_loop_learns_under_torchrun():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    output = output_of(*launcher, "examples/plain_loop.py")
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < first / 2
    assert "18817 parameters" in output and "rank 0 of 2" in output
