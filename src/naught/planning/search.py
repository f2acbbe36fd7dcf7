"""Finds the fastest configurations that fit. Lower bounds on the step time prune the search."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from naught.config import SEQUENCE_TILE, Config, configured
from naught.errors import ConfigError
from naught.planning.machines import Machine
from naught.planning.memory import Memory, least_peak, memory_by_rank, needed, peak_memory
from naught.planning.setting import Setting
from naught.planning.timing import Step
from naught.planning.workload import Workload

OFFLOADS = ("offload_optimizer", "offload_parameters", "offload_activations")
UNSEARCHED = (
    *("precision", "keep_fp32", "grad_precision", "state_precision", "loss_scale"),
    *("units", "elementwise", "transport"),
)
FOLDER = "offload"  # a placeholder for the user's offload_folder
_MOST_ROWS = 256
_LONGEST_PIPELINE = 32
_LEAST_TOKENS = 4096  # of a sequence on each of its ranks. Fewer gain no memory that is worth the all-to-alls
_ROUNDS_MUST_SAVE = 0.05  # of a step, since they take memory and need naught.forward_backward


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """One configuration's predicted step. `fits` is None where the device's memory is not known."""

    config: Config
    micro_batch: int
    micro_batches: int
    memory: Memory
    fits: bool | None
    seconds: float
    bubble: float  # of those seconds
    sent: int


def _fits(memory: Memory, machine: Machine) -> bool:
    return (
        (machine.memory is None or needed(memory.peak) <= machine.memory)
        and (
            not machine.gpu or machine.host_memory is None or needed(memory.host) * machine.local <= machine.host_memory
        )
        and (machine.disk is None or memory.disk * machine.local <= machine.disk)
    )


def fits(setting: Setting) -> bool:
    limit = setting.machine.memory
    if limit is not None and needed(least_peak(setting)) > limit:
        return False
    return all(_fits(memory, setting.machine) for memory in memory_by_rank(setting))


def estimate(setting: Setting) -> Estimate:
    memory, timing = peak_memory(setting), Step(setting).timing()
    return Estimate(
        config=setting.config,
        micro_batch=setting.micro_batch,
        micro_batches=setting.passes,
        memory=memory,
        fits=None if setting.machine.memory is None else _fits(memory, setting.machine),
        seconds=timing.seconds,
        bubble=timing.bubble,
        sent=timing.sent,
    )


def _divisors(number: int, most: int) -> list[int]:
    return [each for each in range(1, min(number, most) + 1) if number % each == 0]


@dataclass(frozen=True)
class Space:
    """The configurations with the fields of `fixed`, and with `micro_batch` if that is given."""

    workload: Workload
    machine: Machine
    fixed: Mapping[str, Any]
    batch_size: int
    micro_batch: int | None

    def setting(self, fields: Mapping[str, Any], rows: int | None = None) -> Setting:
        """Raises the ConfigError that `shard` would."""
        if "disk" in map(fields.get, OFFLOADS):
            fields = {**fields, "offload_folder": fields.get("offload_folder") or FOLDER}
        rows = rows or self.micro_batch or 1
        setting = Setting(self.workload, self.machine, configured(None, fields), self.batch_size, rows)
        self.workload.arranged(setting.config)
        return setting

    def _valid(self, fields: Mapping[str, Any], rows: int | None = None) -> Setting | None:
        if any(fields[name] != value for name, value in self.fixed.items()):
            return None
        try:
            return self.setting(fields, rows)
        except ConfigError:
            return None

    def _choices(self, name: str, usual: Any) -> Any:
        return [self.fixed[name]] if name in self.fixed else usual

    def _families(self) -> Iterator[dict[str, Any]]:
        """A family is a mesh and a stage. A tensor group stays within a host, and a replica fills whole hosts."""
        devices, per_host = self.machine.devices, self.machine.per_host
        for tensor in self._choices("tensor_parallel", _divisors(self.machine.local, per_host)):
            for pipeline in self._choices("pipeline_parallel", _divisors(devices // tensor, _LONGEST_PIPELINE)):
                hosts, left = divmod(devices // pipeline, per_host)
                # Replicas of 1, 4, 16... hosts: finer steps would change little.
                counts = [hosts // 4**power for power in range(8) if not left and hosts % 4**power == 0]
                data = devices // (tensor * pipeline)
                for replicas in self._choices("replicas", sorted({1, *(n for n in counts if 1 < n < data)})):
                    stages = (3,) if data == replicas else (3, 2, 1, 0)[: 4 if replicas == 1 else 3]
                    mesh = {"tensor_parallel": tensor, "pipeline_parallel": pipeline, "replicas": replicas}
                    for inside, stage in itertools.product(
                        self._inside(data // replicas, tensor), self._choices("stage", stages)
                    ):
                        yield {**self.fixed, **mesh, **inside, "stage": stage}

    def _inside(self, ranks: int, tensor: int) -> Iterator[dict[str, int]]:
        """The sequence and expert groups within a shard group of `ranks`. A sequence's ranks get equally many heads."""
        most = self.workload.sequence // _LEAST_TOKENS * self.workload.splits_sequences
        even = math.gcd(ranks, max(1, self.workload.heads // tensor))
        sequences = self._choices("sequence_parallel", _divisors(even, max(1, most)))
        experts = self._choices("expert_parallel", _divisors(ranks, ranks if self.workload.experts else 1))
        return ({"sequence_parallel": s, "expert_parallel": e} for s, e in itertools.product(sequences, experts))

    def _offloads(self, family: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Increasing amounts of offload: to the CPU, and then to disk."""
        names = [name for name in OFFLOADS if name not in self.fixed and (name != OFFLOADS[1] or family["stage"] == 3)]
        levels: list[dict[str, Any]] = [{}]
        for tier in ["cpu"] * self.machine.gpu + ["disk"] * (self.machine.disk != 0):
            for name in names:
                levels.append({**levels[-1], name: tier})
        return levels

    def _recomputations(self, family: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        for recompute in self._choices("recompute", (False, 0.5, True)):
            yield {"recompute": recompute}
        least: dict[str, Any] = {"recompute": recompute}
        if family["tensor_parallel"] > 1 and "partition_activations" not in self.fixed:
            yield (least := least | {"partition_activations": True})
        long = self.workload.sequence > SEQUENCE_TILE and self.workload.logits and "sequence_tile" not in self.fixed
        if long and family["sequence_parallel"] == 1:  # which has tiles anyway
            yield least | {"sequence_tile": SEQUENCE_TILE}

    def _rows(self, share: int) -> list[int]:
        if self.micro_batch is not None:
            return [self.micro_batch]
        even = {-(-share // -(-share // 2**power)) for power in range(_MOST_ROWS.bit_length())}
        return sorted(even, reverse=True)

    def _variants(self, family: Mapping[str, Any], rows: int) -> Iterator[list[Setting]]:
        """For each amount of offload, the amounts of recomputation."""
        for offload in self._offloads(family):
            settings = (self._valid({**family, **offload, **each}, rows) for each in self._recomputations(family))
            if found := [setting for setting in settings if setting is not None]:
                yield found

    def _fitting(self, family: Mapping[str, Any], rows: int) -> Iterator[Setting]:
        """The least offload that fits, and the next amount if that avoids recomputation."""
        first = None
        for settings in self._variants(family, rows):
            found = next(filter(fits, settings[:-1]), settings[-1]) if fits(settings[-1]) else None
            if first is not None:
                if found is not None and found.config.recompute < first.config.recompute:
                    yield found
                return
            if (first := found) is not None:
                yield first
                if first is settings[0]:
                    return

    def _in_rounds(self, setting: Setting) -> Iterator[Setting]:
        """The largest rounds that fit, for each way to make room for their activations."""
        config, policy = setting.config, setting.policy
        sends = (config.stage >= 2 and policy.ranks > 1) or config.offload_parameters
        moves = config.offload_optimizer and not policy.accumulates_locally
        if "round_size" in self.fixed or config.pipeline_parallel > 1 or not (sends or moves):
            return
        fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
        sizes = sorted({-(-setting.passes // 2**power) for power in range(setting.passes.bit_length())} - {1})
        savings: list[dict[str, Any]] = [{}, {"recompute": True}]
        if tier := config.offload_optimizer:
            savings.append({"recompute": True, "offload_activations": tier})
        for saving in savings:
            settings = (self._valid(fields | saving | {"round_size": size}, setting.most_rows) for size in sizes)
            if found := list(itertools.takewhile(fits, filter(None, settings))):
                yield found[-1]
                if found[-1].rounds == 1:
                    return

    def _with_rounds_if_they_pay(self, setting: Setting) -> Estimate:
        plain = estimate(setting)
        best = min(map(estimate, self._in_rounds(setting)), key=lambda each: each.seconds, default=plain)
        return best if best.seconds < plain.seconds * (1 - _ROUNDS_MUST_SAVE) else plain

    def _starts(self) -> Iterator[tuple[dict[str, Any], Setting]]:
        """Each family at each micro-batch size, with the least offload and recomputation."""
        for family in self._families():
            if (first := next(self._variants(family, 1), None)) is not None:
                for rows in self._rows(first[0].share):
                    yield family, Setting(self.workload, self.machine, first[0].config, self.batch_size, rows)

    def fastest(self, count: int) -> list[Estimate]:
        """Up to `count` that fit, the fastest first, and no two with the same stage and mesh."""
        order, found = itertools.count(), dict[int, Estimate]()
        heap: list[Any] = [(Step(each).lower_bound(), next(order), 0, family, each) for family, each in self._starts()]
        heapq.heapify(heap)
        while heap and len(found) < count:
            _, _, depth, family, item = heapq.heappop(heap)
            if id(family) in found:
                continue
            if depth == 0:
                for setting in self._fitting(family, item.micro_batch):
                    heapq.heappush(heap, (Step(setting).lower_bound(), next(order), 1, family, setting))
            elif depth == 1:
                estimated = self._with_rounds_if_they_pay(item)
                heapq.heappush(heap, (estimated.seconds, estimated.memory.peak, 2 + next(order), family, estimated))
            else:
                found[id(family)] = item
        return sorted(found.values(), key=lambda each: each.seconds)

    def _least_memory_settings(self) -> Iterator[Setting]:
        for family in self._families():
            yield from (settings[-1] for settings in self._variants(family, self.micro_batch or 1))

    def any_fit(self) -> Setting | None:
        return next(filter(fits, self._least_memory_settings()), None)

    def least_memory(self) -> int | None:
        """The smallest device on which something fits, given the hosts' memory and disks."""
        unlimited, least = self.machine.replace(memory=None), None
        for setting in sorted(self._least_memory_settings(), key=least_peak):
            if least is not None and least_peak(setting) >= least:
                break
            if _fits(memory := peak_memory(setting), unlimited):
                least = min(memory.peak, least or memory.peak)
        return None if least is None else int(needed(least)) + 1
