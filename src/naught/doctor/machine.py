"""The checks of what a host has: versions, devices and memory."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

import naught
from naught import hardware
from naught.console.progress import counted
from naught.doctor.context import Context
from naught.doctor.findings import Finding
from naught.sizes import in_bytes

_OLDEST_TORCH = (2, 11)
_PACKAGES = ("safetensors", "numpy", "transformers", "accelerate", "peft", "lightning")
_FILES_PER_PEER = 16  # Each process group has a socket to each other rank.


def versions(context: Context) -> Iterator[Finding]:
    found = {"naught": naught.__version__, "Python": platform.python_version(), "torch": str(torch.__version__)}
    if context.device.type == "cuda":
        found |= {"ROCm": torch.version.hip} if torch.version.hip else {"CUDA": str(torch.version.cuda)}
        if dist.is_nccl_available():
            found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    by_rank = context.groups.control.all_gather_object(found)
    yield Finding("ok", ", ".join(f"{name} {version}" for name, version in found.items()))
    if tuple(map(int, re.findall(r"\d+", found["torch"])[:2])) < _OLDEST_TORCH:
        yield Finding("FAILED", "naught needs torch {}.{} or later. Upgrade it.".format(*_OLDEST_TORCH))
    for name in dict.fromkeys(name for each in by_rank for name in each):
        if len({each.get(name) for each in by_rank}) > 1:
            text = f"The ranks differ in their version of {name}. Install the same on every host."
            yield Finding("FAILED" if name in ("naught", "torch", "NCCL") else "warning", text)


def devices(context: Context) -> Iterator[Finding]:
    ranks, cores = len(context.local_ranks), hardware.cores()
    used = context.groups.control.all_gather_object(str(context.device))
    yield Finding("ok", f"{counted(ranks, 'rank')} on {counted(cores, 'core')} of {_processor()}")
    if len({torch.device(each).type for each in used}) > 1:
        yield Finding("FAILED", "Some ranks compute on a GPU and others on a CPU. Check each host's driver.")
    if context.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(context.device)
        yield Finding("ok", f"{gpu.name} with {in_bytes(gpu.total_memory)}")
        if [used[rank] for rank in context.local_ranks].count(str(context.device)) > 1:
            yield Finding("warning", "Ranks share a GPU, so they cannot use NCCL. Start one rank for each GPU.")
    elif not torch.cuda.is_available() and any(Path("/dev").glob("nvidia[0-9]*")):
        cause = "Check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "Install a CUDA build of torch"
        yield Finding("warning", f"The host has an NVIDIA GPU that torch cannot use. {cause}.")
    if ranks > cores:
        yield Finding("warning", "There are more ranks than cores, so they will wait for each other. Start fewer.")


def _processor() -> str:
    with contextlib.suppress(OSError):
        if name := re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return name[1]
    return platform.machine()


def bf16(context: Context) -> Iterator[Finding]:
    if hardware.has_native_bf16(context.device):
        yield Finding("ok", "native")
    else:
        other = "fp16 or fp32" if context.device.type == "cuda" else "fp32"
        yield Finding("ok", f"not native, and so many times slower: train in {other}")


def memory(context: Context) -> Iterator[Finding]:
    installed, usable = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), hardware.host_memory()
    limit = f", of which the control group allows {in_bytes(usable)}" if usable < installed else ""
    free = context.once_per_host(hardware.available_memory)
    yield Finding("ok", f"{in_bytes(installed)} of RAM{limit}; {in_bytes(free)} free")
    if context.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(context.device)
        if free < 0.8 * total:
            yield Finding(
                "warning", f"Only {in_bytes(free)} of the GPU's {in_bytes(total)} is free. Another program uses it."
            )
        if len(set(context.hosts)) > 1 and (locked := _limit(resource.RLIMIT_MEMLOCK)) is not None:
            yield Finding("warning", f"`ulimit -l` is {in_bytes(locked)}, and NCCL over InfiniBand needs it unlimited.")
    for flag, kind, what in ("-v", resource.RLIMIT_AS, "address space"), ("-d", resource.RLIMIT_DATA, "data"):
        if (most := _limit(kind)) is not None:
            yield Finding("warning", f"`ulimit {flag}` allows each rank {in_bytes(most)} of {what}.")
    if (most := _limit(resource.RLIMIT_FSIZE)) is not None:
        yield Finding(
            "warning", f"`ulimit -f` limits shared memory, offload files and checkpoints to {in_bytes(most)}."
        )
    if (most := _limit(resource.RLIMIT_NOFILE)) is not None and most < (needed := _FILES_PER_PEER * len(context.hosts)):
        yield Finding("warning", f"`ulimit -n` is {most}, and a job of this size may open {needed} files. Raise it.")


def _limit(kind: int) -> int | None:
    limit = resource.getrlimit(kind)[0]
    return None if limit == resource.RLIM_INFINITY else limit
