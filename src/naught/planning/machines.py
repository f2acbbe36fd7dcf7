"""The devices that a plan is for, and how fast they are. Imports no torch."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from typing import NamedTuple

from naught.errors import ConfigError

# The fraction of a data sheet's figure that a transformer is assumed to reach.
_MATMUL, _ATTENTION, _BANDWIDTH = 0.6, 0.35, 0.75


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """The speeds of one device while all devices work. Rates are per second, and latencies are seconds."""

    matmul: float  # floating-point operations
    attention: float
    memory: float  # bytes that operators read and write
    accumulate: float  # bytes of gradients accumulated
    update: float  # bytes of masters, gradients and states that the optimizer reads
    gather: float  # bytes sent within a host
    reduce: float
    shared_reduce: float  # the same through shared memory
    operator: float  # the fixed cost of one operator
    unit: float  # the engine's overhead for one pass through one unit
    latency: float  # of one transfer
    sum: float  # the latency of a tensor-parallel all-reduce
    handover: float  # a pipeline's overhead for one pass through one chunk
    host: float = 20e9  # bytes between a GPU and its host
    host_update: float = 10e9
    disk: float = 1e9


class DataSheet(NamedTuple):
    """A vendor's figures: GB, dense 16-bit TFLOPS, GB/s of memory and to other GPUs, and a typical host."""

    memory: int
    tflops: float
    bandwidth: float
    link: float
    per_host: int = 8
    network: float = 25  # GB/s out of a host, for each of its devices
    bf16: bool = True

    def speeds(self, half: bool) -> Speeds:
        flops, memory = self.tflops * 1e12 / (1 if half else 8), self.bandwidth * 1e9 * _BANDWIDTH
        link = self.link * 1e9 * _BANDWIDTH
        return Speeds(
            **{"matmul": flops * _MATMUL, "attention": flops * _ATTENTION},
            **{"memory": memory, "accumulate": memory / 4, "update": memory / 3},
            **{"gather": link, "reduce": link, "shared_reduce": link},
            **{"operator": 5e-6, "unit": 1e-4, "latency": 5e-5, "sum": 5e-5, "handover": 1e-3},
        )


KNOWN = {
    "v100": DataSheet(32, 125, 900, 150, per_host=16, network=6.25, bf16=False),  # the paper's DGX-2
    "v100-16gb": DataSheet(16, 125, 900, 150, network=6.25, bf16=False),
    "t4": DataSheet(16, 65, 320, 12, per_host=4, network=1.5, bf16=False),
    "a10": DataSheet(24, 125, 600, 25, per_host=4, network=3),
    "l4": DataSheet(24, 121, 300, 25, network=1.5),
    "l40s": DataSheet(48, 362, 864, 25, network=6.25),
    "a100": DataSheet(80, 312, 2039, 300),
    "a100-40gb": DataSheet(40, 312, 1555, 300),
    "h100": DataSheet(80, 989, 3350, 450, network=50),
    "h200": DataSheet(141, 989, 4800, 450, network=50),
    "b200": DataSheet(180, 2250, 7700, 900, network=50),
    "mi300x": DataSheet(192, 1307, 5300, 448, network=50),
    "rtx3090": DataSheet(24, 71, 936, 12, per_host=4, network=0.3),
    "rtx4090": DataSheet(24, 165, 1008, 12, per_host=4, network=0.3),
}
ASSUMED = "a100"  # for devices that are not named


def cpu_speeds(cores: float) -> Speeds:
    """Round figures for a rank with this many cores of a server, to serve until a calibration."""
    return Speeds(
        **{"matmul": 60e9 * cores, "attention": 30e9 * cores},
        **{"memory": 10e9 * cores**0.5, "accumulate": 5e9 * cores**0.5, "update": 10e9 * cores**0.5},
        **{"gather": 1e9, "reduce": 1e9, "shared_reduce": 3e9},
        **{"operator": 1e-5, "unit": 3e-4, "latency": 3e-4, "sum": 3e-4, "handover": 3e-3},
    )


def known_as(name: str) -> str | None:
    """The entry for a name such as "H100", "A100 40GB" or "NVIDIA GeForce RTX 4090"."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"rtx[ _-]*", "rtx", re.sub(r"(?<=\d) ?gi?b?\b", "gb", name.lower())))
    matches = [key for key in KNOWN if set(key.split("-")) <= set(words)]
    return max(matches, key=len, default=None)


@dataclass(frozen=True, kw_only=True)
class Machine:
    """`memory` is each device's, and `host_memory` and `disk` each host's. None is a size that is not known."""

    name: str
    gpu: bool
    devices: int
    per_host: int
    memory: int | None
    host_memory: int | None
    disk: int | None
    network: float  # bytes a second out of a host, for each of its devices
    speeds: Speeds
    calibrated: bool = False

    def __post_init__(self) -> None:
        if self.devices > self.per_host and self.devices % self.per_host:
            raise ConfigError(
                f"{self.devices} devices do not fill hosts of {self.per_host}. Say how many each host has."
            )

    @property
    def local(self) -> int:
        return min(self.devices, self.per_host)

    def replace(self, **changes: object) -> Machine:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def ring_speed(self, span: int) -> float:
        """The speed of a ring or a link over `span` consecutive ranks, which is that of its slowest hop."""
        return self.speeds.gather if span <= self.per_host else min(self.speeds.gather, self.network)
