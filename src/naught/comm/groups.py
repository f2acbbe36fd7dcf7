"""The process groups, streams and collective scheduler that all sharded models of a process share."""

from __future__ import annotations

import atexit
import copy
import itertools
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from naught import streams
from naught.comm import rendezvous
from naught.comm.backend import gloo_connections, gpu_backend
from naught.comm.control import ControlPlane
from naught.comm.interception import OWN_GROUP
from naught.comm.scheduler import CollectiveScheduler
from naught.errors import ConfigError
from naught.mesh import Mesh
from naught.trace import Trace


class Group:
    """A set of ranks with process groups of its own, so that the user's collectives never mix with naught's.

    `rank` and `size` count within the group. `Transport(group, device)` moves tensors in it.
    """

    def __init__(self, timeout: timedelta, parts: list[list[int]] | None = None, job: Group | None = None) -> None:
        """All ranks or, given `parts`, the part that has this rank. Every rank makes it at the same point."""
        self.default_group = dist.group.WORLD if dist.is_initialized() else None
        # On torch's fake process group one process acts as one rank of a job of any size. Nothing is sent.
        self.fake = self.default_group is not None and dist.get_backend() == "fake"
        self._timeout, self._parts = timeout, parts
        self._job: Group = job or self
        self._gpu_backend: str | None = None
        self.control: ControlPlane = self._new_control_plane(job.control if job else None)
        self.trace: Trace = job.trace if job else Trace()
        self.rank, self.size = self.control.rank, self.control.size
        self._background_control: ControlPlane | None = None
        self._groups: dict[str, dist.ProcessGroup | None] = {}
        self._streams: dict[tuple[torch.device, str], streams.Stream] = {}

    def _new_group(self, backend: str) -> Any:
        backend = "fake" if self.fake else backend
        if self._parts is None:
            return (
                None
                if self.default_group is None
                else dist.new_group(backend=backend, timeout=self._timeout, group_desc=OWN_GROUP)
            )
        if len(self._parts[0]) == 1:
            return None
        return dist.new_subgroups_by_enumeration(self._parts, self._timeout, backend, group_desc=OWN_GROUP)[0]

    def set_timeout(self, seconds: float) -> None:
        self._timeout = timedelta(seconds=seconds)
        planes = [plane for plane in (self.control, self._background_control) if plane is not None]
        for plane in planes:
            plane.timeout = seconds
        for group in [*(plane.group for plane in planes), *self._groups.values()]:
            if group is not None and not self.fake:
                group.set_timeout(self._timeout)

    def _new_control_plane(self, job: ControlPlane | None) -> ControlPlane:
        with gloo_connections(lazy=True):
            group = self._new_group("gloo")
        return ControlPlane(group, job, self._timeout.total_seconds())

    def data_group(self, device: torch.device, lane: str = "") -> dist.ProcessGroup | None:
        """The process group for tensors on `device`: one for each `lane`. Every rank asks at the same point."""
        backend, job = "gloo", self._job
        if device.type == "cuda" and self.default_group is not None and not self.fake:
            backend = job._gpu_backend = job._gpu_backend or gpu_backend(job.control, device)
        if backend + lane not in self._groups:
            with gloo_connections(lazy=False):
                group = self._groups[backend + lane] = self._new_group(backend)
            if group is not None and backend == "nccl":
                self.control.connections.add_nccl(group)
            elif group is not None:
                self.control.connections.add_gloo(group, range(self.size))
        return self._groups[backend + lane]

    def background_control(self) -> ControlPlane:
        """A second control plane, for the thread of a background save. Every rank asks at the same point."""
        if self._background_control is None:
            self._background_control = self._new_control_plane(None)
            self._background_control.doing = "a save in the background"
        return self._background_control

    def stream(self, device: torch.device, lane: str = "") -> streams.Stream:
        """The queue for transfers. Models share it, since collectives on one group must keep their order."""
        if self.size == 1:
            return streams.open_stream(device)
        if (device, lane) not in self._streams:
            self._streams[device, lane] = streams.open_stream(device)
        return self._streams[device, lane]


class ProcessGroups(Group):
    """This rank's shard group on a `mesh`: the ranks that shard a model together. See Note [Mesh].

    `tensor`, `pipeline` and `replicas` are its groups along the other axes, and `world` is the whole job, which has
    the same groups and scheduler where there are none. `scheduler.barrier` waits for the whole job; all else that
    the scheduler does stays in the shard group.
    """

    def __init__(self, timeout: timedelta, world: ProcessGroups | None = None, mesh: Mesh | None = None) -> None:
        super().__init__(timeout, mesh.groups("data") if mesh else None, world)
        self.world: ProcessGroups = world or self
        self.mesh = mesh or Mesh(self.size)
        self.position = self.mesh.position(self.world.rank)
        self.tensor = Group(timeout, self.mesh.groups("tensor"), self.world)
        self.pipeline = Group(timeout, self.mesh.groups("pipeline"), self.world)
        self.replicas = Group(timeout, self.mesh.groups("replicas"), self.world)
        self._levels: dict[int, list[Group]] = {}
        self.scheduler: CollectiveScheduler = CollectiveScheduler(
            self.control, self.trace, world.scheduler if world else None
        )
        self._meshes = {self.mesh: self}

    def on(self, mesh: Mesh) -> ProcessGroups:
        """This rank's shard group on `mesh`. Every rank asks `world` at the same point."""
        if mesh not in self._meshes and mesh.data_only:
            # The same ranks keep one scheduler, so that they serve a model on this mesh and a plain one alike.
            self._meshes[mesh] = copy.copy(self)
            self._meshes[mesh].mesh = mesh
        elif mesh not in self._meshes:
            self._meshes[mesh] = ProcessGroups(self._timeout, self, mesh)
        return self._meshes[mesh]

    def levels(self, each: int) -> list[Group]:
        """This rank's group of `each` ranks in a row of the shard group, and its group across those.

        They are the ranks of a host and of a rail, a sequence group, or an expert group and the ranks that shard its
        experts. Every rank asks at the same point.
        """
        if each not in self._levels:
            self._levels[each] = [Group(self._timeout, parts, self.world) for parts in self.mesh.levels(each)]
        return self._levels[each]

    def set_timeout(self, seconds: float) -> None:
        for groups in self._meshes.values():
            for group in itertools.chain(
                [groups, groups.tensor, groups.pipeline, groups.replicas], *groups._levels.values()
            ):
                Group.set_timeout(group, seconds)


_joined: list[ProcessGroups] = []  # lasts as long as the default process group, which is torch's own global


def join(timeout: float) -> ProcessGroups:
    """Return all the ranks, starting the default process group from a launcher's environment if need be."""
    if not dist.is_initialized() and "WORLD_SIZE" in os.environ and "RANK" in os.environ:
        _start(timeout)
    default_group = dist.group.WORLD if dist.is_initialized() else None
    if not _joined or _joined[0].default_group is not default_group or _joined[0].control.failure:
        _joined[:] = [ProcessGroups(timedelta(seconds=timeout))]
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
    rendezvous.start_group(timeout)
    atexit.register(_leave)


def _leave() -> None:
    healthy = not (_joined and _joined[0].control.failure)
    _joined.clear()
    if healthy and dist.is_initialized():
        dist.destroy_process_group()
