"""What every store must do, on whichever device opens its windows."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from naught.memory import disk, host
from naught.memory.store import Access, read_into, walk, write_from

CPU = torch.device("cpu")
TILE = 2**10


def late(function):
    def delayed(*args):
        time.sleep(random.random() / 500)
        return function(*args)

    return delayed


def read(stored, start, stop, device=CPU):
    (copy,) = [tensor.clone() for (tensor,) in walk([[Access(stored, start, stop)]], device)]
    return copy.cpu()


def write(stored, start, values, device=CPU):
    for (tensor,) in walk([[Access(stored, start, start + len(values), read=False, write=True)]], device):
        tensor.copy_(values)


@contextlib.contextmanager
def slow_writes():
    with (
        mock.patch.object(disk._DiskExtent, "write", late(disk._DiskExtent.write)),
        mock.patch.object(host._HostExtent, "write", late(host._HostExtent.write)),
    ):
        yield


def random_accesses_read_what_a_plain_tensor_holds(store, device):
    """Ranges repeat, so that reads meet what was read ahead, and what was overwritten since."""
    chance = random.Random(0)
    sizes = {torch.float32: 5001, torch.bfloat16: 4096, torch.float64: 3, torch.uint8: 9000, torch.int64: 0}
    cases = [
        (
            store.allocate(numel, dtype),
            torch.zeros(numel, dtype=dtype),
            [0, numel, *chance.choices(range(numel + 1), k=3)],
        )
        for dtype, numel in sizes.items()
    ]
    results = []  # compared at the end: to fetch one from a GPU would finish the copies that are under way
    with mock.patch("naught.memory.store.tile_size", lambda _: TILE):
        for _ in range(600):
            stored, plain, bounds = chance.choice(cases)
            start, stop = sorted(chance.choices(bounds, k=2))
            where, action = chance.choice([device, device, device, CPU]), chance.randrange(6)
            out = torch.empty(stop - start, dtype=plain.dtype, device=where)
            if action < 2:
                plain[start:stop] = values = torch.randint(100, (stop - start,), dtype=plain.dtype)
                out.copy_(values, non_blocking=True)
                write(stored, start, out, where) if action else write_from(out, stored, start)
            elif action == 2:
                stored.read_ahead(start, stop, where)
            elif action == 3:
                for (window,) in walk([[Access(stored, start, stop, write=True)]], where):
                    window += 1
                plain[start:stop] += 1
            elif action == 4:
                results += [
                    (each.clone(), plain[start:stop].clone())
                    for (each,) in walk([[Access(stored, start, stop)]], where)
                ]
            else:
                read_into(out, stored, start)
                results.append((out, plain[start:stop].clone()))
    assert all(torch.equal(got.cpu(), expected) for got, expected in results)


def threads_that_add_to_neighbouring_ranges_of_one_block_lose_nothing(store, device):
    stored = store.allocate(700, torch.float32)

    def add(start):
        if device != CPU:
            torch.cuda.set_device(device)
        for _ in range(15):
            for (tensor,) in walk([[Access(stored, start, start + 100, write=True)]], device):
                tensor += 1

    with ThreadPoolExecutor(7) as threads:
        list(threads.map(add, range(0, 700, 100)))
    assert read(stored, 0, 700, device).tolist() == [15] * 700


def more_open_windows_than_buffers_do_not_deadlock(store, device):
    stored = store.allocate(40, torch.float32)
    write(stored, 0, torch.arange(40.0), device)
    windows = [stored.open(index, index + 1, device) for index in range(40)]
    assert [window.get().item() for window in windows] == list(range(40))


def staging_does_not_grow_with_the_tensor(store, device):
    stored, sizes = store.allocate(60 * TILE + 1, torch.bfloat16), []
    for index in range(60):
        stored.read_ahead(index * TILE, (index + 1) * TILE, device)
        write(stored, 1 + index * TILE, torch.full((TILE,), index, dtype=torch.bfloat16), device)
        sizes.append((store.staging, store.gpu_staging))
    assert read(stored, 59 * TILE, 59 * TILE + 2, device).tolist() == [58, 59]
    assert sizes[5] == sizes[-1] != (0, 0)


def a_buffer_first_used_in_inference_mode_serves_training(store, device):
    stored = store.allocate(4, torch.float32)
    with torch.inference_mode():
        for _ in range(5):
            read(stored, 0, 4, device)
    write(stored, 0, torch.ones(4), device)
    assert read(stored, 0, 4, device).tolist() == [1] * 4


CLAIMS = [
    random_accesses_read_what_a_plain_tensor_holds,
    threads_that_add_to_neighbouring_ranges_of_one_block_lose_nothing,
    more_open_windows_than_buffers_do_not_deadlock,
    staging_does_not_grow_with_the_tensor,
    a_buffer_first_used_in_inference_mode_serves_training,
]
