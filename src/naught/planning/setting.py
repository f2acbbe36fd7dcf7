"""One configuration of one model on one machine: the input of the memory model and of the time model."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from naught.config import MESH_FIELDS, Config
from naught.errors import ConfigError
from naught.pipeline.schedule import Do, Schedule, make_schedule, rounds_of
from naught.planning.machines import Machine
from naught.planning.segment import Segment, runs_in_tiles
from naught.planning.workload import Arrangement, FlatShape, Workload
from naught.zero.policy import Policy

_ROUNDS = 3  # after which a pipeline schedule is periodic


@dataclass(frozen=True)
class Usage:
    """What a schedule does on one rank. Columns are the rank's chunks."""

    in_flight: np.ndarray  # micro-batches that await backward, with a row for each candidate for the peak
    gathers: np.ndarray
    reductions: np.ndarray
    gathered: int  # the most chunks at once


@lru_cache(256)
def _usage(*arguments: Any) -> list[Usage]:
    schedule, found = make_schedule(*arguments), []
    for rank, actions in enumerate(schedule.actions):
        in_flight, moments, gathered, most = [0] * schedule.chunks, set(), 0, 0
        for do, chunk, _ in actions:
            if do is Do.BACKWARD:
                moments.add(tuple(in_flight))
            in_flight[chunk // schedule.ranks] += (do is Do.FORWARD) - (do is Do.BACKWARD)
            gathered += (do is Do.GATHER) - (do is Do.RELEASE)
            most = max(most, gathered)
        counts, own = (
            Counter(action[:2] for action in actions),
            range(rank, schedule.ranks * schedule.chunks, schedule.ranks),
        )
        gathers, reductions = (np.array([counts[do, chunk] for chunk in own]) for do in (Do.GATHER, Do.REDUCE))
        found.append(Usage(np.array(list(moments)), gathers, reductions, most))
    return found


@dataclass(frozen=True)
class Setting:
    """`batch_size` is the global batch, and `most_rows` the largest micro-batch."""

    workload: Workload
    machine: Machine
    config: Config
    batch_size: int
    most_rows: int

    def __post_init__(self) -> None:
        if self.machine.devices % (least := self.config.least_ranks):
            given = [f"{name}={value}" for name in MESH_FIELDS if (value := getattr(self.config, name)) > 1]
            raise ConfigError(
                f"The mesh of {', '.join(given)} takes {least} ranks, which does not divide {self.machine.devices} "
                "devices. Change the mesh, or the devices."
            )

    @property
    def data_ranks(self) -> int:
        return self.machine.devices // self.config.ranks_per_batch

    @property
    def share(self) -> int:
        """The rows of a step on one data rank."""
        return -(-self.batch_size // self.data_ranks)

    @property
    def micro_batch(self) -> int:
        return min(self.most_rows, self.share)

    @property
    def passes(self) -> int:
        """The micro-batches of a step."""
        return -(-self.share // self.micro_batch)

    @property
    def in_rounds(self) -> bool:
        """Whether micro-batches run in rounds without a pipeline."""
        return self.config.pipeline_parallel == 1 and (self.config.round_size or 1) > 1

    @property
    def rounds(self) -> int:
        """How often a step without a pipeline goes through the units."""
        return len(rounds_of(self.passes, 1, self.config.round_size)) if self.in_rounds else self.passes

    @property
    def largest_round(self) -> int:
        return -(-self.passes // self.rounds)

    @cached_property
    def policy(self) -> Policy:
        config, ranks = self.config, self.data_ranks * self.config.sequence_parallel // self.config.replicas
        per_host = math.gcd(ranks, self.machine.per_host // config.tensor_parallel or 1) if self.spans_hosts else ranks
        shared = config.transport != "collective" and (ranks == 1 or (per_host > 1 and not self.machine.gpu))
        return Policy(config, ranks, self.workload.device, shared, ranks // per_host)

    @cached_property
    def _expert_policy(self) -> Policy:
        return self.policy.of_experts()

    def policy_of(self, weights: FlatShape | Arrangement) -> Policy:
        return self._expert_policy if weights.expert else self.policy

    def owned(self, flat: FlatShape) -> float:
        """The elements of a flat buffer that one rank updates."""
        return sum(flat.sizes) / (self.policy_of(flat).ranks if self.config.stage else 1)

    @property
    def spans_hosts(self) -> bool:
        """Whether a shard group lies on several hosts."""
        return self.machine.devices // (self.config.pipeline_parallel * self.config.replicas) > self.machine.per_host

    @cached_property
    def arrangement(self) -> Arrangement:
        return self.workload.arranged(self.config)

    @property
    def costs(self) -> Segment:
        return self.workload.costs(self.micro_batch, self.config)

    @property
    def tiled(self) -> bool:
        return runs_in_tiles(self.micro_batch * self.workload.sequence, self.config)

    @property
    def recomputed(self) -> np.ndarray:
        return self.workload.recomputed(self.config.recompute)

    @property
    def checkpoints(self) -> np.ndarray:
        """The bytes that recomputation keeps of each segment."""
        parts = self.config.tensor_parallel if self.config.partition_activations else 1
        return self.costs.inputs * self.recomputed / parts

    @property
    def period(self) -> int:
        return max(self.config.round_size or 1, self.config.pipeline_parallel)

    @property
    def shortened(self) -> int:
        """A smaller number of micro-batches with the same warm-up, steady state and cool-down of the pipeline."""
        cut = self.arrangement.cut
        if cut is None or cut.schedule == "breadth-first":
            return self.passes
        # Passes that are left over widen one round each, and enough rounds must remain that are not widened.
        left = self.passes % self.period
        return min(self.passes, (_ROUNDS + min(left, _ROUNDS)) * self.period + left)

    def _schedule_arguments(self, passes: int) -> tuple[str, int, int, int, int, int | None]:
        cut = self.arrangement.cut
        assert cut is not None
        return cut.schedule, cut.ranks, cut.chunks, passes, self.config.stage, self.config.round_size

    def schedule(self, passes: int) -> Schedule:
        return make_schedule(*self._schedule_arguments(passes))

    def usage(self, passes: int) -> list[Usage]:
        return _usage(*self._schedule_arguments(passes))

    @property
    def by_rounds(self) -> bool:
        """Whether a schedule gathers and reduces whole chunks, and not the engine's hooks a unit at a time."""
        return self.arrangement.cut is not None and not self.schedule(self.shortened).naive

    def tier(self, asked: str | None) -> str:
        return "device" if asked is None or (asked == "cpu" and not self.machine.gpu) else asked
