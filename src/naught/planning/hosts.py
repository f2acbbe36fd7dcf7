"""Builds a `Machine` from the hardware options. Those that are not given are detected here, or assumed."""

from __future__ import annotations

import shutil
from typing import Any

import torch

from naught import hardware
from naught.errors import ConfigError
from naught.planning.machines import ASSUMED, KNOWN, Machine, cpu_speeds, known_as
from naught.sizes import byte_count, byte_rate

MOST_DEVICES = 2**20
_HOST_MEMORY = 2  # times that of its GPUs, for a host that is not this one
_CPU_NETWORK = 1.25e9


def whole_number(value: Any, what: str, most: int) -> int | None:
    if value is not None and (type(value) is not int or not 1 <= value <= most):
        raise ConfigError(f"{what} must be a whole number from 1 to {most:,}, not {value!r}.")
    return value


def device_kind(device: Any, devices: int | None, memory: Any) -> str:
    """Return "cpu" or "cuda" for this machine's own, else a key of KNOWN, or "" for GPUs that are not named."""
    if device is None:
        if memory is None and (devices or 1) <= torch.cuda.device_count():
            return "cuda"
        return "cpu" if memory is None and devices is None else ""
    name = str(device).lower()
    if name == "cpu" or name.startswith("cuda") or (name.isdigit() and int(name) < torch.cuda.device_count()):
        return hardware.compute_device(int(name) if name.isdigit() else name, ()).type
    if (key := known_as(name)) is None:
        raise ConfigError(
            f"There is no device {device!r} in the list: cpu, cuda, {', '.join(KNOWN)}. "
            "Name the nearest, and give its memory."
        )
    return key


def usual_precision(kind: str) -> str:
    """That of `naught train` on this machine, and 16 bits on any other."""
    if kind in ("cpu", "cuda"):
        return "bf16" if hardware.has_native_bf16(kind) else "fp32"
    return "bf16" if KNOWN[kind or ASSUMED].bf16 else "fp16"


def machine_of(
    kind: str,
    half: bool,
    devices: int | None = None,
    per_host: int | None = None,
    memory: Any = None,
    host_memory: Any = None,
    disk: Any = None,
    network: Any = None,
    attention: str = "sdpa",
) -> Machine:
    """`network` is the speed of a whole host's link, and `attention` is transformers' name of a kernel."""
    devices, per_host = whole_number(devices, "devices", MOST_DEVICES), whole_number(per_host, "per_host", MOST_DEVICES)
    memory = memory if memory is None else byte_count(memory, "memory")
    host_memory = host_memory if host_memory is None else byte_count(host_memory, "host_memory")
    disk = disk if disk is None else 0 if disk in (0, "0") else byte_count(disk, "disk")
    if kind in ("cpu", "cuda"):
        host_memory = host_memory or hardware.available_memory()
        disk = shutil.disk_usage(".").free if disk is None else disk
    peak = None
    if kind == "cpu":
        devices = devices or 1
        per_host = per_host or devices
        local = min(devices, per_host)
        name, speeds, share = "CPU rank", cpu_speeds(hardware.cores() / local), _CPU_NETWORK / local
        memory = memory or host_memory // local
    else:
        name, sheet = kind.upper() or "GPU", KNOWN.get(kind, KNOWN[ASSUMED])
        if kind == "cuda":
            found = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
            name, sheet = found[0].name, KNOWN[known_as(found[0].name) or ASSUMED]
            memory, per_host = memory or min(each.total_memory for each in found), per_host or len(found)
            devices = devices or len(found)
        devices = devices or 1
        # The largest host, up to the usual size, that divides the number of devices.
        per_host = per_host or next(n for n in range(sheet.per_host, 0, -1) if devices % n == 0 or n > devices)
        memory = memory or (sheet.memory * 10**9 if kind else None)
        host_memory = host_memory or (memory and _HOST_MEMORY * memory * min(devices, per_host))
        speeds, share = sheet.speeds(half, attention), sheet.network * 1e9
        peak = sheet.peak(half) if known_as(name) else None
    return Machine(
        name=name,
        gpu=kind != "cpu",
        devices=devices,
        per_host=per_host,
        memory=memory,
        host_memory=host_memory,
        disk=disk or 0,
        network=share if network is None else byte_rate(network, "network") / per_host,
        speeds=speeds,
        peak=peak,
    )
