"""Lossless JSON encoding of plain data. Tensors are stored apart, under keys. Decoding never runs code from a file."""

from __future__ import annotations

import base64
import itertools
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from naught.errors import CheckpointError
from naught.weights.safetensors_file import DTYPES

MAX_DEPTH = 100
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_TORCH_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_NUMPY_KINDS = "biufcmMSU"  # no objects
_SPARSE = {str(each): each for each in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)}


def encode(value: Any, what: str, key: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Return `value` as JSON, and add its tensors to `tensors` under keys that begin with `key`."""
    numbers = itertools.count()

    def refuse(path: str, kind: str) -> CheckpointError:
        return CheckpointError(
            f"{path} is {kind}, which a checkpoint cannot hold, so nothing was saved. It holds tensors, numpy arrays, "
            "numbers, strings, bytes, None, and lists, tuples, sets and dicts of them: pass an object's state_dict()."
        )

    def tensor(value: torch.Tensor, path: str, depth: int) -> Any:
        if value.is_meta or value.is_nested:
            raise refuse(path, "a meta or nested tensor")
        if str(value.layout) in _SPARSE:
            entries = value.to_sparse_coo().coalesce()
            return {"sparse": walk([str(value.layout), entries.indices(), entries.values(), value.shape], path, depth)}
        if value.dtype is torch.complex128:
            return {"complex128": tensor(torch.view_as_real(value.resolve_conj()), path, depth + 1)}
        if value.layout is not torch.strided or value.dtype not in DTYPES.values():
            raise refuse(path, f"a tensor of {value.dtype} and {value.layout}")
        name = f"{key}#{next(numbers)}" if depth else key
        tensors[name] = value.resolve_conj().resolve_neg()
        return {"tensor": name}

    def walk(value: Any, path: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise CheckpointError(f"{what} holds itself, or is nested more than {MAX_DEPTH} deep. Flatten it.")
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if abs(value) < 2**63 else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind in (torch.Tensor, torch.nn.Parameter):
            return tensor(value.detach(), path, depth)
        if kind in _MAPPINGS.values():
            pairs = [
                [walk(name, f"A key of {path}", depth + 1), walk(each, f"{path}[{name!r}]", depth + 1)]
                for name, each in value.items()
            ]
            return {kind.__name__: pairs}
        if kind in (list, deque, *_COLLECTIONS.values()):
            items = [walk(each, f"{path}[{index}]", depth + 1) for index, each in enumerate(value)]
            return items if kind is list else {kind.__name__: [items, value.maxlen] if kind is deque else items}
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _NUMPY_KINDS:
            array = np.asarray(value)
            raw = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
            shape = list(array.shape) if kind is np.ndarray else None
            return {"numpy": [array.dtype.str, shape, tensor(raw, path, depth + 1)]}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind is complex:
            return {"complex": walk([value.real, value.imag], path, depth)}
        if kind is range:
            return {"range": walk([value.start, value.stop, value.step], path, depth)}
        if kind in (torch.dtype, torch.device):
            return {kind.__name__: str(value)}
        if kind.__module__.startswith("naught.") and isinstance(value, torch.Tensor):
            raise CheckpointError(
                f"{path} is a sharded or deferred weight, so nothing was saved. Leave it out: the model's weights are "
                "saved anyway."
            )
        raise refuse(path, f"a {kind.__qualname__}" + (f" of {value.dtype}" if kind is np.ndarray else ""))

    return walk(value, what, 0)


def decode(data: Any, tensor: Callable[[str], torch.Tensor]) -> Any:
    """The inverse of `encode`. `tensor` reads the tensor under a key."""
    if isinstance(data, list):
        return [decode(each, tensor) for each in data]
    if not isinstance(data, dict):
        return data
    ((tag, inner),) = data.items()
    match tag, decode(inner, tensor):
        case "tensor", key:
            return tensor(key)
        case "count", number:  # never written: it turns an imported optimizer's step into torch's kind
            return torch.tensor(number, dtype=torch.float32, device="cpu")
        case "int", text:
            return int(text, 16)
        case "float", text:
            return float(text)
        case "bytes", text:
            return base64.b64decode(text)
        case "complex", parts:
            return complex(*parts)
        case "range", parts:
            return range(*parts)
        case "deque", parts:
            return deque(*parts)
        case "dtype", text:
            return _TORCH_DTYPES[text]
        case "device", text:
            return torch.device(text)
        case "complex128", pairs:
            return torch.view_as_complex(pairs)
        case "sparse", [layout, indices, values, shape]:
            entries = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
            return entries.coalesce().to_sparse(layout=_SPARSE[layout])
        case "numpy", [dtype, shape, raw]:
            if np.dtype(dtype).kind not in _NUMPY_KINDS:
                raise ValueError(f"{dtype} is not plain data")
            array = np.ndarray(shape or (), dtype, bytearray(raw.numpy()))
            return array[()] if shape is None else array
        case _, pairs if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(pairs))
        case _, items:
            return _COLLECTIONS[tag](items)


def keys_in(data: Any) -> Iterator[str]:
    """The keys of the tensors in an encoded value."""
    if isinstance(data, dict) and "tensor" in data:
        yield data["tensor"]
    elif isinstance(data, dict | list):
        for each in data.values() if isinstance(data, dict) else data:
            yield from keys_in(each)
