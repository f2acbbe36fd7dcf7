"""The zip archives that `torch.save` writes, whole files or ranges of one. Their tensors are read range by range."""

from __future__ import annotations

import contextlib
import io
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from naught.checkpoint.foreign import unpickling
from naught.checkpoint.format import files
from naught.errors import CheckpointError
from naught.layout import Span

MAX_PICKLE = 2**30  # bytes, without the tensors
_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the record's name and padding


class _Section(io.RawIOBase):
    """A range of an open file, as a file."""

    def __init__(self, descriptor: int, span: Span) -> None:
        self._descriptor, self._span, self._at = descriptor, span, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self._at, self._span.size)[whence]) < 0:
            raise OSError("seek before the start")
        self._at = position
        return position

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)[: max(0, self._span.size - self._at)]
        count = os.preadv(self._descriptor, [room], self._span.start + self._at) if room else 0
        self._at += count
        return count


@dataclass(frozen=True)
class FileTensor:
    """A tensor whose first element lies at the byte `offset` of a file."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __setstate__(self, state: Any) -> None:
        raise ValueError("a pickle may not change where a tensor lies")

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The elements from its first to its last."""
        return self.numel and 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    def read(self, span: Span, out: torch.Tensor) -> None:
        """Fill `out`, which is flat, on the CPU and of this dtype, with a row-major range."""
        if torch.empty_strided(self.shape, self.strides, device="meta").is_contiguous():
            self._read(span.start, out)
        else:  # such as a channels-last weight, which passes through memory whole
            self._read(0, stored := out.new_empty(self.extent))
            out.copy_(stored.as_strided(self.shape, self.strides).reshape(-1)[span.start : span.stop])

    def _read(self, start: int, out: torch.Tensor) -> None:
        with open(self.path, "rb") as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            if out.numel() and file.readinto(out.view(torch.uint8).numpy().data) != out.nbytes:
                raise files.damaged(self.path, "is truncated")

    def load(self) -> torch.Tensor:
        out = torch.empty(self.numel, dtype=self.dtype, device="cpu")
        self.read(Span(0, self.numel), out)
        return out.view(self.shape)


def in_memory(value: Any) -> Any:
    """Unpickled data as plain data, with its tensors read."""
    return unpickling.plain(value, lambda leaf: leaf.load() if isinstance(leaf, FileTensor) else leaf)


class Archive:
    def __init__(self, path: Path, span: Span | None = None) -> None:
        self.path = path
        try:
            size = path.stat().st_size
        except FileNotFoundError:
            raise files.damaged(path, "is missing") from None
        self.span = Span(0, size) if span is None else span
        if self.span.stop > size:
            raise files.damaged(path, f"is truncated: it has {size:,} bytes, not at least {self.span.stop:,}")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[zipfile.ZipFile, int]]:
        with open(self.path, "rb") as file:
            try:
                with zipfile.ZipFile(io.BufferedReader(_Section(file.fileno(), self.span))) as archive:
                    yield archive, file.fileno()
            except (zipfile.BadZipFile, EOFError, struct.error, zlib.error, NotImplementedError) as error:
                problem = f"is truncated or altered, or torch.save did not write it as a zip archive ({error})"
                raise files.damaged(self.path, problem) from None

    def _range_of(self, record: zipfile.ZipInfo, descriptor: int) -> Span:
        """Where a record's bytes lie in the file."""
        if record.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(f"{self.path} was compressed after torch.save wrote it. Use the original file.")
        header = self.span.start + record.header_offset
        start = (
            header + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(os.pread(descriptor, _LOCAL_HEADER.size, header)))
        )
        if start + record.file_size > self.span.stop:
            raise zipfile.BadZipFile(f"{record.filename} lies outside it")
        return Span(start, start + record.file_size)

    @cached_property
    def contents(self) -> Any:
        """What was saved, with a `FileTensor` for each tensor, and an `Inert` for each other object."""
        with self._opened() as (archive, descriptor):
            ranges = {each.filename.partition("/")[2]: self._range_of(each, descriptor) for each in archive.infolist()}

            def record(name: str) -> bytes:
                if name not in ranges or ranges[name].size > MAX_PICKLE:
                    raise zipfile.BadZipFile(f"{name} is missing, or above the limit of {MAX_PICKLE:,} bytes")
                return os.pread(descriptor, ranges[name].size, ranges[name].start)

            if "byteorder" in ranges and record("byteorder") != b"little":
                raise CheckpointError(f"{self.path} was written on a big-endian machine, which naught does not read.")
            pickled = record("data.pkl")

        def tensor(storage: Any, start: int, shape: Any, strides: Any, dtype: Any = None, flags: Any = None) -> Any:
            _, stored_dtype, key, *_ = storage
            dtype, place = dtype or stored_dtype, ranges[f"data/{key}"]
            if not all(type(each) is int and each >= 0 for each in (start, *shape, *strides)) or flags:
                raise ValueError("a tensor is misshapen, or a conjugated or negated view")
            found = FileTensor(self.path, place.start + start * dtype.itemsize, dtype, tuple(shape), tuple(strides))
            if found.numel and (start + found.extent) * dtype.itemsize > place.size:
                raise ValueError("a tensor is larger than its storage")
            return found

        return unpickling.unpickle(io.BytesIO(pickled), self.path, tensor)

    def verify(self) -> None:
        """Compare each record with its CRC-32. torch writes zero where it was told not to compute them."""
        with self._opened() as (archive, _):
            for record in (each for each in archive.infolist() if each.CRC):
                with archive.open(record) as stream:
                    while stream.read(files.CHUNK):
                        pass
