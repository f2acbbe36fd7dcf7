"""What the ranks and their launcher exchange outside the process group: the job's description, and its failures."""

from __future__ import annotations

import dataclasses
import json
from datetime import timedelta

import torch.distributed as dist

from naught.launcher.failures import Failure

_PREPARATION = timedelta(days=1)  # A download or a large corpus can outlast any timeout that suits a step.


class JobStore:
    """The launcher's keys in a `torch.distributed` store."""

    def __init__(self, store: dist.Store) -> None:
        self._store = dist.PrefixStore("naught-launcher", store)

    def post_job(self, job: str) -> None:
        self._store.set("job", json.dumps(job))

    def job(self) -> str | None:
        """Wait for the job's description. None means that the job was cancelled."""
        self._store.wait(["job"], _PREPARATION)
        return json.loads(self._store.get("job"))

    def cancel(self) -> None:
        """Let ranks that still wait for the description exit."""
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
