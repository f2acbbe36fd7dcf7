"""The transport for CPU ranks of one host: they read each other's memory, and keep one copy of the weights."""

from __future__ import annotations

import contextlib
import mmap
import os
import uuid

import torch

from naught import foreach
from naught.comm.control import ControlPlane
from naught.comm.groups import Group
from naught.comm.pairwise import Pairwise
from naught.comm.pipe_barrier import PipeBarrier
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
    """A rank packs its rows into a send buffer in shared memory, and the others read them there."""

    name = "shared"
    shares_weights = True

    def __init__(self, group: Group, device: torch.device, barrier: PipeBarrier | None) -> None:
        """A rank by itself needs no barrier."""
        super().__init__(group, device)
        self._barrier = barrier
        self._turn = 0
        self._send_buffers = zeroed(0, device)

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Return zero bytes that all ranks see. Every rank asks at the same point."""
        block = zeroed(nbytes, self.device) if self.size == 1 or not nbytes else _shared_zeros(self._control, nbytes)
        if block is None:
            raise ConfigError(f'The ranks cannot map {in_bytes(nbytes)} together. Set transport="collective".')
        return block

    def allocate_send_buffers(self, row_bytes: int) -> None:
        """Make room for each rank to give each other `row_bytes` at once."""
        if self.size > 1:
            self._send_buffers = self.allocate(2 * self.size * self.size * row_bytes)

    @property
    def nbytes(self) -> int:
        return self._send_buffers.numel() // self.size

    def barrier(self) -> None:
        """Wait until every rank's stream has come this far."""
        if self._barrier is not None:
            with self._control.watching():
                self._barrier.wait()

    def _current(self, dtype: torch.dtype, numel: int) -> torch.Tensor:
        """Every rank's send buffer. Two take turns: a rank past the next barrier knows that all have read this one."""
        return self._send_buffers.view(2, self.size, -1)[self._turn].view(dtype)[:, :numel]

    def send_buffer(self, columns: int, wire: torch.dtype, total: torch.dtype) -> torch.Tensor:
        self._turn ^= 1
        return self._current(wire, self.size * columns)[self.rank].view(self.size, columns)

    def _add_others(self, rows: torch.Tensor, out: torch.Tensor) -> None:
        self.barrier()
        buffers = self._current(rows.dtype, rows.numel()).view(self.size, *rows.shape)
        foreach.add([(out, buffers[rank, self.rank]) for rank in self._others])

    def _all_gather(self, rows: torch.Tensor) -> None:
        for part in rows.split(self.nbytes // 2, 1):
            self._turn ^= 1
            buffers = self._current(torch.uint8, part.shape[1])
            buffers[self.rank].copy_(part[self.rank])
            self.barrier()
            for side in self._sides:
                part[side].copy_(buffers[side])

    def close(self) -> None:
        super().close()
        self._send_buffers = zeroed(0, self.device)
        if self._barrier is not None:
            self._barrier.close()


def open_shared(group: Group, device: torch.device) -> Shared | None:
    """Return the transport on every rank of `group`, or None on every one if they cannot map the same memory."""
    if group.size == 1:
        return Shared(group, device, None)
    if _shared_zeros(group.control, mmap.PAGESIZE) is not None and (barrier := PipeBarrier(group.control)).works:
        return Shared(group, device, barrier)
    return None
