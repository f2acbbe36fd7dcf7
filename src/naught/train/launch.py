"""`naught train` as a program of the launcher: prepares the job, and restarts it from its last checkpoint."""

from __future__ import annotations

import dataclasses
import signal
import sys
from collections.abc import Mapping
from typing import Any

from naught.console.messages import show_warnings
from naught.console.progress import Progress
from naught.launcher.failures import MemoryKind
from naught.launcher.processes import Statuses
from naught.launcher.restarts import Launch
from naught.launcher.supervisor import Program, supervise
from naught.train.advice import advise_on
from naught.train.job import Job
from naught.train.output import Output
from naught.train.prepare import prepared


def start_ranks(given: Mapping[str, Any]) -> int:
    """Prepare the job that the flags ask for, run it, and return the exit status."""
    progress = Progress()
    show_warnings(progress)
    # Until the ranks take over, SIGTERM unwinds as Ctrl-C does, so that no half-written file stays.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with prepared(given, progress) as job:
            return supervise(TrainProgram(job), launch_of(job), progress)
    finally:
        signal.signal(signal.SIGTERM, before)


def launch_of(job: Job) -> Launch:
    config = job.options.config()
    multiple = config.least_ranks
    return Launch(ranks=job.ranks, gpu=job.gpu, max_restarts=job.options.max_restarts, multiple_of=multiple)


class TrainProgram(Program):
    exit_seconds = 30
    stopping = "Stopping after this step, with a checkpoint. Press Ctrl-C again to stop at once."
    stopped_at_once = "Stopped at once. Earlier checkpoints are intact."
    stopped_unprepared = "Stopped before the first step."

    def __init__(self, job: Job) -> None:
        super().__init__(["-m", "naught.train.rank"])
        self.job, self._output = job, Output(job.output)

    def description(self) -> str:
        return self.job.dumps()

    def exit_status(self, statuses: Statuses) -> int | None:
        return 0 if 0 in statuses else None  # No rank exits with 0 before all have exported the model.

    def advise(self, memory: MemoryKind) -> str:
        return advise_on(self.job, host=memory == "host")

    def progressed(self) -> bool:
        return self._last_saved() != self.job.resumed

    def prepare_restart(self, ranks: int) -> str:
        job = self.job
        self.job = dataclasses.replace(
            job,
            # With fewer ranks, each would otherwise run more sequences at once.
            options=dataclasses.replace(job.options, micro_batch=job.micro_batch),
            ranks=ranks,
            data_ranks=job.data_ranks * ranks // job.ranks,
            resumed=self._last_saved(),
        )
        self._output.discard_unfinished()
        self._output.rewind_metrics(self.job.resumed)
        return f"the checkpoint of step {self.job.resumed}" if self.job.resumed else "the first step"

    def _last_saved(self) -> int:
        return max(self._output.saved_steps(), default=0)
