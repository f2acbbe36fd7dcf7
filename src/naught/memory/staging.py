"""Windows onto bytes that the computing device cannot address, through a few fixed buffers.

Background threads read ahead and write behind. A transfer waits for the earlier writes that it overlaps. The
threads take transfers in the order of submission, so whatever a transfer waits for is already running.
"""

from __future__ import annotations

import mmap
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol

import torch

from naught.errors import NaughtError, UsageError
from naught.memory.arena import zeroed
from naught.memory.store import Stored, Window, tile_size

BLOCK = 4096  # direct I/O wants its offsets, lengths and addresses to be multiples of this
CPU = torch.device("cpu")
HUGE_PAGE = 2**21
THREADS = 8
SLOTS = {"cpu": 24, "cuda": 4}


def floor_block(offset: int) -> int:
    return offset - offset % BLOCK


def ceil_block(offset: int) -> int:
    return offset + -offset % BLOCK


def on_page(nbytes: int) -> torch.Tensor:
    """Return bytes that start on a page."""
    return zeroed(max(nbytes, mmap.PAGESIZE), CPU)[:nbytes]


class Extent(Protocol):
    """The bytes of one stored tensor. In `buffer`, which is aligned, byte `start` lies at `start % BLOCK`."""

    def read(self, start: int, stop: int, buffer: torch.Tensor) -> None: ...

    def write(self, start: int, stop: int, buffer: torch.Tensor) -> None: ...


class _Slot:
    """A buffer for windows on the CPU."""

    def __init__(self, host: torch.Tensor) -> None:
        self.host = self.exposed = host
        self.nbytes = len(host)

    def take(self) -> None:
        """Called by the window's user before the first use."""

    def give(self) -> None:
        """Called by the window's user after the last use."""

    def upload(self, span: slice) -> None:
        """Called by a background thread once `host` is filled."""

    def download(self, span: slice) -> None:
        """Called by a background thread before `host` is stored."""


class _TwinSlot(_Slot):
    """A pinned buffer and its twin on a GPU. Only a background thread ever waits for the copies between them."""

    def __init__(self, host: torch.Tensor, device: torch.device) -> None:
        super().__init__(host)
        nbytes = len(host)
        self._backend = torch.get_device_module(device)
        self._device = device
        with torch.inference_mode(False):  # a slot made during generation serves training too
            self.exposed = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.nbytes += nbytes
        self._given, self._copied = self._backend.Event(), self._backend.Event()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else self._backend.Stream()
        if device.type == "cuda":
            # Registered in place: torch's pinned allocator would round the size up to twice as much.
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self.host.data_ptr(), nbytes, 0))
            weakref.finalize(self, _unpin, self.host, self.exposed, self._given)
        self.give()  # the allocator may hand out memory that this stream's queued work still uses

    def take(self) -> None:
        self._backend.current_stream(self._device).wait_event(self._given)

    def give(self) -> None:
        self._given.record(self._backend.current_stream(self._device))

    def upload(self, span: slice) -> None:
        self._copy(self.exposed[span], self.host[span])

    def download(self, span: slice) -> None:
        self._copy(self.host[span], self.exposed[span])

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        self._backend.set_device(self._device)  # a new thread starts on GPU 0, and would take memory there
        with self._backend.stream(self._stream):
            self._stream.wait_event(self._given)
            target.copy_(source, non_blocking=True)
            self._copied.record(self._stream)
        self._copied.synchronize()


def _unpin(host: torch.Tensor, twin: torch.Tensor, given: torch.cuda.Event) -> None:
    given.synchronize()  # `twin` is held until its last user has finished
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


def _new_slot(host: torch.Tensor, device: torch.device) -> _Slot:
    return _Slot(host) if device.type == "cpu" else _TwinSlot(host, device)


