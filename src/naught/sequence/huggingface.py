"""Joins transformers' models through its attention and mask interfaces, which are global to the process."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from naught import private
from naught.layout import Span
from naught.patching import Patches
from naught.sequence import attention
from naught.sequence.attention import Heads
from naught.sequence.masks import TiledMask
from naught.sequence.tensor import made_whole
from naught.tensor.vocabulary import NoAttribute

_thread = threading.local()
_users: list[object] = []
_patches = Patches()


@contextlib.contextmanager
def hooked_interfaces() -> Iterator[None]:
    """They change nothing for a model that is not split, and are restored after the last that is."""
    if "transformers.modeling_utils" not in sys.modules:
        yield
        return
    if not _users:
        kernels = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
        masks = importlib.import_module("transformers.masking_utils").ALL_MASK_ATTENTION_FUNCTIONS
        find, boolean = kernels.get_interface, masks["sdpa"]
        _patches.replace(kernels, "get_interface", lambda *args: _around(find(*args)))
        for name in "sdpa", "eager":
            masks[name] = functools.partial(_mask, masks[name], boolean)
            _patches.callback(masks.pop, name)
    _users.append(token := object())
    try:
        yield
    finally:
        _users.remove(token)
        if not _users:
            _patches.close()


@contextlib.contextmanager
def tiled_masks() -> Iterator[None]:
    before, _thread.tiles = getattr(_thread, "tiles", False), True
    try:
        yield
    finally:
        _thread.tiles = before


def _mask(make: Callable[..., Any], boolean: Callable[..., Any], **given: Any) -> Any:
    if not getattr(_thread, "tiles", False):
        return make(**given)
    return _tiled_mask(make, boolean, given)


@torch.compiler.disable
def _tiled_mask(make: Callable[..., Any], boolean: Callable[..., Any], given: dict[str, Any]) -> Any:
    length, offsets = given["q_length"], [given.get("q_offset", 0), given.get("kv_offset", 0)]
    if length != given["kv_length"] or any(type(each) is not int or each for each in offsets):
        return make(**given)
    # With a pattern that allows everything this takes no memory, and tells whether the kernel needs a mask at all.
    trivial = {"mask_function": lambda b, h, q, k: q.new_ones((1, 1, 1, 1), dtype=torch.bool), "use_vmap": False}
    if boolean(**given | trivial | ({} if make is boolean else {"allow_is_causal_skip": False})) is None:
        return None
    pattern, padding = given["mask_function"], given.get("attention_mask")

    def part(rows: Span, queries: Span, keys: Span) -> Tensor:
        changes = {
            "batch_size": rows.size,
            "mask_function": lambda b, h, q, k: pattern(b + rows.start, h, q, k),
            "attention_mask": None if padding is None else padding[slice(*rows)],
            **{"q_offset": queries.start, "q_length": queries.size, "kv_offset": keys.start, "kv_length": keys.size},
            **{"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False},
        }
        return make(**given | changes)

    dtype = torch.bool if make is boolean else given["dtype"]
    return TiledMask.of(part, given["batch_size"], length, dtype, given["device"])


class _SomeHeads:
    """An attention module as a kernel must see it that is given only some of its heads."""

    def __init__(self, module: Any, heads: Heads) -> None:
        self._module, self._heads, self.num_key_value_groups = module, heads, heads.groups

    def __getattr__(self, name: str) -> Any:
        return self._heads.of(getattr(self._module, name))


def _around(kernel: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    def call(*args: Any, **kwargs: Any) -> Any:
        tiled = any(isinstance(each, TiledMask) for each in (*args, *kwargs.values()))
        if attention.current() is None and (not tiled or kwargs.get("output_attentions")):
            return kernel(*args, **kwargs)
        return ours(*args, **kwargs)

    def ours(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **kwargs: Any) -> Any:
        how, run, others = attention.current(), functools.partial(_attend, kernel, module), (attention_mask, *args)
        if how is None:
            output = run(None, query, key, value, others, kwargs)
        else:
            output = how.attend(run, query, key, value, others, kwargs)
        return output.transpose(1, 2).contiguous(), None

    return call


def _attend(
    kernel: Callable[..., Any],
    module: Any,
    heads: Heads | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    args: Any,
    kwargs: Any,
) -> Tensor:
    (mask, *args), module = args, module if heads is None else _SomeHeads(module, heads)

    def masked(query: Tensor, key: Tensor, value: Tensor, part: Any, **more: Any) -> Tensor:
        return kernel(module, query, key, value, part, *args, **kwargs | more)[0].transpose(1, 2)

    biased = any(isinstance(each, Tensor) and each.dim() > 2 for each in private.tree_leaves((args, kwargs)))
    if biased or not isinstance(mask, TiledMask):
        return masked(q, k, v, made_whole(mask))
    return mask.attend(
        lambda q, k, v, part: masked(q, k, v, part, **{"is_causal": True} if part is None else {}), q, k, v
    )


def is_cache(value: Any) -> bool:
    module = sys.modules.get("transformers.cache_utils")
    return module is not None and isinstance(value, module.Cache)


def needs_whole(module: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call asks for what only one rank could hold: a key-value cache, as `generate` does, or the scores."""
    scores = kwargs.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", False))
    cache = kwargs.get("use_cache") and not (module.training and torch.is_grad_enabled())
    return bool(scores or cache) or any(map(is_cache, (*args, *kwargs.values())))


class NoCache:
    """Replaces, in a model's output, the key-value cache that it made by default and that no block has filled."""

    def __getattr__(self, name: str) -> NoReturn:
        raise NoAttribute(
            "With sequence_parallel, a model fills a key-value cache only if it is asked to. Call it in eval mode "
            "with use_cache=True."
        )
