"""Notices what a unit's forward pass does to its own weights: codebooks, masks, data-dependent initialization.

Note [Writes in a forward pass]
A bound parameter is a plain one, and a write to it changes only this rank's gathered copy. So the rank keeps the
written tensor (`ParamInfo.written`) and computes with it from then on, as it would under DDP. At the next barrier the
lowest rank that wrote gives its values to all, and changed elements reach the masters.

A parameter's version tells of most writes. `.data` has a version of its own, so `nn.Parameter.data` is replaced by a
property that keeps what it hands out. Where ranks share one copy of the weights, a write has to be seen before it
happens, so the in-place methods of `nn.Parameter` are replaced too. Neither changes anything for other parameters.

A view that is kept from a forward pass stays plain until the next step (Note [Kept views]). A write to it in between
reaches no master. The same versions show that, and `check_views` warns of it.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from naught import private
from naught.errors import NaughtWarning
from naught.zero.flat import ParamInfo

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
WRITING_DUNDERS = {"__setitem__", *(f"__i{operator}__" for operator in _OPERATORS)}
_KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_", "set_"}
# A `.detach()` of a `.data` tensor has its version, but does not keep it alive. A program keeps the view of an early
# pass or of a recent one, so this many of the first and of the latest are followed even when they are gone.
_ALIASES = 32


class Alias:
    """Follows the version of a `.data` tensor, without keeping it or its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.version = weakref.ref(tensor), private.version(tensor)
        with torch.inference_mode(False):
            self._counter = tensor.detach()
            private.set_data(self._counter, tensor.new_empty(0))

    @property
    def alive(self) -> bool:
        return self._tensor() is not None

    @property
    def written(self) -> bool:
        return private.version(self._counter) != self.version


def check_views(infos: Iterable[ParamInfo]) -> None:
    """Warn of writes through plain views since the last call. The parameters must be unguarded."""
    for info in infos:
        version = private.version(info.parameter)
        unseen = info.version not in (None, version) and not info.lent and id(info.parameter) not in _watched
        if unseen or (info.aliases and any(alias.written for alias in info.aliases)):
            warnings.warn(
                f"{info.name} was written through a view that was taken in its forward pass. Such a write changes only "
                "this rank's gathered copy, and may be lost. Write to the parameter, or to a view that is taken "
                "outside the forward pass.",
                NaughtWarning,
                stacklevel=1,
            )
            info.aliases = ()
        info.version = version


class Watch:
    """One parameter, while its unit is bound."""

    __slots__ = ("address", "aliases", "assigned", "info", "own", "version")

    def __init__(self, info: ParamInfo) -> None:
        self.info, self.own = info, info.written is not None
        self.version, self.address = private.version(info.parameter), info.parameter.data_ptr()
        self.aliases: tuple[Tensor, ...] = ()
        self.assigned: Tensor | None = None  # what its `.data` was last set to
        _watched[id(info.parameter)] = self

    def before_write(self) -> None:
        """Leave the copy that other ranks compute with."""
        parameter, policy = self.info.parameter, self.info.flat.policy
        if not self.own and policy.one_copy and policy.ranks > 1 and parameter.data_ptr() == self.address:
            with torch.inference_mode(False):
                private.set_data(parameter, private.get_data(parameter).clone())
            self.own, self.address = True, parameter.data_ptr()

    def note_assigned(self, value: Tensor) -> None:
        """Memory of a bound weight is not the program's own, so that weight's proxy takes its place."""
        self.assigned = value
        if private.has_storage(value) and not private.has_spare_key(value):
            for other in _watched.values():
                if 0 <= value.data_ptr() - other.address < other.info.span.size * other.info.flat.dtype.itemsize:
                    self.assigned = other.info.engine.tensors.weight(other.info, wide=False)

    def end(self) -> bool:
        """Stop watching, and return whether it was written."""
        info, parameter = self.info, self.info.parameter
        _watched.pop(id(parameter), None)
        written = private.version(parameter) != self.version or parameter.data_ptr() != self.address
        if written:
            info.version = None
        if self.aliases:
            new = [Alias(alias) for alias in self.aliases if not alias.is_inference()]
            written = written or any(alias.version for alias in new)
            self.aliases = ()
            known = [*info.aliases, *new]
            first, between, latest = known[:_ALIASES], known[_ALIASES:-_ALIASES], known[_ALIASES:][-_ALIASES:]
            info.aliases = (*first, *(alias for alias in between if alias.alive or alias.written), *latest)
        return written


_watched: dict[int, Watch] = {}


def _get_data(parameter: nn.Parameter) -> Tensor:
    if (watch := _watched.get(id(parameter))) is None:
        return private.get_data(parameter)
    watch.before_write()
    with torch.inference_mode(False):
        watch.aliases += (alias := private.get_data(parameter),)
    return alias


def _set_data(parameter: nn.Parameter, value: Tensor) -> None:
    if (watch := _watched.get(id(parameter))) is not None:
        watch.note_assigned(value)
        if private.has_spare_key(value):
            value = value.detach().to(parameter.dtype, copy=True)
    private.set_data(parameter, value)


def _set(parameter: nn.Parameter, *args: Any, **kwargs: Any) -> Tensor:
    """Registering a parametrization sets a parameter to itself, and peft does that in every forward pass."""
    return parameter if len(args) == 1 and args[0] is parameter else Tensor.set_(parameter, *args, **kwargs)


_torchs_new = nn.Parameter.__new__


def _new(kind: type[nn.Parameter], data: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A new parameter that is made of a sharded one, as by weight_norm, gets a copy of its values."""
    if isinstance(data, Tensor) and type(data).__module__.startswith(("naught.zero.", "naught.proxy.")):
        data = data.detach().clone()
    return _torchs_new(kind, data, *args, **kwargs)


def _announced(name: str) -> Callable[..., Any]:
    method = getattr(Tensor, name)

    @functools.wraps(method)
    def write(parameter: nn.Parameter, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (watch := _watched.get(id(parameter))) is not None:
            watch.before_write()
        return method(parameter, *args, **kwargs)

    return write


@functools.cache
def install(one_copy: bool) -> None:
    replaced: dict[str, Any] = {"data": property(_get_data, _set_data), "set_": _set, "__new__": staticmethod(_new)}
    if one_copy:
        in_place = {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")} - _KEEP_VALUES
        replaced |= {name: _announced(name) for name in in_place | WRITING_DUNDERS}
    for name, value in replaced.items():
        setattr(nn.Parameter, name, value)
