"""Replaces a folder's checkpoint atomically: a crash leaves the old one or the new one. Other files are kept.

Note [Commits]
A save writes into a new data folder that nothing refers to. Once every rank's file is on the disk, one rename
replaces the manifest. Only then is the data folder of the old manifest deleted. A reader holds a shared lock on its
data folder, and a locked one is left for a later save to delete.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from naught.checkpoint.format import manifest
from naught.checkpoint.format.files import write_file
from naught.errors import CheckpointError, UsageError

Folder = str | os.PathLike[str]
_UNCOMMITTED = "uncommitted.json"


def path_of(folder: Folder) -> Path:
    """Absolute, because a background save must not follow a later change of directory."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        given = repr(folder) if isinstance(folder, str) else f"a {type(folder).__name__}"
        raise UsageError(f"The first argument must be the path of a folder, not {given}.")
    return Path(folder).expanduser().absolute()


def sync(folder: Path) -> None:
    """Fsync a directory, if its file system supports that."""
    with contextlib.suppress(PermissionError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Create the folder and lock it, since another writer would delete unfinished files as leftovers."""
    if folder.is_file():
        raise CheckpointError(f"{folder} is a file. Give a folder.")
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in created:
        sync(each.parent)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(
                f"Another process is writing to {folder}. Give each job its own folder, and save a model that is not "
                "sharded from one process only."
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough once a data loader has forked
        os.close(descriptor)


@contextlib.contextmanager
def locked(data: Path, mode: int = fcntl.LOCK_SH) -> Iterator[None]:
    """Lock a data folder, if it exists and its file system has locks. With `LOCK_NB`, a conflict raises."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(data, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, mode)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        except BlockingIOError:
            raise
        except OSError:
            pass
        yield


@contextlib.contextmanager
def new_data_folder(folder: Path) -> Iterator[str]:
    """Yield the name of an empty data folder. Afterwards only the one that the manifest names is left."""
    with claimed(folder):
        name = f"naught-{secrets.token_hex(8)}"
        _sweep(folder, name)
        (folder / name).mkdir()
        try:
            yield name
        finally:
            _sweep(folder, name)


def commit(folder: Path, contents: manifest.Manifest) -> None:
    data = folder / contents["data"]
    write_file(data / _UNCOMMITTED, manifest.sealed(contents))
    sync(data)
    sync(folder)
    os.replace(data / _UNCOMMITTED, folder / manifest.NAME)
    sync(folder)


def _sweep(folder: Path, newest: str) -> None:
    """Delete the files of saves that were replaced, or never finished."""
    with contextlib.suppress(OSError):
        found = [path for path in folder.iterdir() if manifest.DATA_FOLDER.fullmatch(path.name)]
        try:
            used = manifest.read(folder)[0]["data"] if found and (folder / manifest.NAME).exists() else None
        except CheckpointError:  # a damaged or newer manifest may refer to any of the older data folders
            used, found = None, [folder / newest]
        for data in (path for path in found if path.name != used and not path.is_symlink()):
            with contextlib.suppress(OSError), locked(data, fcntl.LOCK_EX | fcntl.LOCK_NB):
                for path in data.iterdir():
                    if manifest.DATA_FILE.fullmatch(path.name) or path.name == _UNCOMMITTED:
                        path.unlink()
                data.rmdir()


def check_shared(made: Path) -> None:
    """Fail unless this rank sees a folder that rank 0 has just made."""
    with contextlib.suppress(OSError):
        os.listdir(made.parent)  # refreshes a network file system's directory cache
    if not made.is_dir():
        raise CheckpointError(
            f"{made.parent} is not the folder that rank 0 writes to. Give every rank the same folder, on a file system "
            "that all hosts share."
        )
