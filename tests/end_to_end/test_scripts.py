"""The example runs as users start it."""

import os
import re
import subprocess
import sys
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


def test_a_rank_whose_program_has_ended_serves_one_that_goes_on(tmp_path):
    (script := tmp_path / "script.py").write_text(
        """
import os, time, torch, naught
model = torch.nn.Linear(2, 1, bias=False)
torch.nn.init.ones_(model.weight)
naught.shard(model, transport="collective")
if os.environ["RANK"] == "0":
    time.sleep(1)
    print("sum", model(torch.ones(2)).item(), model(torch.ones(2)).item())
"""
    )
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    # Not forked, since a forked process does not end as an interpreter does.
    done = subprocess.run([sys.executable, *launcher, script], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "sum 2.0 2.0" in done.stdout, done.stdout + done.stderr
