"""The disk store against a plain tensor."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import wait
from types import SimpleNamespace

import pytest
import torch
from store_cases import CLAIMS, CPU, late, read, slow_writes, write

import naught
from naught.memory import disk
from naught.memory.arena import Arena
from naught.memory.tiers import open_store


@pytest.fixture(params=["direct", "cached"])
def store(request, tmp_path, monkeypatch):
    if request.param == "cached":
        monkeypatch.delattr(os, "O_DIRECT", raising=False)
    with slow_writes(), contextlib.closing(disk.DiskStore(tmp_path)) as store:
        yield store


@pytest.mark.parametrize("claim", CLAIMS)
def test_a_disk_store_holds_to(store, claim):
    claim(store, CPU)


def test_cpu_is_no_tier_of_its_own_when_the_cpu_computes():
    assert isinstance(open_store("cpu", CPU, None), Arena)


def test_two_stores_share_a_folder_and_leave_no_name_in_it(tmp_path):
    stores = [disk.DiskStore(tmp_path / "new" / "folder") for _ in range(2)]
    tensors = [store.allocate(3, torch.float32) for store in stores]
    for value, stored in enumerate(tensors):
        write(stored, 0, torch.full((3,), value + 1))
    assert [read(stored, 0, 3).tolist() for stored in tensors] == [[1] * 3, [2] * 3]
    assert not list((tmp_path / "new" / "folder").iterdir())
    assert os.fstat(stores[0]._file.fileno()).st_mode & 0o077 == 0
    for store in stores:
        store.close()
    with pytest.raises(naught.UsageError, match="closed"):
        read(tensors[0], 0, 3)


def test_a_killed_job_leaves_no_file(tmp_path):
    script = (
        "import os, sys; from naught.memory.disk import DiskStore; "
        "store = DiskStore(sys.argv[1]); store.reserve(10**6); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], timeout=120).returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


def test_too_little_space_is_refused_before_any_is_taken(tmp_path, monkeypatch):
    store = disk.DiskStore(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3e9))
    store.check_room(10**9, ranks=2)
    with pytest.raises(naught.ConfigError, match=r"has 3 GB free, but the 4 ranks of this host need 4.27 GB"):
        store.check_room(10**9, ranks=4)
    with pytest.raises(naught.ConfigError, match="this rank needs"):
        store.reserve(3 * 10**9)
    assert store.reserved == os.fstat(store._file.fileno()).st_size == 0


def test_a_folder_that_cannot_hold_files_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(naught.ConfigError, match=r"offload_folder .*file cannot hold files"):
        disk.DiskStore(tmp_path / "file")


def test_a_folder_in_memory_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_file_system", lambda _: "tmpfs")
    with pytest.warns(naught.NaughtWarning, match="frees none"):
        disk.DiskStore(tmp_path).close()


def test_after_a_write_has_failed_no_stale_value_is_read(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = disk.DiskStore(tmp_path)
    stored = store.allocate(1024, torch.float32)
    monkeypatch.setattr(os, "pwrite", late(full))
    write(stored, 0, torch.ones(1024))
    for _ in range(2):
        with pytest.raises(naught.NaughtError, match=r"Could not write .* No space left .* Free some space"):
            read(stored, 0, 1024)
    store.close()


def test_a_file_that_ends_early_is_an_error_and_not_zeros(tmp_path):
    store = disk.DiskStore(tmp_path)
    stored = store.allocate(4096, torch.float32)
    store._file.truncate(4096)
    with pytest.raises(naught.NaughtError, match=r"Could not read .* ends early"):
        read(stored, 0, 4096)
    store.close()


def test_an_announced_range_is_read_once_and_unclaimed_ones_do_not_stop_later_announcements(tmp_path):
    store = disk.DiskStore(tmp_path)
    stored = store.allocate(100 * 1024, torch.float32)
    for index in range(100):
        stored.read_ahead(index * 1024, index * 1024 + 1, CPU)
    for _ in range(100):
        read(stored, 1, 2)
    stored.read_ahead(2050, 4096, CPU)
    wait([slot.transfer for pool in store._staging._pools.values() for slot in pool._ahead])
    store._file.truncate(0)
    assert not read(stored, 2050, 4096).any()
    store.close()
