"""Follows tensors through the code between a model's pieces, where the weights of other chunks are missing.

Note [Stand-ins]
Every chunk runs the user's `loss_fn` from its start, so masks, positions and rotary tables are made where they are
used. A piece that an earlier chunk ran gives a stand-in: a tensor of the right shape, without values. What is computed
from a stand-in is one too. A model can be cut if no stand-in reaches a piece that runs, the loss, or a Python value.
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


def uncuttable(reason: str, fix: str = CARRY_FIX) -> UsageError:
    return UsageError(f"This model cannot run as a pipeline: {reason}. {fix}")


class StandIn(Tensor):
    """A `Tracker` computes with these. Wherever else one turns up, it has gone round the arguments of the blocks."""

    origin: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, read, _ = guard.effects(func, args, kwargs or {})
        for each in (each for each in read if isinstance(each, StandIn)):
            reason = f"{name}() needs {each.origin}, which another chunk computes"
            if private.backward_id() is not None:
                raise uncuttable(f"{reason}, in the replay of a checkpoint", "Set recompute=True in its place.")
            raise uncuttable(reason)
        with private.unguarded():
            return func(*args, **kwargs or {})

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Stand-in of shape {tuple(self.shape)} for {self.origin}, which another chunk computes."

    def __format__(self, format_spec: str) -> str:
        return repr(self)


def _memory(tensor: Tensor) -> Any:
    """What a tensor and its views have in common."""
    try:
        with private.unguarded():
            return tensor.untyped_storage()
    except RuntimeError:  # sparse, or inside vmap
        return None


class Tracker(TorchFunctionMode):
    """Knows of the memory that one pass has made whether it is missing (and what from), or depends on weights."""

    def __init__(self, elsewhere: Callable[[Tensor], str | None]) -> None:
        """`elsewhere` names a parameter that this chunk may not use."""
        super().__init__()
        self._elsewhere = elsewhere
        self._made: weakref.WeakKeyDictionary[Any, str | bool] = weakref.WeakKeyDictionary()
        self.given: dict[int, Tensor] = {}  # by id, the values that were received for parameters
        self.refusal: UsageError | None = None  # kept, in case the user's code swallows it

    def refuse(self, reason: str, fix: str = CARRY_FIX) -> NoReturn:
        self.refusal = self.refusal or uncuttable(reason, fix)
        raise self.refusal

    def stand_in(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, origin: str) -> Tensor:
        # Integers may become indices, so they must be harmless ones.
        make = torch.empty if dtype.is_floating_point and device.type == "cpu" else torch.zeros
        return self._as_stand_in(make(shape, dtype=dtype, device=device), origin)

    def _as_stand_in(self, tensor: Any, origin: str) -> Tensor:
        tensor.__class__, tensor.origin = StandIn, origin
        self.mark([tensor], origin)
        return tensor

    def mark(self, tensors: Iterable[Tensor], state: str | bool) -> None:
        for memory in map(_memory, tensors):
            if memory is not None:
                self._made[memory] = state

    def _state(self, tensor: Tensor) -> str | bool | None:
        if isinstance(tensor, StandIn):
            return tensor.origin
        if isinstance(tensor, nn.Parameter):
            return self._elsewhere(tensor) or True
        memory = _memory(tensor)
        return False if memory is None else self._made.get(memory)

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
            self._check_door(tensor, self._state(tensor), user)

    def _check_door(self, tensor: Tensor, state: str | bool | None, user: str) -> None:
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
            self._check_door(tensor, state, f"{name}()")
        result = func(*args, **kwargs)
        made = [each for each in [*tensors_in(result), *written] if not isinstance(each, nn.Parameter)]
        if True in states:
            self.mark(made, True)
        elif made:
            inputs = [_memory(tensor) for tensor in read]
            self.mark([t for t in made if self._state(t) is None and not any(_memory(t) is m for m in inputs)], False)
        return result

    def _without_values(self, func: Any, name: str, args: Any, kwargs: Any, written: list[Tensor], origin: str) -> Any:
        def blank(value: Any) -> Any:
            weight = isinstance(value, nn.Parameter | guard.ReadOnly)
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
            id(memory): memory for t in tensors_in((args, kwargs)) for memory in [_memory(t)] if not self.missing(t)
        }
        for each in tensors_in(result):
            if id(_memory(each)) not in plain:  # as when broadcast_tensors returns an input that has values
                self._as_stand_in(each, origin)
        return result
