"""Decides which units stay gathered, and lets autograd save a weight without keeping it.

Note [Saved weights]
Autograd keeps the weights that backward will need, which would keep every unit gathered. So a hook saves only
where the weight lies, and gathers its unit when backward asks for it. Backward thus needs no knowledge of the
model's outputs, and gathers just what it uses.
"""

from __future__ import annotations

import bisect
import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from naught import private
from naught.comm.plan import Op, Schedulable
from naught.errors import UsageError
from naught.memory.pool import Pool
from naught.zero.flat import FlatBuffer, ParamInfo, Place, Places
from naught.zero.unit import State, Unit


class _SavedWeight(NamedTuple):
    unit: Unit
    info: ParamInfo
    version: int
    dtype: torch.dtype
    geometry: tuple[int, torch.Size, tuple[int, ...]]


def changed_since_forward(info: ParamInfo) -> UsageError:
    return UsageError(
        f"Backward needs {info.name} as it was in the forward pass, but a step or a write has changed it since. "
        "Call backward before optimizer.step(), or run the forward pass again."
    )


class Residency:
    """Keeps the units in use, the one that was used last in case it is needed again, and `budget` bytes of others.

    Backward begins where forward ended, and the next forward where backward ended, so the budget goes to the units
    that were used last. While passes go forward only, those that were used first are the next to be needed.
    """

    def __init__(self, in_backward: Callable[[], None], budget: int) -> None:
        self._in_backward, self._budget = in_backward, budget
        self._forward_only = False
        self._gathered: dict[Unit, bool] = {}  # oldest use first; True once the unit is not expected to be needed
        self._by_memory: dict[int, tuple[Unit, FlatBuffer]] = {}
        self._held: set[Unit] = set()
        self._left: Places = weakref.WeakKeyDictionary()
        self._wait_for_turn: Callable[[Unit], None] | None = None

    @contextlib.contextmanager
    def taking_turns(self, wait_for_turn: Callable[[Unit], None]) -> Iterator[None]:
        """Call `wait_for_turn` before each use of a unit, and release none at the end of a pass: others follow."""
        self._wait_for_turn = wait_for_turn
        try:
            yield
        finally:
            self._wait_for_turn = None

    def begin_forward(self, forward_only: bool) -> None:
        self._forward_only = forward_only

    def _idle(self) -> list[Unit]:
        return [each for each in self._gathered if each.state is State.GATHERED and each not in self._held]

    def hold(self, unit: Unit, then: Sequence[tuple[Schedulable, Op]]) -> None:
        """Start to gather a unit, and keep it until `let_go`: a pipeline runs several micro-batches through it."""
        self._held.add(unit)
        unit.prefetch(then)

    def let_go(self, unit: Unit) -> None:
        self._held.discard(unit)
        if unit in self._gathered:
            self._release(unit)
        else:
            unit.release()

    def gather(self, unit: Unit) -> None:
        if self._wait_for_turn is not None:
            self._wait_for_turn(unit)
        if unit.state is State.RELEASED:
            last = next(reversed(self._gathered), None)
            self._keep_within(self._budget, [each for each in self._idle() if each is not last or self._gathered[each]])
        unit.gather()
        if not unit.resident:
            if self._gathered.pop(unit, None) is None:
                self._by_memory |= {flat.full.data_ptr(): (unit, flat) for flat in unit.flats if flat.full is not None}
            self._gathered[unit] = False

    def done_with(self, unit: Unit) -> None:
        """Let the next gather have this unit's buffer. Until then, using it again costs nothing."""
        if unit in self._gathered:
            self._gathered[unit] = True

    def end_pass(self) -> None:
        if self._wait_for_turn is None:
            self._keep_within(self._budget, self._idle())

    def release_idle(self) -> None:
        """Release all that is not in use, because the weights may be about to change."""
        self._keep_within(0, self._idle())

    def _keep_within(self, budget: int, idle: list[Unit]) -> None:
        kept = set()
        for unit in (idle if self._forward_only else reversed(idle)) if budget else ():
            if unit.nbytes <= budget:
                budget -= unit.nbytes
                kept.add(unit)
        for unit in idle:
            if unit not in kept:
                self._release(unit)

    def _release(self, unit: Unit) -> None:
        del self._gathered[unit]
        for flat in unit.flats:
            assert flat.full is not None
            del self._by_memory[flat.full.data_ptr()]
            self.leave(flat.full.untyped_storage(), flat.places)
        unit.release()

    def leave(self, storage: torch.UntypedStorage, places: list[Place]) -> None:
        """Note memory that parameters have shown, and show no longer. See Note [Kept views]."""
        self._left[storage] = places

    def take_left(self, pool: Pool) -> Places:
        """The memory that has been left since the last call. What the pool has lent again had no views."""
        left, self._left = self._left, weakref.WeakKeyDictionary()
        for storage in [storage for storage in left if pool.is_lent(storage)]:
            del left[storage]
        return left

    def saving(self, over_others: bool) -> contextlib.AbstractContextManager[object]:
        """A context in which autograd saves weights by reference.

        A checkpoint must see the same tensors saved when it recomputes. A unit's forward always runs in this
        context, but a stray read may be guarded only the second time, so it leaves others' hooks alone.
        """
        outer = private.saved_tensor_hooks()
        if outer is not None:
            ours = getattr(getattr(outer[0], "__self__", None), "residency", None) is self
            if ours or not over_others:
                return contextlib.nullcontext()
        return self._hooks(outer)

    def saving_alone(self) -> contextlib.AbstractContextManager[object]:
        """Like `saving`, for a graph that is no part of the pass around it, and that its checkpoints must not see."""
        return self._hooks(None)

    def _hooks(self, outer: Any) -> contextlib.AbstractContextManager[object]:
        saver = _Saver(self, outer)
        return torch.autograd.graph.saved_tensors_hooks(saver.pack, saver.unpack)

    def refer_to(self, tensor: torch.Tensor) -> _SavedWeight | None:
        if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout is not torch.strided:
            return None
        offset = int(tensor.storage_offset())
        try:  # the storage's address, without the cost of an object for it
            found = self._by_memory.get(tensor.data_ptr() - offset * tensor.itemsize)
        except RuntimeError:  # it has no memory. See Note [Proxies]
            return None
        if found is None:
            return None
        unit, flat = found
        element = offset * tensor.dtype.itemsize // flat.dtype.itemsize
        info = flat.infos[bisect.bisect_right(flat.infos, element, key=lambda info: info.span.start) - 1]
        with private.unguarded():
            version = private.version(info.parameter)
        return _SavedWeight(unit, info, version, tensor.dtype, (offset, tensor.shape, tensor.stride()))

    def fetch(self, saved: _SavedWeight) -> torch.Tensor:
        unit, info, version, dtype, (offset, shape, stride) = saved
        with private.unguarded():
            if private.version(info.parameter) != version:
                raise changed_since_forward(info)
        self._in_backward()
        if self._gathered.get(unit) is not False or next(reversed(self._gathered)) is not unit:
            self.gather(unit)
        if info.written is not None and dtype is info.written.dtype:
            return info.written.as_strided(shape, stride, offset - info.span.start)
        assert info.flat.full is not None
        return info.flat.full.view(dtype).as_strided(shape, stride, offset)

    def close(self) -> None:
        self._gathered.clear()
        self._held.clear()
        self._by_memory.clear()


class _Saver:
    """A pair of saved-tensor hooks that takes the weights and passes all else on."""

    def __init__(self, residency: Residency, outer: Any) -> None:
        self.residency = residency
        hooks: Any = outer or (_keep, _check)
        self._pack, self._unpack = hooks

    @private.uncompiled
    def pack(self, tensor: torch.Tensor) -> Any:
        return self.residency.refer_to(tensor) or (self._pack(tensor),)

    @private.uncompiled
    def unpack(self, saved: Any) -> torch.Tensor:
        return self.residency.fetch(saved) if isinstance(saved, _SavedWeight) else self._unpack(saved[0])


def _keep(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return (kept := tensor.detach()), private.version(kept)


def _check(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    tensor, version = saved
    if private.version(tensor) != version:
        raise UsageError(
            f"A tensor of shape {tuple(tensor.shape)} that is needed for gradient computation has been modified by "
            "an inplace operation. Use the operation's out-of-place form."
        )
    return tensor
