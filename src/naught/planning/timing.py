"""The time of a step and the bytes that a rank sends in it, from a machine's speeds.

A GPU gathers and reduces while it computes. A CPU does both with the same cores, so there the times add up.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from naught.optim.overlap import can_overlap
from naught.pipeline.schedule import Do
from naught.pipeline.simulator import Chunk, Network, simulate
from naught.planning.machines import Speeds
from naught.planning.segment import Segment
from naught.planning.setting import Setting
from naught.planning.states import model_states
from naught.planning.traffic import Traffic

# The bytes that decoding and encoding one value of optimizer state read and write, summed over the kernels.
_CODING = {"bf16": 28, "int8": 92}
_ALL_TO_ALL_LATENCIES = 4  # for a pair of them, which the ranks first agree on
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
    trained = sum(
        count * (4 + setting.policy_of(flat).stored_dtype(flat.dtype, True).itemsize) * setting.owned(flat)
        for flat, count in setting.arrangement.flats[rank].items()
        if flat.trainable
    )
    return trained + sum(nbytes for (kind, _), nbytes in model_states(setting)[rank].items() if kind == "optimizer")


def coding_bytes(setting: Setting) -> float:
    """The memory traffic that `state_precision` adds to the update, on the first pipeline rank."""
    if setting.config.state_precision == "fp32":
        return 0
    values = sum(
        count * size / sum(flat.sizes) * setting.owned(flat) * (state.per_element - state.exact)
        for flat, count in setting.arrangement.flats[0].items()
        for size, state in zip(flat.sizes, flat.states, strict=True)
        if state is not None and size
    )
    # The optimizer itself reads and writes fp32, which `update_bytes` has only at its stored size.
    return values * (_CODING[setting.config.state_precision] + 8)


class Step:
    """The time model of one training step. Arrays have an entry for each pipeline chunk."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self.config, self.policy = setting, setting.config, setting.policy
        self.machine, self.speeds, self.made = setting.machine, setting.machine.speeds, setting.arrangement
        made, speeds = self.made, self.speeds
        self.gradient = self.policy.gradient_dtype(torch.float32).itemsize
        waits, sent = self._inside_a_pass()
        forward, backward = compute_seconds(setting.costs, speeds)
        forward, backward = (each + waits + speeds.unit * (made.weights > 0) for each in (forward, backward))
        backward += forward * setting.recomputed + made.trained * self.gradient / speeds.accumulate
        self.activations_sent = sent * (2 + setting.recomputed)
        if self.config.partition_activations:
            tensor = self.config.tensor_parallel
            joined = setting.costs.inputs * setting.recomputed * (tensor - 1) / tensor
            backward += joined / self.machine.ring_speed(tensor)
            self.activations_sent += joined
        if setting.in_rounds:  # a micro-batch pauses at each unit, which costs about as much as the unit's hooks
            forward, backward = (each + speeds.unit * (made.weights > 0) for each in (forward, backward))
        handover = speeds.handover * (made.cut is not None)
        self.forward, self.backward = made.by_chunk(forward) + handover, made.by_chunk(backward) + handover
        self.units = np.maximum(1, made.by_chunk(made.weights > 0))

    @cached_property
    def groups(self) -> list[Traffic]:
        return [Traffic(self.setting, self.setting.policy_of(part), part) for part in self.made.parts]

    def _inside_a_pass(self) -> tuple[np.ndarray, np.ndarray]:
        """For each segment, the seconds and bytes of the collectives on activations, which nothing runs beside."""
        costs, config, speeds, tensor = self.setting.costs, self.config, self.speeds, self.config.tensor_parallel
        sent = costs.summed * 2 * (tensor - 1) / tensor
        seconds = sent / self.machine.ring_speed(tensor) + costs.sums * speeds.sum * (tensor > 1)
        for ranks, nbytes in (config.sequence_parallel, costs.exchanged), (config.expert_parallel, costs.dispatched):
            if ranks > 1:
                # In an all-to-all each rank sends every other its part directly, and there are two: there and back.
                near = min(ranks, max(1, self.machine.per_host // tensor))
                each = max((near - 1) / speeds.gather, (ranks - near) / self.machine.network) / ranks
                seconds = seconds + nbytes * each + (nbytes > 0) * _ALL_TO_ALL_LATENCIES * speeds.latency
                sent = sent + nbytes * (ranks - 1) / ranks
        return seconds, sent

    def _by_rank(self, per_chunk: np.ndarray) -> np.ndarray:
        return per_chunk.reshape(-1, self.config.pipeline_parallel).sum(0)

    def lower_bound(self) -> float:
        """A lower bound that needs no simulation: the busiest rank's compute, the pipeline's bubble and the update."""
        each = self.forward + self.backward
        ahead = np.concatenate([[0], np.cumsum(each)])[: self.config.pipeline_parallel]
        return float((self._by_rank(each) * self.setting.passes + ahead).max()) + self._update(at_best=True)[0]

    def _offloaded(self, asked: str | None, nbytes: float) -> float:
        tier = self.setting.tier(asked)
        return nbytes * (
            (tier == "disk") / self.speeds.disk + (tier != "device" and self.machine.gpu) / self.speeds.host
        )

    def _update(self, at_best: bool = False) -> tuple[float, float]:
        """The seconds and bytes of what follows the last backward pass, on the first pipeline rank.

        `at_best` hides the update behind the largest round that a search could choose.
        """
        setting, config, policy, machine = self.setting, self.config, self.policy, self.machine
        updated, hides = update_bytes(setting), (self.made.cut is None) * (1 - 1 / self.units[0])
        speed = self.speeds.update if policy.update_device == policy.device else self.speeds.host_update
        seconds = computing = (updated + coding_bytes(setting) / _UPDATE_TRAFFIC) / speed
        owned = [(flat, count * setting.owned(flat)) for flat, count in self.made.flats[0].items() if flat.trainable]
        if setting.tier(config.offload_optimizer) == "disk":
            seconds += (2 * updated - self.gradient * sum(n for _, n in owned)) / self.speeds.disk
        if policy.update_device != policy.device:
            seconds += sum(n * flat.dtype.itemsize for flat, n in owned) / self.speeds.host
        if can_overlap(policy):
            # It runs beside the first round's forward pass. On a CPU that hides the disk alone.
            hidden = seconds if machine.gpu else seconds - computing
            seconds -= min(hidden, self.forward[0] * (setting.passes if at_best else setting.largest_round)) * hides
        gather, others, sent = np.sum([group.around_update() for group in self.groups], 0)
        if machine.gpu and config.stage:  # a unit's next forward waits for its own gather alone
            gather -= min(gather, self.forward[0]) * hides
        return seconds + gather + others, sent

    def timing(self) -> Timing:
        setting, config = self.setting, self.config
        seconds, between, bubble, *moved = self._unpipelined() if self.made.cut is None else self._pipelined()
        after, sent = self._update()
        for group, gathered, reduced in zip(self.groups, moved[::2], moved[1::2], strict=True):
            whole, ranks = self._by_rank(group.trained).max() * self.gradient, group.policy.ranks
            seconds += self._offloaded(config.offload_parameters, gathered / ranks)
            seconds += self._offloaded(config.offload_optimizer, (2 * reduced - min(whole, reduced)) / ranks)
            sent += group.sent(gathered, reduced)
        checkpoints = self._by_rank(self.made.by_chunk(setting.checkpoints)).max()
        seconds += after + self._offloaded(config.offload_activations, 2 * setting.passes * checkpoints)
        sent += between + setting.passes * self._by_rank(self.made.by_chunk(self.activations_sent)).max()
        return Timing(float(seconds), round(sent), bubble)

    def _unpipelined(self) -> list[float]:
        """The seconds of all passes, the bytes along a pipeline, the bubble, and each group's gathered and reduced."""
        rounds, units = self.setting.rounds, self.units[0]
        forward, backward = (each[0] * self.setting.passes / rounds for each in (self.forward, self.backward))
        ahead = back = always = last = 0.0
        moved = []
        for group in self.groups:
            passes, count = group.passes(), group.units[0]
            ahead, back = ahead + group.gather(passes.forward, count), back + group.gather(passes.backward, count)
            reduction = group.transfer(passes.reduced, count, True)
            always, last = always + reduction * (passes.reductions == rounds), last + reduction
            moved += [rounds * (passes.forward + passes.backward), passes.reductions * passes.reduced]

        def beside(compute: float, transfer: float) -> float:
            return max(compute, transfer) + min(compute, transfer) / units if self.machine.gpu else compute + transfer

        def backward_with(reduction: float) -> float:
            # In a round, a unit's first micro-batch alone runs beside the reduction, whose accumulator it then needs.
            exposed = max(0, reduction - self.backward[0]) * self.setting.in_rounds
            return beside(backward, back + reduction - exposed) + exposed

        seconds = rounds * beside(forward, ahead) + (rounds - 1) * backward_with(always) + backward_with(last)
        return [seconds, 0, 0, *moved]

    def _pipelined(self) -> list[float]:
        setting, machine, made, ranks = self.setting, self.machine, self.made, self.config.pipeline_parallel
        wires = {group: group.reduced_bytes(held=setting.by_rounds) for group in self.groups}
        starts = [np.flatnonzero((made.chunk == c) & setting.workload.recomputed(True)) for c in range(1, made.chunks)]
        outputs = [float(setting.costs.inputs[each[0]]) if len(each) else 0 for each in starts] + [0]
        # The simulator has one shard group, so it is given seconds in place of bytes, at a speed of 1.
        size, beside = self.policy.ranks, machine.gpu and self.policy.ranks > 1
        gathers = (self.groups[0].weights * self.groups[0].transfer(beside, 0)).tolist()
        reductions = np.sum([wire * group.transfer(beside, 0) for group, wire in wires.items()], 0).tolist()
        times = self.forward.tolist(), self.backward.tolist(), self.units, gathers, reductions, outputs
        chunks = [
            Chunk(forward=f, backward=b, units=int(u), weights=w, gradients=g, output=o)
            for f, b, u, w, g, o in zip(*times, strict=True)
        ]
        network = Network(
            data_ranks=size,
            data_speed=(size - 1) / size if beside else math.inf,
            pipeline_speed=machine.ring_speed(machine.devices),
            latency=self.speeds.latency,
        )

        def totals(passes: int) -> np.ndarray:
            price, rows = simulate(setting.schedule(passes), chunks, network), []
            for rank, (usage, timeline) in enumerate(zip(setting.usage(passes), price.ranks, strict=True)):
                own, serial, moved = slice(rank, None, ranks), 0.0, []
                for group, wire in wires.items():
                    gathered, reduced = usage.gathers @ group.weights[own], usage.reductions @ wire[own]
                    gathered = passes * group.for_exchanges()[own].sum() if group.made.expert else gathered
                    gather = group.gather(gathered, usage.gathers @ group.units[own])
                    reduction = group.transfer(reduced, usage.reductions @ group.units[own], True)
                    serial += gather * group.made.expert if machine.gpu else gather + reduction
                    moved += [gathered, reduced]
                rows.append([serial, timeline.pipeline_sent, timeline.busy, *moved])
            serial, between, busy, *moved = np.max(rows, 0)
            # The simulator ends with the gathers that `_update` counts.
            end = max(e.stop for rank in price.ranks for e in rank.events if e.action.do is not Do.GATHER)
            return np.array([end + serial, between, end - busy, *moved])

        return list(self._extrapolated(totals))

    def _extrapolated(self, totals: Callable[[int], np.ndarray]) -> np.ndarray:
        """Extrapolate from a shortened schedule: each further round costs as much as its last one."""
        passes, few, period = self.setting.passes, self.setting.shortened, self.setting.period
        found = totals(few)
        return found if few == passes else found + (found - totals(few - period)) * (passes - few) / period
