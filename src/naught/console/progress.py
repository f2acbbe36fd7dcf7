"""What the user sees: a bar that redraws itself on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TextIO

from tqdm import tqdm

from naught.sizes import in_bytes

REDRAW_SECONDS = 0.1
LINE_SECONDS = 5.0
_NARROWEST_BAR, _WIDEST_BAR = 8, 24  # columns, with the frame


def duration(seconds: float) -> str:
    return str(tqdm.format_interval(round(seconds)))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Return text without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


@dataclass
class Meter:
    """How many bytes of a task are done, counted or polled from `measure`. A `total` of 0 is unknown."""

    total: int = 0
    measure: Callable[[], int] | None = None
    done: int = 0

    def advance(self, count: int) -> None:
        self.done += count

    def update(self, done: int, total: int) -> None:
        self.done, self.total = done, total

    def read(self) -> int:
        return self.measure() if self.measure else self.done


class Progress:
    """Lines of output, with a status line below them. A `silent` one, as on all ranks but the first, shows nothing."""

    def __init__(self, stream: TextIO | None = None, silent: bool = False) -> None:
        self._stream = stream or sys.stdout
        self._silent = silent
        self._terminal = self._stream.isatty() and os.environ.get("TERM") != "dumb"
        self._shown_at = -LINE_SECONDS
        self._lock = threading.Lock()

    def say(self, line: str) -> None:
        self.clear()
        self._write(line + "\n")

    def clear(self) -> None:
        if self._terminal:
            self._write("\r\x1b[K")

    def status(self, label: str, fraction: float | None, details: str, force: bool = False) -> None:
        """Show how far something is, unless that was shown a moment ago."""
        now = time.monotonic()
        if not force and now - self._shown_at < (REDRAW_SECONDS if self._terminal else LINE_SECONDS):
            return
        self._shown_at = now
        if not self._terminal:
            self._write(f"{label}  {details}\n")
            return
        # A line that wraps cannot be redrawn, so tqdm fits it to the terminal. Its own redrawing does not serve,
        # because the launcher must be able to clear a line that a rank has drawn.
        columns = shutil.get_terminal_size().columns - 1
        fits = fraction is not None and columns - len(label) - len(details) >= _NARROWEST_BAR
        line = tqdm.format_meter(
            min(fraction or 0, 1),
            1,
            0,
            ncols=min(columns, len(label) + len(details) + _WIDEST_BAR),
            prefix=label,
            ascii=not (self._stream.encoding or "").lower().startswith("utf"),
            bar_format="{desc} |{bar}| {unit}" if fits else "{desc} {unit}",
            unit=details,
        )
        self._write(f"\r{line}\x1b[K")

    @contextlib.contextmanager
    def task(self, label: str, meter: Meter | None = None) -> Iterator[Meter]:
        """While a long block runs, show `label`, the time taken, and what the meter says."""
        start, finished, meter = time.monotonic(), threading.Event(), meter or Meter()

        def tick() -> None:
            while not finished.wait(3 * REDRAW_SECONDS if self._terminal else LINE_SECONDS):
                done, total = meter.read(), meter.total
                amount = (
                    f"{in_bytes(done)} of {in_bytes(max(done, total))}  "
                    if total
                    else f"{in_bytes(done)}  " * (done > 0)
                )
                self.status(label, done / total if total else None, amount + duration(time.monotonic() - start), True)

        ticker = threading.Thread(target=tick, daemon=True)
        if not self._silent:
            ticker.start()
        try:
            yield meter
        finally:
            finished.set()
            if ticker.is_alive():
                ticker.join()
            self.clear()

    def _write(self, text: str) -> None:
        if self._silent:
            return
        encoding = self._stream.encoding or "utf-8"
        with self._lock:
            try:
                self._stream.write(text.encode(encoding, errors="replace").decode(encoding))
                self._stream.flush()
            except OSError:
                # A closed terminal or pipe must not cost the run its checkpoint, nor fail the flush at exit.
                with open(os.devnull, "w") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())
