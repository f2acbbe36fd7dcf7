"""The memory model: a rank's peak, from its model states, activations and buffers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from naught.engine.building import TINY_UNIT
from naught.layout import Layout
from naught.planning.setting import Setting
from naught.planning.staging import staging_bytes
from naught.planning.states import States, model_states, on_device
from naught.planning.workload import Arrangement

KINDS = ("parameters", "gradients", "optimizer", "activations", "logits", "buffers", "runtime")
MARGIN, SLACK = 0.1, 100_000_000  # a fraction of the peak, and bytes: fragmentation varies between runs
_PROCESS = 420_000_000  # Python with torch and transformers, after a step
_CONTEXT = 1_200_000_000  # CUDA's context, NCCL's buffers and the workspaces of cuBLAS
_GATHERED = 2  # units: the one in use, and the one that is prefetched
_DECODING = {"fp32": 0, "bf16": 0, "int8": 3}  # bytes for each element, while the state is decoded or encoded
_FRAGMENTATION = {"cpu": 0.15, "cuda": 0.05}  # as a fraction of the short-lived tensors
_RECOMPUTE_FRAGMENTATION = 0.25  # the fraction of what recomputation frees that glibc does not reuse


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes on the fullest device at its peak, and what each rank also keeps in CPU memory and on disk."""

    parameters: int
    gradients: int
    optimizer: int  # with the master weights
    activations: int
    logits: int
    buffers: int  # gathered units, unreduced gradients, send buffers and staging buffers
    runtime: int  # the process or the CUDA context, and the allocator's fragmentation and cache
    host: int
    disk: int
    most_activations: int  # on any device at any moment, which need not be the peak's

    @property
    def model_states(self) -> int:
        return self.parameters + self.gradients + self.optimizer

    @property
    def peak(self) -> int:
        return sum(getattr(self, kind) for kind in KINDS)


def needed(peak: float) -> float:
    """The least memory in which a run with this predicted peak is said to fit."""
    return peak * (1 + MARGIN) + SLACK


def fixed_runtime(gpu: bool) -> int:
    return _CONTEXT if gpu else _PROCESS


def least_peak(setting: Setting) -> float:
    """A lower bound that needs no schedule: the first pipeline rank has a micro-batch in flight for each rank."""
    ranks, stays = setting.config.pipeline_parallel, setting.tier(setting.config.offload_activations) == "device"
    kept = setting.costs.kept * ~setting.recomputed + setting.checkpoints * stays
    in_flight = setting.arrangement.by_chunk(kept)[::ranks].sum() * min(ranks, setting.passes)
    return fixed_runtime(setting.machine.gpu) + on_device(model_states(setting)[0]) + in_flight


def memory_by_rank(setting: Setting) -> Iterator[Memory]:
    """For each pipeline rank, beginning with the first and the last, which most often have the peak."""
    states = model_states(setting)
    for rank in dict.fromkeys([0, *reversed(range(len(states)))]):
        yield _RankMemory(setting, rank, states[rank]).memory()


def peak_memory(setting: Setting) -> Memory:
    ranks = list(memory_by_rank(setting))
    fullest = max(ranks, key=lambda memory: memory.peak)
    besides = {tier: max(getattr(memory, tier) for memory in ranks) for tier in ("host", "disk", "most_activations")}
    return Memory(**{kind: getattr(fullest, kind) for kind in KINDS}, **besides)


