"""The devices that a plan is for, and how fast they are. Imports no torch."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from typing import NamedTuple

from naught.errors import ConfigError

_BANDWIDTH = 0.75  # the fraction of a data sheet's figure that is assumed to be reached


class Efficiency(NamedTuple):
    """The fractions of a data sheet's TFLOPS that large matrix products and attention reach."""

    matmul: float
    attention: float  # any fused kernel, also with a mask
    flash_attention_2: float
    flash_attention_3: float


# The first two are fitted to other systems' runs on A100s and H100s, by benchmarks/plan_published.py. The others are
# about what FlashAttention's authors report. Older GPUs are taken to be like an A100, and newer ones like an H100.
AMPERE, HOPPER = Efficiency(0.72, 0.32, 0.55, 0.55), Efficiency(0.61, 0.18, 0.33, 0.55)
GEFORCE = Efficiency(0.95, 0.32, 0.85, 0.85)  # assumed: its rate with fp32 sums is halved, and easy to reach
ATTENTIONS = ("sdpa", "eager", "flash_attention_2", "flash_attention_3")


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
    fp32: float | None = None  # the rate of those products that are not in 16 bits, if it is not `matmul`
    operand: float = 0  # seconds for each byte that a matrix product reads or writes, which slows the small ones


class DataSheet(NamedTuple):
    """A vendor's figures: GB, dense TFLOPS in 16 bits and in fp32, GB/s of memory and to other GPUs, a typical host."""

    memory: int
    tflops: float
    fp32: float  # without TF32, as in torch by default
    bandwidth: float
    link: float
    per_host: int = 8
    network: float = 25  # GB/s out of a host, for each of its devices
    bf16: bool = True
    efficiency: Efficiency = AMPERE

    def peak(self, half: bool) -> float:
        return (self.tflops if half else self.fp32) * 1e12

    def speeds(self, half: bool, attention: str = "sdpa") -> Speeds:
        flops, memory = self.peak(half), self.bandwidth * 1e9 * _BANDWIDTH
        link, reached = self.link * 1e9 * _BANDWIDTH, self.efficiency
        kernel = getattr(reached, attention) if attention in ATTENTIONS[2:] else reached.attention
        return Speeds(
            fp32=self.peak(False) * reached.matmul if half else None,
            **{"matmul": flops * reached.matmul, "attention": flops * kernel},
            **{"memory": memory, "accumulate": memory / 2.5, "update": memory / 3, "operand": 1 / memory},
            **{"gather": link, "reduce": link, "shared_reduce": link},
            **{"operator": 5e-6, "unit": 1e-4, "latency": 5e-5, "sum": 5e-5, "handover": 1e-3},
        )


KNOWN = {  # A name without "pcie" is the SXM module, where there is one.
    "v100": DataSheet(32, 125, 15.7, 900, 150, per_host=16, network=6.25, bf16=False),  # the paper's DGX-2
    "v100-16gb": DataSheet(16, 125, 15.7, 900, 150, network=6.25, bf16=False),
    "v100-pcie": DataSheet(32, 112, 14, 900, 12, per_host=4, network=3, bf16=False),
    "v100-pcie-16gb": DataSheet(16, 112, 14, 900, 12, per_host=4, network=3, bf16=False),
    "t4": DataSheet(16, 65, 8.1, 320, 12, per_host=4, network=1.5, bf16=False),
    "a10": DataSheet(24, 125, 31.2, 600, 25, per_host=4, network=3),
    "l4": DataSheet(24, 121, 30.3, 300, 25, network=1.5),
    "l40s": DataSheet(48, 362, 91.6, 864, 25, network=6.25),
    "a100": DataSheet(80, 312, 19.5, 2039, 300),
    "a100-40gb": DataSheet(40, 312, 19.5, 1555, 300),
    "a100-pcie": DataSheet(80, 312, 19.5, 1935, 25, network=6.25),
    "a100-pcie-40gb": DataSheet(40, 312, 19.5, 1555, 25, network=6.25),
    "h100": DataSheet(80, 989, 67, 3350, 450, network=50, efficiency=HOPPER),
    "h100-pcie": DataSheet(80, 756, 51, 2000, 50, network=12.5, efficiency=HOPPER),
    "h200": DataSheet(141, 989, 67, 4800, 450, network=50, efficiency=HOPPER),
    "b200": DataSheet(180, 2250, 75, 7700, 900, network=50, efficiency=HOPPER),
    "mi300x": DataSheet(192, 1307, 163, 5300, 448, network=50, efficiency=HOPPER),
    "rtx3090": DataSheet(24, 71, 35.6, 936, 12, per_host=4, network=0.3, efficiency=GEFORCE),
    "rtx4090": DataSheet(24, 165, 82.6, 1008, 12, per_host=4, network=0.3, efficiency=GEFORCE),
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
    """The entry for a name such as "H100", "A100 40GB", "4090" or "NVIDIA GeForce RTX 4090"."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"rtx[ _-]*", "rtx", re.sub(r"(?<=\d) ?gi?b?\b", "gb", name.lower())))
    matches = [key for key in KNOWN if set(key.split("-")) <= {*words, *(f"rtx{word}" for word in words)}]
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
    peak: float | None = None  # operations a second on the data sheet, if the device is known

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
