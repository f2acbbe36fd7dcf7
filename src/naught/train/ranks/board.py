"""What ranks and their launcher tell each other outside the process group: the job, and how it failed."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import torch.distributed as dist

from naught.train.job import Job

_PREPARATION = timedelta(days=1)  # A download or a large corpus can outlast any timeout that suits a step.

# The flags; something that all ranks share, like the disk; this rank; another rank.
Blame = Literal["flags", "job", "rank", "peer"]


@dataclass(frozen=True)
class Failure:
    rank: int
    blame: Blame
    message: str


class Board:
    def __init__(self, store: dist.Store) -> None:
        self._store = dist.PrefixStore("naught-train", store)

    def post_job(self, job: Job) -> None:
        self._store.set("job", job.dumps())

    def job(self) -> Job | None:
        """Wait for the job. None means that it could not be prepared."""
        self._store.wait(["job"], _PREPARATION)
        text = self._store.get("job")
        return Job.loads(text) if text != b"null" else None

    def release(self) -> None:
        """Let ranks that wait for a job end."""
        self._store.compare_set("job", "", "null")

    def post_failure(self, failure: Failure, host: str) -> bool:
        """Return whether this is the first failure on `host`."""
        line = json.dumps(dataclasses.asdict(failure)) + "\n"
        self._store.append("failures", line)  # type: ignore[attr-defined]
        return self._store.add(f"failures/{host}", 1) == 1

    def failures(self) -> list[Failure]:
        """Return the failures, earliest first."""
        lines = self._store.get("failures").splitlines() if self._store.check(["failures"]) else []
        return [Failure(**json.loads(line)) for line in lines]
