"""Sends byte strings of any length between two ranks over gloo, whose receiver must know the length beforehand.

A message is a frame of fixed size that begins with its length and, only if it does not fit, a second part.
"""

from __future__ import annotations

from datetime import timedelta

import torch
import torch.distributed as dist

_FRAME = 2048  # bytes
_LENGTH = 8


def wire_bytes(message: bytes) -> int:
    return max(_FRAME, _LENGTH + len(message))


def send(group: dist.ProcessGroup, peer: int, tag: int, message: bytes) -> list[dist.Work]:
    """Start to send. The caller keeps the result until it has waited for it."""
    data = memoryview(bytearray().join([len(message).to_bytes(_LENGTH, "little"), message]).ljust(_FRAME))
    parts = [part for part in (data[:_FRAME], data[_FRAME:]) if part]
    return [group.send([torch.frombuffer(part, dtype=torch.uint8)], peer, tag) for part in parts]


class Incoming:
    """A receive that has been posted."""

    def __init__(self, group: dist.ProcessGroup, peer: int, tag: int) -> None:
        self._group, self._peer, self._tag = group, peer, tag
        self._frame = memoryview(bytearray(_FRAME))
        self._work = self._post(self._frame)

    def wait(self, timeout: timedelta) -> memoryview:
        """Return the message. Gloo's sends and receives ignore the group's timeout, so they need their own."""
        self._work.wait(timeout)
        data = self._frame
        end = _LENGTH + int.from_bytes(data[:_LENGTH], "little")
        if end > _FRAME:
            data = memoryview(bytearray(end))
            data[:_FRAME] = self._frame
            self._post(data[_FRAME:]).wait(timeout)
        return data[_LENGTH:end]

    def _post(self, buffer: memoryview) -> dist.Work:
        return self._group.recv([torch.frombuffer(buffer, dtype=torch.uint8)], self._peer, self._tag)
