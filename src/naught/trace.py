"""A Chrome trace of what the ranks do, in the file that NAUGHT_TRACE names. docs/performance.md says how to read it."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from naught.errors import ConfigError

VARIABLE = "NAUGHT_TRACE"
LANES = "compute", "transfers", "reductions", "update"  # the first tracks; others follow as they are used
_END = b"\n]\n"
_NOTHING = contextlib.nullcontext()
_begun: set[str] = set()  # the files that this process has emptied


def begin() -> None:
    """Empty the file, once. Every rank does so before any of them records."""
    if (path := os.environ.get(VARIABLE)) and (path := os.path.abspath(path)) not in _begun:
        try:
            open(path, "w").close()
        except OSError as error:
            raise ConfigError(f"{VARIABLE}={path} cannot be written: {error.strerror}. Name another file.") from None
        _begun.add(path)


class _Span(NamedTuple):
    kind: str
    name: str
    lane: str
    start: Any  # nanoseconds, or on a GPU an event
    stop: Any


class Trace:
    """Records nothing until `follow` finds a file named. On a GPU, times are those of the streams, not the host."""

    def __init__(self) -> None:
        self._path: str | None = None
        self._rank = 0
        self._spans: deque[_Span] = deque()
        self._lanes: list[str] = []
        self._titles: list[dict[str, Any]] = []
        self._origin: tuple[torch.cuda.Event, int] | None = None
        self._lock = threading.Lock()

    @property
    def on(self) -> bool:
        return self._path is not None

    def follow(self, rank: int, device: torch.device) -> None:
        path = os.path.abspath(given) if (given := os.environ.get(VARIABLE)) else None
        if path == self._path:
            return
        self.write(wait=True)
        self._path, self._rank, self._origin = path, rank, None
        self._lanes, self._titles = [], []
        self._add_title("process_name", 0, f"rank {rank}")
        for lane in LANES:
            self._track(lane)
        if path is not None:
            if device.type == "cuda":
                (event := _recorded()).synchronize()
                self._origin = event, time.time_ns()
            atexit.register(self.write, wait=True)

    def _add_title(self, key: str, track: int, name: str) -> None:
        self._titles.append({"ph": "M", "name": key, "pid": self._rank, "tid": track, "args": {"name": name}})

    def _track(self, lane: str) -> int:
        if lane not in self._lanes:
            self._add_title("thread_name", len(self._lanes), lane)
            self._lanes.append(lane)
        return self._lanes.index(lane)

    def span(self, kind: str, name: str, lane: str = "compute") -> contextlib.AbstractContextManager[None]:
        return _NOTHING if self._path is None else self._span(kind, name, lane)

    @contextlib.contextmanager
    def _span(self, kind: str, name: str, lane: str) -> Iterator[None]:
        now = time.time_ns if self._origin is None else _recorded
        start = now()
        try:
            yield
        finally:
            self._spans.append(_Span(kind, name, lane, start, now()))

    def write(self, wait: bool = False) -> None:
        """Add what has finished to the file, which stays valid JSON. With `wait`, a GPU finishes the rest first."""
        if self._path is None:
            return
        with self._lock:
            events = []
            while self._spans and (self._origin is None or wait or self._spans[0].stop.query()):
                span = self._spans.popleft()
                start, stop = self._microseconds(span.start), self._microseconds(span.stop)
                place = {"pid": self._rank, "tid": self._track(span.lane), "ts": start, "dur": stop - start}
                events.append({"ph": "X", "cat": span.kind, "name": f"{span.kind} {span.name}".strip(), **place})
            events, self._titles = [*self._titles, *events], []
            if events:
                _append(self._path, ",\n".join(map(json.dumps, events)).encode())

    def _microseconds(self, moment: Any) -> float:
        if self._origin is None:
            return moment / 1e3
        moment.synchronize()
        return self._origin[1] / 1e3 + self._origin[0].elapsed_time(moment) * 1e3


def _recorded() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _append(path: str, events: bytes) -> None:
    import fcntl

    with contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:  # the user may have removed it
        fcntl.flock(file, fcntl.LOCK_EX)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - len(_END)))
        file.write((b",\n" if size else b"[\n") + events + _END)
