"""Checks that a unit's second run saves the same tensors for backward as its first.

Each run takes 64 elements from each saved tensor, in one launch for each dtype. A CPU compares them at once. A GPU
compares all of a step's together, and the result reaches the host with the gradient norm, so it adds no wait.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from naught import private
from naught.activations.store import span
from naught.errors import UsageError

# Relative to a sample's norm. Kernels that add with atomics differ in their last bits from run to run.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 3e-2
_MOST_PENDING = 4096  # comparisons that wait for a step, in a program that takes none


class _Pair(NamedTuple):
    """A row for each sampled tensor of one dtype, from both runs."""

    unit: str
    first: Tensor
    second: Tensor
    tolerance: float


def _differs(unit: str) -> UsageError:
    return UsageError(
        f"recompute ran a {unit} again, but got other activations than in the forward pass, so its gradient would be "
        "wrong. Its forward depends on something that naught cannot restore, such as a global variable or a generator "
        "that is not an attribute of a module. Make that an attribute or an argument, or leave recompute off."
    )


def _rows_that_differ(first: Tensor, second: Tensor, tolerance: float) -> Tensor:
    first, second = first.flatten(1).float(), second.flatten(1).float()
    return (first - second).norm(dim=1) > tolerance * first.norm(dim=1)


class Verifier:
    """The comparisons of one model. `start` and `finish` go around the step's wait for the GPU."""

    def __init__(self) -> None:
        self._pending: list[_Pair] = []
        self._started: list[tuple[list[_Pair], Tensor, torch.cuda.Event]] = []

    def add(self, pair: _Pair) -> None:
        if pair.first.is_cpu:
            if _rows_that_differ(pair.first, pair.second, pair.tolerance).any():
                raise _differs(pair.unit)
            return
        self._pending.append(pair)
        if len(self._pending) >= _MOST_PENDING:
            self.start()
            self.finish()

    def start(self) -> None:
        kinds: dict[tuple[torch.dtype, float], list[_Pair]] = {}
        for pair in self._pending:
            kinds.setdefault((pair.first.dtype, pair.tolerance), []).append(pair)
        self._pending = []
        for (_, tolerance), pairs in kinds.items():
            runs = torch.cat([each.first for each in pairs]), torch.cat([each.second for each in pairs])
            found = _rows_that_differ(*runs, tolerance)
            flags = torch.empty(found.shape, dtype=found.dtype, device="cpu", pin_memory=True)
            flags.copy_(found, non_blocking=True)
            self._started.append((pairs, flags, torch.cuda.current_stream(found.device).record_event()))

    def finish(self) -> None:
        started, self._started = self._started, []
        for pairs, flags, copied in started:
            if not copied.query():
                copied.synchronize()
            if flags.any():
                units = [pair.unit for pair in pairs for _ in range(len(pair.first))]
                raise _differs(units[flags.tolist().index(True)])


def _sample(tensor: Tensor) -> Tensor | None:
    """Eight by eight elements that are spread over a tensor, unless it has gaps, whose contents are undefined."""
    if tensor.layout is not torch.strided or tensor.is_nested or not 0 < (size := span(tensor)) <= tensor.numel():
        return None
    column = max((size - 1) // 63, size >= 8)
    row = (size - 1 - 7 * column) // 7
    sample = tensor.detach().as_strided((8, 8), (row, column))
    return sample.clone() if sample.is_cpu else sample  # on a GPU it keeps the tensor until the unit returns


class Samples:
    """What the runs of one call have saved."""

    def __init__(self, unit: str, verifier: Verifier, like: Tensor | None) -> None:
        """`like` is the unit's first input."""
        self._unit, self._verifier = unit, verifier
        self._shape = () if like is None or like.is_nested else like.shape
        self._kinds: dict[int, tuple[torch.dtype, torch.device]] = {}  # by the place among the saved tensors
        self._first: list[Tensor] | None = None

    def _is_defined(self, tensor: Tensor) -> bool:
        """Kernels also save workspaces and padded statistics, which need no gradient. So does noise on the input."""
        if not tensor.is_floating_point() and tensor.dtype is not torch.bool:
            return False
        if tensor.requires_grad:
            return True
        sizes = zip(reversed(tensor.shape), reversed(self._shape), strict=False)
        return not tensor.is_nested and tensor.dim() <= len(self._shape) and all(a in (1, b) for a, b in sizes)

    @contextlib.contextmanager
    def recording(self, first: bool) -> Iterator[None]:
        """Sample what passes to the checkpoint's hooks. Those end a second run at the last tensor that it saves."""
        hooks = private.saved_tensor_hooks()
        assert hooks is not None
        taken: dict[int, Tensor] = {}
        count, last = 0, max(self._kinds, default=None)

        @torch.compiler.disable
        def pack(tensor: Tensor) -> Any:
            nonlocal count
            if first:
                wanted = type(tensor) is Tensor and self._is_defined(tensor)
            else:
                wanted = self._kinds.get(count) == (tensor.dtype, tensor.device)
            if wanted and (sample := _sample(tensor)) is not None:
                taken[count] = sample
            if count == last and not first:
                self._compare(taken)
            count += 1
            return hooks[0](tensor)

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, hooks[1]):
                yield
            if first:
                self._kinds = {place: (each.dtype, each.device) for place, each in taken.items()}
                self._first = self._stacked(taken)
        finally:
            taken.clear()  # the graph keeps `pack`

    def _stacked(self, taken: dict[int, Tensor]) -> list[Tensor]:
        by_kind: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
        for place, kind in self._kinds.items():
            by_kind.setdefault(kind, []).append(taken[place])
        with torch.autocast("cpu", enabled=False):  # which rejects fp16 in `stack`
            return [torch.stack(samples) for samples in by_kind.values()]

    def _compare(self, taken: dict[int, Tensor]) -> None:
        if self._first is None or taken.keys() != self._kinds.keys():
            return  # torch compares the number of tensors and their shapes
        half = any(dtype.is_floating_point and dtype.itemsize < 4 for dtype, _ in self._kinds.values())
        for first, second in zip(self._first, self._stacked(taken), strict=True):
            self._verifier.add(_Pair(self._unit, first, second, _HALF_TOLERANCE if half else _TOLERANCE))
