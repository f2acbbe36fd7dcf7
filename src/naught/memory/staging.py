"""Windows onto bytes that the computing device cannot address, through a fixed number of host buffers.

Background threads read ahead and write behind, and launch nothing on a GPU. A transfer waits for the earlier writes
that it overlaps, and for the last transfer of its buffer. Each pool of threads takes its transfers in the order of
submission, so the oldest unfinished transfer is always running.
"""

from __future__ import annotations

import itertools
import mmap
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from naught.errors import NaughtError, UsageError
from naught.layout import Span
from naught.memory.arena import Resident, mapped
from naught.memory.pinned import DEVICE_BUFFERS, HostLink, Pinned
from naught.memory.store import CLOSED, DirectCopy, Stored, Window, tile_size, windows_of

BLOCK = 4096  # direct I/O wants its offsets, lengths and addresses to be multiples of this
CPU = torch.device("cpu")
HUGE_PAGE = 2**21
THREADS = 8  # for reads, and as many for writes
SLOTS = {"cpu": 24, "cuda": DEVICE_BUFFERS}  # the buffers that a store takes on the device that opens windows
PINNED_SLOTS = 16  # of each size. They bound how far the host runs ahead of a GPU
_SMALLEST_PINNED = 2**20


def floor_block(offset: int) -> int:
    return offset - offset % BLOCK


def ceil_block(offset: int) -> int:
    return offset + -offset % BLOCK


def slot_size(nbytes: int, device: torch.device) -> int:
    """The buffer for a window of `nbytes`. Pinned pages cost memory even unused, so those come in several sizes."""
    size = max(4 * tile_size(device), 1 << (nbytes - 1).bit_length(), BLOCK)
    while device.type != "cpu" and size // 4 >= max(nbytes, _SMALLEST_PINNED):
        size //= 4
    return size


def on_page(nbytes: int) -> torch.Tensor:
    """Return zero bytes that start on a page."""
    return mapped(max(nbytes, mmap.PAGESIZE))[:nbytes]


class Extent(Protocol):
    """The bytes of one stored tensor. In `buffer`, which is aligned, byte `start` lies at `start % BLOCK`."""

    def read(self, start: int, stop: int, buffer: torch.Tensor) -> None: ...

    def write(self, start: int, stop: int, buffer: torch.Tensor) -> None: ...


class _Range(NamedTuple):
    """Bytes of the stored tensor with the number `owner`."""

    owner: int
    start: int
    stop: int

    @property
    def in_slot(self) -> Span:
        return Span(self.start % BLOCK, self.start % BLOCK + self.stop - self.start)


@dataclass(eq=False)
class _Slot:
    """One host buffer."""

    memory: Resident | Pinned
    transfer: Future[None] | None = None  # the last one that was started on it
    filling: bool = False  # whether that is a read
    holds: _Range | None = None  # what a later read may take from here instead of the extent

    def wait(self) -> None:
        if self.transfer is not None and not self.transfer.done():
            self.transfer.result()


class _SlotPool:
    """The slots of one size and device. It never blocks: whoever takes a slot waits for its `transfer`."""

    def __init__(self, nbytes: int, link: HostLink | None) -> None:
        self._size, self._link = nbytes + max(BLOCK, mmap.PAGESIZE), link
        self._count = SLOTS["cpu"] if link is None else PINNED_SLOTS
        self.nbytes = self._taken = 0
        self._idle = self._new(self._count)  # in the order of release
        self._ahead: dict[_Slot, int] = {}  # kept for an announced read, since `_taken` had that value

    def _new(self, count: int) -> list[_Slot]:
        # One mapping of whole huge pages: a transfer is then a few segments for the disk, not a thousand.
        nbytes, link = count * self._size, self._link
        block = mapped(nbytes + -nbytes % HUGE_PAGE, inherited=link is None)
        if link is not None:
            link.pin(block)  # if this fails too, the copies are still right, but block the host
        self.nbytes += nbytes
        with torch.inference_mode(False):
            buffers = block[:nbytes].split(self._size)
        return [_Slot(Resident(buffer) if link is None else Pinned(buffer, link)) for buffer in buffers]

    def find(self, wanted: _Range) -> _Slot | None:
        slots = itertools.chain(self._ahead, self._idle)
        return next((s for s in slots if s.holds and s.holds[:2] == wanted[:2] and s.holds.stop >= wanted.stop), None)

    def _spare(self) -> _Slot:
        # A CPU reuses the latest slot, so that the others' pages stay untouched. On a GPU, copies may still be
        # queued for any but the oldest.
        ready = (slot for slot in reversed(self._idle) if slot.transfer is None or slot.transfer.done())
        return next(ready, self._idle[0]) if self._link is None else self._idle[0]

    def take(self, slot: _Slot | None) -> _Slot:
        """Remove `slot`, or else any slot, from the pool. To wait for an open window's slot could deadlock."""
        self._taken += 1
        if slot is None and not self._idle and not self._ahead:
            self._idle = self._new(1)
        slot = slot or (self._spare() if self._idle else next(reversed(self._ahead)))
        if self._ahead.pop(slot, None) is None:
            self._idle.remove(slot)
        slot.holds = None
        return slot

    def release(self, slot: _Slot) -> None:
        self._idle.append(slot)

    def reserve(self, slot: _Slot | None) -> _Slot | None:
        """Set `slot`, or else any slot, aside for an announced read, unless half of the pool is set aside."""
        if slot in self._ahead:
            return slot
        if len(self._ahead) >= self._count // 2:
            oldest, since = next(iter(self._ahead.items()))
            if self._taken - since < 2 * self._count:
                return None
            del self._ahead[oldest]  # its read has not come, and may never
            self._idle.insert(0, oldest)
        if not self._idle:
            return None
        slot = slot or self._spare()
        self._idle.remove(slot)
        self._ahead[slot] = self._taken
        return slot

    def invalidate(self, written: _Range) -> None:
        for slot in [*self._ahead, *self._idle]:
            held = slot.holds
            if held and held.owner == written.owner and held.start < written.stop and written.start < held.stop:
                slot.holds = None
                if self._ahead.pop(slot, None) is not None:
                    self._idle.insert(0, slot)


