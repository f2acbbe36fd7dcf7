"""Reads a safetensors file by ranges, into the caller's buffer.

The safetensors library cannot bound its memory by the range. Reading a 256 MiB tensor in 16 slices with version 0.8
raises the peak resident set by at least the whole tensor, with its "mmap" backend and with "pread" alike.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

import torch

from naught.errors import CheckpointError

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


@dataclass(frozen=True)
class Entry:
    """One tensor of a file. `offset` counts bytes from the start of the file."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


class SafetensorsFile:
    """A checked header (`entries`, `metadata`), and `read` for ranges. It keeps no file open, so needs no closing."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._version: tuple[int, int] | None = None
        with self._open() as file:
            size = os.fstat(file.fileno()).st_size
            header, end = self._header(file, size)
        metadata = header.pop("__metadata__", None) or {}
        if not isinstance(metadata, dict):
            raise self._damaged("its metadata is not a JSON object")
        self.metadata: dict[str, str] = metadata
        self.entries = {name: self._entry(name, fields, end) for name, fields in header.items()}
        for name, entry in sorted(self.entries.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
            if entry.offset != end:
                raise self._damaged(f"{name!r} overlaps the tensor before it, or leaves a gap")
            end += entry.nbytes
        if size != end:
            problem = "it is truncated" if size < end else "it is too long"
            raise self._damaged(f"{problem}: its header describes {end:,} bytes, but it has {size:,}")

    def read(self, name: str, start: int = 0, stop: int | None = None, out: torch.Tensor | None = None) -> torch.Tensor:
        """Return the row-major elements [start, stop) of a tensor, flat, in its stored dtype.

        They go into `out` if it is given: a contiguous CPU tensor of that dtype and number of elements.
        """
        if name not in self.entries:
            raise CheckpointError(f"{self.path} has no tensor named {name!r}.")
        entry = self.entries[name]
        stop = entry.numel if stop is None else stop
        if not 0 <= start <= stop <= entry.numel:
            raise CheckpointError(f"{name!r} in {self.path} has {entry.numel} elements, so none at [{start}, {stop}).")
        if out is None:
            out = torch.empty(stop - start, dtype=entry.dtype, device="cpu")
        elif (out.dtype, out.numel()) != (entry.dtype, stop - start):
            raise CheckpointError(
                f"{name!r} in {self.path} gives {stop - start} elements of {entry.dtype}, "
                f"but {out.numel()} of {out.dtype} were expected."
            )
        if start == stop:
            return out
        space = out.detach().view(-1).view(torch.uint8).numpy().data
        with self._open() as file:
            file.seek(entry.offset + start * entry.dtype.itemsize)
            while space:
                count = file.readinto(space)
                if not count:
                    raise self._damaged(f"it ends in the middle of {name!r}")
                space = space[count:]
        return out

    @contextmanager
    def _open(self) -> Iterator[FileIO]:
        try:
            with FileIO(self.path) as file:
                status = os.fstat(file.fileno())
                version = (status.st_size, status.st_mtime_ns)
                if self._version not in (None, version):
                    raise CheckpointError(f"{self.path} changed after its header was read. Load it again.")
                self._version = version
                yield file
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path}: {error.strerror or error}.") from error

    def _header(self, file: FileIO, size: int) -> tuple[dict[str, Any], int]:
        prefix = file.read(8)
        if prefix == b"version ":
            raise CheckpointError(f"{self.path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
        if len(prefix) < 8:
            raise self._damaged(f"it is truncated: it has only {size} bytes")
        length = int.from_bytes(prefix, "little")
        if length > MAX_HEADER_BYTES:
            raise self._damaged(f"it claims a header of {length:,} bytes, above the limit of {MAX_HEADER_BYTES:,}")
        if 8 + length > size:
            raise self._damaged(f"it is truncated: its header alone takes {8 + length:,} bytes, but it has {size:,}")
        try:
            header = json.loads(file.read(length))
        except (ValueError, RecursionError) as error:
            raise self._damaged("its header is not valid JSON") from error
        if not isinstance(header, dict):
            raise self._damaged("its header is not a JSON object")
        return header, 8 + length

    def _entry(self, name: str, fields: Any, data_start: int) -> Entry:
        match fields:
            case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if len(
                shape
            ) <= 64 and all(type(size) is int and 0 <= size < 2**63 for size in shape):
                if dtype not in DTYPES:
                    raise CheckpointError(f"{name!r} in {self.path} has the dtype {dtype!r}, which cannot be read.")
                entry = Entry(DTYPES[dtype], tuple(shape), data_start + begin)
                if entry.nbytes != end - begin:
                    raise self._damaged(f"{name!r} has {end - begin} bytes, which does not fit {dtype} {shape}")
                return entry
        raise self._damaged(f"the header's entry for {name!r} is malformed")

    def _damaged(self, why: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is not a valid safetensors file: {why}. Copy or download it again.")
