"""Sees a job on this host to its end: starts the ranks, says why they failed, and starts them again if asked to."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from naught.comm.control import name_ranks
from naught.errors import RankError
from naught.train.advice import advise_on
from naught.train.job import Job
from naught.train.messages import show_warnings
from naught.train.output import Output
from naught.train.prepare import prepared
from naught.train.progress import Progress, counted
from naught.train.ranks.board import Board, Failure
from naught.train.ranks.processes import Signals, Statuses, failed, loopback_store, run_ranks
from naught.train.ranks.restarts import Fault, Restarts


def supervise(given: Mapping[str, Any]) -> int:
    """Prepare the job that the flags ask for, run it, and return the exit status."""
    progress = Progress()
    show_warnings(progress)
    # Until the ranks take over, SIGTERM unwinds as Ctrl-C does, so that no half-written file stays.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with prepared(given, progress) as job, Signals() as signals:
            return _persevere(job, signals, progress)
    finally:
        signal.signal(signal.SIGTERM, before)


def _persevere(job: Job, signals: Signals, progress: Progress) -> int:
    restarts, output = Restarts(job), Output(job.output)
    while isinstance(ending := _run(job, restarts.environment, signals, progress), Fault):
        job = restarts.after(job, ending, saved=max(output.saved_steps(), default=0))
        print(f"warning: {ending.message}", file=sys.stderr, flush=True)
        source = f"the checkpoint of step {job.resumed}" if job.resumed else "the first step"
        progress.say(
            f"Restart {restarts.used} of {job.options.max_restarts}, from {source}, on {counted(job.ranks, 'rank')}"
            + (f", in {restarts.pause:g} s." if restarts.pause else ".")
        )
        output.discard_unfinished()
        output.rewind_metrics(job.resumed)
        signals.sleep(restarts.pause)
        if signals.first:
            progress.say("Stopped.")
            return 128 + signals.first
    return ending


def _run(job: Job, environment: Mapping[str, str], signals: Signals, progress: Progress) -> int | Fault:
    """Start the ranks once, and return the command's exit status or what went wrong."""
    store = loopback_store()
    board, kills = Board(store), _oom_kills()
    board.post_job(job)

    def on_stop() -> None:
        progress.say("Stopping after this step, with a checkpoint. Press Ctrl-C again to stop at once.")

    statuses = run_ranks(["naught.train.ranks.rank"], job.ranks, store, signals, on_stop, environment)
    progress.clear()
    if 0 in statuses:  # No rank ends well before all have exported the model.
        return 0
    if signals.insisted:
        progress.say("Stopped at once. Earlier checkpoints are whole.")
    elif signals.first and -signal.SIGTERM in statuses:
        progress.say("Stopped before the first step.")
    elif any(map(failed, statuses)):
        fault = diagnose(job, statuses, board.failures(), _oom_kills() > kills)
        if signals.first:
            raise RankError(fault.message)
        return fault
    elif not signals.first:
        status = max(filter(None, statuses))
        stop = Fault(f"A rank was sent {signal.Signals(status - 128).name}, so the job has saved and stopped.")
        return stop if job.options.max_restarts else status
    return 128 + signals.first


def diagnose(job: Job, statuses: Statuses, failures: Sequence[Failure], oom_kill: bool) -> Fault:
    """Find the first cause of a failure. The survivors' errors mostly say that a peer is gone."""
    spoke = {failure.rank for failure in failures}
    quiet = {rank: status for rank, status in enumerate(statuses) if rank not in spoke}
    killed = {rank: -status for rank, status in quiet.items() if status is not None and status < 0}
    own = next((failure for failure in failures if failure.blame != "peer"), None)
    # A backend's thread may abort a survivor.
    if rank_killed := [rank for rank, number in killed.items() if number != signal.SIGABRT] or (not own and [*killed]):
        return _obituary(rank_killed[0], killed[rank_killed[0]], job, oom_kill)
    if own:
        alone = own.blame == "rank" and [failure.blame for failure in failures].count("rank") == 1
        return Fault(own.message, frozenset([own.rank] * alone), refused=own.blame == "flags")
    for rank, status in quiet.items():
        if failed(status):
            return Fault(f"Rank {rank} ended with exit status {status}. Its own message is above.", frozenset([rank]))
    if frozen := [rank for rank, status in quiet.items() if status is None]:
        message = f"{name_ranks(frozen).capitalize()} stopped answering, and had to be killed. {failures[0].message}"
        return Fault(message, frozenset(frozen))
    return Fault(failures[0].message)


def _obituary(rank: int, number: int, job: Job, oom_kill: bool) -> Fault:
    if number != signal.SIGKILL:
        return Fault(f"Rank {rank} died of signal {number} ({signal.strsignal(number)}).", frozenset([rank]))
    advice = advise_on(job, host=True)
    if oom_kill:
        # Any CPU rank less leaves the others more memory, whichever of them the system chose.
        suspects = frozenset(() if job.gpu else range(job.ranks))
        return Fault(f"The system ran out of memory and killed rank {rank}.\n{advice}", suspects)
    message = f"Rank {rank} was killed (SIGKILL). If nobody did that on purpose, the system was out of memory."
    return Fault(f"{message}\n{advice}", frozenset([rank]))


def _oom_kills() -> int:
    """Return how many processes Linux has killed for memory since it booted."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0
