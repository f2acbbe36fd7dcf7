"""The operations that run on a rank's own tokens. See Note [Split tensors].

Each rule gets the call with `Parts` in place of its split tensors, and returns NotImplemented if it needs them whole.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from naught import private
from naught.activations import cross_entropy
from naught.activations.cross_entropy import IGNORED, VocabularyShard
from naught.sequence.parts import Parts
from naught.tensor.randomness import Randomness

_ELEMENTWISE = {
    *("to", "type_as", "float", "half", "bfloat16", "double", "long", "contiguous", "clone"),
    *("gelu", "silu", "relu", "softplus", "masked_fill", "truediv", "div"),
}
_OVER_FEATURES = {  # the place of `dim` among their arguments
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp", "sum", "mean", "var", "std", "gather", "squeeze"), 1),
    **dict.fromkeys(("amax", "amin", "max", "min", "argmax", "argmin"), 1),
    "topk": 2,
}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "unsqueeze"}
_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)


def on_parts(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any], in_place: bool) -> Any:
    split = [each for each in private.tree_leaves((args, kwargs)) if isinstance(each, Parts)]
    if not split or not args:
        return NotImplemented
    if in_place:
        if not isinstance(args[0], Parts) or not _is_elementwise(name):
            return NotImplemented
        return _elementwise(lambda first, *rest, **named: func(first.clone(), *rest, **named), args, kwargs)
    if _is_elementwise(name) and name not in _OVER_FEATURES and not (name == "where" and len(args) == 1):
        return _elementwise(func, args, kwargs)
    if split != [args[0]]:
        return NotImplemented
    parts, rest = args[0], args[1:]
    if name in _OVER_FEATURES:
        return _over_features(name, func, parts, list(rest), dict(kwargs))
    if name in _RESHAPES:
        return _reshaped(func(torch.empty(parts.shape, dtype=parts.dtype, device="meta"), *rest, **kwargs), parts)
    return _RULES[name](parts, *rest, **kwargs) if name in _RULES else NotImplemented


@functools.cache
def _is_elementwise(name: str) -> bool:
    if name in ("__float__", "__long__", "equal"):  # they return one value
        return False
    bare = name.strip("_")
    for each in {bare, bare.removeprefix("r"), bare.removeprefix("i")} if name.startswith("__") else {bare}:
        operator = getattr(torch.ops.aten, each, None) if each else None
        overloads = [getattr(operator, overload) for overload in getattr(operator, "overloads", list)()]
        if each in _ELEMENTWISE or any(torch.Tag.pointwise in overload.tags for overload in overloads):
            return True
    return False


def _mapped(parts: Parts, function: Callable[..., Any], others: Sequence[Tensor] = (), pure: bool = False) -> Any:
    """Apply a function of rows. A `pure` one takes no weights, so on deferred logits it can be deferred as well."""
    if parts.head and pure and not others:
        device = parts.source.device.type
        casting = functools.partial(torch.autocast, device, torch.get_autocast_dtype(device))
        casts = torch.is_autocast_enabled(device)

        def step(rows: Tensor) -> Tensor:
            with casting(enabled=True) if casts else torch.autocast(device, enabled=False):
                return function(rows)

        result = function(parts.empty)
        if isinstance(result, Tensor) and result.shape == parts.empty.shape and result.is_floating_point():
            return parts if result is parts.empty else parts.then(step)
    result = parts.map(function, *others)
    return parts if result is parts.source else private.tree_map(parts.with_rows, result)


def _elementwise(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    values = [*args, *kwargs.values()]
    casts = getattr(func, "__name__", "") in ("to", "type_as")  # they take only the dtype and device of another tensor
    operands = [each for each in values[: 1 if casts else None] if isinstance(each, Tensor | Parts)]
    shape = torch.broadcast_shapes(*(each.shape for each in operands))
    split = [each for each in operands if isinstance(each, Parts)]
    fits = [p for p in split if len(p.shape) == len(shape) and p.tokens.shape == shape[: len(p.tokens.shape)]]
    if not fits:
        return NotImplemented
    lead = next((each for each in fits if each.head), fits[0])
    tokens, others = lead.tokens, {}
    for each in operands:
        if isinstance(each, Parts) and each is not lead:
            if len(each.shape) != len(shape) or len(each.tokens.shape) != len(tokens.shape):
                return NotImplemented
            spread = each if each.tokens.shape == tokens.shape else each.selected(lambda at: at.expand(tokens.shape))
            if not spread.tokens.equals(tokens):
                return NotImplemented
            others[id(each)] = spread.rows()
        elif isinstance(each, Tensor) and each.dim() > len(lead.features):
            others[id(each)] = tokens.rows_of(each[(None,) * (len(shape) - each.dim())])
    if casts:
        values[1:] = [each.empty if isinstance(each, Parts) else each for each in values[1:]]
    # The function outlives the call if it is deferred, so it holds on to no split operand.
    keys, names, count = [id(lead), *others], list(kwargs), len(args)
    places = [keys.index(id(each)) if id(each) in keys else None for each in values]
    values = [each if place is None else None for each, place in zip(values, places, strict=True)]

    def function(*rows: Tensor) -> Any:
        given = [each if place is None else rows[place] for each, place in zip(values, places, strict=True)]
        return func(*given[:count], **dict(zip(names, given[count:], strict=True)))

    if casts and function(lead.empty).device != lead.source.device:
        return NotImplemented
    if casts or func is Tensor.float:
        result = function(lead.empty)
        if lead.head and result is not lead.empty and result.dtype is torch.float32:
            return lead.then(Tensor.float)  # which `_cross_entropy` knows
    return _mapped(lead, function, list(others.values()), pure=len(operands) == 1)


def _over_features(name: str, func: Any, parts: Parts, rest: list[Any], kwargs: dict[str, Any]) -> Any:
    place, ndim = _OVER_FEATURES[name] - 1, len(parts.shape)
    dim = rest[place] if len(rest) > place else kwargs.get("dim", -1 if name == "topk" else None)
    dims: list[Any] = list(dim) if isinstance(dim, list | tuple) else [dim]
    if not dims or not all(type(each) is int and -ndim <= each < ndim for each in dims):
        return NotImplemented
    if any(each % ndim < len(parts.tokens.shape) for each in dims):
        return NotImplemented
    from_end = [each % ndim - ndim for each in dims]
    dim = from_end[0] if type(dim) is int else from_end
    if name == "gather":
        index = rest[1] if len(rest) > 1 else kwargs["index"]
        if index.dim() != ndim or index.shape[: len(parts.tokens.shape)] != parts.tokens.shape:
            return NotImplemented
        return _mapped(parts, lambda rows, picked: rows.gather(dim, picked), [parts.tokens.rows_of(index)])
    if len(rest) > place:
        rest[place] = dim
    else:
        kwargs["dim"] = dim
    return _mapped(parts, lambda rows: func(rows, *rest, **kwargs), pure=True)


def _reshaped(like: Tensor, parts: Parts) -> Any:
    shape, count = like.shape, parts.tokens.shape.numel()
    ends = [end for end in range(1, len(shape) + 1) if math.prod(shape[:end]) == count]
    if not ends or like.dtype != parts.dtype:
        return NotImplemented
    end = next((each for each in ends if shape[each:] == parts.features), ends[0])
    parts, features = parts.reshaped(shape[:end]), shape[end:]
    return parts if features == parts.features else _mapped(parts, lambda rows: rows.reshape(len(rows), *features))


def _indexed(parts: Parts, index: Any) -> Any:
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(type(each) in (int, slice, Tensor) or each is None or each is ... for each in items):
        return NotImplemented

    def width(item: Any) -> int:
        return item.dim() if isinstance(item, Tensor) and item.dtype is torch.bool else int(item not in (None, ...))

    spare = len(parts.shape) - sum(map(width, items))
    items = [item for each in items for item in ([slice(None)] * spare if each is ... else [each])]
    of_tokens, left = [], len(parts.tokens.shape)
    while items and left > 0:
        left -= width(items[0])
        of_tokens.append(item.cpu() if isinstance(item := items.pop(0), Tensor) else item)
    picks_features = any(type(each) is not slice or each != slice(None) for each in items)
    if left < 0 or spare < 0 or (picks_features and any(isinstance(each, Tensor) for each in (*of_tokens, *items))):
        return NotImplemented
    parts = parts.selected(lambda places: places[tuple(of_tokens)])
    return _mapped(parts, lambda rows: rows[(slice(None), *items)]) if picks_features else parts


def _dropout(parts: Parts, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("training", True) or kwargs.get("p") == 0:
        return parts
    with own_random_numbers(parts.group.device, parts.group.rank, parts.group.size):
        return parts.with_rows(functional.dropout(parts.rows(), *args, **kwargs))


@contextlib.contextmanager
def own_random_numbers(device: torch.device, rank: int, ranks: int) -> Any:
    """The ranks have the same random state, but no two parts of a sequence may get the same dropout mask."""
    if ranks == 1:
        yield
        return
    randomness = Randomness(device, rank)
    randomness.part()
    try:
        yield
    finally:
        randomness.rejoin()


def _normalized(func: Any, parts: Parts, normalized_shape: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    if len(normalized_shape) > len(parts.features):
        return NotImplemented
    return parts.with_rows(func(parts.rows(), normalized_shape, *args, **kwargs))


def _linear(parts: Parts, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not parts.features or weight.dim() != 2:
        return NotImplemented
    rows, (classes, width), device = parts.rows(), weight.shape, parts.source.device.type
    casts = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
    # The copy of the weight must be smaller than the logits. See Note [Deferred logits].
    worthwhile = classes > width and parts.tokens.shape.numel() > width * parts.group.size
    if not worthwhile or rows.dim() != 2 or not (casts or rows.dtype == weight.dtype):
        return parts.with_rows(functional.linear(rows, weight, bias))
    dtype = torch.get_autocast_dtype(device) if casts else weight.dtype
    head = tuple(each.view_as(each).to(dtype, copy=True) for each in (weight, bias) if each is not None)
    return Parts(parts.group, parts.tokens, rows.to(dtype), head)


def _matmul(parts: Parts, other: Tensor) -> Any:
    return _linear(parts, other.T) if other.dim() == 2 else NotImplemented


def _cross_entropy(parts: Parts, *args: Any, **kwargs: Any) -> Any:
    bound = _CROSS_ENTROPY.bind(parts, *args, **kwargs)
    bound.apply_defaults()
    _, target, weight, size_average, ignored, reduce, reduction, smoothing = bound.args
    plain = size_average is None and reduce is None and reduction in ("none", "sum", "mean")
    if not plain or len(parts.features) != 1 or target.shape != parts.tokens.shape or target.dim() != 1:
        return NotImplemented
    labels, kept = parts.tokens.rows_of(target), target != ignored

    def losses(logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels, weight, None, ignored, None, "none", smoothing)

    if reduction == "none":
        return _mapped(parts, losses, [labels])
    dtype = losses(parts.empty, labels[:0]).dtype
    if parts.head and set(parts.steps) <= {Tensor.float} and weight is None and not smoothing:
        labels = labels.where(labels != ignored, IGNORED)
        total = _sum_of(cross_entropy.linear_cross_entropy(parts.source, labels, *parts.head), labels)
    else:
        total = parts.map(losses, labels).sum(dtype=torch.promote_types(dtype, torch.float32))
    total = parts.group.sum(f"the cross-entropy of {len(target)} tokens", total)
    if reduction == "mean":
        total = total / (kept if weight is None else weight[target.where(kept, 0)] * kept).sum()
    return total.to(dtype)


def _sum_of(mean: Tensor, labels: Tensor) -> Tensor:
    """The mean of a part without labels is NaN."""
    count = (labels != IGNORED).sum()
    return mean.where(count > 0, 0) * count


def chunked_cross_entropy(parts: Parts, head: nn.Module, labels: Tensor, shard: VocabularyShard | None) -> Tensor:
    """`naught.chunked_cross_entropy` on this rank's tokens, and the mean over all."""
    mine = parts.tokens.rows_of(labels)
    total = _sum_of(cross_entropy.chunked_cross_entropy(parts.rows(), head, mine, shard), mine)
    return parts.group.sum(f"the cross-entropy of {labels.numel()} tokens", total) / (labels != IGNORED).sum()


_RULES: dict[str, Callable[..., Any]] = {
    "__getitem__": _indexed,
    "detach": Parts.detached,
    "dropout": _dropout,
    "layer_norm": functools.partial(_normalized, functional.layer_norm),
    "rms_norm": functools.partial(_normalized, functional.rms_norm),
    "linear": _linear,
    "matmul": _matmul,
    "cross_entropy": _cross_entropy,
}
