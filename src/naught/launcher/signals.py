"""The launcher's handling of Ctrl-C and of the signals with which a scheduler ends a job."""

from __future__ import annotations

import signal
import time

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_POLL_SECONDS = 0.05
_REPEAT_SECONDS = 1  # `timeout` and `make` pass on a signal that also reaches us directly.


class Signals:
    """Records requests to stop. The `first` is passed on to the ranks; a later one sets `forced`, which kills them."""

    def __init__(self) -> None:
        self._before = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, signal.SIGQUIT)}
        self.first = 0
        self.forced = False
        self._first_at = 0.0

    def __enter__(self) -> Signals:
        for number, handler in self._before.items():
            under_nohup = number == signal.SIGHUP and handler == signal.SIG_IGN
            signal.signal(number, handler if under_nohup else self._record)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _record(self, number: int, frame: object) -> None:
        if not self.first:
            self.first, self._first_at = number, time.monotonic()
        if number == signal.SIGQUIT or time.monotonic() - self._first_at > _REPEAT_SECONDS:
            self.forced = True

    def sleep(self, seconds: float) -> None:
        """Sleep, but not past a request to stop."""
        deadline = time.monotonic() + seconds
        while not self.first and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
