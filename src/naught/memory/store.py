"""The interface to long-lived flat tensors, whichever tier holds them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from naught.layout import Span


class Window(Protocol):
    """A range of a stored tensor, on its way to the device that asked for it."""

    def get(self) -> torch.Tensor:
        """Wait for the range, and return it as a flat tensor that is valid until `close`."""

    def close(self, write: bool) -> None:
        """Give the tensor back. With `write` its contents are stored, perhaps later, but before any later read."""


class Stored(Protocol):
    """A flat tensor in a store. Its contents start as zeros."""

    @property
    def numel(self) -> int: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def view(self, device: torch.device) -> torch.Tensor | None:
        """Return the tensor itself if it lies in the memory of `device`."""

    def open(self, start: int, stop: int, device: torch.device, read: bool = True) -> Window:
        """Start to bring a range of at most `piece` elements to `device`. Without `read` it holds anything."""

    def read_ahead(self, start: int, stop: int, device: torch.device) -> None:
        """Hint that `read_into` will soon want this range on `device`. Never waits, and changes no result."""


class Store(Protocol):
    """Hands out the flat tensors of one tier."""

    tier: str  # "device", "cpu" or "disk"

    def reserve(self, nbytes: int) -> None:
        """Make room in one piece for allocations of `nbytes` in all, or fail now."""

    def allocate(self, numel: int, dtype: torch.dtype) -> Stored: ...

    @property
    def reserved(self) -> int:
        """The bytes taken from the tier."""

    @property
    def staging(self) -> int:
        """The bytes of the buffers that windows pass through."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Access:
    """One window that a walk opens."""

    stored: Stored
    start: int
    stop: int
    read: bool = True
    write: bool = False


def walk(stops: Iterable[Sequence[Access]], device: torch.device) -> Iterator[list[torch.Tensor]]:
    """Yield the tensors of each stop in turn, reading one stop ahead and writing behind.

    Two stops in a row must not overlap where the first one writes.
    """
    opened: list[list[tuple[Access, Window]]] = []
    remaining = iter(stops)
    try:
        while True:
            while len(opened) < 2 and (stop := next(remaining, None)) is not None:
                opened.append([(a, a.stored.open(a.start, a.stop, device, a.read)) for a in stop])
            if not opened:
                return
            yield [window.get() for _, window in opened[0]]
            for access, window in opened.pop(0):
                window.close(access.write)
    finally:
        for windows in opened:
            for _, window in windows:
                window.close(False)


def tile_size(device: torch.device) -> int:
    """The most elements in one window when `device` computes: cache-sized on a CPU, launch-bound on a GPU."""
    return 2**24 if device.type == "cuda" else 2**20


def read_into(out: torch.Tensor, stored: Stored, start: int = 0) -> None:
    """Fill `out` from `stored`, beginning at its element `start`."""
    if (view := stored.view(out.device)) is not None:
        out.copy_(view[start : start + out.numel()])
        return
    span = Span(start, start + out.numel())
    pieces = list(span.tiles(tile_size(out.device)))
    for (values,), each in zip(walk(([Access(stored, *each)] for each in pieces), out.device), pieces, strict=True):
        out[each.within(span)].copy_(values)


def write_from(values: torch.Tensor, stored: Stored, start: int = 0) -> None:
    """Store `values`, beginning at the element `start` of `stored`."""
    span = Span(start, start + values.numel())
    for each in span.tiles(tile_size(values.device)):
        window = stored.open(*each, values.device, read=False)
        window.get().copy_(values[each.within(span)])
        window.close(True)
