"""The time of a step and the bytes that a rank sends in it, from a machine's speeds.

A GPU gathers and reduces while it computes. A CPU does both with the same cores, so there the times add up.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from naught.layout import Layout
from naught.optim.overlap import can_overlap
from naught.pipeline.schedule import Do
from naught.pipeline.simulator import Chunk, Network, simulate
from naught.planning.machines import Speeds
from naught.planning.setting import Setting
from naught.planning.states import model_states
from naught.planning.tracing import Segment

# The bytes that decoding and encoding one value of optimizer state read and write, summed over the kernels.
_CODING = {"bf16": 28, "int8": 92}
_UPDATE_TRAFFIC = 3  # the bytes that an update reads and writes, for each of `update_bytes`


@dataclass(frozen=True)
class Timing:
    seconds: float
    sent: int
    bubble: float = 0  # the seconds for which a pipeline's busiest rank waits


def compute_seconds(costs: Segment, speeds: Speeds) -> tuple[np.ndarray, np.ndarray]:
    """Each segment's forward and backward pass, without the engine."""
    attention, rest = (
        costs.attention / speeds.attention,
        costs.moved / speeds.memory + costs.operators * speeds.operator,
    )
    products = (costs.matmul - costs.wide) / speeds.matmul + costs.wide / (speeds.fp32 or speeds.matmul)
    products += costs.operands * speeds.operand
    backward = products * costs.matmul_backward / np.maximum(costs.matmul, 1)
    return products + attention + rest, backward + 2.5 * attention + 1.5 * rest


def update_bytes(setting: Setting, rank: int = 0) -> float:
    """The bytes that the update reads: this rank's optimizer state, and its shard of the weights and gradients."""
    states, ranks = model_states(setting)[rank], setting.policy.ranks if setting.config.stage else 1
    trained = sum(
        count * sum(flat.sizes) * (4 + setting.policy.stored_dtype(flat.dtype, True).itemsize)
        for flat, count in setting.arrangement.flats[rank].items()
        if flat.trainable
    )
    return trained / ranks + sum(nbytes for (kind, _), nbytes in states.items() if kind == "optimizer")


def coding_bytes(setting: Setting) -> float:
    """The memory traffic that `state_precision` adds to the update, on the first pipeline rank."""
    if setting.config.state_precision == "fp32":
        return 0
    values = sum(
        count * size * (state.per_element - state.exact)
        for flat, count in setting.arrangement.flats[0].items()
        for size, state in zip(flat.sizes, flat.states, strict=True)
        if state is not None
    )
    # The optimizer itself reads and writes fp32, which `update_bytes` has only at its stored size.
    each = _CODING[setting.config.state_precision] + 8
    return values * each / (setting.policy.ranks if setting.config.stage else 1)


