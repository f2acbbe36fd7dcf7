"""`make gpu-check` goes on past every kind of failure, and passes on the virtual GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness.forking import need_virtual_gpu
from scripts import gpu_check

CASES = """
import json, os, pathlib, sys
file = pathlib.Path(sys.argv[2])
results = {name: {"status": "not run"} for name in ("first", "aborts", "last")} | json.loads(file.read_text())
for name in [name for name in results if results[name]["status"] == "not run"]:
    file.write_text(json.dumps(results | {name: {"status": "running"}}))
    if name == "aborts":
        os.abort()
    results[name] = {"status": "ok"}
    file.write_text(json.dumps(results))
"""
HANGS = """
import json, subprocess, sys, time
rank = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print(json.dumps({"rank": rank.pid}), flush=True)
time.sleep(600)
"""


def statuses(file):
    return {name: each["status"] for name, each in json.loads(file.read_text()).items() if name != "wall_seconds"}


def test_the_checks_go_on_past_every_kind_of_failure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cases.py").write_text(CASES)
    checks = gpu_check.Checks(tmp_path / "out.json", 300, os.environ)
    checks.run("raises", ["-c", "1 / 0"], 60)
    checks.run("no memory", ["-c", "raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')"], 60)
    checks.run("hangs", ["-c", HANGS], 3)
    checks.cases(tmp_path / "cases.py", 1, 60)
    checks.cases(tmp_path / "missing.py", 2, 60)
    checks.seconds = 0
    checks.run("too late", ["-c", "pass"], 60)
    assert statuses(checks.file) == {
        **{"raises": "failed", "no memory": "out of memory", "hangs": "timed out"},
        **{"first": "ok", "aborts": "crashed", "last": "ok", "the cases on 2 ranks": "failed", "too late": "not run"},
    }
    assert "ZeroDivisionError" in checks.results["raises"]["output"]
    rank = checks.results["hangs"]["figures"]["rank"]
    assert not psutil.pid_exists(rank) or psutil.Process(rank).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("losses", "status"),
    [([9, 8, 7], "ok"), ([9, 8.5, 7], "failed"), ([9, 9, 9], "failed"), ([9, float("nan"), 7], "failed")],
)
def test_a_llamas_loss_must_fall_and_follow_fsdp2s(losses, status):
    fsdp2 = {"seconds": 2, "allocated": 10, "used": 12, "losses": [9, 8, 7]}
    figures = fsdp2 | {"seconds": 1, "losses": losses, "predicted": {"seconds": 1.5}}
    assert gpu_check.compared({"status": "ok", "figures": figures}, fsdp2)["status"] == status
    assert figures["ratio_to_fsdp2"]["seconds"] == figures["prediction_error"]["seconds"] == 0.5


@pytest.mark.parametrize("only", ["^the_trace|offload: naught", pytest.param("", marks=pytest.mark.slow, id="all")])
def test_the_rehearsal_on_the_virtual_gpu_passes(tmp_path, only):
    need_virtual_gpu()
    command = [sys.executable, Path(gpu_check.__file__), "--virtual", "--only", only]
    environment = os.environ | {"OUT": str(tmp_path), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert statuses(tmp_path / "gpu-check.json")["the_trace, 2 over gloo"] == "ok"
    llama = json.loads((tmp_path / "gpu-check.json").read_text())[
        "llama tiny with offload: naught transport=collective"
    ]
    assert llama["figures"]["allocated"] > 0 and set(llama["figures"]["predicted"]) == {"seconds", "allocated", "used"}
