"""Watches the tensors that a program has set as a sharded parameter's `.data`.

In one process the two then share their memory. Here the values are copied, and the tensor becomes a proxy when the
weight is next written (Note [Kept views]): not at once, since most programs only swap weights in and out. Until then a
write to the tensor cannot reach the weight, so it gets a warning. A version does not show such a write, because each
`.data` has its own, so the sums of the tensor's rows are compared.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Collection

import torch
from torch import Tensor

from naught import private
from naught.errors import NaughtWarning
from naught.proxy.places import has_memory, place_of
from naught.proxy.sources import WeightSource
from naught.proxy.tensor import Target, target_of
from naught.zero.flat import ParamInfo, Places


class _Memory:
    """The memory of a plain tensor. It is kept until a check finds that the program has dropped it."""

    def __init__(self, info: ParamInfo, tensor: Tensor) -> None:
        self.storage, self.place = tensor.untyped_storage(), place_of(info, tensor)
        self._dtype, self._geometry = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())
        self._sums = self._row_sums()

    @property
    def used(self) -> bool:
        return private.storage_users(self.storage) > 1

    def _row_sums(self) -> Tensor:
        values = torch.empty(0, dtype=self._dtype, device=self.storage.device)
        if self.storage.nbytes() >= self.place.stop:
            values.set_(self.storage, *self._geometry)
        rows = values.flatten(1) if values.dim() > 1 else values.reshape(-1, 1)
        return rows.float().sum(1).view(torch.int32)  # as bits, so that NaN equals itself

    def has_changed(self) -> bool:
        """Whether it was written since the last call."""
        before, self._sums = self._sums, self._row_sums()
        return not torch.equal(before, self._sums)


class AssignedData:
    def __init__(self) -> None:
        self._plain: dict[ParamInfo, _Memory] = {}
        self._proxies: dict[ParamInfo, weakref.ref[Target]] = {}  # of gradients and optimizer state
        self._partners: dict[ParamInfo, weakref.ref[ParamInfo]] = {}  # weights that `.data` has tied, in any model

    def note(self, info: ParamInfo, value: Tensor) -> None:
        """`parameter.data = value` has copied it. They differ after the next write, unless `.data` is set again."""
        self.forget(info)
        self.check([each for each, memory in self._plain.items() if not memory.used])  # frees temporary tensors
        if (target := target_of(value)) is None:
            if has_memory(value):
                self._plain[info] = _Memory(info, value)
        elif not isinstance(target.source, WeightSource):
            self._proxies[info] = weakref.ref(target)
        elif (other := target.source.info) is not info:
            self._partners[info], other.engine.assigned._partners[other] = weakref.ref(other), weakref.ref(info)

    def forget(self, info: ParamInfo) -> None:
        self.check([info])
        self._plain.pop(info, None)
        self._proxies.pop(info, None)
        if (other := self._partner(info)) is not None:
            other.engine.assigned._partners.pop(other, None)
        self._partners.pop(info, None)

    def _partner(self, info: ParamInfo) -> ParamInfo | None:
        return self._partners[info]() if info in self._partners else None

    def check(self, infos: Collection[ParamInfo] | None = None) -> None:
        """Warn of writes that have not reached these weights, or any."""
        for info in list(self._plain) if infos is None else infos:
            if (memory := self._plain.get(info)) is None:
                continue
            if not memory.used:
                del self._plain[info]
            if memory.has_changed():
                _warn(
                    f"A tensor that was set as the `.data` of {info.name} has been written to since. Sharded, the "
                    "weight is a copy of it, and has not changed. Set `.data` again, or write to the parameter."
                )

    def take_written(self, infos: Collection[ParamInfo]) -> Places:
        """These weights have been written. Return the memory that should follow them, and warn of what cannot."""
        places: Places = weakref.WeakKeyDictionary()
        for info in infos if self._plain or self._proxies or self._partners else ():
            if (memory := self._plain.get(info)) is not None:
                places.setdefault(memory.storage, []).append(memory.place)
            other, target = self._partner(info), self._proxies[info]() if info in self._proxies else None
            self.forget(info)
            if other is not None:
                _warn(
                    f"One of {info.name} and {other.name} was set as the other's `.data`, which ties them in one "
                    "process. Sharded, they are separate, and only the first has changed. To copy a weight, use "
                    "`.data.copy_()`. To tie two, make them one object before naught.shard."
                )
            if target is not None:
                _warn(
                    f"A view of {target.source.name} was set as the `.data` of {info.name}, which ties them in one "
                    "process. Sharded, they are separate. To copy it, use `.data.copy_()`."
                )
        return places


def _warn(message: str) -> None:
    warnings.warn(message, NaughtWarning, stacklevel=1)
