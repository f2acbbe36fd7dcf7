"""`state_dict`, `load_state_dict` and copying for a sharded optimizer. They use the formats of its own class."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from naught import private
from naught.hardware import check_fits, place_for
from naught.optim.update import LazyDict
from naught.patching import unpatched
from naught.proxy.tensor import is_proxy, materialize
from naught.zero.policy import is_real, master_dtype

_FIX = "Use naught.save for a checkpoint, and naught.export for the weights: they gather nothing."


def _plain(value: Any) -> Any:
    """The same nest with ordinary dicts, which does not change with the optimizer."""
    if isinstance(value, LazyDict) or type(value) is dict:
        return {key: _plain(each) for key, each in value.items()}
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _proxies(value: Any) -> Iterator[Tensor]:
    return (each for each in private.tree_leaves(value) if is_proxy(each) and not isinstance(each, torch.nn.Parameter))


def state_dict(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
    """The state with whole tensors. One rank may ask for it alone."""
    state = _plain(type(optimizer).state_dict(optimizer, *args, **kwargs))
    proxies = {id(each): each for each in _proxies(state)}
    left, made = sum(each.nbytes for each in proxies.values()), {}
    total = left
    for key, proxy in proxies.items():
        # Again for each tensor, so that ranks which fill one host's memory together stop in time.
        check_fits(f"{type(optimizer).__name__}.state_dict()", left, device := place_for(total, proxy.device), _FIX)
        made[key], left = materialize(proxy, device), left - proxy.nbytes
    return private.tree_map(lambda each: made.get(id(each), each), state)


def load_state_dict(optimizer: torch.optim.Optimizer, *args: Any, keeps_tensors: bool, **kwargs: Any) -> Any:
    """Put whole tensors into `optimizer.state`. `keeps_tensors` says that those very objects will be the state."""

    def convert(parameter: Tensor, value: Tensor) -> Tensor:
        dtype = master_dtype(parameter.dtype) if is_real(parameter.dtype) else value.dtype
        sliced = value.shape == parameter.shape and value.dim() > 0 and not keeps_tensors and not is_proxy(value)
        return value.to(dtype, copy=not sliced)

    with private.converting_loaded_state(convert):
        return type(optimizer).load_state_dict(optimizer, *args, **kwargs)


def reduce(optimizer: torch.optim.Optimizer, protocol: int) -> Any:
    """What `copy` and `pickle` get: a plain optimizer, whose parameters and state are copied as whole tensors."""
    state = _plain(optimizer.state) if isinstance(optimizer.state, LazyDict) else None
    proxies = list(_proxies(state or _plain(dict(optimizer.state))))
    for first in proxies[:1]:
        check_fits(
            f"A copy of this {type(optimizer).__name__}", sum(each.nbytes for each in proxies), first.device, _FIX
        )
    with unpatched(optimizer):
        if state is not None:
            optimizer.state = defaultdict(dict, state)
        return optimizer.__reduce_ex__(protocol)
