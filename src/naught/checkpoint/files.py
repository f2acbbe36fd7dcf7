"""Writes safetensors files as a stream, with checksums, and verifies them."""

from __future__ import annotations

import contextlib
import json
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from naught.errors import CheckpointError
from naught.weights.safetensors_file import DTYPES

BLOCK = 2**24  # bytes under one checksum
CHUNK = 2**21  # elements that pass through memory at once
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_READ = 2**19  # bytes, which are still in the cache when they are summed
_SMALL = 2**16  # bytes that are not worth a word to another thread
_FLUSH = 2**25  # bytes written before the disk is told to start on them


def header_of(entries: Mapping[str, tuple[torch.dtype, Sequence[int]]]) -> tuple[bytes, dict[str, int], int]:
    """The header for tensors in this order, the offset of each in the file, and the file's size."""
    table: dict[str, Any] = {}
    end = 0
    for name, (dtype, shape) in entries.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        table[name] = {"dtype": DTYPE_NAMES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | table, separators=(",", ":")).encode()
    header = (len(text) + -len(text) % 8).to_bytes(8, "little") + text + b" " * (-len(text) % 8)
    return header, {name: len(header) + entry["data_offsets"][0] for name, entry in table.items()}, len(header) + end


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The row-major bytes of a tensor on any device. They are its own memory where that is possible."""
    if tensor.is_cuda:
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)
    flat = tensor.cpu().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data


class Sink:
    """A file that is written by position, and is on the disk after `finish`."""

    def __init__(self, path: Path, create: bool = True) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_WRONLY | (os.O_CREAT | os.O_EXCL) * create, 0o666)
        self._unflushed = 0

    def write(self, data: bytes | memoryview, offset: int) -> None:
        rest = memoryview(data)
        self._unflushed += len(rest)
        while rest:
            count = os.pwrite(self._descriptor, rest, offset)
            rest, offset = rest[count:], offset + count
        if self._unflushed >= _FLUSH and hasattr(os, "posix_fadvise"):
            # Starts the writeback now and not at the fsync, and keeps the file from crowding the page cache.
            self._unflushed = 0
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def finish(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


def write_file(path: Path, data: bytes) -> None:
    with contextlib.closing(Sink(path)) as sink:
        sink.write(data, 0)
        sink.finish()


class CheckedFile:
    """A new file that is written from start to end, while another thread sums each block."""

    def __init__(self, path: Path) -> None:
        self._sink = Sink(path)
        self._size = self._summed = 0
        self._sums: list[int] = []

    def append(self, chunks: Iterable[bytes | memoryview]) -> None:
        with _Beside() as beside:
            for data in chunks:
                with beside.running(self._sum, memoryview(data)):
                    self._sink.write(data, self._size)
                self._size += len(data)

    def _sum(self, data: memoryview) -> None:
        while data:
            if self._summed % BLOCK == 0:
                self._sums.append(0)
            count = min(len(data), BLOCK - self._summed % BLOCK)
            self._sums[-1] = zlib.crc32(data[:count], self._sums[-1])
            data, self._summed = data[count:], self._summed + count

    def finish(self) -> dict[str, Any]:
        """Bring the file to the disk, and return its entry for the manifest."""
        self._sink.finish()
        return {"name": self._sink.path.name, "size": self._size, "block": BLOCK, "crc32": self._sums}

    def close(self) -> None:
        self._sink.close()


class _Beside(ThreadPoolExecutor):
    def __init__(self) -> None:
        super().__init__(1, "naught-checksum")

    @contextlib.contextmanager
    def running(self, work: Any, data: memoryview) -> Iterator[None]:
        future = None
        if len(data) > _SMALL:
            with contextlib.suppress(RuntimeError):  # no work is taken once the program is ending
                future = self.submit(work, data)
        yield
        if future is None:
            work(data)
        else:
            future.result()


def check_size(path: Path, entry: Mapping[str, Any]) -> None:
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        raise damaged(path, "is missing") from None
    if size != entry["size"]:
        problem = "is truncated" if size < entry["size"] else "is too long"
        raise damaged(path, f"{problem}: it has {size:,} bytes, not {entry['size']:,}")


def check_block(path: Path, entry: Mapping[str, Any], index: int) -> int:
    """Compare one block of a file with its checksum, and return its size."""
    start, stop = index * entry["block"], min((index + 1) * entry["block"], entry["size"])
    buffer, total = memoryview(bytearray(min(_READ, stop - start))), 0
    with open(path, "rb", buffering=0) as file:
        at = file.seek(start)
        while at < stop and (count := file.readinto(buffer[: stop - at])):
            total, at = zlib.crc32(buffer[:count], total), at + count
    if at < stop or total != entry["crc32"][index]:
        raise damaged(path, f"was altered: its bytes {start:,} to {stop:,} do not match their checksum")
    return stop - start


def damaged(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(f"{path} {problem}. Copy the checkpoint again, or use an earlier one.")
