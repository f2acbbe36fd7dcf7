"""Reads pickles without running any code that they name.

Note [Pickles]
A pickle is a program, and all that it can call is what `find_class` hands it. Here that never imports anything: a name
on the allow-list gives a builtin container, a constant, or a function of this module that only stores its arguments,
and any other name is refused. Tensors become references into their file, so reading a pickle reads no weights.
"""

from __future__ import annotations

import collections
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from naught.checkpoint.format.values import MAX_DEPTH
from naught.errors import CheckpointError, NaughtError


class Inert:
    """Stands for an object of an allowed class. It keeps the constructor's `arguments` and the pickled `state`."""

    kind: str
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _member(kind: Any, name: str) -> Inert:
    """Some releases of Python 3.11 pickle a member of an enum as a call of `getattr`."""
    if not issubclass(kind, Inert):
        raise TypeError("getattr is allowed for the member of an enum alone")
    return kind(name)


_INERT = {
    "argparse": "Namespace",
    "deepspeed.runtime.fp16.loss_scaler": "LossScaler DynamicLossScaler",
    "deepspeed.runtime.zero.config": "ZeroStageEnum",
    "deepspeed.utils.tensor_fragment": "fragment_address",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.multiarray": "_reconstruct scalar",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": (
        "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex StorageMeta TensorProperties "
        "TensorStorageMetadata _MEM_FORMAT_ENCODING"
    ),
    "torch.serialization": "_get_layout",
}
_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_BUILTINS = {"set": set, "frozenset": frozenset, "complex": complex, "dict": dict, "list": list, "int": int}
_PLAIN: dict[str, Any] = {
    **{f"{module}.{name}": kind for module in ("builtins", "__builtin__") for name, kind in _BUILTINS.items()},
    **{f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    **{f"torch.{name}Storage": getattr(torch, dtype) for name, dtype in _STORAGES.items()},
    "torch.storage.UntypedStorage": torch.uint8,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "collections.OrderedDict": collections.OrderedDict,
}
# Written in Python, so a pickle could set attributes on them. It gets a new function that calls them.
_CALLS: dict[str, Callable[..., Any]] = {
    "builtins.getattr": _member,
    "__builtin__.getattr": _member,
    "collections.Counter": lambda counts=(): collections.Counter(dict(counts)),
    "collections.defaultdict": lambda *_: {},
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
    "__builtin__.bytes": lambda: b"",
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, attributes: rebuild(*arguments),
    "torch.Tensor": lambda: None,
}
_DICTS = {f"{package}.utilities.data.AttributeDict" for package in ("lightning.fabric", "lightning_fabric")}


class _AllowListUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path, tensor: Callable[..., Any] | None) -> None:
        super().__init__(file)
        self._path, self._calls = path, dict(_CALLS)
        if tensor is not None:
            self._calls["torch._utils._rebuild_tensor_v2"] = lambda *given: tensor(*given[:4], None, *given[6:])
            self._calls["torch._utils._rebuild_tensor_v3"] = lambda *given: tensor(*given[:4], *given[6:])

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{module}.{name}"
        if dotted in _PLAIN:
            return _PLAIN[dotted]
        if dotted in self._calls:
            return lambda *arguments: self._calls[dotted](*arguments)
        if dotted in _DICTS:
            return dict
        if name in _INERT.get(module, "").split():
            return type(name, (Inert,), {"kind": name})
        raise CheckpointError(
            f"{self._path} holds a {dotted[:200]}, which naught does not read, since unpickling it would run code. If "
            "you trust the file, open it with torch.load(weights_only=False), take that object out or replace it by "
            "plain data, and save it again."
        )

    def persistent_load(self, identifier: Any) -> Any:
        return identifier


def unpickle(file: IO[bytes], path: Path, tensor: Callable[..., Any] | None = None) -> Any:
    """`tensor(storage, offset, shape, strides, dtype, flags)` makes what stands for a tensor."""
    try:
        return _AllowListUnpickler(file, path, tensor).load()
    except (NaughtError, OSError):
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise CheckpointError(
            f"{path} is truncated or altered ({type(error).__name__}: {error}). Copy the checkpoint again."
        ) from error


def plain(value: Any, leaf: Callable[[Any], Any], depth: int = 0) -> Any:
    """Return unpickled data with real values for inert objects, and `leaf(each)` for all else that is no container."""
    if depth > MAX_DEPTH:
        raise ValueError(f"a value holds itself, or is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        return type(value)({plain(key, leaf, depth + 1): plain(each, leaf, depth + 1) for key, each in value.items()})
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(plain(each, leaf, depth + 1) for each in value)
    if not isinstance(value, Inert):
        return leaf(value)
    match value.kind:
        case "PosixPath":
            return str(Path(*value.arguments))
        case "scalar":
            return np.frombuffer(value.arguments[1], _numpy_dtype(value.arguments[0]))[0]
        case "_reconstruct":
            _, shape, dtype, column_major, raw = value.state
            return np.frombuffer(raw, _numpy_dtype(dtype)).reshape(shape, order="F" if column_major else "C").copy()
    return plain(value.arguments[0] if value.arguments else value.state, leaf, depth + 1)


def _numpy_dtype(saved: Inert) -> Any:
    """`np.frombuffer` refuses a dtype that holds objects."""
    return np.dtype(str(saved.arguments[0])).newbyteorder(saved.state[1])
