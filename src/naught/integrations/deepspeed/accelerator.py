"""`deepspeed.accelerator`: the GPU if there is one, else the CPU."""

from __future__ import annotations

from typing import Any

import torch

# What a script may ask of a machine without a GPU, beyond that which `torch.cpu` has.
_WITHOUT_GPU = {
    **dict.fromkeys(("empty_cache", "reset_peak_memory_stats"), None),
    **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0),
    "is_bf16_supported": True,
}


class Accelerator:
    """The functions of `torch.cuda` or `torch.cpu`, and DeepSpeed's names for devices."""

    def __init__(self) -> None:
        self._gpu = torch.cuda.is_available()

    def device_name(self, device_index: int | None = None) -> str:
        return "cpu" if not self._gpu else "cuda" if device_index is None else f"cuda:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(torch.cuda.current_device() if self._gpu else None)

    def communication_backend_name(self) -> str:
        return "nccl" if self._gpu else "gloo"

    def is_fp16_supported(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._gpu:
            return getattr(torch.cuda, name)
        if name in _WITHOUT_GPU:
            return lambda *_: _WITHOUT_GPU[name]
        return torch.manual_seed if name in ("manual_seed", "manual_seed_all") else getattr(torch.cpu, name)


def get_accelerator() -> Accelerator:
    return Accelerator()
