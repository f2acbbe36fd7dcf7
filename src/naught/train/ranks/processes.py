"""Runs the ranks of a job as processes of this host, with torch's elastic launcher, and sees that they all end."""

from __future__ import annotations

import ctypes
import logging
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from naught import hardware

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
Statuses = Sequence[int | None]  # By rank: the exit status, minus a signal's number, or None if it had to be ended.

_LOOPBACK = "127.0.0.1"
_LAUNCHER = "NAUGHT_LAUNCHER_PID"
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5  # For the survivors of a failure to say what they saw.
_EXIT_SECONDS = 30  # For the others to exit, once a rank has ended well.
_REPEAT_SECONDS = 1  # `timeout` and `make` pass on a signal that also reaches us directly.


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


class Signals:
    """Notes requests to stop. The first is passed on to the ranks; a later one ends them."""

    def __init__(self) -> None:
        self.before = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, signal.SIGQUIT)}
        self.first = 0
        self.insisted = False
        self._first_at = 0.0

    def __enter__(self) -> Signals:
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

    def sleep(self, seconds: float) -> None:
        """Sleep, but not past a request to stop."""
        deadline = time.monotonic() + seconds
        while not self.first and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def failed(status: int | None) -> bool:
    """Whether a rank ended by itself, and neither well nor because it was asked to stop."""
    return status is not None and status != 0 and status - 128 not in STOP_SIGNALS


def run_ranks(
    module: Sequence[str],
    count: int,
    store: dist.TCPStore,
    signals: Signals,
    on_stop: Callable[[], object] = lambda: None,
    environment: Mapping[str, str] | None = None,
) -> Statuses:
    """Run `python -m` with these words as each rank. None is left when this returns."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    common = {**(environment or {}), _LAUNCHER: str(os.getpid())}
    # Off the main thread, the elastic launcher does not replace our signal handlers with ones that raise.
    # The thread must outlive the ranks, since Linux takes its end for that of their parent.
    with ThreadPoolExecutor(1) as starter:
        ranks: Any = starter.submit(
            start_processes,
            name="naught",
            entrypoint=sys.executable,
            args=dict.fromkeys(range(count), ("-m", *module)),
            envs={rank: rank_environment(rank, count, store.port) | common for rank in range(count)},
            logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
        ).result()
        try:
            return _wait([handler.proc for handler in ranks.subprocess_handlers.values()], signals, on_stop)
        finally:
            ranks.close(signal.SIGKILL)


def _wait(processes: list[Any], signals: Signals, on_stop: Callable[[], object]) -> Statuses:
    asked, deadline = False, math.inf
    while True:
        statuses, now = [process.poll() for process in processes], time.monotonic()
        if None not in statuses or now > deadline or signals.insisted:
            return statuses
        if any(status is not None for status in statuses):
            deadline = min(deadline, now + (_GRACE_SECONDS if any(map(failed, statuses)) else _EXIT_SECONDS))
        if signals.first and not asked:
            asked = True
            on_stop()
            for process in processes:
                process.terminate()
        time.sleep(_POLL_SECONDS)


def take_share_of_cores() -> None:
    """In a rank: use this rank's cores, unless the user has set a number of threads."""
    # torchrun allows each of a host's several ranks one thread, which idles most of a CPU host.
    by_torchrun = dist.is_torchelastic_launched() and os.environ.get("LOCAL_WORLD_SIZE") != "1"
    if os.environ.get("OMP_NUM_THREADS") in (None, "1" if by_torchrun else None):
        torch.set_num_threads(hardware.share_of_cores())


def end_with_launcher() -> None:
    """In a rank of `run_ranks`: each has a session of its own, so nothing else ends it if the launcher is killed."""
    if (launcher := os.environ.pop(_LAUNCHER, None)) is None:
        return
    if sys.platform == "linux":  # This reaches a frozen rank too.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == int(launcher):
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
