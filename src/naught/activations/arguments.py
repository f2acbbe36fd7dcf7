"""Copies the structure around a call's tensors, so that recomputation neither sees nor makes changes to it."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable
from typing import Any

import torch

Kinds = tuple[type, ...]
DEPTH = 12  # what lies deeper is shared with the original


def copied(value: Any, replace: Callable[[Any], Any], leaf: Kinds) -> Any:
    """Copy the containers and plain objects in `value`, such as a key-value cache, and replace each `leaf` once."""
    return _copied(value, replace, leaf, {}, DEPTH)


def _copied(value: Any, replace: Callable[[Any], Any], leaf: Kinds, seen: dict[int, Any], depth: int) -> Any:
    def visit(item: Any) -> Any:
        return _copied(item, replace, leaf, seen, depth - 1)

    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, leaf):
        return seen.setdefault(id(value), replace(value))
    if not depth:
        return value
    if isinstance(value, tuple):
        items = [visit(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    clone = seen[id(value)] = _shallow(value)
    if clone is value:
        return value
    if isinstance(value, list):
        clone[:] = map(visit, value)
    elif isinstance(value, dict):
        for key, item in value.items():
            clone[key] = visit(item)
    for name, item in getattr(value, "__dict__", {}).items():
        vars(clone)[name] = visit(item)
    return clone


def _shallow(value: Any) -> Any:
    """Return a copy of a holder of data, and anything else (code, a resource, a sentinel) as it is."""
    if not isinstance(value, list | dict):
        plain = getattr(value, "__dict__", None) and not isinstance(value, types.ModuleType | torch.Tensor)
        if not plain or callable(value) or hasattr(type(value), "__del__"):
            return value
    try:
        return copy.copy(value)
    except Exception:
        return value
