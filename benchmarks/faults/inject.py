"""What runs inside a rank: it sets off the faults, and notes what the rank holds and how it fails."""

import contextlib
import errno
import ipaddress
import json
import math
import os
import resource
import signal
import stat
import time
from pathlib import Path

import psutil
import torch

from naught.checkpoint.format.files import Sink
from naught.launcher.store import JobStore
from naught.optim.sharded import ShardedOptimizer
from naught.train.loop import Run
from naught.train.models.gpt import Block


class Events:
    """A file that all processes of a job append to."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def note(self, event, **fields):
        line = {"event": event, "time": time.monotonic(), "rank": int(os.environ.get("RANK", -1)), **fields}
        with self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def read(self, event=None):
        lines = [json.loads(line) for line in self.path.read_text().split("\n")[:-1]]
        return [line for line in lines if event in (None, line["event"])]


class Injector:
    """With `undisturbed`, the only change is that steps which would get a bad gradient make no update."""

    def __init__(self, faults, events, log, filler, undisturbed):
        """`filler` is a file on the small disk that holds the output, or None if there is no such disk."""
        self.faults, self.events, self.log, self.filler, self.undisturbed = faults, events, log, filler, undisturbed
        self.run = None
        self.audited = False

    def install(self):
        """Call this in a launcher, whose forked ranks inherit it."""
        for owner, name in (Run, "train"), (Block, "forward"), (ShardedOptimizer, "update_weights"), (Sink, "write"):
            self._wrap(owner, name)
        self._wrap(JobStore, "post_failure")
        if self.filler:  # Somebody frees some space before the next ranks start.
            os.register_at_fork(after_in_child=lambda: self.filler.unlink(missing_ok=True))

    def _wrap(self, owner, name):
        real, wrapper = getattr(owner, name), getattr(self, name)
        setattr(owner, name, lambda *args, **keywords: wrapper(lambda: real(*args, **keywords), *args))

    def train(self, real, run, *_):
        self.run, self.rank = run, int(os.environ["RANK"])
        fired = {each["index"] for each in self.events.read("fault")}
        # A start meets a repeated fault once.
        waiting = {fault: index for index, fault in reversed(list(enumerate(self.faults))) if index not in fired}
        self.waiting = {} if self.undisturbed else waiting
        self.events.note("start", ranks=run.job.ranks, step=run.step, pid=os.getpid())
        return real()

    def forward(self, real, *_):
        self._reach("forward")
        output = real()
        if output.requires_grad:
            output.register_hook(self._backward)
        return output

    def _backward(self, gradient):
        self._reach("backward")
        fault = self._bad_gradient()
        if fault and fault.rank == self.rank and not self.undisturbed:
            return gradient + (math.nan if fault.kind == "nan" else math.inf)
        return None

    def _bad_gradient(self):
        return next((each for each in self.faults if each.kind in ("nan", "inf") and each.step == self.run.step), None)

    def update_weights(self, real, *_):
        if not self.audited:
            self.audited = True
            self.events.note("audit", **audit())
        self._reach("step")
        return None if self.undisturbed and self._bad_gradient() else real()

    def write(self, real, *_):
        real()
        self._reach("save")  # The rank's file has its header and no more.

    def post_failure(self, real, store, failure, *_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        self.events.note("error", message=failure.message)
        return real()

    def _reach(self, phase):
        if self.run is None or (phase == "forward" and not torch.is_grad_enabled()):
            return
        for fault in [each for each in self.waiting if (each.phase, each.step) == (phase, self.run.step)]:
            if fault.rank == self.rank:
                index = self.waiting.pop(fault)
                self.events.note("fault", index=index, ranks=self.run.job.ranks, log=self.log.stat().st_size)
                self._set_off(fault.kind, index)

    def _set_off(self, kind, index):
        if number := {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "sigterm": signal.SIGTERM}.get(kind):
            os.kill(os.getpid(), number)
        elif kind == "preempt":
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(1)  # Steps here are quicker than a launcher passes a signal on.
        elif kind == "cut":
            while not any(each["index"] == index for each in self.events.read("cut")):
                time.sleep(0.01)
        elif kind == "disk" and self.filler:
            _fill(self.filler)
        elif kind == "disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))


def _fill(path):
    with path.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(2**20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


def audit():
    """Describe this rank's shared memory and nameless files, and where it and its launcher listen."""
    files, process = {}, psutil.Process()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            name, status = os.readlink(descriptor), descriptor.stat()
            if stat.S_ISREG(status.st_mode) and (status.st_nlink == 0 or "/run/offload/" in name):
                files[name] = stat.S_IMODE(status.st_mode)
    maps = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    named = [line[5] for line in maps if line[1] == "rw-s" and os.path.exists(line[5])]

    def outer(process):
        listening = [each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
        return [len(listening), [ip for ip in listening if not ipaddress.ip_address(ip).is_loopback]]

    return {"files": files, "named": named, "rank_listens": outer(process), "launcher_listens": outer(process.parent())}
