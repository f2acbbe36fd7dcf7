"""Starts the ranks of a job on this host with torch's elastic launcher, and sees that they all end."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from naught.errors import RankError
from naught.train.advice import advise_on
from naught.train.job import Job
from naught.train.messages import show_warnings
from naught.train.prepare import prepared
from naught.train.progress import Progress
from naught.train.rank import STOP_SIGNALS, Board

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3  # For the survivors of a failure to tidy up.
_REPEAT_SECONDS = 1  # `timeout` and `make` pass on a signal that also reaches us directly.


def supervise(given: Mapping[str, Any]) -> int:
    """Prepare the job that the flags ask for, run it, and return the exit status."""
    progress = Progress()
    show_warnings(progress)
    # Until the ranks take over, SIGTERM unwinds as Ctrl-C does, so that no half-written file stays.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with prepared(given, progress) as job:
            return launch(job, progress)
    finally:
        signal.signal(signal.SIGTERM, before)


def launch(job: Job, progress: Progress) -> int:
    """Run `job`, and return the exit status. A rank's failure is raised here, once."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    store = loopback_store()
    board = Board(store)
    board.post_job(job)
    kills = _oom_kills()
    # Off the main thread, the elastic launcher does not replace our signal handlers with ones that raise.
    with _Signals() as signals, ThreadPoolExecutor(1) as starter:
        ranks: Any = starter.submit(
            start_processes,
            name="naught",
            entrypoint=sys.executable,
            args=dict.fromkeys(range(job.ranks), ("-m", "naught.train.rank", str(os.getpid()))),
            envs={rank: rank_environment(rank, job.ranks, store.port) for rank in range(job.ranks)},
            logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
        ).result()
        try:
            statuses = _wait([handler.proc for handler in ranks.subprocess_handlers.values()], signals, progress)
        finally:
            ranks.close(signal.SIGTERM, timeout=_GRACE_SECONDS)
    if not statuses:
        return 0
    progress.clear()
    failure = board.failure()
    killed = {rank: -status for rank, status in statuses.items() if status < 0}
    if set(killed.values()) & set(STOP_SIGNALS) and signals.first:
        progress.say("Stopped before the first step.")
    elif killed and not (failure and signal.SIGABRT in killed.values()):
        # The error of a survivor only says that a peer is gone.
        raise RankError(_obituary(*min(killed.items()), job, _oom_kills() > kills))
    elif failure:
        raise RankError(failure)
    elif other := [(rank, status) for rank, status in statuses.items() if status - 128 not in STOP_SIGNALS]:
        raise RankError("Rank {} ended with exit status {}. Its own message is above.".format(*other[0]))
    return 128 + signals.first if signals.first else max(statuses.values())


def loopback_store() -> dist.TCPStore:
    # Left to itself, a TCPStore listens on every interface.
    listener = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return dist.TCPStore(_LOOPBACK, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach())


def rank_environment(rank: int, ranks: int, port: int) -> dict[str, str]:
    interface = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface),
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        # Ranks import what this process does, and nothing from the working directory that it does not.
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "PYTHONSAFEPATH": "1",
    }


class _Signals:
    """Notes requests to stop. The first asks the ranks to save; a later one ends them."""

    def __init__(self) -> None:
        self.before = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, signal.SIGQUIT)}
        self.first = 0
        self.insisted = False
        self._first_at = 0.0

    def __enter__(self) -> _Signals:
        for number, handler in self.before.items():
            under_nohup = number == signal.SIGHUP and handler == signal.SIG_IGN
            signal.signal(number, handler if under_nohup else self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self.before.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if not self.first:
            self.first, self._first_at = number, time.monotonic()
        if number == signal.SIGQUIT or time.monotonic() - self._first_at > _REPEAT_SECONDS:
            self.insisted = True


def _wait(processes: list[Any], signals: _Signals, progress: Progress) -> Mapping[int, int]:
    """Wait until all ranks have ended or one has failed, and return the statuses that are not 0, by rank."""
    asked = False
    while True:
        statuses = [process.poll() for process in processes]
        failed = any(status and status - 128 not in STOP_SIGNALS for status in statuses)
        if failed or None not in statuses:
            return {rank: status for rank, status in enumerate(statuses) if status}
        if signals.insisted:
            for process in processes:
                process.kill()
            progress.say("Stopped at once. Earlier checkpoints are whole.")
            return {0: 128 + signal.SIGINT}
        if signals.first and not asked:
            asked = True
            progress.say("Stopping after this step, with a checkpoint. Press Ctrl-C again to stop at once.")
            for process in processes:
                process.terminate()
        time.sleep(_POLL_SECONDS)


def _oom_kills() -> int:
    """Return how many processes Linux has killed for memory since it booted."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def _obituary(rank: int, number: int, job: Job, for_memory: bool) -> str:
    if number != signal.SIGKILL:
        return f"Rank {rank} died of signal {number} ({signal.strsignal(number)})."
    if for_memory:
        return f"The system ran out of memory and killed rank {rank}.\n{advise_on(job, host=True)}"
    return (
        f"Rank {rank} was killed (SIGKILL). If nobody did that on purpose, the system was out of memory.\n"
        + advise_on(job, host=True)
    )
