"""The host and disk stores against a plain tensor."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import naught
from naught.memory import disk, host, staging
from naught.memory.arena import Arena
from naught.memory.store import Access, tile_size, walk
from naught.memory.tiers import open_store

CPU = torch.device("cpu")
FAR = torch.device("cpu", 1)  # stands in for a GPU: no stored tensor lies in its memory


@pytest.fixture(params=["disk", "disk, cached", "disk, far", "host, far"])
def tier(request, tmp_path, monkeypatch):
    """A store whose writes land late, and a device to open windows on."""
    if "far" in request.param:
        monkeypatch.setattr(staging, "_new_slot", staging._TwinSlot)
    if "cached" in request.param:
        monkeypatch.delattr(os, "O_DIRECT", raising=False)
    for extent in (disk._DiskExtent, host._HostExtent):
        monkeypatch.setattr(extent, "write", late(extent.write))
    store = host.HostStore() if "host" in request.param else disk.DiskStore(tmp_path)
    yield store, FAR if "far" in request.param else CPU
    store.close()


def late(function):
    def delayed(*args):
        time.sleep(random.random() / 500)
        return function(*args)

    return delayed


def read(stored, start, stop, device=CPU):
    (copy,) = [tensor.clone() for (tensor,) in walk([[Access(stored, start, stop)]], device)]
    return copy


def write(stored, start, values, device=CPU):
    for (tensor,) in walk([[Access(stored, start, start + len(values), read=False, write=True)]], device):
        tensor.copy_(values)


def test_random_windows_read_what_a_plain_tensor_holds(tier):
    store, device = tier
    chance = random.Random(0)
    sizes = {torch.float32: 5001, torch.bfloat16: 4096, torch.float64: 3, torch.uint8: 9000, torch.int64: 0}
    pairs = [(store.allocate(numel, dtype), torch.zeros(numel, dtype=dtype)) for dtype, numel in sizes.items()]
    for _ in range(400):
        stored, plain = chance.choice(pairs)
        start, stop = sorted(chance.choice([0, len(plain), *chance.choices(range(len(plain) + 1), k=4)]) for _ in "ab")
        where = chance.choice([device, device, CPU])
        if chance.random() < 0.6:
            plain[start:stop] = torch.randint(100, (stop - start,))
            write(stored, start, plain[start:stop], where)
        else:
            assert torch.equal(read(stored, start, stop, where), plain[start:stop])


def test_threads_that_add_to_neighbouring_ranges_of_one_block_lose_nothing(tier):
    store, device = tier
    stored = store.allocate(700, torch.float32)

    def add(start):
        for _ in range(15):
            for (tensor,) in walk([[Access(stored, start, start + 100, write=True)]], device):
                tensor += 1

    with ThreadPoolExecutor(7) as threads:
        list(threads.map(add, range(0, 700, 100)))
    assert read(stored, 0, 700, device).tolist() == [15] * 700


def test_more_open_windows_than_buffers_do_not_deadlock(tier):
    store, device = tier
    stored = store.allocate(40, torch.float32)
    write(stored, 0, torch.arange(40.0), device)
    windows = [stored.open(index, index + 1, device) for index in range(40)]
    assert [window.get().item() for window in windows] == list(range(40))


def test_staging_does_not_grow_with_the_tensor(tier):
    store, device = tier
    size = tile_size(device)
    stored = store.allocate(30 * size + 1, torch.bfloat16)
    read(stored, 0, 1, device)
    before = store.staging
    for index in range(30):
        write(stored, 1 + index * size, torch.full((size,), index, dtype=torch.bfloat16), device)
    assert read(stored, 29 * size, 29 * size + 2, device).tolist() == [28, 29]
    assert store.staging == before


def test_a_buffer_first_used_in_inference_mode_serves_training(tier):
    store, device = tier
    stored = store.allocate(4, torch.float32)
    with torch.inference_mode():
        read(stored, 0, 4, device)
    write(stored, 0, torch.ones(4), device)
    assert read(stored, 0, 4, device).tolist() == [1] * 4


@pytest.mark.parametrize("tier", ["host, far"], indirect=True)
def test_the_view_of_a_host_tensor_waits_for_the_writes_behind(tier):
    store, device = tier
    stored = store.allocate(10, torch.float32)
    assert stored.view(device) is None
    for value in range(1, 20):
        write(stored, 0, torch.full((10,), value), device)
        assert stored.view(CPU).tolist() == [value] * 10


def test_cpu_is_no_tier_of_its_own_when_the_cpu_computes():
    assert isinstance(open_store("cpu", CPU, None), Arena)
    assert isinstance(open_store("cpu", torch.device("cuda", 0), None), host.HostStore)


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
