"""Where a rank of the doctor stands."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from naught.comm.groups import ProcessGroups

T = TypeVar("T")


@dataclass(frozen=True)
class Site:
    groups: ProcessGroups
    hosts: list[str]  # by rank
    device: torch.device
    folder: Path
    timeout: float

    @property
    def neighbours(self) -> list[int]:
        """The ranks of this host."""
        return [rank for rank, host in enumerate(self.hosts) if host == self.hosts[self.groups.rank]]

    def once_per_host(self, work: Callable[[], T]) -> T:
        """Return what `work` gives on this host's first rank, which JSON must hold. Every rank asks."""
        first = self.neighbours[0]
        return self.groups.control.all_gather_object(work() if self.groups.rank == first else None)[first]
