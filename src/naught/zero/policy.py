"""What a stage keeps resident, and in which precision. Pure: it allocates nothing."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from naught.comm.transport import tile_columns
from naught.config import Config
from naught.layout import ALIGNMENT, Layout, Span
from naught.memory.store import tile_size

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_GPU_SEND_BUFFER = 2**26, 2**30  # elements: the least and the most that a reduce-scatter may take
_GPU_UPDATE = 2**27  # elements: few launches, with temporary tensors of 0.5 GB each


@dataclass(frozen=True)
class Policy:
    config: Config
    ranks: int
    device: torch.device
    shared: bool  # whether the ranks of a host can keep one copy of the weights between them
    hosts: int = 1  # each with as many of the ranks

    def of_experts(self) -> Policy:
        """The policy of the ranks among these that hold the same experts."""
        ranks = self.ranks // self.config.expert_parallel
        # A lone rank computes on its shard in place, unless that would take a 16-bit copy beside the masters.
        return Policy(self.config, ranks, self.device, shared=ranks == 1 and self.config.precision in (None, "fp32"))

    @property
    def resident(self) -> bool:
        """Whether the full weights are always at hand, so that a gather has nothing to do."""
        if self.config.stage < 3:
            return True
        if self.config.host_copy:
            return self.shared or self.hosts == self.ranks
        return self.shared and self.hosts == 1 and self._tier(self.config.offload_parameters) == "device"

    @property
    def one_copy(self) -> bool:
        """Whether the full weights are shared. At stage 0 they cannot be, since every rank updates them all."""
        return self.resident and self.shared and self.config.stage > 0

    @property
    def accumulates_locally(self) -> bool:
        """Whether a rank adds up full gradients in an accumulator, so as to reduce once per step."""
        if self.ranks == 1 and self.config.pipeline_parallel > 1:  # its shard is whole, so rounds add straight into it
            return self.optimizer_tier == "device"
        return self.config.stage < 2 and self.ranks > 1

    @property
    def gradient_in_place(self) -> bool:
        """Whether the gradient shard is a part of the accumulator."""
        return self.accumulates_locally and (self.config.stage == 0 or self.optimizer_tier == "device")

    @property
    def update_device(self) -> torch.device:
        return torch.device("cpu") if self.config.offload_optimizer else self.device

    def owned(self, layout: Layout, rank: int) -> Span:
        """The elements that `rank` updates."""
        return layout.full if self.config.stage == 0 else layout.shard(rank)

    def kept(self, layout: Layout, rank: int) -> Span:
        """The weights that `rank` keeps up to date: its shard, its rail's shards (Note [Rails]), or all."""
        if self.resident and not self.one_copy:
            return layout.full
        shards = self.hosts if self.one_copy or self.config.host_copy else 1
        return Span(0, shards * layout.width).shifted(rank // shards * shards * layout.width)

    def quantizes_weights(self, dtype: torch.dtype) -> bool:
        return self.config.quantize in (True, "weights") and is_real(dtype) and self._far

    @property
    def quantizes_gradients(self) -> bool:
        return self.config.quantize in (True, "gradients") and self._far

    @property
    def _far(self) -> bool:
        """Whether anything travels other than through shared memory."""
        return self.ranks > 1 and (self.hosts > 1 or not self.shared)

    def idle_options(self) -> dict[str, str]:
        """The options that are set but have nothing to do, each with the reason."""
        reasons = {
            "keep_gathered": self.resident and "the full weights are at hand anyway",
            "host_copy": self.hosts == 1 and "the shard group lies on one host",
            "quantize": not self._far and "the shard group's weights and gradients cross no link",
        }
        return {name: reason for name, reason in reasons.items() if reason and getattr(self.config, name)}

    def casts_from_master(self, dtype: torch.dtype) -> bool:
        """Whether trainable weights of `dtype` are stored at master precision alone, and cast as they are gathered."""
        return dtype != master_dtype(dtype) and not (self.offloads or self.resident or self._has_host_copy)

    def stored_dtype(self, dtype: torch.dtype, trainable: bool) -> torch.dtype:
        return master_dtype(dtype) if trainable and self.casts_from_master(dtype) else dtype

    def has_master(self, stored: torch.dtype) -> bool:
        """Whether trainable weights that are stored as `stored` need a master copy beside them."""
        return stored != master_dtype(stored) or (self.update_device != self.device and self.weights_tier == "device")

    @property
    def _has_host_copy(self) -> bool:
        return self.config.host_copy and self.hosts > 1

    @property
    def weights_tier(self) -> str:
        return "device" if self.resident else self._tier(self.config.offload_parameters)

    @property
    def optimizer_tier(self) -> str:
        """Where the masters, the gradient shards and the optimizer's state lie."""
        return self._tier(self.config.offload_optimizer)

    @property
    def offloads(self) -> bool:
        """Whether any of the model's states lie off the device."""
        return self.weights_tier != "device" or self.optimizer_tier != "device"

    def reduce_columns(self, widest_block: int) -> int:
        """The most elements of each shard that one reduce-scatter takes, given the widest shard of a block.

        A CPU works in tiles that fit its cache. On a GPU a block goes whole, and only what is far larger in tiles.
        """
        if self.device.type == "cpu":
            return tile_columns(self.device, self.ranks)
        least, most = (max(1, size // self.ranks // ALIGNMENT) * ALIGNMENT for size in _GPU_SEND_BUFFER)
        columns = min(max(widest_block, least), most)
        return columns if self.optimizer_tier == "device" else min(columns, tile_size(self.device))

    @property
    def update_size(self) -> int:
        """The most elements in one call of an elementwise optimizer."""
        if self.device.type == "cpu" or self.offloads:
            return tile_size(self.update_device)
        return _GPU_UPDATE if self.config.state_precision == "fp32" else _GPU_UPDATE // 2  # its state is decoded too

    def gradient_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return master_dtype(dtype) if self.config.grad_precision == "fp32" else DTYPES[self.config.grad_precision]

    def _tier(self, asked: str | None) -> str:
        return "device" if not asked or asked == self.device.type else asked


def is_real(dtype: torch.dtype) -> bool:
    """Whether `dtype` can be cast and trained: integers and 8-bit floats are quantized values, which cannot."""
    return dtype.is_floating_point and dtype.itemsize > 1


def master_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if is_real(dtype) else dtype
