"""DeepSpeed's logger, its report on memory and its throughput timer."""

from __future__ import annotations

import logging
import os
import resource
import sys
import time
from collections.abc import Container

import torch

from naught.sizes import in_bytes

logger = logging.getLogger("DeepSpeed")
logger.addHandler(logging.StreamHandler(sys.stdout))
logger.propagate = False


def log_dist(message: str, ranks: Container[int] | None = None, level: int = logging.INFO) -> None:
    """Log on the given ranks, where -1 stands for all."""
    rank = int(os.environ.get("RANK", 0))
    if ranks is None or rank in ranks or -1 in ranks:
        logger.log(level, f"[Rank {rank}] {message}")


def see_memory_usage(message: str, force: bool = False) -> None:
    if force and os.environ.get("RANK", "0") == "0":
        peaks = f"{in_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)} of CPU memory"
        if torch.cuda.is_initialized():
            peaks += f", {in_bytes(torch.cuda.max_memory_allocated())} of GPU memory"
        print(f"{message}: at most {peaks}")


class ThroughputTimer:
    """Samples a second, between the ends of the first step and of the latest."""

    def __init__(self) -> None:
        self.epoch_count = self.global_step_count = 0
        self.total_elapsed_time = 0.0
        self._samples, self._began = 0, 0.0

    def count_step(self, samples: int) -> None:
        self._began = self._began if self.global_step_count else time.monotonic()
        self._samples += samples if self.global_step_count else 0
        self.global_step_count += 1
        self.total_elapsed_time = time.monotonic() - self._began

    def update_epoch_count(self) -> None:
        self.epoch_count += 1

    def avg_samples_per_sec(self) -> float:
        return self._samples / self.total_elapsed_time if self._samples else float("-inf")
