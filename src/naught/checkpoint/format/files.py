"""Writes safetensors files as a stream, with checksums, and verifies them."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from naught.checkpoint.format.checksum import MATRIX, Checksums, folded
from naught.errors import CheckpointError
from naught.layout import Span
from naught.weights.safetensors_file import DTYPES

BLOCK = 32 * MATRIX  # bytes under one checksum
CHUNK = 2**21  # elements that pass through memory at once
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_FLUSH = 2**25  # bytes written between requests to start the writeback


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
    """The row-major bytes of a tensor on any device. A contiguous CPU tensor is not copied."""
    if tensor.is_cuda:
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)
    flat = tensor.cpu().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data


class Sink:
    """A file that is written at explicit offsets. `finish` calls fsync."""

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
    """A new file that is written from start to end, with checksums."""

    def __init__(self, path: Path) -> None:
        self._sink, self._checksums, self._size = Sink(path), Checksums(BLOCK), 0

    def append(self, chunks: Iterable[bytes | memoryview]) -> None:
        for data in chunks:
            self._sink.write(data, self._size)
            self._checksums.add(memoryview(data))
            self._size += len(data)

    def finish(self) -> dict[str, Any]:
        """Fsync the file, and return its entry for the manifest."""
        self._sink.finish()
        return {"name": self._sink.path.name, "size": self._size, "block": BLOCK, "checksums": self._checksums.finish()}

    def close(self) -> None:
        self._sink.close()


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
    buffer, checksum = memoryview(bytearray(MATRIX)), 0
    with open(path, "rb") as file:
        file.seek(start)
        for span in Span(start, stop).tiles(MATRIX):
            checksum = folded(buffer[: file.readinto(buffer[: span.size])], checksum)
    if checksum != entry["checksums"][index]:
        raise damaged(path, f"was altered: its bytes {start:,} to {stop:,} do not match their checksum")
    return stop - start


def damaged(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(f"{path} {problem}. Copy the checkpoint again, or use an earlier one.")
