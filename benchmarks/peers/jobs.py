"""Starts the ranks of one system, and keeps them asleep between their turns. Linux only."""

import contextlib
import itertools
import json
import os
import re
import select
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORKER = Path(__file__).with_name("worker.py")
BASELINE = "compute_only"
# With this, glibc never hands pages back to be faulted in again. The baseline has it, so it pays for arithmetic alone.
WARM_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_MMAP_MAX_": "0"}
_numbers = itertools.count()


class Failed(Exception):
    """A system did not start, or did not finish a step."""


@dataclass(frozen=True)
class Workload:
    model: str
    precision: str
    tokens: int = 256
    accumulate: int = 1
    lora: int = 0
    ranks: int = 2

    def __str__(self):
        adapters = f", LoRA of rank {self.lora}" if self.lora else ""
        batch = f"{self.accumulate} x {self.tokens} tokens"
        return f"{self.model}{adapters}, {self.precision}, {self.ranks} ranks with {batch} each"


def native_precision():
    """Without bf16 instructions, bf16 matrix products are so slow that they hide every other cost."""
    return "bf16" if "bf16" in Path("/proc/cpuinfo").read_text() else "fp32"


def on_this_host(rank, ranks):
    """Return the start of a rank's command line."""
    return ["env", "GLOO_SOCKET_IFNAME=lo", f"LOCAL_RANK={rank}", f"LOCAL_WORLD_SIZE={ranks}"]


def source_folder(source, scratch):
    """Return the folder that holds the package `naught`: of this checkout, of another one, or of a git revision."""
    if not source:
        return ROOT / "src"
    for folder in Path(source), Path(source, "src"):
        if (folder / "naught" / "__init__.py").exists():
            return folder.resolve()
    archive = subprocess.run(["git", "-C", ROOT, "archive", "--end-of-options", source, "src"], capture_output=True)
    if archive.returncode:
        raise Failed(f"{source!r} is neither a folder with naught's source nor a git revision")
    subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
    return scratch / "src"


class Job:
    """The ranks of one system. They take a step for every line on their input, and rank 0 answers on a pipe."""

    def __init__(self, system, workload, patience, place=on_this_host):
        self.patience, self.ranks = patience, []
        self.port = 1024 + (os.getpid() * 64 + next(_numbers)) % 60000
        with contextlib.ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="naught-bench-")))
            self.log = scratch / "log"
            name, _, source = system.partition("@")
            environment = os.environ | (WARM_ALLOCATOR if name == BASELINE or name.endswith("+warm") else {})
            environment |= {
                "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // workload.ranks)),
                "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),  # ninja, for DeepSpeed
                "PYTHONPATH": str(source_folder(source, scratch)),
                "WORLD_SIZE": str(workload.ranks),
                # The ranks meet through a file. DeepSpeed names its shared memory after these, and nothing binds them.
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(self.port),
            }
            answers, theirs = os.pipe()
            self.answers = stack.enter_context(os.fdopen(answers))
            log = stack.enter_context(self.log.open("w"))
            stack.callback(self._end_ranks)
            arguments = name.removesuffix("+warm"), json.dumps(vars(workload)), scratch / "store", str(theirs)
            for rank in range(workload.ranks):
                process = subprocess.Popen(
                    [*place(rank, workload.ranks), sys.executable, WORKER, *arguments],
                    env=environment | {"RANK": str(rank)},
                    pass_fds=[theirs],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    bufsize=0,
                )
                self.ranks.append(process)
            os.close(theirs)
            self.close = stack.pop_all().close

    def step(self, lead_in=False):
        """Take one timed step. With `lead_in`, an untimed one comes directly before it."""
        with contextlib.suppress(BrokenPipeError):
            for rank in self.ranks:
                rank.stdin.write(b"lead-in\n" if lead_in else b"\n")
        deadline = time.monotonic() + self.patience
        while all(rank.poll() is None for rank in self.ranks):
            if select.select([self.answers], [], [], 1)[0] and (line := self.answers.readline()):
                return json.loads(line)
            if time.monotonic() > deadline:
                raise Failed(f"no step in {self.patience:g} s")
        errors = re.findall(r"\w*(?:Error|Exception): .{0,200}", self.log.read_text(errors="replace"))
        raise Failed(errors[0] if errors else f"the ranks ended with {[rank.poll() for rank in self.ranks]}")

    def _end_ranks(self):
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.wait()
            rank.stdin.close()
        for left_behind in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_{os.getuid()}_127.0.0.1_{self.port}_*"):
            left_behind.unlink()
