"""The rank, host and device of one `naught doctor` process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from naught.comm.groups import ProcessGroups

T = TypeVar("T")


@dataclass(frozen=True)
class Context:
    """What every check is given."""

    groups: ProcessGroups
    hosts: list[str]  # by rank
    device: torch.device
    folder: Path
    timeout: float

    @property
    def local_ranks(self) -> list[int]:
        """The ranks of this host."""
        return [rank for rank, host in enumerate(self.hosts) if host == self.hosts[self.groups.rank]]

    def once_per_host(self, work: Callable[[], T]) -> T:
        """Return the result of `work` on this host's first rank. It must be JSON data. Every rank calls this."""
        first = self.local_ranks[0]
        return self.groups.control.all_gather_object(work() if self.groups.rank == first else None)[first]
