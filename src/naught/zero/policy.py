"""What a stage keeps resident, and in which precision. Pure: it allocates nothing."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from naught.config import Config
from naught.layout import Layout, Span

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Policy:
    config: Config
    ranks: int
    device: torch.device
    shared: bool  # whether the ranks can keep one copy of the weights between them

    @property
    def resident(self) -> bool:
        """Whether the whole weights are always at hand, so that a gather has nothing to do."""
        return self.config.stage < 3 or (self.shared and not self._offloads(self.config.offload_parameters))

    @property
    def one_copy(self) -> bool:
        """Whether the whole weights are shared. At stage 0 they cannot be, since every rank updates them all."""
        return self.resident and self.shared and self.config.stage > 0

    @property
    def holds_gradients(self) -> bool:
        """Whether a rank adds up whole gradients, so as to reduce once per step."""
        if self.ranks == 1 and self.config.pipeline_parallel > 1:  # its shard is whole, so rounds add straight into it
            return not self._offloads(self.config.offload_optimizer)
        return self.config.stage < 2 and self.ranks > 1

    @property
    def gradient_in_place(self) -> bool:
        """Whether the gradient shard is a part of the whole gradient that is held."""
        return self.holds_gradients and (self.config.stage == 0 or not self._offloads(self.config.offload_optimizer))

    @property
    def update_device(self) -> torch.device:
        return torch.device("cpu") if self.config.offload_optimizer else self.device

    def owned(self, layout: Layout, rank: int) -> Span:
        """The elements that `rank` updates."""
        return layout.whole if self.config.stage == 0 else layout.shard(rank)

    def compute_dtype(self, given: torch.dtype, batch_norm: bool) -> torch.dtype:
        if self.config.precision is None or not is_real(given):
            return given
        return torch.float32 if batch_norm else DTYPES[self.config.precision]

    def has_master(self, dtype: torch.dtype) -> bool:
        """Whether trainable weights of `dtype` need a master copy beside them."""
        far = self._offloads(self.config.offload_parameters)
        return dtype != master_dtype(dtype) or (self.update_device != self.device and not far)

    def gradient_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return master_dtype(dtype) if self.config.grad_precision == "fp32" else DTYPES[self.config.grad_precision]

    def _offloads(self, tier: str | None) -> bool:
        return tier == "disk" or (tier == "cpu" and self.device.type != "cpu")


def is_real(dtype: torch.dtype) -> bool:
    """Whether `dtype` can be cast and trained: integers and 8-bit floats are quantized values, which cannot."""
    return dtype.is_floating_point and dtype.itemsize > 1


def master_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if is_real(dtype) else dtype
