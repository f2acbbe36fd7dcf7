"""A barrier for the ranks of one host, on pipes. Gloo's sockets cost a busy CPU a millisecond for each message."""

from __future__ import annotations

import contextlib
import os
import select
import weakref

from naught.comm.control import ControlPlane


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


class PipeBarrier:
    """Each rank has a pipe, to which every other rank writes one byte for each barrier.

    A byte of the next barrier counts as well as one of this barrier, since its sender has seen every rank arrive.
    """

    def __init__(self, control: ControlPlane) -> None:
        self._control = control
        self._own, handle = os.pipe()
        self._descriptors = [self._own]
        self.close = weakref.finalize(self, _close_all, self._descriptors)
        paths = control.all_gather_object(f"/proc/{os.getpid()}/fd/{handle}")
        with contextlib.suppress(OSError):
            for path in paths[: control.rank] + paths[control.rank + 1 :]:
                self._descriptors.append(os.open(path, os.O_WRONLY))
        self.works = all(control.all_gather_object(len(self._descriptors) == control.size))
        os.close(handle)
        self._events = select.poll()
        for descriptor in self._descriptors:  # another rank's pipe reports an error once that rank is gone
            self._events.register(descriptor, select.POLLIN if descriptor == self._own else 0)
        control.connections.add(self)

    def wait(self) -> None:
        """Wait until every rank has arrived."""
        self._write_to_others(b".")
        missing = self._control.size - 1
        while missing:
            limit = min(self._control.timeout * 1000, 2**31 - 1)  # the most that poll takes
            if not (events := dict(self._events.poll(limit))):
                raise TimeoutError("The other ranks did not reach the barrier")
            arrivals = os.read(self._own, missing) if events.get(self._own, 0) & select.POLLIN else b""
            if not arrivals or b"!" in arrivals:
                raise ConnectionError("A rank has ended or failed")
            missing -= len(arrivals)

    def abort(self) -> None:
        """Make the barrier raise on the other ranks. Those that wait in it then make it raise here."""
        self._write_to_others(b"!")

    def _write_to_others(self, byte: bytes) -> None:
        for descriptor in self._descriptors[1:]:
            with contextlib.suppress(BrokenPipeError):
                os.write(descriptor, byte)
