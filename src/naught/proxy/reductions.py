"""Reductions of whole tensors: each rank reduces its slice to a number, and the numbers are combined."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Kind = Literal["norm", "sum", "mean", "max", "min", "any", "all"]
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("linalg_vector_norm", "norm", "_foreach_norm"), "norm"),
    **{"sum": "sum", "mean": "mean", "max": "max", "amax": "max", "_foreach_max": "max"},
    **{"min": "min", "amin": "min", "any": "any", "all": "all"},
}


class Reduction(NamedTuple):
    kind: Kind
    order: float = 2.0  # of a norm

    @staticmethod
    def of(name: str, given: dict[str, Any]) -> Reduction | None:
        """The reduction that an operator with these arguments is, if it gives one number for each tensor."""
        if name not in _KINDS or given.get("keepdim") or given.get("dim") not in (None, []):
            return None
        if not given.keys() <= {"self", "ord", "p", "dim", "keepdim", "dtype"}:
            return None
        order = given.get("ord", given.get("p"))
        return Reduction(_KINDS[name], 2.0 if order is None else float(order))

    def takes(self, dtype: torch.dtype) -> bool:
        """Integers may not fit the doubles that travel."""
        counts = dtype is torch.bool and self.kind == "sum"
        return dtype.is_floating_point or counts or self.kind in ("any", "all")

    def result_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.bool if self.kind in ("any", "all") else torch.int64 if dtype is torch.bool else dtype

    @property
    def _combination(self) -> str:
        if self.kind in ("max", "any") or (self.kind == "norm" and self.order == math.inf):
            return "max"
        return "min" if self.kind in ("min", "all") or (self.kind == "norm" and self.order == -math.inf) else "sum"

    @property
    def _is_power(self) -> bool:
        return self.kind == "norm" and self.order not in (0, math.inf, -math.inf)

    def partial(self, values: Tensor) -> Tensor:
        """One slice's part, as a double on its device."""
        if not values.numel():
            nothing = {"sum": 0.0, "max": -math.inf, "min": math.inf}[self._combination]
            return torch.full((), nothing, dtype=torch.float64, device=values.device)
        if values.is_floating_point():
            values = values.to(torch.promote_types(values.dtype, torch.float32))
        if self.kind == "norm":
            norm = torch.linalg.vector_norm(values, self.order).double()
            return norm**self.order if self._is_power else norm
        return getattr(values, "sum" if self.kind == "mean" else self.kind)().double()

    def combine(self, partials: Tensor, sizes: Sequence[int]) -> list[float]:
        """The results, from a matrix with a row for each rank and a column for each tensor."""
        totals = getattr(partials, {"sum": "sum", "max": "amax", "min": "amin"}[self._combination])(0)
        if self.kind == "mean":
            totals = totals / torch.tensor(sizes, device="cpu")
        return (totals ** (1 / self.order) if self._is_power else totals).tolist()