class Staging:
    """The buffers and threads of one store. After a transfer has failed, every later use raises its error."""

    def __init__(self) -> None:
        self._readers, self._writers = (ThreadPoolExecutor(THREADS, "naught-staging") for _ in range(2))
        self._pools: dict[tuple[int, torch.device], _SlotPool] = {}
        self._links: dict[torch.device, HostLink] = {}
        self._error: Exception | None = None
        self.lock = threading.RLock()  # guards the pools, and each stored tensor's list of writes
        self.numbers = itertools.count()

    @property
    def host_bytes(self) -> int:
        with self.lock:
            return sum(pool.nbytes for pool in self._pools.values())

    @property
    def device_bytes(self) -> int:
        with self.lock:
            return sum(link.device_bytes for link in self._links.values())

    def link(self, device: torch.device) -> HostLink:
        with self.lock:
            if device not in self._links:
                self._links[device] = HostLink(device)
            return self._links[device]

    def pool(self, nbytes: int, device: torch.device) -> _SlotPool:
        """The slots for a window of `nbytes`."""
        self.check()
        size = slot_size(nbytes, device)
        with self.lock:
            if (size, device) not in self._pools:
                self._pools[size, device] = _SlotPool(size, None if device.type == "cpu" else self.link(device))
            return self._pools[size, device]

    def invalidate(self, written: _Range) -> None:
        for pool in self._pools.values():
            pool.invalidate(written)

    def submit(self, work: Callable[[], None], after: list[Future[None]], write: bool) -> Future[None]:
        def run() -> None:
            wait(after)
            try:
                if self._error is None:
                    work()
            except Exception as error:
                self._error = self._error or error

        self.check()
        return (self._writers if write else self._readers).submit(run)

    def check(self) -> None:
        if isinstance(self._error, NaughtError):
            raise type(self._error)(*self._error.args) from self._error.__cause__
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        self._error = UsageError(CLOSED)
        self._readers.shutdown()
        self._writers.shutdown()
        for link in self._links.values():
            link.close()
        self._pools, self._links = {}, {}


