"""Turns the views of weights that modules keep as attributes into proxies, before they would go stale.

Such a view was taken before `shard`, of memory that the parameter leaves, or in a forward pass, of a gathered copy.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from naught import private
from naught.zero.flat import ParamInfo

Places = Mapping[torch.UntypedStorage, Sequence[tuple[ParamInfo, int]]]  # the weights in a storage, with their offsets


class KeptView(NamedTuple):
    tensor: Tensor
    info: ParamInfo
    offset: int  # in the weight


def _attributes(roots: Sequence[nn.Module]) -> Iterator[Tensor]:
    for module in (module for root in roots for module in root.modules()):
        for name, value in vars(module).items():
            if type(value) is dict and not name.startswith(("_parameters", "_buffers")):
                value = list(value.values())
            for each in value if type(value) in (list, tuple) else [value]:
                if type(each) is Tensor and each.layout is torch.strided and not private.has_spare_key(each):
                    yield each


def places_of(infos: Sequence[ParamInfo]) -> Places:
    """Where parameters lie that have not been sharded yet, if anything else views that memory."""
    places: dict[torch.UntypedStorage, list[tuple[ParamInfo, int]]] = {}
    for info in infos:
        parameter = info.parameter
        plain = type(parameter) is nn.Parameter and not parameter.is_meta and not private.has_spare_key(parameter)
        if plain and parameter.is_contiguous() and private.storage_users(storage := parameter.untyped_storage()) > 2:
            places.setdefault(storage, []).append((info, int(parameter.storage_offset())))
    return places


def find(roots: Sequence[nn.Module], places: Places) -> list[KeptView]:
    found = []
    for tensor in _attributes(roots) if places else ():
        for info, start in places.get(tensor.untyped_storage(), ()):
            offset = int(tensor.storage_offset()) - start
            last = offset + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            if (
                offset >= 0
                and last < info.span.size
                and not info.split
                and tensor.dtype in (info.given_dtype, info.flat.dtype)
            ):
                found.append(KeptView(tensor, info, offset))
    return found


def make_live(views: Sequence[KeptView]) -> None:
    for tensor, info, offset in views:
        with torch.inference_mode(tensor.is_inference()):
            weight = info.engine.tensors.placeholder(info)
            private.set_data(tensor, weight.as_strided(tensor.shape, tensor.stride(), offset))
