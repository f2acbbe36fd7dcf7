"""One rank of `naught train`, whether naught or torchrun started it: gets the job, trains, and reports a failure."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist

import naught
from naught.comm import rendezvous
from naught.console.messages import show_warnings
from naught.console.progress import Progress
from naught.errors import ConfigError
from naught.launcher.failures import MemoryKind, describe
from naught.launcher.rank import end_with_launcher, exit_with, take_share_of_cores
from naught.launcher.signals import STOP_SIGNALS
from naught.launcher.store import JobStore
from naught.train.advice import advise_on
from naught.train.job import Job
from naught.train.loop import Run
from naught.train.prepare import prepared

_START_SECONDS = 1800  # Hosts may start far more unevenly than they step, and --timeout is not known yet.


def join(given: Mapping[str, Any] | None = None) -> int:
    """Run the rank that the environment describes, and return its exit status.

    Under another launcher than naught's, the first rank prepares the job from the flags `given`.
    """
    rank, supervised = int(os.environ["RANK"]), given is None
    store = rendezvous.launchers_store(_START_SECONDS)
    job_store = JobStore(store if supervised else rendezvous.unused_part(store, _START_SECONDS))
    progress, job = Progress(silent=rank > 0), None
    show_warnings(progress)

    def advise(memory: MemoryKind) -> str:
        return "" if job is None else advise_on(job, host=memory == "host")

    try:
        with contextlib.ExitStack() as stack:
            if given is not None and rank == 0:
                job_store.post_job(stack.enter_context(prepared_or_restarted(given, store, progress)).dumps())
            if (description := job_store.job()) is None:
                return 1
            job = Job.loads(description)
            return _train(job, progress, rank)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        progress.clear()
        exit_with(describe(error, rank, advise), job_store, supervised)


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


if __name__ == "__main__":
    end_with_launcher()
    sys.exit(join())
