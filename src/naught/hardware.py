"""What this machine has: devices, cores, memory and instructions."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from naught.errors import ConfigError, UsageError
from naught.sizes import in_bytes


def has_native_bf16(device: torch.device | str) -> bool:
    """Whether `device` multiplies bf16 matrices in hardware. Without that they are many times slower than fp32."""
    device = torch.device(device)
    if device.type == "cuda":
        return torch.version.hip is not None or torch.cuda.get_device_capability(device) >= (8, 0)
    try:
        flags = Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return False
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(flags)


def gpu_uuid(device: torch.device | int) -> str:
    """What identifies a GPU across processes and hosts. Asking opens no CUDA context."""
    return str(torch.cuda.get_device_properties(device).uuid)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_of_cores() -> int:
    """This host's cores, divided by its ranks."""
    return max(1, cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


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


def available_memory() -> int:
    """Return the bytes of RAM that a new job may take: `host_memory`, less what other programs hold."""
    try:
        free = re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    except OSError:
        free = None
    return min(host_memory(), 1024 * int(free[1])) if free else host_memory()


def _room_on(device: torch.device) -> int:
    if device.type == "cpu":
        return available_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def fits(nbytes: int, device: torch.device) -> bool:
    """Whether `nbytes` more leave a tenth of the free memory."""
    return not nbytes or nbytes <= 0.9 * _room_on(device)


def check_fits(what: str, nbytes: int, device: torch.device, fix: str) -> None:
    if not fits(nbytes, device):
        raise UsageError(
            f"{what} needs {in_bytes(nbytes)} for whole tensors, which is too large for the "
            f"{in_bytes(_room_on(device))} that are free on {device}. {fix}"
        )


def place_for(nbytes: int, device: torch.device) -> torch.device:
    """Where to put a state dict: on the model's device, as in torch, unless it would take over an eighth of a GPU."""
    small = device.type == "cpu" or nbytes <= torch.cuda.get_device_properties(device).total_memory / 8
    return device if small else torch.device("cpu")


def compute_device(asked: torch.device | str | int | None, present: Iterable[torch.device]) -> torch.device:
    """The device asked for, else the GPU that the model is on, else this rank's GPU, else the CPU."""
    if asked is None:
        gpus = {device for device in present if device.type == "cuda"}
        if len(gpus) > 1:
            raise ConfigError(
                f"The model is on several GPUs ({', '.join(sorted(map(str, gpus)))}), but a rank computes on one. "
                "Build it on the CPU, or set device."
            )
        asked = gpus.pop() if gpus else "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cuda", asked) if isinstance(asked, int) else torch.device(asked)
    except (RuntimeError, TypeError):
        raise ConfigError(f'device={asked!r} is not a device. Use "cpu", "cuda" or "cuda:0".') from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ConfigError(f'device={asked!r} is not supported. Use "cpu" or "cuda".')
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ConfigError(f'device={asked!r}, but this machine has {count} GPUs that torch can use. Set device="cpu".')
    if device.index is None:
        launched = "LOCAL_RANK" in os.environ
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % count if launched else torch.cuda.current_device())
    return device
