"""The transport for CPU ranks of one host: they read each other's memory, and keep one copy of the weights."""

from __future__ import annotations

import contextlib
import mmap
import os
import uuid

import torch

from naught.comm.control import ControlPlane
from naught.comm.groups import Group
from naught.comm.pipe_barrier import PipeBarrier
from naught.comm.transport import Pairwise, add_into
from naught.errors import ConfigError
from naught.memory.arena import zeroed
from naught.sizes import in_bytes


def _shared_zeros(control: ControlPlane, nbytes: int) -> torch.Tensor | None:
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
        name, path = control.all_gather_object([name, f"/proc/{os.getpid()}/fd/{descriptor}"])[0]
        with contextlib.suppress(OSError, ValueError):
            # On another host the path is missing, or is some other process's file.
            if name in os.readlink(path):
                with open(path, "r+b") as file:
                    pages = mmap.mmap(file.fileno(), nbytes)
        if not all(control.all_gather_object(pages is not None)):
            return None
    with torch.inference_mode(False):
        return torch.frombuffer(pages, dtype=torch.uint8)


class Shared(Pairwise):
    """A rank packs its parts in its own box, and the others take them from there."""

    name = "shared"
    shares_weights = True

    def __init__(self, groups: Group, device: torch.device, bell: PipeBarrier | None) -> None:
        """A rank by itself needs no bell."""
        super().__init__(groups, device)
        self._bell = bell
        self._turn = 0
        self._mail = zeroed(0, device)

    def share(self, nbytes: int) -> torch.Tensor:
        """Return zero bytes that all ranks see. Every rank asks at the same point."""
        block = zeroed(nbytes, self.device) if self.size == 1 or not nbytes else _shared_zeros(self._control, nbytes)
        if block is None:
            raise ConfigError(f'The ranks cannot map {in_bytes(nbytes)} together. Set transport="collective".')
        return block

    def make_boxes(self, row_bytes: int) -> None:
        """Make room for each rank to give each other `row_bytes` at once."""
        if self.size > 1:
            self._mail = self.share(2 * self.size * self.size * row_bytes)

    @property
    def nbytes(self) -> int:
        return self._mail.numel() // self.size

    def ring(self) -> None:
        """Wait until every rank's stream has come this far."""
        if self._bell is not None:
            with self._control.watching():
                self._bell.ring()

    def _turns_boxes(self, dtype: torch.dtype, numel: int) -> torch.Tensor:
        """Two boxes take turns. A rank that has heard the next ring knows that all have read this one."""
        return self._mail.view(2, self.size, -1)[self._turn].view(dtype)[:, :numel]

    def outbox(self, columns: int, wire: torch.dtype, total: torch.dtype) -> torch.Tensor:
        self._turn ^= 1
        return self._turns_boxes(wire, self.size * columns)[self.rank].view(self.size, columns)

    def _deliver(self, box: torch.Tensor, out: torch.Tensor) -> None:
        self.ring()
        boxes = self._turns_boxes(box.dtype, box.numel()).view(self.size, *box.shape)
        for rank in self._others:
            add_into(out, boxes[rank, self.rank])

    def _gather(self, rows: torch.Tensor) -> None:
        for part in rows.split(self.nbytes // 2, 1):
            self._turn ^= 1
            boxes = self._turns_boxes(torch.uint8, part.shape[1])
            boxes[self.rank].copy_(part[self.rank])
            self.ring()
            for side in self._sides:
                part[side].copy_(boxes[side])

    def close(self) -> None:
        super().close()
        self._mail = zeroed(0, self.device)
        if self._bell is not None:
            self._bell.close()


def open_shared(group: Group, device: torch.device) -> Shared | None:
    """Return the transport on every rank of `group`, or None on every one if they cannot map the same memory."""
    if group.size == 1:
        return Shared(group, device, None)
    if _shared_zeros(group.control, mmap.PAGESIZE) is not None and (bell := PipeBarrier(group.control)).works:
        return Shared(group, device, bell)
    return None
