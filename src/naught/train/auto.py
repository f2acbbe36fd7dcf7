"""A job as the planner sees it, and `--auto`, which takes the plan's best configuration."""

from __future__ import annotations

import dataclasses
import os
import shlex
import shutil
from pathlib import Path
from typing import Any

from naught import hardware
from naught.console.progress import Progress
from naught.errors import ConfigError
from naught.planning.entry import trace_config
from naught.planning.hosts import machine_of
from naught.planning.language import language_workload
from naught.planning.memory import fixed_runtime
from naught.planning.result import as_flags, changed_fields, remedies
from naught.planning.search import Space
from naught.planning.tracing import attention_of
from naught.sizes import in_bytes
from naught.train.job import Job
from naught.train.models.language import LanguageModel
from naught.train.updates import optimizers_of


def space_of(job: Job, language: LanguageModel, memory: int, micro_batch: int | None) -> Space:
    """The configurations that the job's flags leave open, on hosts like this one with `memory` bytes of RAM."""
    options, config, module = job.options, job.options.config(), language.module
    fixed = {name: getattr(config, name) for name in options.sharding if name != "device"}
    folder = Path(config.offload_folder or job.output).absolute()
    disk = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
    per_host = int(os.environ.get("LOCAL_WORLD_SIZE", job.ranks))
    per_host = per_host if job.ranks % per_host == 0 else 1
    half = config.precision != "fp32"
    kind, attention = "cuda" if job.gpu else "cpu", attention_of(module)
    machine = machine_of(kind, half, job.ranks, per_host, None, memory, attention=attention).replace(disk=disk)
    optimizer = optimizers_of(job, module)
    if options.model:
        details: dict[str, Any] = {"chunked": getattr(language, "head", None) is not None}
    else:
        details = {"hidden": lambda model, tokens: model(tokens, logits=False)}
    workload = language_workload(module, job.sequence, optimizer, config, job.gpu, **details)
    if options.compile:
        workload.assume_compiled()
    return Space(workload, machine, fixed, job.batch_size, micro_batch)


def planned(job: Job, language: LanguageModel, progress: Progress) -> Job:
    """Return the job with the fastest configuration that fits. The flags that were given stay."""
    # The process that prepares the job lives on beside the ranks.
    memory = min(hardware.available_memory(), max(hardware.host_memory() - fixed_runtime(False), 10**6))
    with progress.task("Planning"):
        space = space_of(job, language, memory, job.options.micro_batch)
        trace_config(space.fixed)
        if not (fastest := space.fastest(1)):
            raise ConfigError(
                f"--auto finds no configuration that fits {job.ranks} x {in_bytes(space.machine.memory or 0)}. "
                + " ".join(remedies(space))
            )
    [best] = fastest
    config, options = best.config, job.options
    chosen = {n: v for n, v in changed_fields(config).items() if n not in options.sharding and n != "offload_folder"}
    progress.say(
        f"Plan    {shlex.join(as_flags({**chosen, 'micro_batch': best.micro_batch}))}, for a predicted peak of "
        f"{in_bytes(best.memory.peak)} on each rank"
    )
    options = dataclasses.replace(options, micro_batch=best.micro_batch, sharding={**options.sharding, **chosen})
    data_ranks = job.ranks // config.ranks_per_batch
    return dataclasses.replace(job, options=options, data_ranks=data_ranks)
