"""The tensor class that stands for a sharded tensor, or for a view of one.

Note [Proxies]
Outside its unit's forward pass, a parameter's `.data`, its `.grad` and its optimizer state are proxies: tensors with
the true shape and strides, and no memory. A proxy's storage names its source, and it has a dispatch key of its own,
so every operator reaches proxy/dispatch.py: also from TorchScript, and on a plain tensor that was given a proxy as its
`.data`. A released parameter is such a tensor. Views are free, and never stale. An operator takes one of three ways:

    elementwise, in place      on each rank's slice of the masters          no traffic
    a reduction of everything  on the slices, and then combined             scalars
    anything else              gather, compute, write the slices back       that tensor

One rank may read alone: the others serve (`CollectiveScheduler.ask`), and the result is a plain tensor. A write is a
barrier, so a write by some ranks alone is a named error. In *lockstep*, inside the `step` of an optimizer that naught
does not know, all ranks run the same code: nothing needs a barrier, and elementwise results stay sharded.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from naught import private
from naught.errors import UsageError
from naught.proxy.sources import TensorSource, WeightSource


class NeedsMemory(UsageError):
    """A proxy was asked for its address."""


@dataclass(eq=False)
class Target:
    """What a proxy and its views stand for. Setting `parameter.data` leaves earlier views with the old values."""

    source: TensorSource


class Proxy(Tensor):
    __torch_function__ = torch.nn.Parameter.__torch_function__

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return private.spare_key_kernel(operator, *args, **kwargs or {})

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        """`parameter.grad.data = value` replaces the gradient. Any other proxy just stands for something else."""
        source = source_of(self)
        if not source.access.set_data(self, value):
            private.set_data(self, value if is_proxy(value) else source.access.proxy_of_copy(source.info, value))

    def numpy(self, *, force: bool = False) -> Any:
        array = materialize(self).requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # it is a copy, so a write to it would be lost
        return array

    # These two take the device from the dispatch key.
    def new(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        return torch.empty(0, dtype=self.dtype, device=self.device).new(*args, **kwargs)

    def new_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.new().new_tensor(*args, **kwargs)

    def tolist(self) -> Any:
        return materialize(self).tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return materialize(self).requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return materialize(self).requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def _memory(self) -> Tensor:
        """Weights in the compute dtype lie somewhere whole, at least for as long as this object keeps them."""
        source = source_of(self)
        if not isinstance(source, WeightSource) or self.dtype != source.info.flat.dtype or source.access.lockstep:
            raise NeedsMemory(f"No rank has the memory of {source.name}, which is sharded. Use a `.clone()` of it.")
        self._kept = view_like(source.access.compute_weight(source), self)
        return self._kept

    def data_ptr(self) -> int:
        return self._memory().data_ptr()

    def untyped_storage(self) -> Any:
        return self._memory().untyped_storage()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return (
            f"Sharded tensor for {source_of(self).name}: shape {tuple(self.shape)}, {self.dtype}, on {self.device}. "
            "`.clone()` gathers its values."
        )

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 else repr(self)


private.allow_foreach(Proxy)


def make_proxy(target: Target, like: Tensor, device: torch.device, kind: type[Tensor] = Proxy) -> Tensor:
    """A proxy with the dtype and geometry of `like`, which count from the source's first element."""
    if like.is_inference() == torch.is_inference_mode_enabled():  # as a rule; the context costs as much as the rest
        tensor = private.tensor_without_memory(kind, like, device)
    else:
        with torch.inference_mode(like.is_inference()):
            tensor = private.tensor_without_memory(kind, like, device)
    vars(Tensor.untyped_storage(tensor))["naught_target"] = target
    return tensor


@functools.lru_cache(maxsize=1024)
def _contiguous(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False), private.without_dispatch_modes():
        return torch.empty(shape, dtype=dtype, device="meta")


def whole_proxy(target: Target, dtype: torch.dtype, shape: torch.Size | None = None) -> Tensor:
    info = target.source.info
    return make_proxy(target, _contiguous(info.full_shape if shape is None else shape, dtype), info.flat.device)


def target_of(value: Any) -> Target | None:
    if type(value) is Proxy:
        return vars(Tensor.untyped_storage(value)).get("naught_target")
    if not (isinstance(value, Tensor) and private.has_spare_key(value)):
        return None
    with private.unguarded():
        return vars(Tensor.untyped_storage(value)).get("naught_target")


def is_proxy(value: Any) -> bool:
    return target_of(value) is not None


def source_of(proxy: Tensor) -> TensorSource:
    target = target_of(proxy)
    assert target is not None
    return target.source


def is_whole(proxy: Tensor, source: TensorSource) -> bool:
    """Whether a proxy has all the elements of its source, in their order. Its shape may be another."""
    return proxy.is_contiguous() and not proxy.storage_offset() and proxy.numel() == source.info.full_shape.numel()


def view_like(whole: Tensor, proxy: Tensor) -> Tensor:
    """The view of a source's plain values that `proxy` is of the source."""
    return whole.as_strided(proxy.shape, proxy.stride(), int(whole.storage_offset()) + int(proxy.storage_offset()))


def materialize(proxy: Tensor, device: torch.device | None = None) -> Tensor:
    """A plain copy. One rank may ask for it alone."""
    source = source_of(proxy)
    source.check()
    with private.unguarded():
        whole = source.access.read(source, source.access.lockstep, proxy.dtype)
        return view_like(whole, proxy).to(device or proxy.device, proxy.dtype, copy=True)
