"""Whether a job that has failed starts again, when, and on which ranks."""

from __future__ import annotations

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from naught.console.progress import counted
from naught.errors import RankError
from naught.launcher.failures import Fault

_LONGEST_PAUSE = 60  # seconds
_PROBE_SECONDS = 120


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How many ranks a job starts with, and what a restart may change."""

    ranks: int
    gpu: bool = False
    max_restarts: int = 0
    multiple_of: int = 1  # The ranks that work as one, such as a tensor-parallel group, and so are dropped together.


class RestartPolicy:
    """A job loses a rank whose GPU no longer works, or which fails twice with no new checkpoint in between."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self.ranks, self.used = launch.ranks, 0
        self._without_progress = 0  # the latest starts that saved no checkpoint
        self._suspects: frozenset[int] = frozenset()
        # Rank r computes on the r-th of these. A single rank may have named its device, and keeps it.
        self._gpus = _visible_gpus() if launch.gpu and launch.ranks > 1 else None

    @property
    def environment(self) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": ",".join(self._gpus)} if self._gpus and self.used else {}

    @property
    def pause(self) -> float:
        """The seconds to wait first, so that a full disk, say, does not use up all restarts at once."""
        return min(2 ** (self._without_progress - 1) - 1, _LONGEST_PAUSE) if self._without_progress else 0

    def restart(self, fault: Fault, progressed: bool) -> None:
        """Choose the ranks of the next start, or raise the fault. A start has `progressed` if it saved a checkpoint."""
        # Flags that have worked before are refused for a passing reason, such as a full disk.
        if not self._launch.max_restarts or (fault.refused and not progressed and not self.used):
            raise RankError(fault.message)
        if self.used == self._launch.max_restarts:
            raise RankError(f"{fault.message}\nThe job has used up --max-restarts {self.used}.")
        self.used += 1
        self._without_progress = 0 if progressed else self._without_progress + 1
        before = self.ranks, self._gpus
        self._drop(fault, None if progressed else min(fault.suspects & self._suspects, default=None))
        self._suspects = fault.suspects if (self.ranks, self._gpus) == before else frozenset()

    def _drop(self, fault: Fault, unreliable: int | None) -> None:
        multiple = self._launch.multiple_of
        if self._gpus is None:
            if unreliable is not None and self.ranks > multiple:
                self.ranks -= multiple
            return
        with ThreadPoolExecutor(len(self._gpus)) as pool:
            working = [gpu for gpu, works in zip(self._gpus, pool.map(gpu_works, self._gpus), strict=True) if works]
        if len(working) < multiple:
            needs = f"A restart needs {counted(multiple, 'GPU')} in working order, and there are {len(working)}."
            raise RankError(f"{fault.message}\n{needs}")
        if unreliable is not None and len(working) > multiple:
            working = [gpu for gpu in working if gpu != self._gpus[unreliable]]
        self._gpus, self.ranks = working, min(self.ranks, len(working) // multiple * multiple)


def _visible_gpus() -> list[str]:
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def gpu_works(gpu: str) -> bool:
    """Try it in a new process: CUDA does not recover from an error, and may hang."""
    command = [sys.executable, "-c", "import torch; assert torch.ones(8, device='cuda').sum().item() == 8"]
    try:
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu}
        return subprocess.run(command, env=environment, capture_output=True, timeout=_PROBE_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        return False
