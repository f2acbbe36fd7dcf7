"""`deepspeed.comm`: torch.distributed, and a way to start it."""

from __future__ import annotations

import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from naught.comm.groups import join
from naught.config import Config
from naught.errors import ConfigError


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int | None = None,
    verbose: bool = True,
    timeout: timedelta = timedelta(seconds=Config.timeout),
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Start the default process group, unless there is one. Without a launcher it has this process alone.

    Under a launcher, the group has gloo for CPUs and NCCL for GPUs. `distributed_port` is for DeepSpeed's search for
    MPI's ranks, which naught does not make.
    """
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise ConfigError("dist_init_required is False, but there is no process group. Start one, or leave it out.")
    if init_method is not None or world_size != -1 or dist_backend not in (None, "nccl", "gloo"):
        dist.init_process_group(dist_backend, init_method, timeout, world_size, rank)
        return
    if "RANK" not in os.environ and os.environ.get("OMPI_COMM_WORLD_SIZE", os.environ.get("PMI_SIZE", "1")) != "1":
        raise ConfigError("MPI has started this process, but naught does not look for MPI's ranks. Use torchrun.")
    join(timeout.total_seconds())
    if not dist.is_initialized():  # Scripts call torch.distributed themselves.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # the loopback
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def get_world_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(dist, name)
