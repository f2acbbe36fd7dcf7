"""The most memory that a rank holds at once: model states, and all that lies on top of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from naught.memory.staging import SLOTS
from naught.memory.store import tile_size
from naught.planning.setting import Setting
from naught.planning.states import States, model_states, on_device

KINDS = ("parameters", "gradients", "optimizer", "activations", "logits", "buffers", "runtime")
MARGIN, SLACK = 0.1, 100_000_000  # a part of the peak, and bytes: where a heap has its holes is partly chance
_PROCESS = 420_000_000  # Python with torch and transformers, after a step
_CONTEXT = 1_200_000_000  # CUDA's context, NCCL's buffers and the workspaces of cuBLAS
_GATHERED = 2  # units of one size: the one in use, and the one that is arriving
_HOLES = {"cpu": 0.15, "cuda": 0.05}  # between short-lived tensors, as a part of them
_RECOMPUTED_HOLES = 0.25  # the part of what recomputation frees that glibc's heap fails to use again


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes on the fullest device at its peak, and what each rank keeps on its host and its disk besides."""

    parameters: int
    gradients: int
    optimizer: int  # with the master weights
    activations: int
    logits: int
    buffers: int  # gathered units, gradients on their way, boxes and staging
    runtime: int  # the process or the CUDA context, and the allocator's holes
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
    """A bound that takes no schedule: the first pipeline rank starts a pass for each rank before one comes back."""
    ranks, stays = setting.config.pipeline_parallel, setting.tier(setting.config.offload_activations) == "device"
    kept = setting.costs.kept * ~setting.recomputed + setting.checkpoints * stays
    flying = setting.arrangement.by_chunk(kept)[::ranks].sum() * min(ranks, setting.passes)
    return fixed_runtime(setting.machine.gpu) + on_device(model_states(setting)[0]) + flying


def memory_by_rank(setting: Setting) -> Iterator[Memory]:
    """For each place in the pipeline, beginning at its ends, which are the likeliest to be full."""
    states = model_states(setting)
    for rank in dict.fromkeys([0, *reversed(range(len(states)))]):
        yield _Rank(setting, rank, states[rank]).memory()


def peak_memory(setting: Setting) -> Memory:
    ranks = list(memory_by_rank(setting))
    fullest = max(ranks, key=lambda memory: memory.peak)
    besides = {tier: max(getattr(memory, tier) for memory in ranks) for tier in ("host", "disk", "most_activations")}
    return Memory(**{kind: getattr(fullest, kind) for kind in KINDS}, **besides)


