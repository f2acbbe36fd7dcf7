"""The life of one rank, whether `naught train` or torchrun started it: get the job, train, report a failure once."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import naught
from naught import hardware
from naught.errors import NaughtError, RankError
from naught.train.advice import advise_on, exhausted
from naught.train.job import Job
from naught.train.loop import Run
from naught.train.messages import explain, show_warnings
from naught.train.prepare import prepared
from naught.train.progress import Progress

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ECHO_SECONDS = 1  # A rank that hears of another's failure lets that rank tell it first.
_PREPARATION = timedelta(days=1)  # A download or a large corpus can outlast any timeout that suits a step.


class Board:
    """What ranks and their launcher tell each other outside the process group: the job, and the first failure."""

    def __init__(self, store: dist.Store) -> None:
        self._store = dist.PrefixStore(f"naught-train/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def post_job(self, job: Job) -> None:
        self._store.set("job", job.dumps())

    def job(self) -> Job | None:
        """Wait for the job. None means that it could not be prepared."""
        self._store.wait(["job"], _PREPARATION)
        text = self._store.get("job")
        return Job.loads(text) if text != b"null" else None

    def post_failure(self, message: str) -> bool:
        """Return whether this is the job's first failure. The later ones are only its echoes."""
        first = self._store.add("failures", 1) == 1
        if first:
            self._store.set("failure", message.encode(errors="replace").decode())
        return first

    def release(self) -> None:
        """Let ranks that wait for a job end."""
        self._store.compare_set("job", "", "null")

    def failure(self) -> str | None:
        return self._store.get("failure").decode() if self._store.check(["failure"]) else None


def join(given: Mapping[str, Any] | None = None) -> int:
    """Run the rank that the environment describes, and return its exit status.

    Under another launcher than naught's, the first rank prepares the job from the flags `given`.
    """
    store, rank, ranks = next(dist.rendezvous("env://"))
    board, progress, job = Board(store), Progress(silent=rank > 0), None
    show_warnings(progress)
    try:
        with contextlib.ExitStack() as stack:
            if given is not None and rank == 0:
                board.post_job(stack.enter_context(prepared(given, progress, ranks)))
            job = board.job()
            return 1 if job is None else _train(job, progress, rank, foreign=given is not None)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        progress.clear()
        if isinstance(error, RankError):
            time.sleep(_ECHO_SECONDS)
        _report(_describe(error, rank, job), board, aloud=given is not None)
        # Tidying up a process group whose other ranks are busy or dead can hang or abort.
        os._exit(1)


def _train(job: Job, progress: Progress, rank: int, foreign: bool) -> int:
    # torchrun allows each rank one thread unless told otherwise, which idles most of a CPU host.
    if os.environ.get("OMP_NUM_THREADS") in (None, "1" if foreign and job.ranks > 1 else None):
        torch.set_num_threads(hardware.share_of_cores())
    if rank > 0:
        os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    run = Run(job, progress)
    received = [0]
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: received.append(number))
    stop = run.train(lambda: received[-1])
    naught.close(run.model)
    return 128 + stop if stop else 0


def _describe(error: Exception, rank: int, job: Job | None) -> str:
    if job is not None and (memory := exhausted(error)):
        return f"Rank {rank} ran out of memory.\n{advise_on(job, host=memory == 'host')}"
    if isinstance(error, NaughtError | OSError):
        return explain(error)
    return f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"


def _report(message: str, board: Board, aloud: bool) -> None:
    try:
        if board.post_failure(message) and aloud:
            print(f"error: {message}", file=sys.stderr, flush=True)
        board.release()
    except RuntimeError:
        print(f"error: {message}", file=sys.stderr, flush=True)  # The store went with its host.


def _end_with(launcher: int) -> None:
    # Each rank has a session of its own, so nothing else would end it if the launcher were killed.
    while os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=(int(sys.argv[1]),), daemon=True).start()
    sys.exit(join())
