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
    """Each rank has a pipe that all others ring. A ring from the next turn counts as well as one from this turn:
    its sender has heard from every rank."""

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
        control.listeners.add(self)

    def ring(self) -> None:
        """Wait until every rank has rung."""
        self._tell(b".")
        missing = self._control.size - 1
        while missing:
            limit = min(self._control.timeout * 1000, 2**31 - 1)  # the most that poll takes
            if not (events := dict(self._events.poll(limit))):
                raise RuntimeError(f"Timed out waiting {limit:.0f}ms for the other ranks")
            rings = os.read(self._own, missing) if events.get(self._own, 0) & select.POLLIN else b""
            if not rings or b"!" in rings:
                raise RuntimeError("A rank has ended or failed")
            missing -= len(rings)

    def hang_up(self) -> None:
        self._tell(b"!")

    def _tell(self, word: bytes) -> None:
        for descriptor in self._descriptors[1:]:
            with contextlib.suppress(BrokenPipeError):
                os.write(descriptor, word)
