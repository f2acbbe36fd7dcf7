"""Runs a job on this host to its end: starts the ranks, says why they failed, and restarts them if asked to."""

from __future__ import annotations

import math
import signal
import sys
from collections.abc import Sequence

from naught.console.progress import Progress, counted
from naught.errors import RankError
from naught.launcher.failures import Fault, MemoryKind, diagnose, oom_kills
from naught.launcher.processes import Statuses, failed, loopback_store, run_ranks
from naught.launcher.restarts import Launch, RestartPolicy
from naught.launcher.signals import Signals
from naught.launcher.store import JobStore


class Program:
    """What each rank runs: Python with `arguments`, such as a script, or `-m` and a module.

    The defaults suit any program. A command overrides them with what it knows of its own.
    """

    exit_seconds = math.inf  # how long the other ranks may go on once one has exited with status 0
    stopping = "Stopping. Press Ctrl-C again to stop at once."
    stopped_at_once = "Stopped at once."
    stopped_unprepared = "Stopped."  # for ranks that died of the request to stop, without handling it

    def __init__(self, arguments: Sequence[str]) -> None:
        self.arguments = arguments

    def description(self) -> str:
        """What the ranks of the next start get from `JobStore.job`."""
        return ""

    def exit_status(self, statuses: Statuses) -> int | None:
        """The command's exit status if the ranks ran to their end, and otherwise None."""
        return 0 if set(statuses) == {0} else None

    def advise(self, memory: MemoryKind) -> str:
        """What the user can do about running out of this memory."""
        return ""

    def progressed(self) -> bool:
        """Whether the last start has saved a checkpoint."""
        return False

    def prepare_restart(self, ranks: int) -> str:
        """Get ready to start again on that many ranks, and return from where, in words."""
        return "the start"


def supervise(program: Program, launch: Launch, progress: Progress) -> int:
    """Return the exit status, which is 128 + N after signal N. Raise `RankError` with the cause of a failure."""
    policy = RestartPolicy(launch)
    with Signals() as signals:
        while isinstance(outcome := _run_once(program, launch, policy, signals, progress), Fault):
            policy.restart(outcome, program.progressed())
            print(f"warning: {outcome.message}", file=sys.stderr, flush=True)
            source = program.prepare_restart(policy.ranks)
            progress.say(
                f"Restart {policy.used} of {launch.max_restarts}, from {source}, on {counted(policy.ranks, 'rank')}"
                + (f", in {policy.pause:g} s." if policy.pause else ".")
            )
            signals.sleep(policy.pause)
            if signals.first:
                progress.say("Stopped.")
                return 128 + signals.first
    return outcome


def _run_once(
    program: Program, launch: Launch, policy: RestartPolicy, signals: Signals, progress: Progress
) -> int | Fault:
    """Start the ranks, and return the command's exit status or what went wrong."""
    tcp_store, kills = loopback_store(), oom_kills()
    store = JobStore(tcp_store)
    store.post_job(program.description())

    def on_stop() -> None:
        progress.say(program.stopping)

    statuses = run_ranks(
        program.arguments, policy.ranks, tcp_store, signals, on_stop, policy.environment, program.exit_seconds
    )
    progress.clear()
    if (status := program.exit_status(statuses)) is not None:
        return status
    if signals.forced:
        progress.say(program.stopped_at_once)
    elif signals.first and -signal.SIGTERM in statuses:
        progress.say(program.stopped_unprepared)
    elif any(map(failed, statuses)) or not any(statuses):
        fault = diagnose(statuses, store.failures(), oom_kills() > kills, launch.gpu, program.advise)
        if signals.first:
            raise RankError(fault.message)
        return fault
    elif not signals.first:
        status = max(filter(None, statuses))
        stop = Fault(f"A rank was sent {signal.Signals(status - 128).name}, so the job has stopped.")
        return stop if launch.max_restarts else status
    return 128 + signals.first
