"""The store on disk: one unnamed file, with direct I/O where the file system allows."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import shutil
import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch

from naught.errors import ConfigError, NaughtError, NaughtWarning
from naught.memory.staging import BLOCK, Staged, Staging, ceil_block, floor_block, on_page
from naught.memory.store import Stored
from naught.sizes import in_bytes

SPARE = 2**28  # bytes left free, so that the logs of this job and of others can still be written


class DiskStore:
    """The file has no name, so jobs cannot collide in a folder, and the kernel frees it however the job ends."""

    tier = "disk"

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).expanduser().absolute()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, prefix="naught-", dir=self._folder)  # noqa: SIM115
        except OSError as error:
            raise ConfigError(
                f"offload_folder {self._folder} cannot hold files: {error.strerror}. "
                "Set it to a folder that you can write to, on a fast local disk."
            ) from error
        if _file_system(self._folder) in ("tmpfs", "ramfs"):
            message = f"offload_folder {self._folder} lies in memory (tmpfs), so offloading to it frees none."
            warnings.warn(f"{message} Set it to a folder on a disk.", NaughtWarning, stacklevel=2)
        self.disk = os.fstat(self._file.fileno()).st_dev
        self.direct = _bypass_cache(self._file.fileno())
        self.moved = {"read": 0, "write": 0}
        self._staging = Staging()
        self._lock = threading.Lock()
        self._size = self._used = 0
        self._holes: list[int] = []

    def check_room(self, nbytes: int, ranks: int = 1) -> None:
        """Fail unless `ranks` ranks can each take `nbytes` more."""
        needed, free = nbytes * ranks + min(SPARE, nbytes), shutil.disk_usage(self._folder).free
        if needed > free:
            whose = f"the {ranks} ranks of this host need" if ranks > 1 else "this rank needs"
            raise ConfigError(
                f"offload_folder {self._folder} has {in_bytes(free)} free, but {whose} {in_bytes(needed)} more "
                "there. Free some space, choose a larger disk, or offload less."
            )

    def reserve(self, nbytes: int) -> None:
        with self._lock:
            self._grow(self._used + ceil_block(nbytes))

    def _grow(self, size: int) -> None:
        """Allocate real blocks, so that the disk cannot fill under a running job and other jobs see what is left."""
        more = size - self._size
        if more <= 0:
            return
        self.check_room(more)
        try:
            _take_blocks(self._file.fileno(), self._size, more)
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.truncate(self._size)
            raise ConfigError(
                f"offload_folder {self._folder} cannot take {in_bytes(more)} more: {error.strerror}. "
                "Free some space, choose a larger disk, or offload less."
            ) from error
        self._size = size

    def allocate(self, numel: int, dtype: torch.dtype) -> Stored:
        nbytes = numel * dtype.itemsize
        with self._lock:
            offset = self._used
            self._grow(offset + ceil_block(nbytes))
            self._used += ceil_block(nbytes)
        extent = _DiskExtent(self, offset, nbytes)
        weakref.finalize(extent, _free, weakref.ref(self), offset, ceil_block(nbytes)).atexit = False
        return Staged(self._staging, extent, numel, dtype)

    def free(self, offset: int, nbytes: int) -> None:
        """Give the file system the blocks of a tensor that is gone, such as a retired optimizer's state."""
        if nbytes and not self._file.closed and _punch_hole(self._file.fileno(), offset, nbytes):
            self._holes.append(nbytes)  # without the lock: the collector may run while this thread holds it

    def read(self, offset: int, buffer: torch.Tensor) -> None:
        with self._explained("read", len(buffer)):
            rest = buffer.numpy().data
            while rest:
                count = os.preadv(self._file.fileno(), [rest], offset)
                if not count:
                    raise OSError(errno.EIO, "the file ends early")
                rest, offset = rest[count:], offset + count

    def write(self, offset: int, buffer: torch.Tensor) -> None:
        with self._explained("write", len(buffer)):
            rest = buffer.numpy().data
            while rest:
                count = os.pwrite(self._file.fileno(), rest, offset)
                rest, offset = rest[count:], offset + count

    @contextlib.contextmanager
    def _explained(self, verb: str, nbytes: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check the disk"
            raise NaughtError(
                f"Could not {verb} the offloaded states in offload_folder {self._folder}: {error.strerror}. This run "
                f"cannot go on, but saved checkpoints are unharmed. {remedy}, and resume from the last one."
            ) from error
        with self._lock:
            self.moved[verb] += nbytes

    @property
    def reserved(self) -> int:
        return self._size and self._size - sum(self._holes)

    @property
    def staging(self) -> int:
        return self._staging.host_bytes

    @property
    def gpu_staging(self) -> int:
        return self._staging.device_bytes

    def close(self) -> None:
        self._staging.close()
        self._file.close()
        self._size = self._used = 0


class _DiskExtent:
    """Starts on a block and owns its last block, so that no two tensors share one."""

    def __init__(self, store: DiskStore, offset: int, nbytes: int) -> None:
        self._store, self._offset, self._nbytes = store, offset, nbytes

    def read(self, start: int, stop: int, buffer: torch.Tensor) -> None:
        first = floor_block(start)
        self._store.read(self._offset + first, buffer[: ceil_block(stop) - first])

    def write(self, start: int, stop: int, buffer: torch.Tensor) -> None:
        first, last = floor_block(start), ceil_block(stop)
        blocks = buffer[: last - first]
        if start > first:
            blocks[: start - first] = self._block(first)[: start - first]
        if stop < min(last, self._nbytes):
            blocks[stop - first :] = self._block(last - BLOCK)[stop % BLOCK :]
        self._store.write(self._offset + first, blocks)

    def _block(self, start: int) -> torch.Tensor:
        block = on_page(BLOCK)
        self._store.read(self._offset + start, block)
        return block


def _free(store: weakref.ref[DiskStore], offset: int, nbytes: int) -> None:
    if (alive := store()) is not None:
        alive.free(offset, nbytes)


def _punch_hole(descriptor: int, offset: int, nbytes: int) -> bool:
    mode = 0b11  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, which `os` lacks
    fallocate = getattr(ctypes.CDLL(None), "fallocate", None)  # Linux alone has it
    return fallocate is not None and not fallocate(descriptor, mode, ctypes.c_int64(offset), ctypes.c_int64(nbytes))


def _take_blocks(descriptor: int, offset: int, nbytes: int) -> None:
    try:
        os.posix_fallocate(descriptor, offset, nbytes)
    except (AttributeError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.EBADF):
            raise
        os.ftruncate(descriptor, offset + nbytes)  # this file system takes its blocks as they are written


def _bypass_cache(descriptor: int) -> bool:
    """Turn direct I/O on if a trial read and write of one block work with it."""
    if not hasattr(os, "O_DIRECT"):
        return False
    import fcntl

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    block = on_page(BLOCK).numpy().data
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        os.pwrite(descriptor, block, BLOCK)
        os.preadv(descriptor, [block], BLOCK)
    except OSError:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
        return False
    finally:
        os.ftruncate(descriptor, 0)
    return True


def _file_system(folder: Path) -> str | None:
    with contextlib.suppress(OSError):
        device = folder.stat().st_dev
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].split()[0]
    return None