class _Rank:
    def __init__(self, setting: Setting, rank: int, states: States) -> None:
        self.setting, self.config, self.policy, self.states = setting, setting.config, setting.policy, states
        self.made = made = setting.arrangement
        self.flats, self.device = made.flats[rank], setting.workload.device
        self.own = np.arange(rank, made.chunks, self.config.pipeline_parallel)
        self.here = made.chunk % self.config.pipeline_parallel == rank
        self.usage = setting.usage(setting.shortened)[rank] if made.cut else None

    def _most(self, per_segment: np.ndarray, but_one: bool = False) -> np.ndarray:
        """For each chunk, the most that passes in flight keep while one of them is in that chunk's backward."""
        per_chunk, most = self.made.by_chunk(per_segment)[self.own], np.zeros(self.made.chunks)
        flying = np.ones((1, 1)) if self.usage is None else self.usage.in_flight
        most[self.own] = ((flying @ per_chunk)[:, None] * (flying > 0)).max(0) - per_chunk * but_one
        return most

    def memory(self) -> Memory:
        setting, config, gpu = self.setting, self.config, self.setting.machine.gpu
        tiers: Counter[str] = Counter()
        for (_, tier), nbytes in self.states.items():
            tiers[tier] += nbytes
        checkpoints, kept_in = self._most(setting.checkpoints).max(), setting.tier(config.offload_activations)
        tiers[kept_in] += checkpoints
        activations, logits, gradients, most = self._short_lived()
        staging, host_staging = self._staging()
        holes = _HOLES[self.device.type] * (activations + logits + gradients)
        holes += _RECOMPUTED_HOLES * self._most(setting.costs.kept * setting.recomputed).max() * (not gpu)
        return Memory(
            **{kind: self.states[kind, "device"] for kind in KINDS[:3]},
            activations=round(activations + checkpoints * (kept_in == "device")),
            logits=round(logits),
            buffers=round(gradients + self._pool() + self._boxes() + staging),
            runtime=round(fixed_runtime(gpu) + holes),
            host=round(tiers["cpu"] + host_staging + _PROCESS) * gpu,
            disk=round(tiers["disk"]),
            most_activations=round(most + checkpoints * (kept_in == "device")),
        )

    def _short_lived(self) -> tuple[float, float, float, float]:
        """Activations, logits and autograd's gradients at the moment of backward at which their sum is largest."""
        setting, made, costs = self.setting, self.made, self.setting.costs
        again = setting.recomputed
        kept = costs.kept * ~again
        before = np.cumsum(kept) - np.concatenate([[0], np.cumsum(made.by_chunk(kept))])[made.chunk]
        fetched = costs.inputs * (1 + (setting.tier(self.config.offload_activations) != "device"))
        activations = self._most(kept, but_one=True)[made.chunk] + before + costs.working
        activations += again * (costs.kept + fetched)
        gradients, logits = made.gradients + made.waiting + self._leaving(), np.zeros(len(kept))
        gradients -= np.minimum(costs.kept + costs.working, made.gradients) / 2  # a block's replace its activations
        if setting.workload.logits is not None:
            logits[-1], gradients[-1] = costs.kept[-1] + costs.working[-1], 0
        total = (activations + gradients)[self.here].max()
        if not setting.machine.gpu:
            # The heap keeps the pages of freed activations, and a large gradient cannot use them.
            heap = activations - logits + np.maximum(0, gradients - made.mapped)
            total = max(total, heap[self.here].max() + made.mapped[self.here].max())
        activations = (activations - logits)[self.here].max()
        # The logits are told in full even if the peak comes later, when other tensors have taken their place.
        logit_bytes = logits[self.here].max()
        shown = min(activations, total - logit_bytes)
        return shown, logit_bytes, total - logit_bytes - shown, activations

    def _leaving(self) -> np.ndarray:
        """The gradients of the two units before in backward, whose reductions may be under way."""
        made, leaving = self.made, np.zeros(len(self.made.chunk))
        held = self.setting.by_rounds or (self.policy.holds_gradients and self.setting.passes > 1)
        if not held and not (self.policy.shared and self.policy.hosts == 1):  # which is over in a moment
            complete = np.flatnonzero(made.trained)
            sizes = np.concatenate([made.gradients[complete], [0, 0]])
            later = np.searchsorted(complete, np.arange(len(leaving)), "right")
            leaving = sizes[later] + sizes[later + 1]
        return leaving

    def _pool(self) -> float:
        """Gathered weights, and the sums of a pipeline's round."""
        policy, made, total = self.policy, self.made, 0.0
        if self.usage is not None and self.setting.by_rounds:
            if not policy.resident:
                total += np.sort(made.by_chunk(made.weights)[self.own])[::-1][: self.usage.gathered or None].sum()
            if not policy.holds_gradients:
                total += made.by_chunk(made.trained)[self.own].max() * policy.gradient_dtype(torch.float32).itemsize
            return total
        if policy.resident:
            return 0
        # The pool lends a buffer for anything down to half its size, and keeps those of other sizes apart.
        largest, lent = 0, 0
        for flat, count in sorted(self.flats.items(), key=lambda each: -each[0].nbytes):
            if not largest or flat.nbytes < largest / 2:
                largest, lent = flat.nbytes, 0
            more = min(count, _GATHERED - lent)
            total, lent = total + more * flat.nbytes, lent + more
        return min(total + self.config.keep_gathered, max(total, made.weights.sum()))

    def _window(self, device: torch.device) -> int:
        """The elements that the engine handles at once."""
        widest = max(sum(flat.sizes) for flat in self.flats) // (self.policy.ranks if self.config.stage else 1)
        return min(widest, tile_size(device))

    def _boxes(self) -> float:
        """The transports' buffers, and the update's."""
        policy = self.policy
        total = 4.0 * self._window(self.device) * (policy.update_device == self.device)
        if policy.ranks > 1:
            columns = min(self._window(self.device), tile_size(self.device) // (policy.ranks - 1))
            total += (
                4 * columns * (policy.ranks if self.setting.machine.gpu else 2 * policy.ranks - (not policy.shared))
            )
        if self.config.tensor_parallel > 1:
            total += 2 * (self.setting.costs.summed / np.maximum(1, self.setting.costs.sums)).max()
        wholes = [
            n for f in self.flats for n, kept in zip(f.sizes, f.states, strict=True) if kept and kept.whole is not None
        ]
        return total + 4 * 4 * max(wholes, default=0) * (policy.update_device == self.device)

    def _staging(self) -> tuple[int, int]:
        """The bytes of the stores' buffers on the device, and on a GPU's host."""
        config, tier, cpu = self.config, self.setting.tier, torch.device("cpu")
        states = {tier(config.offload_optimizer), "device" if self.policy.resident else tier(config.offload_parameters)}
        window, infos = 4 * tile_size(self.device), SLOTS[self.device.type]
        # A disk that keeps up leaves about half of a CPU's buffers untouched, and those take no memory.
        near = len(states - {"device"}) * infos * window // (1 if self.setting.machine.gpu else 2)
        if tier(config.offload_activations) != "device":
            near += infos * (window if self.setting.machine.gpu else min(window, int(self.setting.checkpoints.max())))
        return near, near + ("disk" in states) * SLOTS["cpu"] * 4 * tile_size(cpu)
