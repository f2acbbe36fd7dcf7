"""NCCL's sends and receives, which do not block the host and run in order for each peer of each group.

A kernel runs at once here, so the first one that touches a receive's memory waits for the data. Two ranks that both
send before they receive, in one group, hang as they can under NCCL.
"""

import atexit
import ctypes
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

import torch
import torch.distributed as dist

from virtual_gpu import library

FLUSH_SECONDS = 5  # for the sends that are unfinished at exit


class Receive(NamedTuple):
    tensor: torch.Tensor  # keeps the memory that gloo writes to
    start: int
    stop: int
    done: Future


class Channel:
    """Runs the transfers with one peer. Its thread is a daemon, since one may never be matched."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="nccl", daemon=True).start()

    def submit(self, start: Callable[[], dist.Work]) -> Future:
        self._queue.put((start, done := Future()))
        return done

    def _serve(self) -> None:
        while True:
            start, done = self._queue.get()
            try:
                done.set_result(start().wait())
            except RuntimeError as error:
                done.set_exception(error)


_channels: dict[tuple[dist.ProcessGroup, int], Channel] = {}
_last_sends: dict[Channel, Future] = {}
_receives: list[Receive] = []
_lock = threading.RLock()
atexit.register(lambda: wait(_last_sends.values(), FLUSH_SECONDS))


def _channel(group: dist.ProcessGroup, peer: int) -> Channel:
    with _lock:
        if (group, peer) not in _channels:
            _channels[group, peer] = Channel()
        return _channels[group, peer]


def send(group: dist.ProcessGroup, tensor: torch.Tensor, peer: int) -> None:
    values, channel = torch.ops.vgpu.on_cpu(tensor).clone(), _channel(group, peer)
    _last_sends[channel] = channel.submit(lambda: group.send([values], peer, 0))  # NCCL ignores tags


def receive(group: dist.ProcessGroup, tensor: torch.Tensor, peer: int) -> None:
    alias = torch.ops.vgpu.on_cpu(tensor)
    done = _channel(group, peer).submit(lambda: group.recv([alias], peer, 0))
    with _lock:
        _receives.append(Receive(tensor, alias.data_ptr(), alias.data_ptr() + alias.nbytes, done))
        library.on_access(_await_receives)


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_size_t, ctypes.c_size_t)
def _await_receives(start: int, nbytes: int) -> bool:
    """Return whether all that was to be received into this memory has arrived."""
    awaited = [each.done for each in list(_receives) if each.start < start + nbytes and start < each.stop]
    arrived = not any(done.exception() for done in awaited)
    with _lock:
        _receives[:] = [each for each in _receives if each.done not in awaited]
        library.on_access(_await_receives if _receives else None)
    return arrived
