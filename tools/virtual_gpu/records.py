"""The log of launches, collectives, host waits and faults, each with the line that caused it."""

import contextlib
import ctypes
import dataclasses
import os
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

from virtual_gpu import library

MAX_GPUS = 16  # as in native/: a stream's key is its id * MAX_GPUS + its GPU


class Place(NamedTuple):
    line: str  # of naught or FSDP; any other is in parentheses
    thread: str

    def __str__(self) -> str:
        return f"{self.line} on thread {self.thread}" if self.line else "an unknown line"


class Record(NamedTuple):
    kind: str  # "kernel", "collective", "event", "sync" (a host wait), "context" or "fault"
    op: str
    stream: int  # 0 is the default stream
    where: Place
    nbytes: int
    other: tuple[str, int, Place] | None = None  # of a race: the op, stream and place of the earlier access

    def __str__(self) -> str:
        against = ", against {} on stream {} at {}".format(*self.other) if self.other else ""
        return f"{self.op} on stream {self.stream} at {self.where}{against}"


@dataclasses.dataclass
class Recording:
    """What a `recording` block did. It is filled in when the block ends."""

    records: list[Record] = dataclasses.field(default_factory=list)
    peak: int = 0  # the most bytes that were allocated at once, with those from before the block

    def of(self, kind: str) -> list[Record]:
        return [record for record in self.records if record.kind == kind]

    launches = property(lambda self: self.of("kernel"))
    collectives = property(lambda self: self.of("collective"))
    host_waits = property(lambda self: self.of("sync"))


_places = {Place("", ""): 0}
_faults: list[Record] = []
_contexts: dict[int, Place] = {}
_recordings: list[Recording] = []
_PLUMBING = ("/contextlib.py", "/naught/private.py", "/naught/streams.py")
_PACKAGE = os.path.dirname(__file__)


def _line() -> str:
    """The innermost line of naught or FSDP within the current module call, or else the innermost line."""
    frame, innermost = sys._getframe(1), None
    while frame is not None:
        name = frame.f_code.co_filename
        if not name.endswith(_PLUMBING) and not name.startswith(_PACKAGE):
            if frame.f_globals.get("__name__", "").startswith("naught."):
                return f"{name.rpartition('/naught/')[2]}:{frame.f_lineno}"
            if "/fsdp/" in name:
                return f"fsdp/{os.path.basename(name)}:{frame.f_lineno}"
            if innermost and frame.f_code.co_name == "_call_impl":
                break
            innermost = innermost or f"({os.path.basename(name)}:{frame.f_lineno})"
        frame = frame.f_back
    return innermost or "(autograd)"


@ctypes.CFUNCTYPE(ctypes.c_int)
def _locate() -> int:
    thread = threading.current_thread().name
    place = Place(_line(), "autograd" if thread.startswith("Dummy") else thread.rstrip("_0123456789"))
    return _places.setdefault(place, len(_places))


def watch(on: bool = True) -> None:
    """While off, nothing is checked or located, which leaves the host's own time to be measured."""
    library.watch(_locate if on else None)


def drain() -> list[Record]:
    """Everything since the last call. Faults among it are also kept for `take_faults`."""
    rows = [line.split("\t") for line in library.drain().decode().splitlines()]
    places, records = list(_places), []
    for kind, op, stream, at, nbytes, *rest in rows:
        other = (rest[0], int(rest[1]) // MAX_GPUS, places[int(rest[2])]) if rest else None
        records.append(record := Record(kind, op, int(stream) // MAX_GPUS, places[int(at)], int(nbytes), other))
        if kind == "fault":
            _faults.append(record)
        elif kind == "context":
            _contexts[gpu := int(stream) % MAX_GPUS] = record.where
            if len(_contexts) > 1:
                _faults.append(record._replace(kind="fault", op=f"a context on a second GPU, cuda:{gpu},"))
    for each in _recordings:
        each.records += records
    return records


def take_faults() -> list[Record]:
    """The distinct faults since the last call, whoever has drained them. A context on a second GPU is one."""
    drain()
    faults = list({str(fault): fault for fault in _faults}.values())
    _faults.clear()
    return faults


def contexts() -> dict[int, Place]:
    """The GPUs on which this process has a CUDA context, and what made each."""
    drain()
    return dict(_contexts)


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    """Record what all threads do in this block. It resets torch's peak memory."""
    drain()
    library.reset_peak()
    _recordings.append(result := Recording())
    try:
        yield result
    finally:
        drain()
        result.peak = library.peak()
        _recordings.pop()
