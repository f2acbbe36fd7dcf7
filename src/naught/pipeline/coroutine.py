"""A call that can pause anywhere in its forward or backward pass, and be resumed later.

Note [Coroutines]
Each has a thread, and only one of them or their caller runs at a time. torch keeps grad mode, autocast, saved-tensor
hooks and the running backward pass for each thread, so a paused call keeps its own. A greenlet would share them, and
could not pause in backward. Threads are reused, since cuDNN, cuBLAS and OpenMP keep their caches with them.
"""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue

import torch

from naught import private
from naught.comm.interception import add_training_thread

Work = Callable[[], object]


def thread_settings(device: torch.device) -> Callable[[], contextlib.ExitStack]:
    """Return a function that enters this thread's torch settings on another. Backward then runs on that thread too."""
    inference, grad, threads = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), torch.get_num_threads()
    casts = [(kind, torch.get_autocast_dtype(kind)) for kind in {"cpu", device.type} if torch.is_autocast_enabled(kind)]
    cache, hooks, modes = torch.is_autocast_cache_enabled(), private.saved_tensor_hooks(), private.active_modes()
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def enter() -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            if stream is not None:
                torch.cuda.set_device(device)  # a new thread starts on GPU 0
                stack.enter_context(torch.cuda.stream(stream))
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(grad))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for kind, dtype in casts:
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=cache))
            if hooks is not None:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            stack.enter_context(modes())
            return stack.pop_all()

    return enter


class RandomStreams:
    """A state of torch's default generators for each of several calls, as checkpoints need to replay their dropout.

    The first call continues the caller's stream. The others' are seeded from it, without advancing it.
    """

    def __init__(self, device: torch.device, count: int) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._first = [self._states()]
        for index in range(1, count):
            for generator, state in zip(self._generators, self._first[0], strict=True):
                digest = hashlib.blake2b(state.numpy().tobytes(), digest_size=7, salt=index.to_bytes(8, "little"))
                generator.manual_seed(int.from_bytes(digest.digest(), "little"))
            self._first.append(self._states())
        self._latest = list(self._first)

    def _states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    @contextlib.contextmanager
    def using(self, index: int) -> Iterator[None]:
        for generator, state in zip(self._generators, self._latest[index], strict=True):
            generator.set_state(state)
        try:
            yield
        finally:
            self._latest[index] = self._states()

    def close(self) -> None:
        """Leave each generator with the first stream that was drawn from, or else as it was."""
        for at, generator in enumerate(self._generators):
            pairs = zip(self._first, self._latest, strict=True)
            drawn = (latest[at] for first, latest in pairs if not torch.equal(first[at], latest[at]))
            generator.set_state(next(drawn, self._first[0][at]))


class _Cancelled(Exception):
    """Unwinds a paused call. It is no BaseException, for which torch skips `always_call` hooks."""


def _serve(inbox: SimpleQueue[Work | None]) -> None:
    while (work := inbox.get()) is not None:
        work()
        del work  # it refers to the model


class Coroutine:
    """Runs one call after another. See Note [Coroutines]."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Work | None] = SimpleQueue()
        self._resumed: SimpleQueue[bool] = SimpleQueue()  # True cancels the call
        self._stopped = threading.Event()  # whether the call is paused or over
        self._stopped.set()
        self._error: BaseException | None = None
        self.finished = True
        self._thread = threading.Thread(target=_serve, args=[self._calls], name="naught-micro-batch", daemon=True)
        add_training_thread(self._thread)
        self._thread.start()
        self._stop = weakref.finalize(self, self._calls.put, None)
        self._stop.atexit = False

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def begin(self, work: Work, settings: Callable[[], contextlib.ExitStack]) -> None:
        """Take a call, which the first `resume` starts."""
        self.finished = False
        self._calls.put(partial(contextvars.copy_context().run, self._run, [work], settings))

    def _run(self, holder: list[Work], settings: Callable[[], contextlib.ExitStack]) -> None:
        try:
            self._wait_for_resume()
            with settings():
                holder.pop()()  # popped, so that the call's tensors are let go before the caller wakes
        except BaseException as error:
            self._error = error
        self.finished = True
        self._stopped.set()

    def _wait_for_resume(self) -> None:
        if self._resumed.get():
            raise _Cancelled

    def pause(self) -> None:
        """From inside the call: let the caller of `resume` go on."""
        self._stopped.set()
        self._wait_for_resume()

    def resume(self, cancel: bool = False) -> None:
        """Run the call until it pauses or ends, and raise its error."""
        self._stopped.clear()
        self._resumed.put(cancel)
        self._stopped.wait()
        error, self._error = self._error, None
        if error is not None and not cancel:
            raise error

    def wait(self) -> None:
        """Let the call reach its next pause, if a KeyboardInterrupt has ended `resume` early."""
        self._stopped.wait()
        self._error = None

    def close(self) -> None:
        self._stop()
        if self.finished:
            self._thread.join()
