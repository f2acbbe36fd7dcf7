"""Says which flags would make a run fit in memory."""

from __future__ import annotations

import math
import os
import resource
import shlex
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from naught import hardware
from naught.sizes import in_bytes

if TYPE_CHECKING:
    from naught.planning.search import Space
    from naught.train.job import Job

_AUTO = "--auto chooses --stage, --micro-batch, --recompute and --offload-optimizer for you, where they are left out."


def _remedies(space: Space, budget: float) -> Iterator[tuple[str, int]]:
    """Yield flags that leave the result as it is and save memory, cheapest first, each added to those before."""
    from naught.planning.memory import fixed_runtime, peak_memory
    from naught.planning.result import as_flags

    def peak(changes: dict[str, Any]) -> int:
        fields = {**space.fixed, **changes}
        rows = fields.pop("micro_batch", None)
        return peak_memory(space.setting(fields, rows)).peak

    now, tier = space.setting(space.fixed), "cpu" if space.machine.gpu else "disk"
    rows = now.micro_batch
    while rows > 1 and peak({"stage": 3, "micro_batch": rows}) >= budget:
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
    present = {**vars(now.config), "micro_batch": now.micro_batch}
    applied: dict[str, Any] = {}
    current, floor = peak({}), fixed_runtime(space.machine.gpu)
    for step in steps:
        changes = applied | {name: value for name, value in step.items() if present[name] != value}
        if (smaller := peak(changes)) - floor < 0.93 * (current - floor):
            applied, current = changes, smaller
            yield shlex.join(as_flags(applied)), current


def advise(space: Space, capacity: float) -> str:
    """Return what the run with the fixed fields of `space` needs, and the flags that would lower it.

    `capacity` is that of a GPU, or of the host that CPU ranks share.
    """
    from naught.planning.memory import peak_memory

    machine, memory = space.machine, peak_memory(space.setting(space.fixed))
    where, ranks = ("each GPU", 1) if machine.gpu else ("this host", machine.local)
    most, states, kept = (in_bytes(n * ranks) for n in (memory.peak, memory.model_states, memory.most_activations))
    lines = [
        f"By its plan the run needs {most} on {where} ({states} of model states and {kept} of activations), "
        f"where it may use {in_bytes(capacity)}."
    ]
    if memory.peak * ranks < capacity / 2:
        lines.append("That should fit, so check what else is using the memory.")
    # The run has just failed, so whatever the plan says, it takes clearly less than now to fit.
    budget = 0.8 * min(capacity / ranks, memory.peak)
    remedies = list(_remedies(space, budget))
    enough = next((index for index, (_, peak) in enumerate(remedies) if peak < budget), None)
    if remedies:
        lines.append("These flags train to the same result in less:")
    for index, (flags, peak) in enumerate(remedies[: None if enough is None else enough + 3]):
        lines.append(f"  {in_bytes(peak * ranks):>8}  {flags}{'   <- try this' if index == enough else ''}")
    if enough is None:
        more = "more GPUs" if machine.gpu else "more hosts"
        lines.append(f"To go lower, use a shorter --sequence, {more} or a smaller model.")
    return "\n".join([*lines, _AUTO])


def advise_on(job: Job, host: bool) -> str:
    """Return advice for a job that ran out of the `host`'s memory, or else of a GPU's."""
    memory = hardware.host_memory()
    if host and job.gpu:
        return (
            f"It was the host's {in_bytes(memory)} that ran out, not a GPU's memory. Offload to disk in place of "
            "cpu (--offload-optimizer disk, and the same for parameters and activations), or use more hosts."
        )
    if (per_process := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        memory = min(memory, per_process * int(os.environ.get("LOCAL_WORLD_SIZE", job.ranks)))
    try:
        from naught.train.auto import space_of
        from naught.train.models.selection import open_model

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They were shown when the job was prepared.
            space = space_of(job, open_model(job.options), memory, job.micro_batch)
        return advise(space, (space.machine.memory or 0) if job.gpu else memory)
    except Exception:
        # A plan takes memory too, and not every model can be traced. Neither may hide the failure itself.
        return f"Try a smaller --micro-batch, then --stage 3, --recompute and --offload-optimizer. {_AUTO}"
