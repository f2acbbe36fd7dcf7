"""Tracks tensors through the code between a model's leaf modules, where other chunks' results are missing.

Note [Placeholders]
Every chunk runs the user's `loss_fn` from its start, so masks, positions and rotary tables are made where they are
used. A module that an earlier chunk ran returns a placeholder: a tensor of the right shape, without values. What is
computed from a placeholder is one too. A model can run as a pipeline if no placeholder reaches a module that runs, the
loss, or a Python value.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from naught import private
from naught.errors import UsageError
from naught.zero import guard
from naught.zero.guard import tensors_in

CARRY_FIX = (
    "Only the arguments of a chunk's first block travel between ranks. Pass the value through every block, as an "
    "argument and a result, or leave pipeline_parallel at 1."
)
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_KEEP_STATISTICS = {"batch_norm", "instance_norm"}


def cannot_pipeline(reason: str, fix: str = CARRY_FIX) -> UsageError:
    return UsageError(f"This model cannot run as a pipeline: {reason}. {fix}")


class Placeholder(Tensor):
    """A tensor without values. Only a `Tracker` computes with it: any other use bypassed the blocks' arguments."""

    origin: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, read, _ = guard.effects(func, args, kwargs or {})
        for each in (each for each in read if isinstance(each, Placeholder)):
            reason = f"{name}() needs {each.origin}, which another chunk computes"
            if private.backward_id() is not None:
                raise cannot_pipeline(f"{reason}, in the replay of a checkpoint", "Set recompute=True in its place.")
            raise cannot_pipeline(reason)
        with private.unguarded():
            return func(*args, **kwargs or {})

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Placeholder of shape {tuple(self.shape)} for {self.origin}, which another chunk computes."

    def __format__(self, format_spec: str) -> str:
        return repr(self)


def _storage(tensor: Tensor) -> Any:
    """The storage that a tensor shares with its views."""
    try:
        with private.unguarded():
            return tensor.untyped_storage()
    except RuntimeError:  # sparse, or inside vmap
        return None


class Tracker(TorchFunctionMode):
    """Records for each storage of one pass whether it has no values (and why), or depends on weights."""

    def __init__(self, elsewhere: Callable[[Tensor], str | None]) -> None:
        """`elsewhere` names a parameter that this chunk may not use."""
        super().__init__()
        self._elsewhere = elsewhere
        self._made: weakref.WeakKeyDictionary[Any, str | bool] = weakref.WeakKeyDictionary()
        self.given: dict[int, Tensor] = {}  # by id, the values that were received for parameters
        self.refusal: UsageError | None = None  # kept, in case the user's code swallows it

    def refuse(self, reason: str, fix: str = CARRY_FIX) -> NoReturn:
        self.refusal = self.refusal or cannot_pipeline(reason, fix)
        raise self.refusal

    def placeholder(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, origin: str) -> Tensor:
        # Integers may be used as indices, so they must be in range.
        make = torch.empty if dtype.is_floating_point and device.type == "cpu" else torch.zeros
        return self._as_placeholder(make(shape, dtype=dtype, device=device), origin)

    def _as_placeholder(self, tensor: Any, origin: str) -> Tensor:
        tensor.__class__, tensor.origin = Placeholder, origin
        self.mark([tensor], origin)
        return tensor

    def mark(self, tensors: Iterable[Tensor], state: str | bool) -> None:
        for storage in map(_storage, tensors):
            if storage is not None:
                self._made[storage] = state

    def _state(self, tensor: Tensor) -> str | bool | None:
        if isinstance(tensor, Placeholder):
            return tensor.origin
        if isinstance(tensor, nn.Parameter):
            return self._elsewhere(tensor) or True
        storage = _storage(tensor)
        return False if storage is None else self._made.get(storage)

    def missing(self, tensor: Tensor) -> str | None:
        """What a tensor would have to be computed from, if it has no values here."""
        return state if isinstance(state := self._state(tensor), str) else None

    def from_weights(self, tensor: Tensor) -> bool:
        return self._state(tensor) is True or tensor.requires_grad

    def is_data(self, tensor: Tensor) -> bool:
        return not self._state(tensor) and not tensor.requires_grad

    def require(self, tensors: Iterable[Tensor], user: str) -> None:
        for tensor in tensors:
            if origin := self.missing(tensor):
                self.refuse(f"{user} needs {origin}, which another chunk has")
            self._check_tracked(tensor, self._state(tensor), user)

    def _check_tracked(self, tensor: Tensor, state: str | bool | None, user: str) -> None:
        if state is None and tensor.grad_fn is not None:
            self.refuse(
                f"{user} uses a tensor of shape {tuple(tensor.shape)} that no block returned, such as an auxiliary "
                "loss that a hook or an attribute hands out. Those of the other chunks would be left out"
            )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.given:
            args, kwargs = private.tree_map(lambda each: self.given.get(id(each), each), (args, kwargs))
        name, read, written = guard.effects(func, args, kwargs)
        states = [self._state(tensor) for tensor in read]
        if origin := next((state for state in states if isinstance(state, str)), None):
            return self._without_values(func, name, args, kwargs, written, origin)
        for tensor, state in zip(read, states, strict=True):
            self._check_tracked(tensor, state, f"{name}()")
        result = func(*args, **kwargs)
        made = [each for each in [*tensors_in(result), *written] if not isinstance(each, nn.Parameter)]
        if True in states:
            self.mark(made, True)
        elif made:
            inputs = [_storage(tensor) for tensor in read]
            self.mark([t for t in made if self._state(t) is None and not any(_storage(t) is m for m in inputs)], False)
        return result

    def _without_values(self, func: Any, name: str, args: Any, kwargs: Any, written: list[Tensor], origin: str) -> Any:
        def blank(value: Any) -> Any:
            weight = isinstance(value, nn.Parameter | guard.Borrowed)
            return torch.zeros((), dtype=value.dtype, device=value.device).expand(value.shape) if weight else value

        needs = f"{name}() outside the blocks needs the values of {origin}, which another chunk has"
        fix = "Do that inside a block or after the last one, or leave pipeline_parallel at 1."
        masks = [each for each in tensors_in(args[1:2]) if each.dtype is torch.bool and self.missing(each)]
        if name in _SHAPED_BY_VALUES or (name == "__getitem__" and masks) or (name == "where" and len(args) == 1):
            self.refuse(needs, fix)
        if any(self._state(each) is None or isinstance(each, nn.Parameter) for each in written):
            self.refuse(f"{name}() writes {origin}, which another chunk has, into a tensor that outlives the pass", fix)
        args, kwargs = private.tree_map(blank, (args, kwargs))
        with private.unguarded(), torch.no_grad():
            result = torch.empty_like(args[0]) if name in _KEEP_STATISTICS else func(*args, **kwargs)
        if not written and not tensors_in(result):
            self.refuse(needs, fix)
        self.mark(written, origin)
        plain = {
            id(storage): storage for t in tensors_in((args, kwargs)) for storage in [_storage(t)] if not self.missing(t)
        }
        for each in tensors_in(result):
            if id(_storage(each)) not in plain:  # as when broadcast_tensors returns an input that has values
                self._as_placeholder(each, origin)
        return result
