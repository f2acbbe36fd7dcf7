"""Picks the store for an offload setting."""

from __future__ import annotations

import os

import torch

from naught.memory.arena import Arena
from naught.memory.disk import DiskStore
from naught.memory.host import HostStore
from naught.memory.store import Store


def open_store(tier: str | None, device: torch.device, folder: str | os.PathLike[str] | None) -> Store:
    """Return a new store in `tier` for a model that computes on `device`. On the CPU, "cpu" is the same as None."""
    if tier == "disk":
        assert folder is not None
        return DiskStore(folder)
    return HostStore(device) if tier == "cpu" and device.type != "cpu" else Arena(device)
