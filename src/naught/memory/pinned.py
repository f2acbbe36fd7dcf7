"""Flat tensors in pinned host memory, copied to and from a GPU by streams alone.

Every copy is launched by the calling thread and ordered by events. The host waits only to touch the memory itself.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch

from naught.errors import UsageError
from naught.memory.arena import Resident
from naught.memory.store import CLOSED, DirectCopy, Window

DEVICE_BUFFERS = 4  # a walk has two windows open, and two more are being written back
_PORTABLE = 1  # cudaHostRegisterPortable


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` on `device`. From the CPU to a GPU, a plain `to` would wait for all queued kernels."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class HostCopy:
    """A tensor on its way to the CPU. To read it is free once the host has waited for any later work of the stream."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._done = tensor.detach(), None
        if tensor.is_cuda:
            host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            self._tensor = host.copy_(self._tensor, non_blocking=True)
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def get(self) -> torch.Tensor:
        if self._done is not None and not self._done.query():
            self._done.synchronize()
        return self._tensor


@dataclass(eq=False)
class _DeviceBuffer:
    data: torch.Tensor
    last_use: torch.cuda.Event


class HostLink:
    """What one store needs to reach a GPU: its pinned blocks, a stream each way, and the windows' device buffers."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.upload, self.download = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._blocks: list[torch.Tensor] = []
        self._buffers: list[_DeviceBuffer] = []
        self._idle: deque[_DeviceBuffer] = deque()
        self._lock = threading.Lock()
        self._finalizer = weakref.finalize(self, _release, device, self._blocks, self._buffers)
        self._finalizer.atexit = False

    @property
    def device_bytes(self) -> int:
        return sum(len(buffer.data) for buffer in self._buffers)

    def pin(self, block: torch.Tensor) -> bool:
        """Try to pin whole pages in place. torch's pinned allocator would round their size up to twice as much."""

        def register() -> bool:
            torch.cuda.set_device(self.device)  # a new thread starts on GPU 0, and would open a context there
            runtime = torch.cuda.cudart()
            return runtime.cudaHostRegister(block.data_ptr(), len(block), _PORTABLE) == runtime.cudaError.success

        # CUDA keeps a thread's last error, and the next kernel launch on that thread would report it as its own.
        with ThreadPoolExecutor(1, "naught-pin") as thread:
            pinned = thread.submit(register).result()
        if pinned:
            self._blocks.append(block)
        return pinned

    def acquire(self, nbytes: int) -> _DeviceBuffer:
        """Return the buffer that has been idle longest. A stream must wait for its `last_use` before it touches it."""
        with self._lock:
            if self._idle and len(self._buffers) >= DEVICE_BUFFERS:
                buffer = self._idle.popleft()
                if len(buffer.data) >= nbytes:
                    return buffer
                self.upload.wait_event(buffer.last_use)  # its memory returns to that stream's pool
                self._buffers.remove(buffer)
            with torch.cuda.stream(self.upload), torch.inference_mode(False):  # generation may precede training
                data = torch.empty(1 << (nbytes - 1).bit_length(), dtype=torch.uint8, device=self.device)
            self._buffers.append(_DeviceBuffer(data, self.upload.record_event()))
            return self._buffers[-1]

    def release(self, buffer: _DeviceBuffer) -> None:
        self._idle.append(buffer)

    def check_open(self) -> None:
        if not self._finalizer.alive:
            raise UsageError(CLOSED)

    def close(self) -> None:
        self._finalizer()
        self._idle.clear()


def _release(device: torch.device, blocks: list[torch.Tensor], buffers: list[_DeviceBuffer]) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # copies may still be queued on any stream
        while blocks:
            torch.cuda.cudart().cudaHostUnregister(blocks[-1].data_ptr())
            blocks.pop()
    buffers.clear()


class _Copy(NamedTuple):
    """A copy between a range of the host tensor and the GPU that may not have finished."""

    start: int
    stop: int
    to_host: bool
    stream: torch.cuda.Stream
    done: torch.cuda.Event

    def overlaps(self, start: int, stop: int) -> bool:
        return self.start < stop and start < self.stop


