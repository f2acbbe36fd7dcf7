"""Chooses the transport for where the ranks are."""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path

import torch

from naught.comm.groups import Group, ProcessGroups
from naught.comm.hierarchical import Hierarchical
from naught.comm.pairwise import Pairwise
from naught.comm.shared import Shared, open_shared
from naught.comm.transport import Transport
from naught.errors import ConfigError


def this_host() -> str:
    """The same for two processes only if no link lies between them: containers of one machine are two hosts."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError):
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")]
    return " ".join(marks)


def ranks_per_host(groups: ProcessGroups) -> int:
    """How many ranks of the shard group each host has. Every rank of the job asks at the same point."""
    return groups.mesh.ranks_per_host(groups.world.control.all_gather_object(this_host()))


def open_transport(asked: str, groups: ProcessGroups, device: torch.device, per_host: int, lane: str = "") -> Transport:
    """Return a transport for the shard group, which has `per_host` ranks on each host. All ranks ask at one point.

    `auto` shares memory within a host wherever that works.
    """
    levels = groups.levels(per_host) if 1 < per_host < groups.size else None
    near = groups if levels is None else levels[0]
    transport = open_collective(near, device, lane)  # even if it is not used: all ranks make the same process groups
    if asked != "collective":
        possible = groups.size == 1 or (device.type == "cpu" and per_host > 1 and not groups.fake)
        shared: Shared | None = open_shared(near, device) if possible else None
        if all(groups.control.all_gather_object(shared is not None)) and shared is not None:
            transport = shared
        elif asked == "shared":
            raise ConfigError(
                'transport="shared" needs several ranks on the CPUs of each Linux host, as one user in one '
                'container, and these are not. Set transport="auto".'
            )
    if levels is not None:
        transport = Hierarchical(groups, transport, open_collective(levels[1], device, lane), lane)
    return transport


def open_collective(group: Group, device: torch.device, lane: str = "") -> Transport:
    return (Pairwise if device.type == "cpu" and not group.fake else Transport)(group, device, lane)
