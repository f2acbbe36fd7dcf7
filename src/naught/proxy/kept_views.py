"""Turns the views of weights that a program keeps into proxies, before they would go stale.

Note [Kept views]
A plain tensor shares a weight's memory in one process if it was taken from the parameter before `shard` or in a forward
pass, or was given to it as its `.data`. Here the weight leaves that memory. A storage counts its users, so it costs
nothing to know that no such tensor is left. Any that is, is looked for among the modules' attributes and then among all
Python objects, and becomes a proxy in place. What cannot, such as a NumPy array, gets a warning. Resident weights never
move, so their views stay plain, and a write only has to finish before it returns (`Unit.hide_in_transit`).
"""

from __future__ import annotations

import gc
import traceback
import warnings
import weakref
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from naught import private
from naught.errors import NaughtWarning
from naught.proxy.assigned_data import AssignedData
from naught.proxy.places import extent, has_memory, place_of
from naught.proxy.tensor import is_proxy, materialize, source_of, view_like
from naught.zero.flat import ParamInfo, Place, Places
from naught.zero.guard import Borrowed
from naught.zero.states import ModelStates

_KINDS = {Tensor, Borrowed, nn.Parameter}
_UNREACHED = "An autograd graph or another library's object"


def places_of(infos: Sequence[ParamInfo]) -> Places:
    """Where parameters lie that have not been sharded yet. It does not keep their memory."""
    places: Places = weakref.WeakKeyDictionary()
    for info in infos:
        parameter = info.parameter
        if type(parameter) is nn.Parameter and has_memory(parameter) and parameter.numel():
            places.setdefault(parameter.untyped_storage(), []).append(place_of(info, parameter))
    return places


class KeptViews:
    def __init__(self, states: ModelStates, assigned: AssignedData, roots: Callable[[], Sequence[nn.Module]]) -> None:
        self._states, self._assigned, self._roots = states, assigned, roots
        self._lent: weakref.WeakKeyDictionary[torch.UntypedStorage, ParamInfo] = weakref.WeakKeyDictionary()

    def note_lent(self, info: ParamInfo) -> None:
        """`naught.gathered` is about to take its copy back. Views of that stay copies: programs keep them as such."""
        if has_memory(info.parameter) and info.parameter.numel():
            self._lent[info.parameter.untyped_storage()] = info

    def after_write(self, infos: Collection[ParamInfo]) -> None:
        self.make_live(self._states.residency.take_left(self._states.stores.pool), "in a forward pass")
        self.make_live(self._assigned.take_written(infos), "when its `.data` was set")
        if self._lent and not set(self._lent.values()).isdisjoint(infos):
            self._warn_of_lent(set(infos))

    def _warn_of_lent(self, written: set[ParamInfo]) -> None:
        gc.collect()
        stale = [(storage, info) for storage, info in self._lent.items() if info in written]
        for storage, _ in stale:
            del self._lent[storage]
        if stale:
            warnings.warn(
                f"A view of {stale[0][1].name} that was taken inside naught.gathered keeps its old values, though the "
                "weight has changed. Take a `.clone()` if you want those, or take the view outside the block.",
                NaughtWarning,
                stacklevel=1,
            )

    def make_live(self, places: Places, when: str) -> None:
        """Make all that views `places`, where the weights lay `when`, follow the weights."""
        if not _still_viewed(places):
            return
        roots = self._roots()
        # A buffer is saved by one rank, and a parameter is about to be sharded itself.
        plain = {id(each) for root in roots for each in (*root.buffers(), *root.parameters())}
        with private.unguarded(), torch.inference_mode(False):
            _convert(_viewers(_attributes(roots), places, plain), places, in_model=True)
            for generation in 0, 1, 2:  # a view from the last pass is young, and the old objects are many
                if not _still_viewed(places):
                    return
                _convert(_viewers(gc.get_objects(generation), places, plain), places, in_model=False)
            name, holder = next(_left_behind(places), ("", ""))
        if name:
            warnings.warn(
                f"{holder} views the memory that {name} had {when}, and cannot follow the weight: it keeps the old "
                "values, and writes to it do not reach the model. Take views from the parameter after naught.shard "
                "and outside its forward pass, or take a `.clone()` if you want the old values.",
                NaughtWarning,
                stacklevel=1,
            )


