"""An offloaded update that runs beside the next forward pass.

Note [Overlapped update]
Clipping needs every gradient before any update, so the update cannot run beside backward. Instead `optimizer.step()`
copies the options and the gradients' factors, and leaves the walk over the shards to a thread, which takes the flat
buffers in the model's order, as forward does. Whatever touches a flat buffer's weights, gradient or
optimizer state first calls `FlatBuffer.wait_update`, so nothing can tell the update from one that has finished.
"""

from __future__ import annotations

import contextlib
import copy
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from naught import private
from naught.layout import Layout
from naught.optim.elementwise import ElementwiseUpdate
from naught.optim.kinds import is_known_elementwise
from naught.optim.sharded import ShardedOptimizer
from naught.zero.flat import FlatBuffer, ParamInfo
from naught.zero.policy import Policy
from naught.zero.states import ModelStates

_this_thread = threading.local()


def can_overlap(policy: Policy) -> bool:
    """Whether the update is offloaded, and no collective follows it: a second thread must not launch one."""
    layout = Layout((1,), policy.ranks)
    alone = policy.kept(layout, 0) == policy.owned(layout, 0) and not (policy.one_copy and policy.ranks > 1)
    return alone and policy.optimizer_tier != "device"


class _FlatUpdate:
    """The update of one flat buffer. On a GPU it ends with an event, after the copies of the new weights."""

    def __init__(self, device: torch.device, abort: Callable[[Exception], None]) -> None:
        self._device, self._abort = device, abort
        self.future: Future[torch.cuda.Event | None] = Future()

    @property
    def running(self) -> bool:
        return not self.future.done()

    def wait(self) -> None:
        if getattr(_this_thread, "updates", False):
            return
        try:
            event = self.future.result()
        except Exception as error:
            self._abort(error)
            raise
        if event is not None and not event.query():
            torch.cuda.current_stream(self._device).wait_event(event)


class OverlappedUpdates:
    """The thread that updates one model. See Note [Overlapped update]."""

    def __init__(self, states: ModelStates) -> None:
        self._states, self._device = states, states.policy.device
        self._thread: ThreadPoolExecutor | None = None
        self._stream: torch.cuda.Stream | None = None
        self._updated: weakref.WeakKeyDictionary[ShardedOptimizer, set[ParamInfo]] = weakref.WeakKeyDictionary()

    def update(self, optimizer: ShardedOptimizer, group_of: Mapping[ParamInfo, int]) -> None:
        """Update these parameters, beside the caller if that is possible. No earlier update may be running."""
        updated = self._updated.setdefault(optimizer, set())
        # Only torch's own optimizers are known to keep nothing that a copy would miss. A parameter's first update
        # allocates its state, and `step` itself should say so if there is no room.
        known = isinstance(optimizer.update, ElementwiseUpdate) and is_known_elementwise(optimizer.optimizer)
        if known and can_overlap(self._states.policy) and updated.issuperset(group_of):
            self._start(optimizer, group_of)
        else:
            optimizer.update_weights(group_of)
            updated.update(group_of)

    def _start(self, optimizer: ShardedOptimizer, group_of: Mapping[ParamInfo, int]) -> None:
        abort = self._states.comms.groups.control.abort
        flats = dict.fromkeys(info.flat for info in group_of if info.flat.here)
        pending = {flat: _FlatUpdate(self._device, abort) for flat in flats}
        detached = optimizer.detached(_copy_of(optimizer.optimizer))
        if self._device.type == "cuda":
            self._stream = self._stream or torch.cuda.Stream(self._device)
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        self._thread = self._thread or ThreadPoolExecutor(1, "naught-update")
        for flat, update in pending.items():
            flat.set_update(update)
        self._thread.submit(self._run, detached, optimizer.optimizer, group_of, pending, torch.get_num_threads())

    def _run(
        self,
        detached: ShardedOptimizer,
        optimizer: torch.optim.Optimizer,
        group_of: Mapping[ParamInfo, int],
        pending: dict[FlatBuffer, _FlatUpdate],
        threads: int,
    ) -> None:
        def finish(flat: FlatBuffer) -> None:
            pending.pop(flat).future.set_result(None if self._stream is None else self._stream.record_event())

        def finish_unless_last(flat: FlatBuffer) -> None:
            if flat in pending and len(pending) > 1:  # whoever has waited for all finds the whole update over
                finish(flat)

        before = dict(vars(detached.optimizer))
        try:
            with self._on_thread(threads):
                with self._states.comms.groups.trace.span("step", type(optimizer).__name__, "update"):
                    detached.update_weights(group_of, finish_unless_last)
                counted = {
                    key: value for key, value in vars(detached.optimizer).items() if value is not before.get(key)
                }
                vars(optimizer).update(counted)
                for flat in list(pending):
                    finish(flat)
        except BaseException as error:
            for update in pending.values():
                update.future.set_exception(error)

    @contextlib.contextmanager
    def _on_thread(self, threads: int) -> Iterator[None]:
        _this_thread.updates = True
        if torch.get_num_threads() != threads:  # they decide where a kernel's vectors end, and so the last bit
            torch.set_num_threads(threads)
        if self._stream is not None:
            torch.cuda.set_device(self._device)  # a new thread starts on GPU 0
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            yield

    def close(self) -> None:
        """Let a running update finish, and end the thread. A later update starts another."""
        if self._thread is not None:
            self._thread.shutdown()
            self._thread = None


def _copy_of(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """An optimizer with today's options, which no scheduler changes, and whose groups the update may swap."""

    def copied(value: object) -> object:
        return value.clone() if isinstance(value, torch.Tensor) else value

    other = object.__new__(type(optimizer))
    vars(other).update(vars(optimizer))
    other.state = defaultdict(dict)
    other.param_groups = [
        {key: copy.copy(value) if key == "params" else private.tree_map(copied, value) for key, value in group.items()}
        for group in optimizer.param_groups
    ]
    return other
