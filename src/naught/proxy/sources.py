"""What a proxy stands for: a whole tensor with a parameter's shape, of which this rank has a slice."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from naught.errors import UsageError
from naught.layout import Span
from naught.memory.arena import Resident
from naught.memory.store import Stored, read_into, write_from
from naught.zero.flat import ParamInfo, tp_shard_of
from naught.zero.guard import deleted
from naught.zero.policy import master_dtype

if TYPE_CHECKING:
    from naught.proxy.access import TensorAccess

Address = list[Any]  # names a source on every rank, in JSON's types


class TensorSource(ABC):
    """Spans are in the coordinates of the parameter's flat buffer. `dtype` is the precision that is kept."""

    owner: int | None = None  # the one rank of the shard group that has all of it, if it is not cut like the weights

    def __init__(self, info: ParamInfo, dtype: torch.dtype) -> None:
        self._info, self.dtype = weakref.ref(info), dtype  # a parameter refers to this, and must not keep its model

    @property
    def info(self) -> ParamInfo:
        if (info := self._info()) is None:
            raise deleted()
        return info

    @property
    def access(self) -> TensorAccess:
        return self.info.engine.tensors

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def address(self) -> Address: ...

    @abstractmethod
    def read(self, span: Span, out: Tensor) -> None: ...

    @abstractmethod
    def store(self, values: Tensor) -> None:
        """Replace this rank's slice. All ranks call it."""

    def whole(self) -> Tensor | None:
        """The tensor itself, if this rank has it to itself for now."""
        return None

    def check(self) -> None:
        """Raise if it no longer exists."""
        self.info.engine.states.check_open()

    @property
    def span(self) -> Span:
        info = self.info
        if not info.flat.here or self.owner not in (None, info.flat.group.rank):
            return Span(info.span.start, info.span.start)
        return info.owned if self.owner is None else info.span

    @property
    def layout(self) -> Hashable:
        """Equal, and then on all ranks, for two sources of which each rank has the same elements."""
        info, flat = self.info, self.info.flat
        cut = None if flat.policy.config.stage == 0 or flat.group.size == 1 else (info.span.start, flat.layout.width)
        return flat.group.groups, flat.policy.update_device, info.span.size, cut, info.placement, self.owner

    @property
    def spans_job(self) -> bool:
        """Whether it takes ranks outside this shard group to put it together."""
        return self.info.placement.tensor_split or self.info.placement.mesh.pipeline > 1

    def load(self) -> Tensor:
        """This rank's slice, on the device that updates it. After a change, `store` must follow."""
        span = self.span
        values = torch.empty(span.size, dtype=self.dtype, device=self.info.flat.policy.update_device)
        if span.size:
            self.read(span, values)
        return values

    def slice_of(self, whole: Tensor) -> Tensor:
        """This rank's slice of a plain tensor with as many elements."""
        info = self.info
        elements = tp_shard_of(whole.reshape(info.full_shape), info.split) if info.split else whole
        return elements.reshape(-1)[self.span.within(info.span)].to(info.flat.policy.update_device)


class WeightSource(TensorSource):
    def __init__(self, info: ParamInfo) -> None:
        super().__init__(info, master_dtype(info.flat.dtype))

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def address(self) -> Address:
        return ["weight", self.access.number_of(self.info)]

    @property
    def spans_job(self) -> bool:
        return self.info.placement.tensor_split or not self.info.flat.here

    def check(self) -> None:
        super().check()
        self.info.engine.assigned.check([self.info])

    def whole(self) -> Tensor | None:
        return self.info.parameter.data if self.info.lent else None

    def read(self, span: Span, out: Tensor) -> None:
        self.info.flat.read_precise(span, out)

    def store(self, values: Tensor) -> None:
        self.access.begin_write(self.info)
        if self.span.size:
            self.info.flat.write(self.span, values)


class GradSource(TensorSource):
    """One gradient of a parameter: after `zero_grad` the next is another."""

    def __init__(self, info: ParamInfo) -> None:
        super().__init__(info, master_dtype(info.flat.dtype))
        self.generation = info.engine.states.grad_sync.state(info).generation

    @property
    def name(self) -> str:
        return f"the gradient of {self.info.name}"

    @property
    def address(self) -> Address:
        return ["gradient", self.access.number_of(self.info)]

    def check(self) -> None:
        states = (info := self.info).engine.states
        states.check_open()
        if states.grad_sync.state(info).generation != self.generation:
            raise UsageError(
                f"This tensor stood for {self.name}, which has been dropped or replaced since. To keep a gradient, "
                "take `parameter.grad.clone()`."
            )

    def read(self, span: Span, out: Tensor) -> None:
        self.info.engine.states.grad_sync.read(self.info, span, out)

    def store(self, values: Tensor) -> None:
        self.info.engine.states.grad_sync.replace(self.info, values)


class SliceSource(TensorSource):
    """A result that stays sharded, such as the state of an optimizer that runs in lockstep."""

    def __init__(self, info: ParamInfo, values: Tensor) -> None:
        super().__init__(info, values.dtype)
        self.stored: Stored = Resident(values)
        self.number = self.access.add_slices(self)

    @property
    def name(self) -> str:
        return f"the optimizer state of {self.info.name}"

    @property
    def address(self) -> Address:
        return ["slices", self.number]

    def load(self) -> Tensor:
        return self.stored.tensor if isinstance(self.stored, Resident) else super().load()

    def read(self, span: Span, out: Tensor) -> None:
        read_into(out, self.stored, span.start - self.span.start)

    def store(self, values: Tensor) -> None:
        if not (isinstance(self.stored, Resident) and self.stored.tensor is values):
            write_from(values, self.stored)


class CopySource(TensorSource):
    """The old values of a weight, for views that were taken before `parameter.data` was set."""

    def __init__(self, info: ParamInfo, values: Tensor) -> None:
        super().__init__(info, values.dtype)
        self._values = values

    @property
    def name(self) -> str:
        return f"an earlier value of {self.info.name}"

    @property
    def address(self) -> Address:
        raise AssertionError("no other rank is asked for it")

    def whole(self) -> Tensor:
        return self._values

    def read(self, span: Span, out: Tensor) -> None:
        raise AssertionError("it is used whole")

    def store(self, values: Tensor) -> None:
        raise AssertionError("it is used whole")