def separate(parameters: Sequence[tuple[str, nn.Parameter]]) -> None:
    """Give their own memory to parameters that follow a sharded weight, and are about to be sharded themselves."""
    for name, parameter in (each for each in parameters if is_proxy(each[1])):
        warnings.warn(
            f"{name} shared its memory with {source_of(parameter).name} of a sharded model, but from now on they are "
            "separate. To tie them, make them one object and shard their models together, as a list.",
            NaughtWarning,
            stacklevel=1,
        )
        private.become_ordinary(parameter, materialize(parameter), type(parameter))


def _still_viewed(places: Places) -> bool:
    for storage in list(places):
        if private.storage_users(storage) == 1:
            del places[storage]
    return bool(places)


def _attributes(roots: Sequence[nn.Module]) -> Iterator[Any]:
    for module in (module for root in roots for module in root.modules()):
        for name, value in vars(module).items():
            if type(value) is dict and not name.startswith(("_parameters", "_buffers")):
                value = list(value.values())
            yield from value if type(value) in (list, tuple) else [value]


def _viewers(objects: Iterable[Any], places: Places, but: Container[int] = ()) -> list[Tensor]:
    tensors = {id(each): each for each in objects if type(each) in _KINDS and id(each) not in but}
    return [each for each in tensors.values() if has_memory(each) and each.untyped_storage() in places]


def _overlapping(tensor: Tensor, places: Places) -> list[Place]:
    start, stop = extent(tensor)
    return [place for place in places[tensor.untyped_storage()] if max(start, place.start) < min(stop, place.stop)]


def _convert(tensors: list[Tensor], places: Places, in_model: bool) -> None:
    """`in_model` says that they are the modules' attributes, which move and are cast with the model."""
    under_arrays = set() if in_model else _held_outside_python(tensors)
    for tensor in tensors:
        if id(tensor) in under_arrays:
            continue
        start, stop = extent(tensor)
        for info, first, last, dtype in _overlapping(tensor, places):
            fits = first <= start and stop <= last and tensor.dtype is dtype
            if fits and (in_model or tensor.device == info.flat.device):
                _become_proxy(tensor, info, (start - first) // tensor.itemsize, in_model)


def _held_outside_python(tensors: list[Tensor]) -> set[int]:
    """The ids of those that may be under a NumPy array, which would go on reading their memory after it is freed."""
    suspects = [each for each in tensors if private.may_be_under_array(each)]
    if not suspects:
        return set()
    holders = [each for each in gc.get_referrers(*suspects) if each is not tensors and each is not suspects]
    left = set(map(id, suspects)).difference(map(id, gc.get_referents(*holders)))
    for top in private.running_frames() if left else ():  # the collector does not look into these
        for frame, _ in traceback.walk_stack(top):
            if frame.f_globals is not globals():
                left.difference_update(map(id, frame.f_locals.values()))
    return left


class _Tracked(torch.autograd.Function):
    """A proxy of a whole weight, which passes its gradient on to the parameter in any number of backward passes."""

    @staticmethod
    def forward(context: Any, parameter: Tensor, info: ParamInfo) -> Tensor:
        return info.engine.tensors.weight(info, wide=False)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _become_proxy(tensor: Tensor, info: ParamInfo, offset: int, in_model: bool) -> None:
    like = torch.empty(offset + extent(tensor)[1], device="meta").as_strided(tensor.shape, tensor.stride(), offset)
    if type(tensor) is nn.Parameter:
        private.set_data(tensor, info.engine.tensors.weight(info, tensor.dtype is info.wide_dtype, like))
        return
    if not private.has_history(tensor):
        proxy = info.engine.tensors.weight(info, not in_model and tensor.dtype is info.wide_dtype, like)
        proxy.requires_grad_(tensor.requires_grad and private.view_base(tensor) is None)
    elif private.view_base(tensor) is info.parameter:
        with torch.enable_grad():
            proxy = view_like(_Tracked.apply(info.parameter, info), like)
    else:
        return
    private.become(tensor, proxy)


def _left_behind(places: Places) -> Iterator[tuple[str, str]]:
    """The name of each weight that something still views, and words for that."""
    if _still_viewed(places):
        gc.collect()
    tensors = _viewers(gc.get_objects(), places) if _still_viewed(places) else []
    bases = (base for each in tensors if (base := private.view_base(each)) is not None)
    for tensor in tensors:
        for place in _overlapping(tensor, places):
            yield place.info.name, "A tensor, buffer or NumPy array"
    known = [each.untyped_storage() for each in _viewers([*tensors, *bases], places)]  # other parts of a mapped file
    for storage, inside in places.items():
        if private.storage_users(storage) > 1 + sum(each is storage for each in known):
            yield inside[0].info.name + " or a weight beside it" * (len(inside) > 1), _UNREACHED
