"""The side of the launcher that runs in each rank: setting the process up, and reporting its failure once."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from typing import NoReturn

import torch
import torch.distributed as dist

from naught import hardware
from naught.comm.selection import this_host
from naught.launcher.failures import Failure
from naught.launcher.processes import LAUNCHER_PID
from naught.launcher.store import JobStore

_PR_SET_PDEATHSIG = 1
_ECHO_SECONDS = 1  # A rank that only sees another's failure lets that rank report first.
_POSTING_SECONDS = 2


def take_share_of_cores() -> None:
    """Use this rank's cores, unless the user has set a number of threads."""
    # torchrun allows each of a host's several ranks one thread, which idles most of a CPU host.
    by_torchrun = dist.is_torchelastic_launched() and os.environ.get("LOCAL_WORLD_SIZE") != "1"
    if os.environ.get("OMP_NUM_THREADS") in (None, "1" if by_torchrun else None):
        torch.set_num_threads(hardware.share_of_cores())


def end_with_launcher() -> None:
    """Exit when naught's launcher does. A rank has a session of its own, so nothing else would end it."""
    if (launcher := os.environ.pop(LAUNCHER_PID, None)) is None:
        return
    if sys.platform == "linux":  # This reaches a frozen rank too.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == int(launcher):
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def exit_with(failure: Failure, store: JobStore, supervised: bool) -> NoReturn:
    """Post a failure and exit. naught's launcher prints the first cause of a `supervised` job.

    Under another launcher the first rank of each host to fail prints its own, as does any that cannot reach the store.
    """
    first: list[bool] = []

    def post() -> None:
        with contextlib.suppress(RuntimeError):
            first.append(store.post_failure(failure, this_host()))
            store.cancel()

    if not supervised and failure.origin == "peer" and not failure.timed_out:
        time.sleep(_ECHO_SECONDS)
    # Across a link that is cut, a call of the store blocks.
    poster = threading.Thread(target=post, daemon=True)
    poster.start()
    poster.join(None if supervised else _POSTING_SECONDS)
    if not first or (first[0] and not supervised):
        print(f"error: {failure.message}", file=sys.stderr, flush=True)
    os._exit(1)  # Destroying a process group whose other ranks are busy or dead can hang or abort.
