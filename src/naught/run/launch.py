"""`naught run` as a program of the launcher."""

from __future__ import annotations

import os

import torch

from naught import hardware
from naught.config import MESH_FIELDS, Config
from naught.console.progress import Progress
from naught.errors import ConfigError
from naught.launcher.failures import MemoryKind
from naught.launcher.restarts import Launch
from naught.launcher.supervisor import Program, supervise
from naught.mesh import Mesh
from naught.run.request import Request


def start_ranks(request: Request) -> int:
    """Run the program on this host, and return the exit status."""
    if request.hosts > 1:
        raise ConfigError(
            f"The launch file has num_machines: {request.hosts}, but naught run starts the ranks of one host. On each "
            f"host, run: torchrun --nnodes {request.hosts} ... -m naught run ..."
        )
    if "CUDA_VISIBLE_DEVICES" in request.variables:
        os.environ["CUDA_VISIBLE_DEVICES"] = request.variables["CUDA_VISIBLE_DEVICES"]
    flags = request.flags
    gpu = hardware.compute_device(flags.get("device"), ()).type == "cuda"
    usable = torch.cuda.device_count() if flags.get("device") in (None, "cuda") else 1
    split = Config(**{name: flags.get(name, 1) for name in MESH_FIELDS})
    ranks = request.ranks or (usable if gpu else split.least_ranks)
    Mesh.configured(ranks, split)
    if gpu and ranks > usable:
        raise ConfigError(f"There are {ranks} ranks, but each needs a GPU and there are {usable}. Lower --ranks.")
    # A restart keeps all the ranks, since their number is a factor of the program's batch size.
    launch = Launch(ranks=ranks, gpu=gpu, max_restarts=request.max_restarts, multiple_of=ranks)
    return supervise(UserProgram(request), launch, Progress())


def advise(memory: MemoryKind) -> str:
    if memory == "gpu":
        return "Lower the program's micro-batch, or give naught run --stage 3, --recompute or --offload-optimizer cpu."
    return "Lower the program's micro-batch, or give naught run --recompute, or --offload-optimizer disk."


class UserProgram(Program):
    def __init__(self, request: Request) -> None:
        super().__init__(["-m", "naught.run.rank"])
        self._request = request

    def description(self) -> str:
        return self._request.dumps()

    def advise(self, memory: MemoryKind) -> str:
        return advise(memory)

    def prepare_restart(self, ranks: int) -> str:
        return "the program's first line"
