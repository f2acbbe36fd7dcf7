"""The files of an export, and the offset of each tensor in them. Pure arithmetic."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import torch

from naught.checkpoint.format import files
from naught.errors import CheckpointError
from naught.layout import Span
from naught.weights.safetensors_file import DTYPES
from naught.zero import policy

SHARD_BYTES = 5 * 10**9


class Destination(NamedTuple):
    """The file and byte offset of a row-major range of a tensor."""

    name: str
    span: Span
    dtype: torch.dtype
    file: str
    offset: int


class ExportPlan:
    """The files of an export: their text or header, and each tensor's destinations by key."""

    def __init__(self, descriptions: Sequence[Mapping[str, Any]], dtype: torch.dtype | None) -> None:
        self.heads: dict[str, tuple[bytes, int]] = {}  # what each file begins with, and its size
        self.targets: dict[str, list[Destination]] = defaultdict(list)
        self.notes: list[str] = []
        self._dtype = dtype
        for index, description in enumerate(descriptions):
            if "refused" in description:
                raise CheckpointError(description["refused"])
            place = f"{index}/" if len(descriptions) > 1 else ""
            self.notes += description["notes"]
            for name, text in description["texts"].items():
                self._text(place + name, _with_dtype(text, dtype) if name == "config.json" and dtype else text)
            for name, tensors in description["weights"].items():
                self._weights(place + name, tensors)
        for name in self.heads:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise CheckpointError(f"The export has a file named {name!r}, which lies outside its folder.")

    def _text(self, name: str, text: str) -> None:
        self.heads[name] = text.encode(), len(text.encode())

    def _weights(self, file: str, tensors: Mapping[str, Any]) -> None:
        shards: list[dict[str, tuple[torch.dtype, Sequence[int]]]] = [{}]
        split = PurePosixPath(file).name == "model.safetensors"  # peft reads no shards
        total = filled = 0
        for name, tensor in tensors.items():
            dtype = DTYPES[tensor["dtype"]]
            dtype = self._dtype if self._dtype and policy.is_real(dtype) else dtype
            nbytes = math.prod(tensor["shape"]) * dtype.itemsize
            if split and filled and filled + nbytes > SHARD_BYTES:
                shards.append({})
                filled = 0
            shards[-1][name] = dtype, tensor["shape"]
            total, filled = total + nbytes, filled + nbytes
        places = {}
        for number, shard in enumerate(shards, 1):
            numbered = f"{file.removesuffix('.safetensors')}-{number:05}-of-{len(shards):05}.safetensors"
            path = numbered if len(shards) > 1 else file
            # The widest dtype first, so that every tensor is aligned when the file is memory-mapped.
            header, offsets, size = files.header_of(dict(sorted(shard.items(), key=lambda item: -item[1][0].itemsize)))
            self.heads[path] = header, size
            for name, (dtype, shape) in shard.items():
                span = Span(0, math.prod(shape)).shifted(tensors[name]["start"])
                self.targets[tensors[name]["tensor"]].append(Destination(name, span, dtype, path, offsets[name]))
                places[name] = PurePosixPath(path).name
        if len(shards) > 1:
            index = {"metadata": {"total_size": total}, "weight_map": places}
            self._text(f"{file}.index.json", json.dumps(index, indent=2) + "\n")


def _with_dtype(text: str, dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")

    def changed(config: dict[str, Any]) -> dict[str, Any]:
        return config | {key: name for key in ("dtype", "torch_dtype") if config.get(key)}

    return json.dumps(json.loads(text, object_hook=changed), indent=2) + "\n"
