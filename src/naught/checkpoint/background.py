"""Background saves. A process runs at most one at a time, however many models it has."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import warnings
from collections.abc import Callable

from naught.errors import CheckpointError, NaughtWarning

_unfinished: list[Saving] = []


class Saving:
    """The handle of a save that writes on a background thread."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._error: Exception | None = None
        # Not a daemon, so that the program cannot end before the save has.
        self._thread = threading.Thread(target=self._run, args=[[work]], name="naught-save", daemon=False)
        self._thread.start()
        _unfinished.append(self)

    def _run(self, holder: list[Callable[[], object]]) -> None:
        try:
            holder.pop()()
        except Exception as error:
            # A new error, whose traceback does not keep the copy of the model alive.
            self._error = CheckpointError(f"The save in the background failed. {error}")
            warnings.warn(str(self._error), NaughtWarning, stacklevel=1)  # the next call may be hours away

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return once the checkpoint is complete and on disk, or raise the save's error. It is not a collective."""
        self._thread.join()
        if self in _unfinished:
            _unfinished.remove(self)
        if self._error is not None:
            raise self._error


def finish() -> None:
    """Wait for the background save, if there is one."""
    while _unfinished:
        _unfinished[0].wait()


@atexit.register
def _finish_at_exit() -> None:
    try:
        finish()
    except CheckpointError as error:
        # An exception here would leave the exit status at 0, and a job scheduler would assume success.
        print(f"naught.CheckpointError: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)


os.register_at_fork(after_in_child=_unfinished.clear)
