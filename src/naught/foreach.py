"""Elementwise work on lists of tensors: one launch on a GPU, and tensor by tensor, in the cache, on a CPU."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from naught import private

Pairs = Sequence[tuple[Tensor, Tensor]]  # each a target and its source

_CACHED = 2**20  # elements. Smaller parts cost more in calls than they save in the cache
_this_thread = threading.local()


def copy(pairs: Pairs) -> None:
    if pairs:
        private.foreach("copy_")(*map(list, zip(*pairs, strict=True)))


def add(pairs: Pairs) -> None:
    """Add flat tensors. A CPU converts another dtype into a temporary tensor first, which should fit the cache."""
    if pairs and not pairs[0][0].is_cpu:
        private.foreach("add_")(*map(list, zip(*pairs, strict=True)))
        return
    for target, source in pairs:
        if source.dtype is target.dtype:
            target.add_(source)
        elif target.numel() <= _CACHED:
            target.add_(_widened(source, target.dtype))
        else:
            add(list(zip(target.split(_CACHED), source.split(_CACHED), strict=True)))


def _widened(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to fp32 in memory that the next call reuses: torch's temporaries would leave holes in the heap."""
    if dtype is not torch.float32 or values.itemsize > dtype.itemsize:
        return values
    if not hasattr(_this_thread, "scratch"):
        with torch.inference_mode(False):
            _this_thread.scratch = torch.empty(_CACHED, dtype=dtype, device="cpu")
    return _this_thread.scratch[: values.numel()].view_as(values).copy_(values)


def zero(tensors: Sequence[Tensor]) -> None:
    if tensors:
        private.foreach("zero_")(list(tensors))


def scale(pairs: Sequence[tuple[Tensor, float]]) -> None:
    if pairs:
        private.foreach("mul_")(*map(list, zip(*pairs, strict=True)))


def scaled(tensors: Sequence[Tensor], factors: Sequence[float], dtype: torch.dtype) -> list[Tensor]:
    """Return the products as new tensors, computed in `dtype`."""
    if all(tensor.dtype is dtype for tensor in tensors):
        return list(private.foreach("mul")(list(tensors), list(factors))) if tensors else []
    products = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    copy(list(zip(products, tensors, strict=True)))
    scale(list(zip(products, factors, strict=True)))
    return products


class SquaredNorms:
    """Collects the squared norms of flat tensors of one device, and reads them all with one wait for a GPU."""

    def __init__(self) -> None:
        self._values: list[Tensor] = []  # a GPU's kernel gives norms, and a CPU's quickest gives their squares

    def add(self, tensors: Sequence[Tensor], least: torch.dtype = torch.float32) -> None:
        """Accumulate in the dtype `least`, or in the tensors' own if that is wider."""
        if not tensors:
            return
        dtype = torch.promote_types(tensors[0].dtype, least)
        if tensors[0].is_cpu:
            self._values += [wide.dot(wide) for wide in (tensor.to(dtype) for tensor in tensors)]
        else:
            self._values += private.foreach("norm")(list(tensors), 2, dtype=dtype)

    def extend(self, other: SquaredNorms) -> None:
        self._values += other._values

    def read(self) -> Tensor:
        """Return them in order, as float64 on the CPU."""
        if not self._values:
            return torch.zeros(0, dtype=torch.float64, device="cpu")
        values = torch.stack(self._values)
        return values.double() if values.is_cpu else values.cpu().double().square()