class _RankMemory:
    """The memory of one pipeline rank. Arrays have an entry for each segment of the trace."""

    def __init__(self, setting: Setting, rank: int, states: States) -> None:
        self.setting, self.config, self.policy, self.states = setting, setting.config, setting.policy, states
        self.rank, self.made = rank, (made := setting.arrangement)
        self.flats, self.device = made.flats[rank], setting.workload.device
        self.own = np.arange(rank, made.chunks, self.config.pipeline_parallel)
        self.here = made.chunk % self.config.pipeline_parallel == rank
        self.usage = setting.usage(setting.shortened)[rank] if made.cut else None

    def _most(self, per_segment: np.ndarray, but_one: bool = False) -> np.ndarray:
        """For each chunk, the most that passes in flight keep while one of them is in that chunk's backward."""
        per_chunk, most = self.made.by_chunk(per_segment)[self.own], np.zeros(self.made.chunks)
        in_flight = np.full((1, 1), self.setting.largest_round) if self.usage is None else self.usage.in_flight
        most[self.own] = ((in_flight @ per_chunk)[:, None] * (in_flight > 0)).max(0) - per_chunk * but_one
        return most

    def memory(self) -> Memory:
        setting, config, gpu = self.setting, self.config, self.setting.machine.gpu
        tiers: Counter[str] = Counter()
        for (_, tier), nbytes in self.states.items():
            tiers[tier] += nbytes
        checkpoints, kept_in = self._most(setting.checkpoints).max(), setting.tier(config.offload_activations)
        tiers[kept_in] += checkpoints
        send = sum(map(self._send_buffer, self.made.parts))
        activations, logits, gradients, most, reducing = self._short_lived()
        # A GPU has the send buffer only during a reduction, but the allocator keeps it for that stream in between.
        cached = min(send, max(0, activations + logits + gradients - reducing)) * gpu
        staging, host_staging = staging_bytes(setting, self.rank)
        # A CPU keeps the update's scratch memory. A GPU's allocator takes it from what backward has freed.
        scratch = max(0, self._update_scratch() - (activations + logits + gradients) * gpu)
        cached = min(send, cached + scratch) * gpu
        fragmentation = _FRAGMENTATION[self.device.type] * (activations + logits + gradients)
        if not gpu:
            fragmentation += _RECOMPUTE_FRAGMENTATION * self._most(setting.costs.kept * setting.recomputed).max()
        return Memory(
            **{kind: self.states[kind, "device"] for kind in KINDS[:3]},
            activations=round(activations + checkpoints * (kept_in == "device")),
            logits=round(logits),
            buffers=round(gradients + self._pool() + send - cached + self._sum_buffers() + scratch + staging),
            runtime=round(fixed_runtime(gpu) + fragmentation + cached),
            host=round(tiers["cpu"] + host_staging + _PROCESS) * gpu,
            disk=round(tiers["disk"]),
            most_activations=round(most + checkpoints * (kept_in == "device")),
        )

    def _short_lived(self) -> tuple[float, float, float, float, float]:
        """Activations, logits, and gradients with gathered weights, at the moment of backward when their sum peaks.

        Then the most activations at any moment, and the most that all three are as a reduction starts.
        """
        setting, made, costs = self.setting, self.made, self.setting.costs
        recomputed = setting.recomputed
        kept = costs.kept * ~recomputed
        before = np.cumsum(kept) - np.concatenate([[0], np.cumsum(made.by_chunk(kept))])[made.chunk]
        # The next checkpoint is prefetched from its store. Under tiles, `kept` has the block's own input already.
        more = (setting.tier(self.config.offload_activations) != "device") - setting.tiled
        fetched = costs.inputs + more * costs.hidden
        others = self._most(kept, but_one=True)[made.chunk]
        if setting.in_rounds:  # they wait at the same unit, with a gradient each. One at a time computes its loss
            others = (setting.largest_round - 1) * (np.minimum(before, kept[:-1].sum()) + costs.inputs.max())
        activations = others + before + costs.working
        activations += recomputed * (costs.kept + fetched)
        waiting = made.waiting * (not setting.in_rounds)  # a round accumulates a tied weight's gradients as they come
        gradients, logits = made.gradients + waiting + self._reducing(2), np.zeros(len(kept))
        done = others + before - kept + costs.inputs * 2 + made.gradients + np.minimum(waiting, np.roll(waiting, 1))
        reducing = ((done + self._reducing(1) + self._gathered()) * (made.trained > 0))[self.here].max()
        gradients -= np.minimum(costs.kept + costs.working, made.gradients) / 2  # a block's replace its activations
        if setting.workload.logits is not None:
            logits[-1], gradients[-1] = (
                costs.kept[-1] + costs.working[-1],
                -self._accumulators()[1] * setting.machine.gpu,
            )
        total = (activations + gradients + self._gathered())[self.here].max()
        # In forward the last block runs beside the head, which is prefetched.
        forward = others + before + np.maximum(recomputed * costs.kept, costs.working) + self._gathered(forward=True)
        total = max(total, forward[self.here & (costs.inputs > 0)].max(initial=0) * setting.machine.gpu)
        if not setting.machine.gpu:
            # The heap keeps the pages of freed activations, and a large gradient cannot use them.
            heap = activations - logits + np.maximum(0, gradients - made.mapped)
            total = max(total, heap[self.here].max() + made.mapped[self.here].max())
        activations = (activations - logits)[self.here].max()
        # The logits are reported in full even if the peak comes later, when other tensors have taken their place.
        logit_bytes = logits[self.here].max()
        shown = min(activations, total - logit_bytes)
        return shown, logit_bytes, total - logit_bytes - shown, activations, reducing

    def _reducing(self, units: int) -> np.ndarray:
        """The gradients of the previous one or two units of backward, whose reductions may still be running."""
        made, reducing = self.made, np.zeros(len(self.made.chunk))
        held = self.setting.by_rounds or self.setting.in_rounds
        held |= self.policy.accumulates_locally and self.setting.passes > 1
        immediate = self.policy.shared and self.policy.hosts == 1  # a reduction in shared memory
        if not held and not immediate:
            complete = np.flatnonzero(made.trained)
            sizes = np.concatenate([made.gradients[complete], [0, 0]])
            later = np.searchsorted(complete, np.arange(len(reducing)), "right")
            reducing = sizes[later] + sizes[later + 1] * (units > 1)
        return reducing

    def _gathered(self, forward: bool = False) -> np.ndarray:
        """On a GPU, the weights of the unit in use and of the one that is prefetched. No buffer stays idle there."""
        weights = self.made.weights * self.here
        if self.policy.resident or self.setting.by_rounds or not self.setting.machine.gpu:
            return np.zeros(len(weights))
        units = np.flatnonzero(weights > TINY_UNIT * weights.max())  # the prefetch passes over tiny ones
        sizes, latest = (
            np.concatenate([[0, 0], weights[units], [0]]),
            np.searchsorted(units, np.arange(len(weights)), "right"),
        )
        in_use = sizes[latest + 1] + sizes[latest + 2 * forward]
        if (
            not forward
        ):  # No gradient tells that backward is done with a block's frozen weights, so it stays for a turn.
            frozen = (self.made.weights > self.made.gradients) & self.setting.workload.recomputed(True)
            in_use += np.append((weights * frozen)[units], 0)[latest]
        return np.minimum(in_use + self.config.keep_gathered, np.maximum(in_use, weights.sum()))

    def _accumulators(self) -> tuple[float, float]:
        """Those of a round without a pipeline: the embedding's, and a block's, which is lent only after the loss."""
        sizes = self.made.trained[self.made.trained > 0] * self.policy.gradient_dtype(torch.float32).itemsize
        lent = self.setting.in_rounds and not self.policy.accumulates_locally and len(sizes)
        return (sizes.max(), np.median(sizes)) if lent else (0, 0)

    def _pool(self) -> float:
        """The gathered weights and the gradient accumulators of a pipeline's round, or a CPU's pool of buffers."""
        policy, made, total = self.policy, self.made, 0.0
        if self.usage is not None and self.setting.by_rounds:
            if not policy.resident:
                total += np.sort(made.by_chunk(made.weights)[self.own])[::-1][: self.usage.gathered or None].sum()
            if not policy.accumulates_locally:
                total += made.by_chunk(made.trained)[self.own].max() * policy.gradient_dtype(torch.float32).itemsize
            return total
        sums = sum(self._accumulators())
        if policy.resident or self.setting.machine.gpu:
            return sums
        # The pool lends a buffer for anything down to half its size, and keeps those of other sizes apart.
        largest, lent = 0, 0
        for flat, count in sorted(self.flats.items(), key=lambda each: -each[0].nbytes):
            if not largest or flat.nbytes < largest / 2:
                largest, lent = flat.nbytes, 0
            more = min(count, _GATHERED - lent)
            total, lent = total + more * flat.nbytes, lent + more
        return sums + min(total + self.config.keep_gathered, max(total, made.weights.sum()))

    def _send_buffer(self, part: Arrangement) -> float:
        """A shard group's buffers: a row for each rank, as wide as the largest reduce-scatter."""
        policy, total = self.setting.policy_of(part), 0.0
        if policy.ranks > 1:
            widths = {flat: Layout(flat.sizes, policy.ranks).width for flats in part.flats for flat in flats}
            columns = policy.reduce_columns(max((width for flat, width in widths.items() if flat.is_block), default=0))
            columns = min(columns, max((widths[flat] for flat in part.flats[self.rank] if flat.trainable), default=0))
            if self.setting.machine.gpu:
                total += policy.gradient_dtype(torch.float32).itemsize * columns * policy.ranks
            else:  # and a receive buffer, or in shared memory a second send buffer
                total += 4 * columns * (2 * policy.ranks - (not policy.shared))
        return total

    def _sum_buffers(self) -> float:
        """The copies that a tensor group's all-reduce makes."""
        costs = self.setting.costs
        return 2 * (costs.summed / np.maximum(1, costs.sums)).max() * (self.config.tensor_parallel > 1)

    def _update_scratch(self) -> float:
        """The unscaled gradients and decoded state of one call of the optimizer, or its full tensors' temporaries."""
        policy = self.policy
        if policy.update_device != self.device:
            return 0
        trained = sum(self.setting.owned(flat) * count for flat, count in self.flats.items() if flat.trainable)
        pairs = [pair for flat in self.flats for pair in zip(flat.sizes, flat.states, strict=True)]
        largest = max((size for size, state in pairs if state and state.total is not None), default=0)
        rounded = max((state.per_element - state.exact for _, state in pairs if state), default=0)
        decoded = (4 * rounded + _DECODING[self.config.state_precision]) * (self.config.state_precision != "fp32")
        return (4 + decoded * bool(rounded)) * min(trained, policy.update_size) + 4 * 4 * largest
