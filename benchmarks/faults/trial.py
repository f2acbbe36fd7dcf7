"""Runs one case as a user or a scheduler would, and keeps what happened."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil
from cases import SAVE_EVERY
from forking import Forked, end_with_parent, enter_host
from inject import Events, Injector
from two_hosts import ADDRESSES, Unavailable, two_hosts

TINY = "--layers 2 --width 64 --sequence 16 --batch-size 8 --held-out 4 --eval-every 0 --sample 0 --device cpu"
_STOPPED = "Stopped. To go on"
_PATIENCE = 60  # seconds beyond the timeout in which nothing happens, until a job counts as hung


@dataclass
class Record:
    events: list
    log: bytes
    metrics: list
    statuses: list  # of the launchers, None for one that hung
    left: list  # what should be gone and is not


class Trial:
    def __init__(self, case, folder, timeout, small_disk, undisturbed):
        self.case, self.folder, self.timeout, self.small_disk = case, folder, timeout, small_disk
        self.disk, self.log = folder / "disk", folder / "log.txt"
        self.output = self.disk / "run"
        self.disk.mkdir(parents=True)
        self.log.touch()
        self.events = Events(folder / "events.jsonl")
        filler = self.disk / "filler" if small_disk else None
        self.injector = Injector(case.faults, self.events, self.log, filler, undisturbed)
        self.hosts = None
        self.left = []

    def run(self):
        (self.folder / "text.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(300)))
        with contextlib.ExitStack() as stack:
            if self.small_disk:
                subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "none", self.disk], check=True)
                stack.callback(subprocess.run, ["umount", "--lazy", self.disk], check=True)
            # torchrun listens on every interface, so it runs in a network of its own or not at all.
            with contextlib.suppress(*[Unavailable] * (self.case.launcher == "naught")):
                self.hosts = stack.enter_context(two_hosts())
            statuses, resume = self._launch([]), ["--resume"]
            # A scheduler starts a job again that it has stopped.
            while any(statuses) and self._last_fault() == "preempt" and self._stopped_since_last_fault():
                self.events.note("requeued", statuses=statuses)
                statuses = self._launch(resume)
            file = self.output / "metrics.jsonl"
            metrics = list(map(json.loads, file.read_text().splitlines())) if file.exists() else []
            self._look_for_files()
        return Record(self.events.read(), self.log.read_bytes(), metrics, statuses, self.left)

    def _last_fault(self):
        events = [each for each in self.events.read() if each["event"] in ("fault", "requeued")]
        return self.case.faults[events[-1]["index"]].kind if events and events[-1]["event"] == "fault" else None

    def _stopped_since_last_fault(self):
        return _STOPPED.encode() in self.log.read_bytes()[self.events.read("fault")[-1]["log"] :]

    def _commands(self, more):
        case, restarts = self.case, f"--max-restarts={2 * len(self.case.faults)}"
        train = ["-m", "naught", "train", *TINY.split(), *case.flags.split(), *more, f"--timeout={self.timeout}"]
        train += [f"--data={self.folder / 'text.txt'}", f"--output={self.output}", f"--steps={case.steps}"]
        # Dropout's masks depend on the number of ranks.
        train += [f"--save-every={SAVE_EVERY}", "--precision=fp32", f"--dropout={0 if case.shrinks else 0.1}"]
        if case.launcher == "naught":
            return [[*train, f"--ranks={case.ranks}", restarts]]
        torchrun = ["-m", "torch.distributed.run", restarts]
        if case.launcher == "torchrun":
            return [[*torchrun, f"--nproc-per-node={case.ranks}", "--standalone", "--local-addr=127.0.0.1", *train]]
        commands = []
        for host, address in enumerate(ADDRESSES):
            meeting = ["--nnodes=2", f"--node-rank={host}", f"--master-addr={ADDRESSES[0]}"]
            if case.launcher == "elastic":
                settings = f"is_host={int(host == 0)},last_call_timeout=5,keep_alive_interval=2"
                meeting = ["--nnodes=1:2", "--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}"]
                meeting += [f"--local-addr={address}", f"--rdzv-conf={settings}"]
            commands.append([*torchrun, f"--nproc-per-node={case.ranks // 2}", *meeting, *train])
        return commands

    def _start(self, host, command):
        def setup():
            if self.hosts:
                enter_host(self.hosts.holders[host].pid, ADDRESSES[host])
            # Through a pipe, since a limit on the size of files must not silence the log.
            for descriptor in 1, 2:
                os.dup2(self.scribe.stdin.fileno(), descriptor)
            end_with_parent()
            self.injector.install()

        environment = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
        return Forked([sys.executable, *command], environment | {"TMPDIR": str(self.folder)}, setup)

    def _launch(self, more):
        with self.log.open("ab") as log:
            self.scribe = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log)
        ours = set(psutil.Process().children())
        launchers = [self._start(host, command) for host, command in enumerate(self._commands(more))]
        needed = launchers
        while any(launcher.poll() is None for launcher in needed):
            events = self.events.read()
            if time.time() - self.events.path.stat().st_mtime > self.timeout + _PATIENCE:
                break
            if self._work_the_link(events) and self.case.launcher == "elastic":
                needed = launchers[:1]  # The other host is lost for good.
            time.sleep(0.05)
        statuses = [launcher.poll() for launcher in needed]
        for launcher in launchers:
            launcher.kill()
            launcher.wait()
        for orphan in set(psutil.Process().children()) - ours:
            if orphan.status() != psutil.STATUS_ZOMBIE:
                self.left.append(f"process {orphan.pid}")
            orphan.kill()
            orphan.wait()
        self.scribe.communicate()
        return statuses

    def _work_the_link(self, events):
        """Cut it when a rank asks, and mend it once all ranks have failed. Return whether it has been cut."""
        faults, cuts, mends = ([e for e in events if e["event"] == name] for name in ("fault", "cut", "mend"))
        asked = [each for each in faults if self.case.faults[each["index"]].kind == "cut"]
        if len(asked) > len(cuts):
            self.hosts.cut()
            self.events.note("cut", index=asked[-1]["index"])
        elif len(cuts) > len(mends) and self.case.launcher == "hosts":
            errors = [each for each in events if each["event"] == "error" and each["time"] > cuts[-1]["time"]]
            pids = [each["pid"] for each in events if each["event"] == "start"]
            if errors and not any(map(psutil.pid_exists, pids)):
                self.hosts.mend()
                self.events.note("mend")
        return bool(cuts)

    def _look_for_files(self):
        self.left += [str(path) for pattern in ("offload/*", ".*") for path in self.output.glob(pattern)]
        shutil.rmtree(self.output, ignore_errors=True)
        if self.small_disk and (used := shutil.disk_usage(self.disk).used):
            self.left.append(f"{used} bytes in nameless files")
