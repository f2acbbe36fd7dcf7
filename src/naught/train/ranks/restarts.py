"""Whether a job that has failed starts again, when, and on which ranks."""

from __future__ import annotations

import dataclasses
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from naught.errors import RankError
from naught.train.job import Job
from naught.train.progress import counted

_LONGEST_PAUSE = 60  # seconds
_PROBE_SECONDS = 120


@dataclass(frozen=True)
class Fault:
    """Why a job ended. `suspects` are the ranks that it may do better without; `refused` blames its flags."""

    message: str
    suspects: frozenset[int] = frozenset()
    refused: bool = False


class Restarts:
    """A job loses a rank whose GPU no longer works, or which fails twice with no new checkpoint in between."""

    def __init__(self, job: Job) -> None:
        self.used = 0
        self._fruitless = 0  # the latest starts that saved no checkpoint
        self._suspects: frozenset[int] = frozenset()
        # Rank r computes on the r-th of these. A single rank may have named its device, and keeps it.
        self._gpus = _visible_gpus() if job.gpu and job.ranks > 1 else None

    @property
    def environment(self) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": ",".join(self._gpus)} if self._gpus and self.used else {}

    @property
    def pause(self) -> float:
        """The seconds to wait first, so that a full disk, say, does not use up all restarts at once."""
        return min(2 ** (self._fruitless - 1) - 1, _LONGEST_PAUSE) if self._fruitless else 0

    def after(self, job: Job, fault: Fault, saved: int) -> Job:
        """Return the job that goes on from the checkpoint of step `saved`, or raise the fault."""
        fruitless = saved == job.resumed
        # Flags that have worked before are refused for a passing reason, such as a full disk.
        if not job.options.max_restarts or (fault.refused and fruitless and not self.used):
            raise RankError(fault.message)
        if self.used == job.options.max_restarts:
            raise RankError(f"{fault.message}\nThe job has used up --max-restarts {self.used}.")
        self.used += 1
        self._fruitless = self._fruitless + 1 if fruitless else 0
        gpus = self._gpus
        ranks = self._ranks(job, fault, min(fault.suspects & self._suspects, default=None) if fruitless else None)
        self._suspects = fault.suspects if (ranks, self._gpus) == (job.ranks, gpus) else frozenset()
        return dataclasses.replace(
            job,
            # With fewer ranks, each would otherwise run more sequences at once.
            options=dataclasses.replace(job.options, micro_batch=job.micro_batch),
            ranks=ranks,
            data_ranks=job.data_ranks * ranks // job.ranks,
            resumed=saved,
        )

    def _ranks(self, job: Job, fault: Fault, unfit: int | None) -> int:
        config = job.options.config()
        together = config.tensor_parallel * config.pipeline_parallel * config.replicas
        if self._gpus is None:
            return job.ranks - together if unfit is not None and job.ranks > together else job.ranks
        with ThreadPoolExecutor(len(self._gpus)) as pool:
            working = [gpu for gpu, works in zip(self._gpus, pool.map(gpu_works, self._gpus), strict=True) if works]
        if len(working) < together:
            needs = f"A restart needs {counted(together, 'GPU')} in working order, and there are {len(working)}."
            raise RankError(f"{fault.message}\n{needs}")
        if unfit is not None and len(working) > together:
            working = [gpu for gpu in working if gpu != self._gpus[unfit]]
        self._gpus = working
        return min(job.ranks, len(working) // together * together)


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