class Pinned(DirectCopy):
    """A stored tensor in pinned memory. It orders each access after the unfinished copies that conflict with it."""

    def __init__(self, tensor: torch.Tensor, link: HostLink) -> None:
        self.numel, self.dtype = tensor.numel(), tensor.dtype
        self._tensor, self._link = tensor, link
        self._copies: list[_Copy] = []
        self._lock = threading.Lock()

    def view(self, device: torch.device) -> torch.Tensor | None:
        if device != self._tensor.device:
            return None
        self._wait(0, self.numel)
        return self._tensor

    def open(self, start: int, stop: int, device: torch.device, read: bool = True) -> Window:
        if not 0 <= start <= stop <= self.numel:
            raise IndexError(f"The window {start}:{stop} is not inside a stored tensor of {self.numel} elements.")
        self._link.check_open()
        if device == self._link.device and stop > start:
            return _PinnedWindow(self, self._link, start, stop, read)
        self._wait(start, stop)
        return Resident(self._tensor).open(start, stop, device, read)

    def read_ahead(self, start: int, stop: int, device: torch.device) -> None:
        pass

    def copies_directly(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self._link.device and tensor.dtype == self.dtype and tensor.is_contiguous()

    def copy_to(self, out: torch.Tensor, start: int) -> None:
        self.launch(out, start, torch.cuda.current_stream(out.device), to_host=False)

    def copy_from(self, values: torch.Tensor, start: int) -> None:
        self.launch(values, start, torch.cuda.current_stream(values.device), to_host=True)

    def launch(self, tensor: torch.Tensor, start: int, stream: torch.cuda.Stream, to_host: bool) -> torch.cuda.Event:
        """Queue a copy between a tensor on the GPU and the range that begins at `start`, and return its end."""
        self._link.check_open()
        host, stop = self._tensor.narrow(0, start, tensor.numel()), start + tensor.numel()
        with self._lock, torch.cuda.stream(stream), torch.no_grad():
            while self._copies and self._copies[0].done.query():
                del self._copies[0]
            kept = []
            for copy in self._copies:
                conflicts = copy.overlaps(start, stop) and (to_host or copy.to_host)
                if conflicts and copy.stream != stream:
                    stream.wait_event(copy.done)
                # The new copy stands for an earlier one that it follows, covers, and conflicts no less than.
                superseded = to_host or (not copy.to_host and copy.stream == stream)
                if not (superseded and start <= copy.start and copy.stop <= stop):
                    kept.append(copy)
            target, source = (host, tensor) if to_host else (tensor, host)
            target.copy_(source, non_blocking=True)
            done = stream.record_event(torch.cuda.Event(blocking=True))  # a waiting thread sleeps and does not spin
            self._copies = [*kept, _Copy(start, stop, to_host, stream, done)]
        return done

    def _wait(self, start: int, stop: int) -> None:
        """Block until the host may read and write a range."""
        with self._lock:
            events = [copy.done for copy in self._copies if copy.overlaps(start, stop)]
        for event in reversed(events):  # the last one usually covers the others
            with torch.cuda.device(self._link.device):
                if not event.query():
                    event.synchronize()
        with self._lock:
            self._copies = [copy for copy in self._copies if not any(copy.done is event for event in events)]


class _PinnedWindow:
    """A device buffer that the link's streams fill and write back, beside the stream that computes on it."""

    def __init__(self, pinned: Pinned, link: HostLink, start: int, stop: int, read: bool) -> None:
        self._pinned, self._link, self._start = pinned, link, start
        nbytes = (stop - start) * pinned.dtype.itemsize
        self._buffer = link.acquire(nbytes)
        self._tensor = self._buffer.data[:nbytes].view(pinned.dtype)
        self._taken = self._closed = False
        if read:
            self._copy(link.upload, to_host=False)

    def _copy(self, stream: torch.cuda.Stream, to_host: bool) -> None:
        stream.wait_event(self._buffer.last_use)
        self._buffer.last_use = self._pinned.launch(self._tensor, self._start, stream, to_host)

    def get(self) -> torch.Tensor:
        torch.cuda.current_stream(self._link.device).wait_event(self._buffer.last_use)
        self._taken = True
        return self._tensor

    def close(self, write: bool) -> None:
        if self._closed:
            return
        self._closed = True
        if self._taken:
            self._buffer.last_use = torch.cuda.current_stream(self._link.device).record_event()
            if write:
                self._copy(self._link.download, to_host=True)
        self._link.release(self._buffer)
