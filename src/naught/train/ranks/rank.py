"""The life of one rank, whether `naught train` or torchrun started it: get the job, train, report a failure once."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist

import naught
from naught.comm import rendezvous
from naught.comm.control import ADVICE, SILENT
from naught.comm.selection import this_host
from naught.errors import ConfigError, NaughtError, RankError, UsageError
from naught.train.advice import advise_on, exhausted
from naught.train.job import Job
from naught.train.loop import Run
from naught.train.messages import explain, show_warnings
from naught.train.prepare import prepared
from naught.train.progress import Progress
from naught.train.ranks.board import Board, Failure
from naught.train.ranks.processes import STOP_SIGNALS, end_with_launcher, take_share_of_cores

_ECHO_SECONDS = 1  # A rank that hears of another's failure lets that rank tell it first.
_POSTING_SECONDS = 2
_START_SECONDS = 1800  # Hosts may start far more unevenly than they step, and --timeout is not known yet.


def join(given: Mapping[str, Any] | None = None) -> int:
    """Run the rank that the environment describes, and return its exit status.

    Under another launcher than naught's, the first rank prepares the job from the flags `given`.
    """
    rank, foreign = int(os.environ["RANK"]), given is not None
    store = rendezvous.launchers_store(_START_SECONDS)
    board = Board(rendezvous.unused_part(store, _START_SECONDS) if foreign else store)
    progress, job = Progress(silent=rank > 0), None
    show_warnings(progress)
    try:
        with contextlib.ExitStack() as stack:
            if given is not None and rank == 0:
                board.post_job(stack.enter_context(prepared_or_restarted(given, store, progress)))
            job = board.job()
            return 1 if job is None else _train(job, progress, rank)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        progress.clear()
        _report(_describe(error, rank, job), board, aloud=foreign)
        # Tidying up a process group whose other ranks are busy or dead can hang or abort.
        os._exit(1)


@contextlib.contextmanager
def prepared_or_restarted(given: Mapping[str, Any], store: dist.Store, progress: Progress) -> Iterator[Job]:
    """torchrun restarts a job by running the same command again, but its store remembers that the job has begun."""
    allowed = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    if given.get("max_restarts", 0) > allowed:
        raise ConfigError(
            "--max-restarts cannot restart ranks that another launcher has started. Give it to torchrun, before -m: "
            f"torchrun --max-restarts {given['max_restarts']} ... -m naught train ..."
        )
    if allowed and given.get("overwrite"):
        raise ConfigError(
            "torchrun --max-restarts runs this command again after a failure, and --overwrite could then delete the "
            "new checkpoints. Delete the earlier run yourself, or choose another --output."
        )
    key = f"naught-train/begun/{json.dumps(given, sort_keys=True, default=str)}"
    if store.check([key]):
        given = {**given, "output": os.fsdecode(store.get(key)), "resume": True, "overwrite": False}
    with prepared(given, progress, int(os.environ["WORLD_SIZE"])) as job:
        store.set(key, os.fsencode(job.output))  # type: ignore[arg-type]
        yield job


def _train(job: Job, progress: Progress, rank: int) -> int:
    take_share_of_cores()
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


def _describe(error: Exception, rank: int, job: Job | None) -> Failure:
    if job is not None and (memory := exhausted(error)):
        return Failure(rank, "job", f"Rank {rank} ran out of memory.\n{advise_on(job, host=memory == 'host')}")
    if isinstance(error, RankError):
        return Failure(rank, "peer", explain(error).replace(ADVICE, "If a rank is only slow, raise --timeout."))
    if isinstance(error, dist.DistError):
        return Failure(rank, "peer", f"Rank {rank} lost touch with the others: {str(error).splitlines()[0]}")
    if isinstance(error, NaughtError | OSError):
        return Failure(rank, "flags" if isinstance(error, ConfigError | UsageError) else "job", explain(error))
    return Failure(rank, "rank", f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


def _report(failure: Failure, board: Board, aloud: bool) -> None:
    """Post a failure. With `aloud`, one rank of each host prints its own; any rank does that cannot reach the store."""
    first: list[bool] = []

    def post() -> None:
        with contextlib.suppress(RuntimeError):
            first.append(board.post_failure(failure, this_host()))
            board.release()

    if aloud and failure.blame == "peer" and SILENT not in failure.message:  # A silent rank has had its time.
        time.sleep(_ECHO_SECONDS)
    # Across a link that is cut, the store does not even refuse.
    poster = threading.Thread(target=post, daemon=True)
    poster.start()
    poster.join(_POSTING_SECONDS if aloud else None)
    if not first or (aloud and first[0]):
        print(f"error: {failure.message}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    end_with_launcher()
    sys.exit(join())
