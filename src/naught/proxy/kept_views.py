"""Turns the views of weights that a program keeps into proxies, before they would go stale.

Note [Kept views]
A plain view of a weight was taken before `shard`, of memory that the parameter has left, or in a forward pass, of a
gathered copy. A storage counts its users, so it costs nothing to know that there is none. If there is, it is looked for
among the modules' attributes and then among all Python objects, and each tensor that is found becomes a proxy in
place. What cannot, such as a NumPy array, gets a warning. Resident weights never move, so their views stay plain, and a
write only has to finish before it returns (`Unit.hide_in_transit`).
"""

from __future__ import annotations

import gc
import traceback
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from naught import private
from naught.errors import NaughtWarning
from naught.proxy.tensor import view_like
from naught.zero.flat import ParamInfo, Place, Places
from naught.zero.guard import Borrowed

_KINDS = {Tensor, Borrowed, nn.Parameter}
_UNREACHED = "An autograd graph or another library's object"


def places_of(infos: Sequence[ParamInfo]) -> Places:
    """Where parameters lie that have not been sharded yet. It does not keep their memory."""
    places: Places = weakref.WeakKeyDictionary()
    for info in infos:
        parameter = info.parameter
        if type(parameter) is nn.Parameter and _has_memory(parameter) and parameter.numel():
            place = Place(info, *_extent(parameter), parameter.dtype if parameter.is_contiguous() else None)
            places.setdefault(parameter.untyped_storage(), []).append(place)
    return places


def make_live(roots: Sequence[nn.Module], places: Places, taken: str) -> None:
    """Make all that views `places`, which the weights have left, follow the weights. `taken` says when it was taken."""
    if not _still_viewed(places):
        return
    with private.unguarded(), torch.inference_mode(False):
        _convert(_viewers(_attributes(roots), places), places, in_model=True)
        for generation in 0, 1, 2:  # a view from the last pass is young, and the old objects are many
            if not _still_viewed(places):
                return
            _convert(_viewers(gc.get_objects(generation), places), places, in_model=False)
        for name, holder in _left_behind(places):
            warnings.warn(
                f"{holder} views the memory that {name} had {taken}. It keeps that memory and its old values, and "
                "writes to it do not reach the model. Take views from the parameter after naught.shard and outside "
                "its forward pass, or take a `.clone()` if you want the old values.",
                NaughtWarning,
                stacklevel=1,
            )
            break


def _has_memory(tensor: Tensor) -> bool:
    return private.has_storage(tensor) and not tensor.is_meta and not private.has_spare_key(tensor)


def _extent(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage in which a tensor lies."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + (last + 1) * tensor.itemsize * (tensor.numel() > 0)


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


def _viewers(objects: Iterable[Any], places: Places) -> list[Tensor]:
    tensors = {id(each): each for each in objects if type(each) in _KINDS}
    return [each for each in tensors.values() if _has_memory(each) and each.untyped_storage() in places]


def _overlapping(tensor: Tensor, places: Places) -> list[Place]:
    start, stop = _extent(tensor)
    return [place for place in places[tensor.untyped_storage()] if max(start, place.start) < min(stop, place.stop)]


def _convert(tensors: list[Tensor], places: Places, in_model: bool) -> None:
    """`in_model` says that they are the modules' attributes, which move and are cast with the model."""
    under_arrays = set() if in_model else _held_outside_python(tensors)
    for tensor in tensors:
        if type(tensor) is nn.Parameter or id(tensor) in under_arrays:
            continue
        start, stop = _extent(tensor)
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
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient, None


def _become_proxy(tensor: Tensor, info: ParamInfo, offset: int, in_model: bool) -> None:
    like = torch.empty(offset + _extent(tensor)[1], device="meta").as_strided(tensor.shape, tensor.stride(), offset)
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
            yield place.info.name, "Another parameter" if type(tensor) is nn.Parameter else "A tensor or NumPy array"
    known = [each.untyped_storage() for each in _viewers([*tensors, *bases], places)]  # other parts of a mapped file
    for storage, inside in places.items():
        if private.storage_users(storage) > 1 + sum(each is storage for each in known):
            yield inside[0].info.name + " or a weight beside it" * (len(inside) > 1), _UNREACHED
