"""Runs a measurement in a process of its own, and reads the kernel's counts for it. Linux only."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def kernel_count(file, key):
    """Read a number from /proc/self/`file`."""
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def in_own_process(script, job, python=sys.executable):
    """Run `script --job`, so that the peak of resident memory is this job's alone, and return its result."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        path = os.pathsep.join([os.path.dirname(python), os.environ["PATH"]])
        command = [python, script, "--job", json.dumps({**job, "result": str(result)})]
        done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PATH": path})
        if done.returncode:
            raise RuntimeError(f"{job} failed with status {done.returncode}:\n{done.stderr[-3000:]}")
        return json.loads(result.read_text())


def serve_job(measure):
    """In a process that `in_own_process` started, run its job and exit."""
    if sys.argv[1:2] == ["--job"]:
        job = json.loads(sys.argv[2])
        result = Path(job.pop("result"))
        result.write_text(json.dumps(measure(**job)))
        sys.exit()
