"""What the gathers and reductions of one shard group cost: that of the experts, or that of all other weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from naught.layout import Layout
from naught.planning.setting import Setting
from naught.planning.workload import Arrangement
from naught.zero.policy import Policy


class RoundBytes(NamedTuple):
    """The bytes of one round without a pipeline, and how many of a step's rounds reduce."""

    forward: float  # gathered
    backward: float
    reduced: float
    reductions: int


class Traffic:
    """Arrays have an entry for each pipeline chunk, and bytes are those of whole flat buffers."""

    def __init__(self, setting: Setting, policy: Policy, made: Arrangement) -> None:
        self.setting, self.policy, self.made, self.machine = setting, policy, made, setting.machine
        self.gradient = policy.gradient_dtype(torch.float32).itemsize
        self.units = np.maximum(1, made.by_chunk(made.weights > 0))
        self.weights = made.by_chunk(made.weights) * (not policy.resident)  # that a pass gathers
        self.trained = made.by_chunk(made.trained)
        layout = Layout((1,), policy.ranks)
        self.kept = policy.kept(layout, 0).size / layout.full.size  # the fraction of the weights that a rank keeps
        self.hosts = min(policy.ranks, setting.policy.hosts)

    def transfer(self, nbytes: float, count: float, reduction: bool = False, levels: str = "both") -> float:
        """The seconds of `count` gathers or reductions, of `nbytes` in all.

        Each byte crosses between two hosts once, and a host's ranks each carry a part of it.
        """
        speeds, policy = self.machine.speeds, self.policy
        if policy.ranks == 1 or not nbytes:
            return 0
        speed = (speeds.shared_reduce if policy.shared else speeds.reduce) if reduction else speeds.gather
        near = policy.ranks / self.hosts
        within = nbytes * (near - 1) / near / speed * (levels != "between")
        between = nbytes * (self.hosts - 1) / policy.ranks / self.machine.network * (levels != "within")
        return within + between + count * speeds.latency * (not (reduction and policy.shared))

    def gather(self, nbytes: float, count: float) -> float:
        near = self.policy.config.host_copy and self.policy.hosts == self.hosts
        return self.transfer(nbytes, count, levels="within" if near else "both")

    def sent(self, gathered: float, reduced: float) -> float:
        return gathered * (1 - self.kept) + reduced * (self.policy.ranks - 1) / self.policy.ranks

    def reduced_bytes(self, held: bool) -> np.ndarray:
        """The bytes of each chunk's reduction. Between CPUs, unaccumulated gradients are sent in their own dtype."""
        sums = self.trained * self.gradient
        if held or self.machine.gpu or self.policy.config.stage == 0:
            return sums
        return np.minimum(sums, self.made.by_chunk(self.made.gradients * (self.made.trained > 0)))

    def for_exchanges(self) -> np.ndarray:
        """What one micro-batch gathers of experts. They stay for no longer than an exchange, whatever the schedule."""
        return self.made.by_chunk(self.made.weights * (2 + self.setting.recomputed)) * (not self.policy.resident)

    def passes(self) -> RoundBytes:
        setting, ahead, rounds = self.setting, self.weights[0], self.setting.rounds
        reductions = 1 if self.policy.accumulates_locally else rounds
        reduced = self.reduced_bytes(held=setting.in_rounds or reductions < rounds)[0]
        if self.made.expert:
            each = setting.passes / rounds
            return RoundBytes(ahead * each, (self.for_exchanges()[0] - ahead) * each, reduced, reductions)
        # Backward finds the last unit still gathered, and needs no weights of an embedding.
        back = self.made.weights[(setting.costs.matmul > 0) | setting.recomputed][:-1].sum() * (
            not self.policy.resident
        )
        # What stays gathered serves every pass but the first forward one.
        cached = min(setting.config.keep_gathered, ahead)
        return RoundBytes(ahead - cached * (rounds - 1) / rounds, max(0, back - cached), reduced, reductions)

    def around_update(self) -> tuple[float, float, float]:
        """The seconds of the gathers that follow the update, those of its other transfers, and the bytes of both.

        They are the first pipeline rank's.
        """
        config, policy, machine, flats = self.policy.config, self.policy, self.machine, self.made.flats[0]
        owners, own = policy.ranks if config.stage else 1, slice(0, None, config.pipeline_parallel)
        weights = sum(flat.nbytes * count for flat, count in flats.items() if flat.trainable)
        whole, seconds = self.trained[own].sum() * self.gradient, 0.0
        if config.stage == 0:
            gathered, sent = whole, whole * (policy.ranks - 1) / policy.ranks
        else:
            gathered, sent = weights * (self.kept > 1 / policy.ranks), weights * (self.kept - 1 / policy.ranks)
        gather = self.transfer(gathered, self.units[own].sum(), levels="both" if self.kept == 1 else "between")
        if any(kept and kept.total is not None for flat in flats for kept in flat.states):
            # Gradients and masters go to each tensor's owner, and the masters come back.
            exchanged = 3 * 4 * self.trained[own].sum() / owners * (config.stage > 0)
            seconds, sent = self.transfer(exchanged, 0), sent + exchanged * (owners - 1) / owners
        between = 2 * whole / owners * (config.replicas - 1) / config.replicas
        tied = self.made.tied * self.gradient / owners
        seconds += between / machine.ring_speed(machine.devices // config.pipeline_parallel)
        return gather, seconds + tied / machine.ring_speed(machine.devices), sent + between + tied