class Staged(DirectCopy):
    """A flat tensor whose windows pass through staging. `resident` is the same bytes, where they lie in memory.

    The CPU writes to `resident` unseen, so no slot may keep a copy of such a tensor.
    """

    def __init__(
        self, staging: Staging, extent: Extent, numel: int, dtype: torch.dtype, resident: Stored | None = None
    ) -> None:
        self.numel, self.dtype = numel, dtype
        self._staging, self._extent, self._resident = staging, extent, resident
        self._number = next(staging.numbers)
        self._version = 0  # counts writes
        self._writes: list[tuple[int, int, Future[None]]] = []

    def view(self, device: torch.device) -> torch.Tensor | None:
        tensor = None if self._resident is None else self._resident.view(device)
        if tensor is not None:
            self._wait_for_writes(self._range(0, self.numel))
        return tensor

    def open(self, start: int, stop: int, device: torch.device, read: bool = True) -> Window:
        wanted = self._range(start, stop)
        if self._resident is not None and self._resident.view(device) is not None:
            self._wait_for_writes(wanted)
            return self._resident.open(start, stop, device, read)
        return _StagedWindow(self, wanted, device, read)

    def read_ahead(self, start: int, stop: int, device: torch.device) -> None:
        if self._resident is not None:
            return
        with self._staging.lock:
            for window in windows_of(Span(start, stop), self.dtype, device):
                wanted = self._range(*window)
                pool = self._staging.pool(wanted.stop - wanted.start, device)
                found = pool.find(wanted)
                if (slot := pool.reserve(found)) is None:
                    return
                if found is None:
                    slot.holds = None
                    self._transfer(wanted, slot, write=False)
                    slot.holds = wanted

    def copies_directly(self, tensor: torch.Tensor) -> bool:
        return self._resident is None and tensor.is_cuda and tensor.dtype == self.dtype and tensor.is_contiguous()

    def copy_to(self, out: torch.Tensor, start: int) -> None:
        span = Span(start, start + out.numel())
        for window in windows_of(span, self.dtype, out.device):
            self.read_ahead(window.start, span.stop, out.device)
            wanted, version = self._range(*window), self._version
            pool, slot = self.acquire(wanted, out.device, read=True)
            try:
                self.wait_for(slot, to_write=False)
                assert isinstance(slot.memory, Pinned)
                slot.memory.copy_to(out[window.within(span)].view(torch.uint8), wanted.in_slot.start)
            finally:
                with self._staging.lock:
                    self.release(pool, slot, None)
                    if version == self._version:  # backward begins with the weights that forward ended with
                        slot.holds = wanted

    def copy_from(self, values: torch.Tensor, start: int) -> None:
        span = Span(start, start + values.numel())
        for window in windows_of(span, self.dtype, values.device):
            wanted, written = self._range(*window), None
            pool, slot = self.acquire(wanted, values.device, read=False)
            try:
                self.wait_for(slot, to_write=True)
                assert isinstance(slot.memory, Pinned)
                slot.memory.copy_from(values.detach()[window.within(span)].view(torch.uint8), wanted.in_slot.start)
                written = wanted
            finally:
                self.release(pool, slot, written)

    def acquire(self, wanted: _Range, device: torch.device, read: bool) -> tuple[_SlotPool, _Slot]:
        """Take a slot for a range and, with `read`, start to fill it unless it holds that range already."""
        with self._staging.lock:
            pool = self._staging.pool(wanted.stop - wanted.start, device)
            found = pool.find(wanted) if read else None
            slot = pool.take(found)
            if read and found is None and wanted.stop > wanted.start:
                self._transfer(wanted, slot, write=False)
            return pool, slot

    def wait_for(self, slot: _Slot, to_write: bool) -> None:
        """Block until the slot can be used. A slot that is only being written to the extent can be read meanwhile."""
        if to_write or slot.filling:
            slot.wait()
        self._staging.check()

    def release(self, pool: _SlotPool, slot: _Slot, written: _Range | None) -> None:
        """Return a slot to its pool, and start to store the range that was `written` into it."""
        with self._staging.lock:
            pool.release(slot)
            if written is not None and written.stop > written.start:
                self._version += 1
                self._staging.invalidate(written)
                self._transfer(written, slot, write=True)
                # Backward begins with the activations that were stored last. To get them from the extent, the host
                # would have to wait until the GPU has caught up with it.
                slot.holds = written if self._resident is None and isinstance(slot.memory, Pinned) else None

    def _range(self, start: int, stop: int) -> _Range:
        if not 0 <= start <= stop <= self.numel:
            raise IndexError(f"The window {start}:{stop} is not inside a stored tensor of {self.numel} elements.")
        return _Range(self._number, start * self.dtype.itemsize, stop * self.dtype.itemsize)

    def _transfer(self, moved: _Range, slot: _Slot, write: bool) -> None:
        """Start to move bytes between the extent and a slot. The caller holds the lock."""
        move, memory = self._extent.write if write else self._extent.read, slot.memory

        def work() -> None:
            buffer = memory.view(CPU)  # waits for the slot's copies to and from a GPU
            assert buffer is not None
            move(moved.start, moved.stop, buffer)

        after = self._overlapping(moved) + ([] if slot.transfer is None else [slot.transfer])
        slot.transfer, slot.filling = self._staging.submit(work, after, write), not write
        if write:  # whole blocks, since a write that ends inside one reads and rewrites the rest of it
            self._writes.append((floor_block(moved.start), ceil_block(moved.stop), slot.transfer))

    def _overlapping(self, wanted: _Range) -> list[Future[None]]:
        self._writes = [write for write in self._writes if not write[2].done()]
        return [future for first, last, future in self._writes if first < wanted.stop and wanted.start < last]

    def _wait_for_writes(self, wanted: _Range) -> None:
        with self._staging.lock:
            writes = self._overlapping(wanted)
        wait(writes)
        self._staging.check()


class _StagedWindow:
    """A window of a slot's memory, opened once the slot's transfer has ended."""

    def __init__(self, staged: Staged, wanted: _Range, device: torch.device, read: bool) -> None:
        self._staged, self._range, self._device, self._read = staged, wanted, device, read
        self._pool, self._slot = staged.acquire(wanted, device, read)
        self._inner: Window | None = None
        self._closed = False

    def get(self) -> torch.Tensor:
        if self._inner is None:
            self._staged.wait_for(self._slot, to_write=True)
            self._inner = self._slot.memory.open(*self._range.in_slot, self._device, self._read)
        data = self._inner.get()
        return data.view(self._staged.dtype) if len(data) else data.new_empty(0, dtype=self._staged.dtype)

    def close(self, write: bool) -> None:
        if self._closed:
            return
        self._closed = True
        if self._inner is not None:
            self._inner.close(write)
        self._staged.release(self._pool, self._slot, self._range if write and self._inner is not None else None)