class Step:
    """The time model of one training step. Arrays have an entry for each pipeline chunk."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self.config, self.policy = setting, setting.config, setting.policy
        self.machine, self.speeds, self.made = setting.machine, setting.machine.speeds, setting.arrangement
        costs, made, speeds, tensor = setting.costs, self.made, self.speeds, self.config.tensor_parallel
        self.gradient = self.policy.gradient_dtype(torch.float32).itemsize
        self.tensor_sent = costs.summed * 2 * (tensor - 1) / tensor
        sums = self.tensor_sent / self.machine.ring_speed(tensor) + costs.sums * speeds.sum * (tensor > 1)
        forward, backward = compute_seconds(costs, speeds)
        forward, backward = (each + sums + speeds.unit * (made.weights > 0) for each in (forward, backward))
        backward += forward * setting.recomputed + made.trained * self.gradient / speeds.accumulate
        self.tensor_sent *= 2 + setting.recomputed
        if self.config.partition_activations:
            joined = costs.inputs * setting.recomputed * (tensor - 1) / tensor
            backward, self.tensor_sent = backward + joined / self.machine.ring_speed(tensor), self.tensor_sent + joined
        if setting.in_rounds:  # a micro-batch pauses at each unit, which costs about as much as the unit's hooks
            forward, backward = (each + speeds.unit * (made.weights > 0) for each in (forward, backward))
        handover = speeds.handover * (made.cut is not None)
        self.forward, self.backward = made.by_chunk(forward) + handover, made.by_chunk(backward) + handover
        self.units = np.maximum(1, made.by_chunk(made.weights > 0))
        self.weights = made.by_chunk(made.weights)
        layout = Layout((1,), self.policy.ranks)
        self.kept = self.policy.kept(layout, 0).size / layout.full.size  # the fraction of the weights that a rank keeps
        self.trained = made.by_chunk(made.trained)

    def _by_rank(self, per_chunk: np.ndarray) -> np.ndarray:
        return per_chunk.reshape(-1, self.config.pipeline_parallel).sum(0)

    def lower_bound(self) -> float:
        """A lower bound that needs no simulation: the busiest rank's compute, the pipeline's bubble and the update."""
        each = self.forward + self.backward
        ahead = np.concatenate([[0], np.cumsum(each)])[: self.config.pipeline_parallel]
        return float((self._by_rank(each) * self.setting.passes + ahead).max()) + self._update(at_best=True)[0]

    def _transfer(self, nbytes: float, count: float, reduction: bool = False, levels: str = "both") -> float:
        """The seconds of `count` gathers or reductions in the shard group, of `nbytes` in all.

        Each byte crosses between two hosts once, and a host's ranks each carry a part of it.
        """
        speeds, policy = self.speeds, self.policy
        if policy.ranks == 1 or not nbytes:
            return 0
        speed = (speeds.shared_reduce if policy.shared else speeds.reduce) if reduction else speeds.gather
        near = policy.ranks // policy.hosts
        within = nbytes * (near - 1) / near / speed * (levels != "between")
        between = nbytes * (policy.hosts - 1) / policy.ranks / self.machine.network * (levels != "within")
        return within + between + count * speeds.latency * (not (reduction and policy.shared))

    def _gather(self, nbytes: float, count: float) -> float:
        return self._transfer(nbytes, count, levels="within" if self.config.host_copy else "both")

    def _offloaded(self, asked: str | None, nbytes: float) -> float:
        tier = self.setting.tier(asked)
        return nbytes * (
            (tier == "disk") / self.speeds.disk + (tier != "device" and self.machine.gpu) / self.speeds.host
        )

    def _update(self, at_best: bool = False) -> tuple[float, float]:
        """The seconds and bytes of what follows the last backward pass, on the first pipeline rank.

        `at_best` hides the update behind the largest round that a search could choose.
        """
        config, policy, machine = self.config, self.policy, self.machine
        updated, owners = update_bytes(self.setting), policy.ranks if config.stage else 1
        speed = self.speeds.update if policy.update_device == policy.device else self.speeds.host_update
        seconds = computing = (updated + coding_bytes(self.setting) / _UPDATE_TRAFFIC) / speed
        trained = sum(flat.nbytes * count for flat, count in self.made.flats[0].items() if flat.trainable)
        whole = self._by_rank(self.trained)[0] * self.gradient
        if self.setting.tier(config.offload_optimizer) == "disk":
            seconds += (2 * updated - whole / owners) / self.speeds.disk
        seconds += trained / owners / self.speeds.host * (policy.update_device != policy.device)
        if can_overlap(policy) and self.made.cut is None:
            # It runs beside the first round's forward pass. On a CPU that hides the disk alone.
            hidden = seconds if machine.gpu else seconds - computing
            together = self.setting.passes if at_best else self.setting.largest_round
            seconds -= min(hidden, self.forward[0] * together) * (1 - 1 / self.units[0])
        if config.stage == 0:
            gathered, sent = whole, whole * (policy.ranks - 1) / policy.ranks
        else:
            sent = trained * (self.kept - 1 / policy.ranks)
            gathered = trained * (self.kept > 1 / policy.ranks)
        gather = self._transfer(gathered, self._by_rank(self.units)[0], levels="both" if self.kept == 1 else "between")
        if machine.gpu and config.stage and self.made.cut is None:  # a unit's next forward waits for its own alone
            gather -= min(gather, self.forward[0]) * (1 - 1 / self.units[0])
        seconds += gather
        if any(kept and kept.total is not None for flat in self.made.flats[0] for kept in flat.states):
            # Gradients and masters go to each tensor's owner, and the masters come back.
            exchanged = 3 * 4 * self._by_rank(self.trained)[0] / owners * (config.stage > 0)
            seconds, sent = seconds + self._transfer(exchanged, 0), sent + exchanged * (owners - 1) / owners
        between = 2 * whole / owners * (config.replicas - 1) / config.replicas
        tied = self.made.tied * self.gradient / owners
        seconds += between / machine.ring_speed(machine.devices // config.pipeline_parallel)
        return seconds + tied / machine.ring_speed(machine.devices), sent + between + tied

    def timing(self) -> Timing:
        setting, config, policy = self.setting, self.config, self.policy
        seconds, gathered, reduced, between, bubble = (
            self._unpipelined() if self.made.cut is None else self._pipelined()
        )
        after, sent = self._update()
        seconds += after + self._offloaded(config.offload_parameters, gathered / policy.ranks)
        whole = self._by_rank(self.trained).max() * self.gradient
        seconds += self._offloaded(config.offload_optimizer, (2 * reduced - min(whole, reduced)) / policy.ranks)
        checkpoints = self._by_rank(self.made.by_chunk(setting.checkpoints)).max()
        seconds += self._offloaded(config.offload_activations, 2 * setting.passes * checkpoints)
        sent += gathered * (1 - self.kept) + reduced * (policy.ranks - 1) / policy.ranks + between
        sent += setting.passes * self._by_rank(self.made.by_chunk(self.tensor_sent)).max()
        return Timing(float(seconds), round(sent), bubble)

    def _reduced_bytes(self, held: bool) -> np.ndarray:
        """The bytes of each chunk's reduction. Between CPUs, unaccumulated gradients are sent in their own dtype."""
        sums = self.trained * self.gradient
        if held or self.machine.gpu or self.config.stage == 0:
            return sums
        return np.minimum(sums, self.made.by_chunk(self.made.gradients * (self.made.trained > 0)))

    def _unpipelined(self) -> tuple[float, float, float, float, float]:
        """The seconds of all passes; the bytes gathered, reduced and sent along a pipeline; and the bubble."""
        rounds, units, made, in_rounds = self.setting.rounds, self.units[0], self.made, self.setting.in_rounds
        forward, backward = (each[0] * self.setting.passes / rounds for each in (self.forward, self.backward))
        ahead = self.weights[0] * (not self.policy.resident)
        # Backward finds the last unit still gathered, and needs no weights of an embedding.
        needed = made.weights[(self.setting.costs.matmul > 0) | self.setting.recomputed]
        back = needed[:-1].sum() * (not self.policy.resident)
        # What stays gathered serves every pass but the first forward one.
        cached = min(self.config.keep_gathered, ahead)
        ahead, back = ahead - cached * (rounds - 1) / rounds, max(0, back - cached)
        reductions = 1 if self.policy.accumulates_locally else rounds
        wire = self._reduced_bytes(held=in_rounds or reductions < rounds)[0]

        def beside(compute: float, transfer: float) -> float:
            return max(compute, transfer) + min(compute, transfer) / units if self.machine.gpu else compute + transfer

        gather, reduction = self._gather(back, units), self._transfer(wire, units, True)
        # In a round, a unit's first micro-batch alone runs beside the reduction, whose accumulator it then needs.
        exposed = max(0, reduction - self.backward[0]) * in_rounds
        seconds = rounds * beside(forward, self._gather(ahead, units))
        seconds += reductions * (beside(backward, gather + reduction - exposed) + exposed)
        seconds += (rounds - reductions) * backward
        return seconds, rounds * (ahead + back), reductions * wire, 0, 0

    def _pipelined(self) -> tuple[float, float, float, float, float]:
        setting, machine, made, ranks = self.setting, self.machine, self.made, self.config.pipeline_parallel
        weights, wire = self.weights * (not self.policy.resident), self._reduced_bytes(held=setting.by_rounds)
        starts = [np.flatnonzero((made.chunk == c) & setting.workload.recomputed(True)) for c in range(1, made.chunks)]
        outputs = [float(setting.costs.inputs[each[0]]) if len(each) else 0 for each in starts] + [0]
        beside = machine.gpu and self.policy.ranks > 1
        chunks = [
            Chunk(forward=f, backward=b, units=int(u), weights=w * beside, gradients=g * beside, output=o)
            for f, b, u, w, g, o in zip(
                self.forward.tolist(),
                self.backward.tolist(),
                self.units,
                weights.tolist(),
                wire.tolist(),
                outputs,
                strict=True,
            )
        ]
        size = self.policy.ranks
        network = Network(
            data_ranks=size,
            data_speed=(size - 1) / size / self._transfer(1, 0) if beside else math.inf,
            pipeline_speed=machine.ring_speed(machine.devices),
            latency=self.speeds.latency,
        )

        def totals(passes: int) -> np.ndarray:
            price, rows = simulate(setting.schedule(passes), chunks, network), []
            for rank, (usage, timeline) in enumerate(zip(setting.usage(passes), price.ranks, strict=True)):
                own = slice(rank, None, ranks)
                gathered, reduced = usage.gathers @ weights[own], usage.reductions @ wire[own]
                serial = self._gather(gathered, usage.gathers @ self.units[own])
                serial += self._transfer(reduced, usage.reductions @ self.units[own], True)
                rows.append([serial * (not machine.gpu), gathered, reduced, timeline.pipeline_sent, timeline.busy])
            serial, *moved, busy = np.max(rows, 0)
            # The simulator ends with the gathers that `_update` counts.
            end = max(e.stop for rank in price.ranks for e in rank.events if e.action.do is not Do.GATHER)
            return np.array([end + serial, *moved, end - busy])

        return tuple(self._extrapolated(totals))

    def _extrapolated(self, totals: Callable[[int], np.ndarray]) -> np.ndarray:
        """Extrapolate from a shortened schedule: each further round costs as much as its last one."""
        passes, few, period = self.setting.passes, self.setting.shortened, self.setting.period
        found = totals(few)
        return found if few == passes else found + (found - totals(few - period)) * (passes - few) / period