class _Lane:
    """The slots of one size and device."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self._size, self._device = nbytes + max(BLOCK, mmap.PAGESIZE), device
        self._changed = threading.Condition()
        self.nbytes = 0
        self._free = self._new(SLOTS[device.type])
        self._returning = 0

    def _new(self, count: int) -> list[_Slot]:
        # One mapping of whole huge pages: a transfer is then a few segments for the disk, not a thousand.
        nbytes = count * self._size
        with torch.inference_mode(False):
            hosts = on_page(nbytes + -nbytes % HUGE_PAGE)[:nbytes].split(self._size)
        slots = [_new_slot(host, self._device) for host in hosts]
        self.nbytes += sum(slot.nbytes for slot in slots)
        return slots

    def acquire(self) -> _Slot:
        """Wait only for a slot that a background thread will return: to wait for an open window could deadlock."""
        with self._changed:
            self._changed.wait_for(lambda: self._free or not self._returning)
            return (self._free or self._new(1)).pop()

    def release(self, slot: _Slot, after: Future[None] | None) -> None:
        def returned(_: object) -> None:
            with self._changed:
                self._returning -= 1
                self._free.append(slot)
                self._changed.notify_all()

        with self._changed:
            self._returning += 1
        if after is None:
            returned(None)
        else:
            after.add_done_callback(returned)


class Staging:
    """The buffers and threads of one store. After a transfer has failed, every later use raises its error."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "naught-staging")
        self._lanes: dict[tuple[int, torch.device], _Lane] = {}
        self._error: Exception | None = None
        self.lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        with self.lock:
            return sum(lane.nbytes for lane in self._lanes.values())

    def lane(self, nbytes: int, device: torch.device) -> _Lane:
        self.check()
        key = max(4 * tile_size(device), 1 << (nbytes - 1).bit_length(), BLOCK), device
        with self.lock:
            if key not in self._lanes:
                self._lanes[key] = _Lane(*key)
            return self._lanes[key]

    def submit(self, work: Callable[[], None], after: list[Future[None]]) -> Future[None]:
        def run() -> None:
            wait(after)
            try:
                if self._error is None:
                    work()
            except Exception as error:
                self._error = self._error or error

        self.check()
        return self._threads.submit(run)

    def check(self) -> None:
        if isinstance(self._error, NaughtError):
            raise type(self._error)(*self._error.args) from self._error.__cause__
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        self._error = UsageError("The offloaded states are gone, because the model was closed. Shard a new model.")
        self._threads.shutdown()
        self._lanes = {}


class Staged:
    """A flat tensor whose windows pass through staging. `resident` is the same bytes, where they lie in memory."""

    def __init__(
        self, staging: Staging, extent: Extent, numel: int, dtype: torch.dtype, resident: Stored | None = None
    ) -> None:
        self.numel, self.dtype = numel, dtype
        self._staging, self._extent, self._resident = staging, extent, resident
        self._writes: list[tuple[int, int, Future[None]]] = []

    def view(self, device: torch.device) -> torch.Tensor | None:
        tensor = None if self._resident is None else self._resident.view(device)
        if tensor is not None:
            self._settle(0, self.numel * self.dtype.itemsize)
        return tensor

    def open(self, start: int, stop: int, device: torch.device, read: bool = True) -> Window:
        if not 0 <= start <= stop <= self.numel:
            raise IndexError(f"The window {start}:{stop} is not inside a stored tensor of {self.numel} elements.")
        first, last = start * self.dtype.itemsize, stop * self.dtype.itemsize
        if self._resident is not None and self._resident.view(device) is not None:
            self._settle(first, last)
            return self._resident.open(start, stop, device, read)
        return _StagedWindow(self, self._staging, first, last, device, read)

    def read_ahead(self, start: int, stop: int, device: torch.device) -> None:
        pass

    def transfer(self, start: int, stop: int, slot: _Slot, write: bool) -> Future[None]:
        """Start to move bytes between the extent and a slot."""
        span = _span(start, stop)

        def work() -> None:
            if write:
                slot.download(span)
                self._extent.write(start, stop, slot.host)
            else:
                self._extent.read(start, stop, slot.host)
                slot.upload(span)

        with self._staging.lock:
            future = self._staging.submit(work, self._overlapping(start, stop))
            if write:  # whole blocks, since a write that ends inside one reads and rewrites the rest of it
                self._writes.append((floor_block(start), ceil_block(stop), future))
        return future

    def _overlapping(self, start: int, stop: int) -> list[Future[None]]:
        self._writes = [write for write in self._writes if not write[2].done()]
        return [future for first, last, future in self._writes if first < stop and start < last]

    def _settle(self, start: int, stop: int) -> None:
        with self._staging.lock:
            writes = self._overlapping(start, stop)
        wait(writes)
        self._staging.check()


def _span(start: int, stop: int) -> slice:
    return slice(start % BLOCK, start % BLOCK + stop - start)


class _StagedWindow:
    def __init__(self, staged: Staged, staging: Staging, start: int, stop: int, device: torch.device, read: bool):
        self._staged, self._staging, self._start, self._stop = staged, staging, start, stop
        self._lane = staging.lane(stop - start, device)
        self._slot = self._lane.acquire()
        self._moving = staged.transfer(start, stop, self._slot, write=False) if read and stop > start else None
        self._taken = self._closed = False

    def get(self) -> torch.Tensor:
        if self._moving is not None:
            self._moving.result()
        self._staging.check()
        self._slot.take()
        self._taken = True
        return self._slot.exposed[_span(self._start, self._stop)].view(self._staged.dtype)

    def close(self, write: bool) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            if self._taken:
                self._slot.give()
                if write and self._stop > self._start:
                    self._moving = self._staged.transfer(self._start, self._stop, self._slot, write=True)
        finally:
            self._lane.release(self._slot, self._moving)
