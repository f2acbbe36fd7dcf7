"""The transport for CPU ranks of one host: they read each other's memory, and keep one copy of the weights."""

from __future__ import annotations

import contextlib
import mmap
import os
import uuid
from collections.abc import Sequence

import torch

from naught.comm.bell import Bell
from naught.comm.control import Control
from naught.comm.peers import Group, Peers
from naught.comm.transport import Pairwise, Part, Transport, add_into, pack
from naught.errors import ConfigError
from naught.layout import Layout, Span
from naught.memory.arena import zeroed


def _shared_zeros(control: Control, nbytes: int) -> torch.Tensor | None:
    """Return the same zero bytes on every rank, or None on every rank if one of them cannot map them.

    Anonymous memory is not bound by a container's small /dev/shm, and vanishes with the last process that maps it.
    """
    name, descriptor, pages = f"naught-{uuid.uuid4().hex}", None, None
    with contextlib.ExitStack() as stack:
        if control.rank == 0:
            with contextlib.suppress(AttributeError, OSError):
                descriptor = os.memfd_create(name)
                stack.callback(os.close, descriptor)
                os.fchmod(descriptor, 0o600)
                os.ftruncate(descriptor, nbytes)
        name, path = control.share([name, f"/proc/{os.getpid()}/fd/{descriptor}"])[0]
        with contextlib.suppress(OSError, ValueError):
            # On another host the path is missing, or is some other process's file.
            if name in os.readlink(path):
                with open(path, "r+b") as file:
                    pages = mmap.mmap(file.fileno(), nbytes)
        if not all(control.share(pages is not None)):
            return None
    with torch.inference_mode(False):
        return torch.frombuffer(pages, dtype=torch.uint8)


class Shared(Pairwise):
    """A rank packs its parts in its own box, and the others add them from there."""

    name = "shared"
    shares_weights = True

    def __init__(self, peers: Peers, device: torch.device, bell: Bell | None) -> None:
        """A rank by itself needs no bell."""
        super().__init__(peers, device)
        self._bell = bell
        self._turn = 0
        self._box_bytes = 0

    def share(self, nbytes: int) -> torch.Tensor:
        """Return zero bytes that all ranks see. Every rank asks at the same point."""
        block = zeroed(nbytes, self.device) if self.size == 1 or not nbytes else _shared_zeros(self._control, nbytes)
        if block is None:
            raise ConfigError(f'The ranks cannot map {nbytes / 1e9:.2f} GB together. Set transport="collective".')
        return block

    def make_boxes(self, width: int, itemsize: int) -> None:
        """Make room to reduce shards of up to `width` elements."""
        if self.size > 1:
            self._box_bytes = self.size * min(width, self.columns) * itemsize
            self._box = self.share(2 * self.size * self._box_bytes)

    @property
    def nbytes(self) -> int:
        return self._box.numel() // self.size

    def _reduce(
        self, parts: Sequence[Part], layout: Layout, columns: Span, out: torch.Tensor, wire: torch.dtype
    ) -> torch.dtype:
        if self._bell is None:
            return wire
        # Two boxes take turns. A rank that has heard the next ring knows that all have read this box.
        self._turn ^= 1
        boxes = self._box.view(2, self.size, self._box_bytes)[self._turn].view(wire)
        boxes = boxes[:, : self.size * columns.size].view(self.size, self.size, columns.size)
        pack(boxes[self.rank], parts, layout, columns, self.rank)
        self._bell.ring()
        for rank in self._others:
            add_into(out, boxes[rank, self.rank])
        return wire

    def close(self) -> None:
        super().close()
        if self._bell is not None:
            self._bell.close()


def open_transport(asked: str, peers: Peers, device: torch.device) -> Transport:
    """Return the transport that was asked for. `auto` is the shared one wherever that works."""
    if asked != "collective":
        if peers.size == 1:
            return Shared(peers, device, None)
        one_host = device.type == "cpu" and _shared_zeros(peers.control, mmap.PAGESIZE) is not None
        if one_host and (bell := Bell(peers.control)).works:
            return Shared(peers, device, bell)
        if asked == "shared":
            raise ConfigError(
                'transport="shared" needs all ranks to compute on the CPUs of one Linux host, as one user in one '
                'container, and these do not. Set transport="auto".'
            )
    return open_collective(peers, device)


def open_collective(group: Group, device: torch.device) -> Transport:
    return Pairwise(group, device) if device.type == "cpu" else Transport(group, device)
