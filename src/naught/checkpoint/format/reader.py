"""Reads any box of any tensor from a checkpoint, whatever the layout in which it was saved."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from naught.checkpoint.format import boxes, files, manifest, values
from naught.checkpoint.format.boxes import Box
from naught.checkpoint.format.folder import locked
from naught.errors import CheckpointError, NaughtError
from naught.layout import Span
from naught.weights.safetensors_file import DTYPES, SafetensorsFile

_VERIFIERS = 4  # threads, so that the disk is never idle while a block is summed


class StoredTensor(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: list[tuple[int, str, Box]]  # a file's number, an entry of it, and where that lies in the tensor

    @property
    def numel(self) -> int:
        return boxes.volume(boxes.full(self.shape))

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


def tensor_from(record: dict[str, Any]) -> StoredTensor:
    """Raises ValueError unless the pieces lie inside the tensor, and add up to it."""
    pieces = [(file, entry, tuple(Span(*span) for span in box)) for file, entry, box in record["pieces"]]
    tensor = StoredTensor(DTYPES[record["dtype"]], tuple(record["shape"]), pieces)
    inside = all(boxes.overlap(box, boxes.full(tensor.shape)) == box for _, _, box in pieces)
    if not inside or sum(boxes.volume(box) for _, _, box in pieces) != tensor.numel:
        raise ValueError(f"the pieces {[entry for _, entry, _ in pieces[:3]]} do not make up a tensor")
    return tensor


class CheckpointReader:
    """An open checkpoint: its manifest, and its data files, which no save deletes until `close`."""

    _unlock: Callable[[], object] | None = None  # Another system's folder is not locked.

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._open: dict[int, SafetensorsFile] = {}
        lock = contextlib.ExitStack()
        self._unlock = weakref.finalize(self, lock.close)
        with self.parsing():
            data = None
            self.contents, self.version = manifest.read(folder)
            while data != self.contents["data"]:
                lock.close()
                data = self.contents["data"]
                if not manifest.DATA_FOLDER.fullmatch(data):
                    raise ValueError(f"{data!r} is no data folder")
                lock.enter_context(locked(folder / data))
                if not (folder / data).exists():  # a save may have replaced it since the manifest was read
                    self.contents, self.version = manifest.read(folder)
            data, self.files = self.contents["data"], self.contents["files"]
            for entry in self.files:
                if not manifest.DATA_FILE.fullmatch(entry["name"]):
                    raise ValueError(f"{entry['name']!r} is no data file")
                if len(entry["checksums"]) != -(-entry["size"] // entry["block"]):
                    raise ValueError(f"{entry['name']} lacks checksums")
            self.paths = [folder / data / entry["name"] for entry in self.files]
            self.tensors = {key: tensor_from(record) for key, record in self.contents["tensors"].items()}

    def close(self) -> None:
        if self._unlock:
            self._unlock()

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """Turn the errors that a malformed manifest causes in this block into a `CheckpointError`."""
        try:
            yield
        except NaughtError:
            raise
        except OSError as error:
            raise CheckpointError(f"Cannot read {error.filename or self.folder}: {error.strerror}.") from error
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
            raise self._malformed(f"does not follow its format ({type(error).__name__}: {error})") from error

    def _malformed(self, problem: str) -> CheckpointError:
        return files.damaged(self.folder / manifest.NAME, problem)

    @property
    def nbytes(self) -> int:
        return sum(entry["size"] for entry in self.files)

    def meter(self, progress: Callable[[int, int], object] | None, keys: Iterable[str] = ()) -> Callable[[int], None]:
        """Return what adds up bytes for `progress(done, total)`. The total is the files and these tensors."""
        done, total = 0, self.nbytes + sum(self.tensors[key].nbytes for key in keys)

        def advance(nbytes: int) -> None:
            nonlocal done
            done += nbytes
            if progress is not None:
                progress(done, total)

        return advance

    def verify(self, rank: int = 0, ranks: int = 1, advance: Callable[[int], object] | None = None) -> None:
        """Check one rank's share of all checksums. With as many ranks as files, that is the file it will read."""
        blocks = [(file, index) for file, entry in enumerate(self.files) for index in range(len(entry["checksums"]))]
        if ranks == len(self.files):
            blocks = [block for block in blocks if block[0] == rank]
        else:
            blocks = blocks[len(blocks) * rank // ranks : len(blocks) * (rank + 1) // ranks]
        with self.parsing(), ThreadPoolExecutor(_VERIFIERS, "naught-verify") as threads:
            for path, entry in zip(self.paths, self.files, strict=True):
                files.check_size(path, entry)
            checks = threads.map(lambda at: files.check_block(self.paths[at[0]], self.files[at[0]], at[1]), blocks)
            with contextlib.closing(checks):  # type: ignore[type-var]
                for nbytes in checks:
                    if advance is not None:
                        advance(nbytes)

    def _read(self, number: int, entry: str, span: Span, out: torch.Tensor) -> None:
        if number not in self._open:
            self._open[number] = SafetensorsFile(self.paths[number])
        self._open[number].read(entry, *span, out=out)

    def fill(self, key: str, box: Box, out: torch.Tensor) -> None:
        """Read a box of a tensor into `out`, which has the box's shape, and any strides, dtype and device."""
        tensor = self.tensors[key]
        for number, entry, piece in tensor.pieces:
            shape = boxes.sizes(piece)
            wanted = boxes.moved(boxes.overlap(box, piece), piece, boxes.full(shape))
            for slab in boxes.slabs(wanted, shape, files.CHUNK):
                span = boxes.hull(slab, shape)
                target = out[boxes.within(boxes.moved(slab, boxes.full(shape), piece), box)]
                if (
                    target.is_cpu
                    and target.is_contiguous()
                    and (target.dtype, target.numel()) == (tensor.dtype, span.size)
                ):
                    self._read(number, entry, span, target.as_strided((span.size,), (1,)))
                else:
                    # Torch does not reuse pinned memory until the copy that reads it has finished.
                    flat = torch.empty(span.size, dtype=tensor.dtype, device="cpu", pin_memory=target.is_cuda)
                    self._read(number, entry, span, flat)
                    target.copy_(flat.as_strided(target.shape, boxes.strides(shape)), non_blocking=target.is_cuda)

    def tensor(self, key: str, box: Box | None = None) -> torch.Tensor:
        """A tensor, or a box of it, on the CPU."""
        box = boxes.full(self.tensors[key].shape) if box is None else box
        out = torch.empty(boxes.sizes(box), dtype=self.tensors[key].dtype, device="cpu")
        self.fill(key, box, out)
        return out

    def value(self, encoded: Any) -> Any:
        with self.parsing():
            return values.decode(encoded, self.tensor)
