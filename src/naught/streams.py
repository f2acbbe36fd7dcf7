"""Queues of work that run in order beside compute: a side stream on a GPU, a thread on a CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import torch


class Pending(Protocol):
    """Work that has been started. Until `wait` returns, its inputs and outputs belong to it."""

    def wait(self) -> None:
        """Order the caller's later work after this work. On a GPU the stream waits, not the host."""


class Done:
    """Work that needs no waiting."""

    def wait(self) -> None:
        pass


DONE = Done()


class Stream(Protocol):
    def submit(self, work: Callable[[], object], overwrites: Sequence[torch.Tensor] = ()) -> Pending:
        """Start `work` after all that the caller has computed so far, and after all work submitted before.

        `overwrites` names the tensors whose contents mean nothing until the work is done.
        """

    def close(self) -> None: ...


class _Awaited:
    def __init__(self, future: Future[None]) -> None:
        self._future = future

    def wait(self) -> None:
        self._future.result()


class ThreadStream:
    """Runs work on one thread. Once some work has failed, all later work fails with its error."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "naught")
        self._error: Exception | None = None

    def submit(self, work: Callable[[], object], overwrites: Sequence[torch.Tensor] = ()) -> Pending:
        return _Awaited(self._thread.submit(self._run, [work]))

    def _run(self, holder: list[Callable[[], object]]) -> None:
        if self._error:
            raise self._error
        try:
            with torch.no_grad():
                holder.pop()()  # popped, so that the work's tensors are let go before a waiter wakes
        except Exception as error:
            self._error = error
            raise

    def close(self) -> None:
        self._thread.shutdown()


class _Recorded:
    """Keeps the work's tensors alive until the waiting stream is ordered after it, so that the caching
    allocator cannot hand their memory out early."""

    def __init__(self, stream: torch.cuda.Stream, work: object) -> None:
        self._device = stream.device
        self._event = stream.record_event()
        self._work = work

    def wait(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._event)
        self._work = None


class CudaStream:
    """Launches work on a high-priority side stream."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1)

    def submit(self, work: Callable[[], object], overwrites: Sequence[torch.Tensor] = ()) -> Pending:
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream), torch.no_grad():
            work()
        return _Recorded(self._stream, work)

    def close(self) -> None:
        self._stream.synchronize()


def open_stream(device: torch.device) -> Stream:
    """Return a new queue for work on `device`."""
    return CudaStream(device) if device.type == "cuda" else ThreadStream()
