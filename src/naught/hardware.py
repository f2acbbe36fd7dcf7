"""What this machine has: devices, cores and instructions."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import torch

from naught.errors import ConfigError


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


def share_of_cores() -> int:
    """The cores that fall to each rank of this host."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def compute_device(asked: torch.device | str | int | None, present: Iterable[torch.device]) -> torch.device:
    """The device asked for, else the GPU that the model is on, else this rank's GPU, else the CPU."""
    if asked is None:
        gpus = {device for device in present if device.type == "cuda"}
        if len(gpus) > 1:
            raise ConfigError(
                f"The model lies on several GPUs ({', '.join(sorted(map(str, gpus)))}), but a rank computes on one. "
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
