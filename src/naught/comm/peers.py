"""Joins the job: the process groups, stream and conductor that all sharded models of a process share."""

from __future__ import annotations

import atexit
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from naught import streams
from naught.comm.conductor import Conductor
from naught.comm.control import Control
from naught.errors import ConfigError


class Peers:
    """The ranks that shard a model together. Their groups are naught's own, apart from the user's collectives."""

    def __init__(self, timeout: float) -> None:
        self.world = dist.group.WORLD if dist.is_initialized() else None
        self._timeout = timedelta(seconds=timeout)
        self.control = Control(self._new_group("gloo"))
        self.conductor = Conductor(self.control)
        self.rank, self.size = self.control.rank, self.control.size
        self.engines = 0
        self.loss_scale: float | None = None  # set while naught.backward runs, whichever models it passes through
        self._side_line: Control | None = None
        self._groups: dict[str, dist.ProcessGroup | None] = {}
        self._streams: dict[torch.device, streams.Stream] = {}

    def _new_group(self, backend: str) -> Any:
        return None if self.world is None else dist.new_group(backend=backend, timeout=self._timeout)

    def set_timeout(self, seconds: float) -> None:
        self._timeout, self.control.timeout = timedelta(seconds=seconds), seconds
        for group in [self.control.group, *self._groups.values()]:
            if group is not None:
                group.set_timeout(self._timeout)

    def data_group(self, device: torch.device) -> dist.ProcessGroup | None:
        """The group that weights and gradients travel in. Every rank asks at the same point."""
        nccl = device.type == "cuda" and self.world is not None and "nccl" in dist.get_backend_config()
        backend = "nccl" if nccl else "gloo"
        if backend not in self._groups:
            group = self._groups[backend] = self._new_group(backend)
            if group is not None and not nccl:
                self.control.lines.append(group)
        return self._groups[backend]

    def side_line(self) -> Control:
        """A second line, for a thread that works while the ranks train. Every rank asks at the same point."""
        if self._side_line is None:
            self._groups["side"] = self._new_group("gloo")
            self._side_line = Control(self._groups["side"])
            self._side_line.doing = "a save in the background"
        return self._side_line

    def stream(self, device: torch.device) -> streams.Stream:
        """The queue for transfers. Models share it, since collectives on one group must keep their order."""
        if self.size == 1:
            return streams.open_stream(device)
        if device not in self._streams:
            self._streams[device] = streams.open_stream(device)
        return self._streams[device]


_joined: list[Peers] = []  # lasts as long as the default process group, which is torch's own global


def join(timeout: float) -> Peers:
    """Return this process's peers, starting the default process group from a launcher's environment if need be."""
    if not dist.is_initialized() and "WORLD_SIZE" in os.environ and "RANK" in os.environ:
        _start(timeout)
    world = dist.group.WORLD if dist.is_initialized() else None
    if not _joined or _joined[0].world is not world or _joined[0].control.failure:
        _joined[:] = [Peers(timeout)]
    _joined[0].set_timeout(timeout)
    return _joined[0]


def _start(timeout: float) -> None:
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if missing and os.environ["WORLD_SIZE"] == "1":
        return
    if missing:
        raise ConfigError(
            f"RANK and WORLD_SIZE are set, but {' and '.join(missing)} not. Start the program with torchrun, "
            "or call torch.distributed.init_process_group before naught.shard."
        )
    # NCCL refuses two ranks on one GPU.
    own_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if own_gpu else "gloo", timeout=timedelta(seconds=timeout))
    atexit.register(_leave)


def _leave() -> None:
    healthy = not (_joined and _joined[0].control.failure)
    _joined.clear()
    if healthy and dist.is_initialized():
        dist.destroy_process_group()
