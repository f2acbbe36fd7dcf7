"""Recognizes that a run is out of memory, and says which flags would make it fit."""

from __future__ import annotations

import dataclasses
import errno
import math
import os
import re
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch

from naught.train.options import flag
from naught.train.progress import size

if TYPE_CHECKING:
    from naught.train.job import Job
    from naught.train.models import Shape

# Values that a transformer block keeps for backward, per token and unit of width: 17 in GPT-2, 20 or so in a Llama.
_KEPT_PER_BLOCK = 20
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|cannot allocate memory|bad_alloc|alloc_failed", re.I)


def exhausted(error: BaseException | None) -> Literal["host", "gpu"] | None:
    """Return the memory that ran out, if that is the cause of `error`."""
    while error is not None:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            return "host"
        if isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)):
            return "gpu" if re.search(r"\b(CUDA|HIP|CUBLAS|CUDNN)", str(error)) else "host"
        error = error.__cause__
    return None


def host_memory() -> int:
    """Return the bytes of RAM that this process may use: the machine's, or its control group's if that is less."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controllers, group = line.split(":", 2)
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
        for folder in (Path(group), *Path(group).parents) if name else ():
            file = Path(f"/sys/fs/cgroup/{controllers}{folder}/{name}")
            if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdigit():
                limits.append(int(limit))
    return min(limits)


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What decides the memory that a run takes: on one GPU, or for CPU ranks on one host."""

    shape: Shape
    gpu: bool
    ranks: int
    local_ranks: int
    value_bytes: int
    micro_batch: int
    sequence: int
    stage: int
    recompute: bool | float = False
    offload_optimizer: str | None = None
    offload_parameters: str | None = None
    offload_activations: str | None = None

    def _stays(self, tier: str | None) -> bool:
        return tier is None or (tier == "cpu" and not self.gpu)

    def _on_device(self, per_rank: float) -> float:
        return per_rank * (1 if self.gpu else self.local_ranks)

    @property
    def states(self) -> float:
        """The bytes of weights, fp32 gradients and AdamW's state."""

        def share(from_stage: int) -> float:
            return 1 / self.ranks if self.stage >= from_stage else 1

        weights = self.value_bytes * share(3) * self._stays(self.offload_parameters)
        optimizer = (8 if self.value_bytes == 4 else 12) * share(1) * self._stays(self.offload_optimizer)
        gradients = 4 * share(2) * (self.stage < 2 or self._stays(self.offload_optimizer))
        # Two units are whole at any time, and the embedding may be the largest.
        unit = max(self.shape.parameters / self.shape.layers, self.shape.vocabulary * self.shape.width)
        return self._on_device(self.shape.parameters * (weights + optimizer + gradients) + 2 * unit * self.value_bytes)

    @property
    def activations(self) -> float:
        recomputed = self.shape.layers * float(self.recompute)
        whole = self.shape.layers - recomputed + 1
        values = whole * _KEPT_PER_BLOCK + recomputed * self._stays(self.offload_activations)
        return self._on_device(values * self.micro_batch * self.sequence * self.shape.width * self.value_bytes)

    @property
    def total(self) -> float:
        return self.states + self.activations

    def remedies(self, budget: float) -> Iterator[tuple[str, Footprint]]:
        """Yield flags that leave the result as it is and save memory, cheapest first, each added to those before."""
        tier = "cpu" if self.gpu else "disk"
        rows = self.micro_batch
        while rows > 1 and dataclasses.replace(self, stage=3, micro_batch=rows).total >= budget:
            rows = math.ceil(rows / 2)
        steps: list[dict[str, Any]] = [
            {"stage": 3},
            {"micro_batch": rows},
            {"micro_batch": 1},
            {"recompute": True},
            {"offload_optimizer": tier},
            {"offload_parameters": tier, "stage": 3},
            {"offload_activations": tier, "recompute": True},
        ]
        current, applied = self, {}
        for step in steps:
            changed = dataclasses.replace(current, **step)
            if changed.total < 0.9 * current.total:
                applied.update({name: value for name, value in step.items() if getattr(self, name) != value})
                current = changed
                yield " ".join(flag(n) + ("" if v is True else f" {v}") for n, v in applied.items()), current


def advise(footprint: Footprint, capacity: float) -> str:
    """Return what the run needs, and the flags that would lower it."""
    where = "each GPU" if footprint.gpu else "this host"
    lines = [
        f"By a rough estimate the run needs {size(footprint.total)} on {where} ({size(footprint.states)} of model "
        f"states and {size(footprint.activations)} of activations), where it may use {size(capacity)}."
    ]
    if footprint.total < capacity / 2:
        lines.append("That should fit, so check what else is using the memory.")
    # The run has just failed, so whatever the estimate says, it takes clearly less than now to fit.
    budget = 0.7 * min(capacity, footprint.total)
    remedies = list(footprint.remedies(budget))
    enough = next((index for index, (_, smaller) in enumerate(remedies) if smaller.total < budget), None)
    if remedies:
        lines.append("These flags train to the same result in less:")
    for index, (flags, smaller) in enumerate(remedies[: None if enough is None else enough + 3]):
        lines.append(f"  {size(smaller.total):>8}  {flags}{'   <- try this' if index == enough else ''}")
    if enough is None:
        more = "more GPUs" if footprint.gpu else "more hosts"
        lines.append(f"To go lower, use a shorter --sequence, {more} or a smaller model.")
    return "\n".join(lines)


def advise_on(job: Job, host: bool) -> str:
    """Return advice for a job that ran out of the `host`'s memory, or else of a GPU's."""
    if host and job.gpu:
        return (
            f"It was the host's {size(host_memory())} that ran out, not a GPU's memory. Offload to disk in place of "
            "cpu (--offload-optimizer disk, and the same for parameters and activations), or use more hosts."
        )
    config = job.options.config()
    share = math.ceil(job.batch_size / job.data_ranks)
    footprint = Footprint(
        shape=dataclasses.replace(job.shape, parameters=job.shape.parameters * job.data_ranks // job.ranks),
        gpu=job.gpu,
        ranks=job.data_ranks,
        local_ranks=int(os.environ.get("LOCAL_WORLD_SIZE", job.ranks)),
        value_bytes=2 if config.precision in ("bf16", "fp16") else 4,
        micro_batch=min(job.micro_batch, share),
        sequence=job.sequence,
        stage=config.stage,
        recompute=config.recompute,
        offload_optimizer=config.offload_optimizer,
        offload_parameters=config.offload_parameters,
        offload_activations=config.offload_activations,
    )
    if job.gpu:
        return advise(footprint, torch.cuda.get_device_properties(0).total_memory)
    per_process = resource.getrlimit(resource.RLIMIT_AS)[0]
    limited = math.inf if per_process == resource.RLIM_INFINITY else per_process * footprint.local_ranks
    return advise(footprint, min(host_memory(), limited))
