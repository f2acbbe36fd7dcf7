"""Chooses between NCCL and gloo for GPU tensors, and makes gloo connect only the ranks that talk.

GPUs are told apart by UUID: under SLURM every rank calls its own GPU "cuda:0".
"""

from __future__ import annotations

import contextlib
import os
import socket
import warnings
from collections import Counter
from collections.abc import Iterator

import torch
import torch.distributed as dist

from naught import hardware
from naught.comm.control import ControlPlane, name_ranks
from naught.errors import ConfigError, NaughtWarning

_LAZY = "TORCH_GLOO_LAZY_INIT"
_SLOW = "so GPU tensors travel over gloo, through host memory, which is many times slower than NCCL."


@contextlib.contextmanager
def gloo_connections(lazy: bool) -> Iterator[None]:
    """A gloo group that is made in this context connects two ranks at their first message if `lazy`, else all now."""
    before, os.environ[_LAZY] = os.environ.get(_LAZY), str(int(lazy))
    try:
        yield
    finally:
        if before is None:
            del os.environ[_LAZY]
        else:
            os.environ[_LAZY] = before


def default_backend(store: dist.Store, size: int) -> str:
    """The backend of the default process group: NCCL if the job has a GPU for each rank. Every rank calls it.

    The ranks may not have chosen their GPUs yet, so this counts the distinct GPUs that they can see.
    """
    visible = map(hardware.gpu_uuid, range(torch.cuda.device_count() if dist.is_nccl_available() else 0))
    store.add("gpus", sum(store.add(f"gpu/{uuid}", 1) == 1 for uuid in visible))
    if store.add("ranks that counted", 1) == size:
        store.set("backend", "cpu:gloo,cuda:nccl" if store.add("gpus", 0) >= size else "gloo")
    return store.get("backend").decode()


def gpu_backend(control: ControlPlane, device: torch.device) -> str:
    """Return "nccl" if it can serve the ranks' devices, or else warn and return "gloo". Every rank calls it."""
    own = [hardware.gpu_uuid(device), dist.is_nccl_available(), socket.gethostname(), torch.cuda.device_count()]
    gpus, has_nccl, hosts, visible = zip(*control.all_gather_object(own), strict=True)
    users, ranks_on = Counter(gpus), Counter(hosts)
    shared = next((gpu for gpu in gpus if users[gpu] > 1), None)
    if shared is None and all(has_nccl):
        return "nccl"
    if shared is None:
        problem = f"This build of torch has no NCCL, {_SLOW} Install a build of torch that has it."
    else:
        ranks = [rank for rank, gpu in enumerate(gpus) if gpu == shared]
        problem = f"The {name_ranks(ranks)} compute on the same GPU ({shared})"
        if any(visible[rank] < ranks_on[hosts[rank]] for rank in ranks):
            problem += f", {_SLOW} Start one rank for each GPU."
        else:
            advice = (
                'Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before you move the model to a GPU, or '
                "leave the model on the CPU and `device` unset."
            )
            if "nccl" in dist.get_backend_config():  # a program that asked for gloo alone may mean to share a GPU
                raise ConfigError(f"{problem}, although there is one for each. NCCL refuses that. {advice}")
            problem += f", {_SLOW} {advice}"
    if control.rank == 0 and control.size > 1:
        warnings.warn(problem, NaughtWarning, stacklevel=2)
    return "gloo"
