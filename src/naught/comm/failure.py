"""What happens after a rank has failed: the ranks report through the job's store, and close their process groups.

Note [Failures]
A rank is connected to few others, so most ranks cannot see a failure themselves. The first one that does appends a
report to a log in the store and closes its connections, which wakes the neighbours that wait for it. Every other
waiting rank finds the log within a second, through its watchdog thread, and does the same. The ranks that have no
report in the log after a grace period are the ones that the error names as silent.

Note [Deadlocks on a mesh]
Tensor and pipeline ranks begin each pass with an exchange of their own, in which they serve nobody. If one of them
waits for the whole job instead, as in a lone read, neither can go on. So the watchdog of a long exchange posts how many
exchanges its group and the job have begun, and the watchdog of a long wait for the job compares those with its own.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

_WATCHDOG_SECONDS = 0.4  # between its looks at the store, and the shortest wait that makes it look
_POLL_SECONDS = 0.05
_POST_SECONDS = 0.2  # the longest that a store out of reach may delay the closing of the connections
_UNUSED_TAG = 2**20


class RankReport(NamedTuple):
    """One rank's entry in the failure log."""

    rank: int
    activity: str  # such as "waited in optimizer.step()"
    timeout: float | None = None  # in seconds, if that is what ended its wait


class Abortable(Protocol):
    def abort(self) -> None:
        """End the waiting of this rank and of its peers."""


class Connections:
    """Everything that a rank can wait on for another rank."""

    def __init__(self) -> None:
        self._gloo: list[tuple[dist.ProcessGroup, list[int]]] = []
        self._nccl: list[dist.ProcessGroup] = []
        self._others: weakref.WeakSet[Abortable] = weakref.WeakSet()
        self._aborting = threading.Lock()

    def add_gloo(self, group: dist.ProcessGroup, peers: Iterable[int]) -> None:
        """`peers` must be connected: a receive from any other would wait for the connection."""
        self._gloo.append((group, [peer for peer in peers if peer != group.rank()]))

    def add_nccl(self, group: dist.ProcessGroup) -> None:
        self._nccl.append(group)

    def add(self, other: Abortable) -> None:
        self._others.add(other)

    def abort(self) -> None:
        """Close all of them, once. It does not wait for NCCL."""
        if not self._aborting.acquire(blocking=False):
            return
        # Aborting one communicator can wait for a kernel of another, so all are aborted at the same time.
        for group in self._nccl:
            threading.Thread(target=group.abort, name="naught-abort", daemon=True).start()
        for other in list(self._others):
            other.abort()
        # Gloo closes all connections of a group when a receive times out, and offers no other way to.
        for group, peers in self._gloo:
            for peer in peers:
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


class FailureLog:
    """The reports of the ranks of a job, in the order of their arrival. See Note [Failures].

    `name` is new for each start of the job, because a launcher's store keeps the logs of earlier starts.
    """

    def __init__(self, group: dist.ProcessGroup, name: str, connections: Connections) -> None:
        self._store, self._size, self._connections = group.get_group_store(), group.size(), connections
        self._log, self._count = f"naught/{name}/failures", f"naught/{name}/reporters"
        self._posted: tuple[str, list[int]] | None = None

    def report(self, own: RankReport, patience: float) -> list[RankReport]:
        """Append `own`, abort the connections, and return the reports that arrive within `patience` seconds."""
        reports = [own]

        def call() -> None:
            deadline, seen = time.monotonic() + patience, 0
            with contextlib.suppress(RuntimeError):
                self._store.append(self._log, json.dumps(own) + "\n")  # type: ignore[attr-defined]
                self._store.add(self._count, 1)
            self._connections.abort()
            with contextlib.suppress(RuntimeError):
                while seen < self._size and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
                    if (count := self._store.add(self._count, 0)) > seen:
                        lines = self._store.get(self._log).splitlines()
                        reports[:], seen = [RankReport(*json.loads(line)) for line in lines], count

        # The store's host may be the rank that froze, and then every call to it blocks.
        caller = threading.Thread(target=call, name="naught-report", daemon=True)
        caller.start()
        caller.join(_POST_SECONDS)
        self._connections.abort()
        caller.join(max(patience, 1) - _POST_SECONDS)
        return list(reports)

    def start_watchdog(self, waits: dict[object, float], on_long_wait: Callable[[], None]) -> None:
        """Abort the connections if the log appears during a long wait. `waits` has the start of each current one."""
        arguments = weakref.ref(self), waits, weakref.WeakMethod(on_long_wait)
        threading.Thread(target=_watch, args=arguments, name="naught-watchdog", daemon=True).start()

    def post_counts(self, group: str, counts: list[int]) -> None:
        """See Note [Deadlocks on a mesh]."""
        if self._posted != (group, counts):
            self._store.set(f"naught/{group}/counts", json.dumps(counts))
            self._posted = group, counts

    def counts_of(self, group: str) -> list[int] | None:
        key = f"naught/{group}/counts"
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def abort_if_reported(self) -> bool:
        if reported := self._store.check([self._log]):
            self._connections.abort()
        return reported


def _watch(reference: weakref.ref[FailureLog], waits: dict[object, float], on_long_wait: weakref.WeakMethod) -> None:
    with contextlib.suppress(RuntimeError):  # the store is gone
        while reference() is not None:
            time.sleep(_WATCHDOG_SECONDS)
            if any(time.monotonic() - start > _WATCHDOG_SECONDS for start in list(waits.values())):
                if (log := reference()) is None or log.abort_if_reported():
                    return
                if (method := on_long_wait()) is not None:
                    method()
                del log, method
