"""How a rank describes its exception, and how the launcher finds the first cause among those of all ranks."""

from __future__ import annotations

import contextlib
import errno
import re
import signal
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch.distributed as dist

from naught.comm.control import ADVICE, name_ranks
from naught.console.messages import explain
from naught.errors import ConfigError, NaughtError, RankError, UsageError
from naught.launcher.processes import Statuses, failed

# Where the cause lies: in the flags; in something that all ranks share, like the disk; in this rank; in another rank.
Origin = Literal["flags", "job", "rank", "peer"]
MemoryKind = Literal["host", "gpu"]
MemoryAdvice = Callable[[MemoryKind], str]

# torch reports most failed allocations as a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|cannot allocate memory|bad_alloc|alloc_failed", re.I)


@dataclass(frozen=True)
class Failure:
    """The exception that ended one rank."""

    rank: int
    origin: Origin
    message: str
    timed_out: bool = False  # then no other rank is about to report a cause


@dataclass(frozen=True)
class Fault:
    """Why a job ended. `suspects` are the ranks that it may do better without; `refused` is for bad flags."""

    message: str
    suspects: frozenset[int] = frozenset()
    refused: bool = False


def exhausted(error: BaseException | None) -> MemoryKind | None:
    """Return the memory that ran out, if that is the cause of `error`."""
    while error is not None:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            return "host"
        if isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)):
            return "gpu" if re.search(r"\b(CUDA|HIP|CUBLAS|CUDNN)", str(error)) else "host"
        error = error.__cause__
    return None


def explain_to_command_user(error: Exception) -> str:
    """Word an error for a command whose ranks run none of the user's code, so that advice on that code is no help."""
    return explain(error).replace(ADVICE, "If a rank is only slow, raise --timeout.")


def describe(error: Exception, rank: int, advise: MemoryAdvice) -> Failure:
    if memory := exhausted(error):
        return Failure(rank, "job", f"Rank {rank} ran out of memory.\n{advise(memory)}".strip())
    if isinstance(error, RankError):
        return Failure(rank, "peer", explain_to_command_user(error), error.timed_out)
    if isinstance(error, dist.DistError):
        return Failure(rank, "peer", f"Rank {rank} lost touch with the others: {str(error).splitlines()[0]}")
    if isinstance(error, NaughtError | OSError):
        return Failure(rank, "flags" if isinstance(error, ConfigError | UsageError) else "job", explain(error))
    return Failure(rank, "rank", f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


def diagnose(statuses: Statuses, failures: Sequence[Failure], oom_kill: bool, gpu: bool, advise: MemoryAdvice) -> Fault:
    """Find the first cause of a failure. The other ranks' errors mostly say that a peer is gone."""
    reported = {failure.rank for failure in failures}
    silent = {rank: status for rank, status in enumerate(statuses) if rank not in reported}
    killed = {rank: -status for rank, status in silent.items() if status is not None and status < 0}
    own = next((failure for failure in failures if failure.origin != "peer"), None)
    # A backend's thread may abort a rank whose peer has failed.
    if causes := [rank for rank, number in killed.items() if number != signal.SIGABRT] or (not own and [*killed]):
        rank, number = causes[0], killed[causes[0]]
        if number != signal.SIGKILL:
            return Fault(f"Rank {rank} died of signal {number} ({signal.strsignal(number)}).", frozenset([rank]))
        if oom_kill:
            # Any CPU rank less leaves the others more memory, whichever of them the system chose.
            suspects = frozenset(() if gpu else range(len(statuses)))
            return Fault(f"The system ran out of memory and killed rank {rank}.\n{advise('host')}".strip(), suspects)
        message = f"Rank {rank} was killed (SIGKILL). If nobody did that on purpose, the system was out of memory."
        return Fault(f"{message}\n{advise('host')}".strip(), frozenset([rank]))
    if own:
        alone = own.origin == "rank" and [failure.origin for failure in failures].count("rank") == 1
        return Fault(own.message, frozenset([own.rank] * alone), refused=own.origin == "flags")
    if exited := [rank for rank, status in silent.items() if failed(status)]:
        message = f"Rank {exited[0]} ended with exit status {silent[exited[0]]}. Its own message is above."
        return Fault(message, frozenset(exited if len(exited) == 1 else ()))
    seen = failures[0].message if failures else ""
    if frozen := [rank for rank, status in silent.items() if status is None]:
        message = f"{name_ranks(frozen).capitalize()} stopped answering, and had to be killed. {seen}"
        return Fault(message.strip(), frozenset(frozen))
    return Fault(seen)


def oom_kills() -> int:
    """Return how many processes Linux has killed for memory since it booted."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0
