"""Runs the ranks of a job as processes of this host, with torch's elastic launcher, and sees that they all end."""

from __future__ import annotations

import logging
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from naught.launcher.signals import STOP_SIGNALS, Signals

Statuses = Sequence[int | None]  # By rank: the exit status, minus a signal's number, or None if the launcher killed it.
LAUNCHER_PID = "NAUGHT_LAUNCHER_PID"

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5  # For the other ranks to report a failure.
_STOP_SECONDS = 30  # For the other ranks to exit, once one has stopped on a signal.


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


def failed(status: int | None) -> bool:
    """Whether a rank exited with an error, other than because it was asked to stop."""
    return status is not None and status != 0 and status - 128 not in STOP_SIGNALS


def run_ranks(
    arguments: Sequence[str],
    count: int,
    store: dist.TCPStore,
    signals: Signals,
    on_stop: Callable[[], object],
    environment: Mapping[str, str],
    exit_seconds: float,
) -> Statuses:
    """Run Python with `arguments` as each rank. No rank is left when this returns.

    Once a rank has exited with status 0, the others have `exit_seconds` to follow.
    """
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    common = {**environment, LAUNCHER_PID: str(os.getpid())}
    # Off the main thread, the elastic launcher does not replace our signal handlers with ones that raise.
    # The thread must outlive the ranks, since Linux takes its end for that of their parent.
    with ThreadPoolExecutor(1) as starter:
        ranks: Any = starter.submit(
            start_processes,
            name="naught",
            entrypoint=sys.executable,
            args=dict.fromkeys(range(count), tuple(arguments)),
            envs={rank: rank_environment(rank, count, store.port) | common for rank in range(count)},
            logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
        ).result()
        try:
            processes = [handler.proc for handler in ranks.subprocess_handlers.values()]
            return _wait(processes, signals, on_stop, exit_seconds)
        finally:
            ranks.close(signal.SIGKILL)


def _wait(processes: list[Any], signals: Signals, on_stop: Callable[[], object], exit_seconds: float) -> Statuses:
    asked, deadline = False, math.inf
    while True:
        statuses, now = [process.poll() for process in processes], time.monotonic()
        if None not in statuses or now > deadline or signals.forced:
            return statuses
        for status in set(statuses) - {None}:
            seconds = _GRACE_SECONDS if failed(status) else _STOP_SECONDS if status else exit_seconds
            deadline = min(deadline, now + seconds)
        if signals.first and not asked:
            asked = True
            on_stop()
            for process in processes:
                process.terminate()
        time.sleep(_POLL_SECONDS)
