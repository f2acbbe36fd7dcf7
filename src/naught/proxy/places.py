"""Where in its storage a plain tensor lies."""

from __future__ import annotations

from torch import Tensor

from naught import private
from naught.zero.flat import ParamInfo, Place


def has_memory(tensor: Tensor) -> bool:
    return private.has_storage(tensor) and not tensor.is_meta and not private.has_spare_key(tensor)


def extent(tensor: Tensor) -> tuple[int, int]:
    """The first byte, and the one after the last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + (last + 1) * tensor.itemsize * (tensor.numel() > 0)


def place_of(info: ParamInfo, tensor: Tensor) -> Place:
    """The place of a tensor that holds this weight."""
    return Place(info, *extent(tensor), tensor.dtype if tensor.is_contiguous() else None)
