"""Carries activations to the next pipeline rank, and their gradients to the one before.

Note [Links]
NCCL has no tags, runs a group's transfers in order, and holds a send until its receive is posted. So a link has one
sender, one receiver, a stream at each end, and a group that carries nothing else for either. It is then a queue,
and a schedule that reads it in the order of writing cannot deadlock. Shapes go ahead on the CPU, to a thread that
posts the receive at once: no send waits for the receiver's compute.
"""

from __future__ import annotations

import contextlib
import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from naught import streams
from naught.comm.groups import Group
from naught.comm.transport import Transport, as_bytes
from naught.streams import DONE, Pending

_CPU = torch.device("cpu")
_FRAME = 4096  # bytes in a header's first part, which begins with the length of the whole


@dataclass
class Message:
    note: Any = None  # anything that JSON holds
    tensors: list[torch.Tensor] = field(default_factory=list)
    pending: Pending = DONE


def describe(tensor: torch.Tensor) -> list[Any]:
    return [list(tensor.shape), str(tensor.dtype).removeprefix("torch.")]


class Link:
    """This rank's two ends of the ring that runs one way: `step` is 1 for activations, and -1 for gradients."""

    def __init__(self, group: Group, step: int, counter: Transport, device: torch.device) -> None:
        self._control, self._counter, self._device = group.control, counter, device
        self._to, self._from = (group.rank + step) % group.size, (group.rank - step) % group.size
        self._tag = int(step < 0)

        def lane(sender: int) -> str:
            """Every other link shares a group, so no rank has two in one."""
            return f"{step} {sender % 2 if sender + step in range(group.size) else 'around'}"

        lanes: dict[str, Any] = {lane(sender): group.data_group(device, lane(sender)) for sender in range(group.size)}
        self._out, self._in = lanes[lane(group.rank)], lanes[lane(self._from)]
        self._headers: Any = group.data_group(_CPU, "headers")
        self._wire = device if dist.get_backend(self._out) == "nccl" else _CPU
        self._sending, self._receiving = streams.open_stream(self._wire), streams.open_stream(self._wire)
        self._listener = streams.ThreadStream()
        self._expected: deque[tuple[Pending, Message]] = deque()
        self._unfinished: list[Any] = []
        self._last_sent: Pending = DONE

    def send(self, note: Any, tensors: Sequence[torch.Tensor] = ()) -> None:
        """Start to send. Nothing may write to the tensors afterwards."""
        text = json.dumps([note, [describe(tensor) for tensor in tensors]], separators=(",", ":")).encode()
        header = torch.frombuffer(bytearray((len(text).to_bytes(8, "big") + text).ljust(_FRAME)), dtype=torch.uint8)
        with self._control.watching():
            parts = [part for part in (header[:_FRAME], header[_FRAME:]) if len(part)]
            self._unfinished += [self._headers.send([part], self._to, self._tag) for part in parts]
        if payload := [each.detach().to(self._wire).contiguous() for each in tensors if each.numel()]:
            self._counter.sent += sum(each.nbytes for each in payload)
            self._last_sent = self._sending.submit(partial(self._move, self._out.send, self._to, payload))

    def _await(self, work: Any, on_gpu: bool = False) -> None:
        """Gloo ignores the group's timeout here. NCCL follows it, and one given would block the host."""
        work.wait(*[] if on_gpu else [timedelta(seconds=self._control.timeout)])

    def _move(self, verb: Any, peer: int, tensors: Sequence[torch.Tensor]) -> None:
        with self._control.watching():
            for work in [verb([as_bytes(tensor.view(-1))], peer, 0) for tensor in tensors]:
                self._await(work, on_gpu=self._wire.type == "cuda")
        for tensor in tensors:
            if tensor.is_cuda:  # nobody waits for a send before letting its tensor go
                tensor.record_stream(torch.cuda.current_stream(tensor.device))

    def expect(self, count: int) -> None:
        compute = torch.cuda.current_stream(self._wire) if self._wire.type == "cuda" else None
        for message in (Message() for _ in range(count)):
            self._expected.append((self._listener.submit(partial(self._listen, message, compute)), message))

    def _listen(self, message: Message, compute: torch.cuda.Stream | None) -> None:
        text = self._read(_FRAME)
        if (rest := 8 + int.from_bytes(text[:8], "big") - _FRAME) > 0:
            text += self._read(rest)
        message.note, shapes = json.loads(text[8:])
        with contextlib.nullcontext() if compute is None else torch.cuda.stream(compute):
            message.tensors = [torch.empty(s, dtype=getattr(torch, dtype), device=self._wire) for s, dtype in shapes]
            if payload := [each for each in message.tensors if each.numel()]:
                work = partial(self._move, self._in.recv, self._from, payload)
                message.pending = self._receiving.submit(work, payload)

    def _read(self, nbytes: int) -> bytearray:
        text = bytearray(nbytes)
        with self._control.watching():
            self._await(self._headers.recv([torch.frombuffer(text, dtype=torch.uint8)], self._from, self._tag))
        return text

    def receive(self) -> Message:
        heard, message = self._expected.popleft()
        heard.wait()
        message.pending.wait()
        return Message(message.note, [tensor.to(self._device) for tensor in message.tensors])

    def finish(self) -> None:
        """Wait until all that was sent has left."""
        self._last_sent.wait()
        with self._control.watching():
            while self._unfinished:
                self._await(self._unfinished.pop())

    def close(self) -> None:
        for stream in self._listener, self._sending, self._receiving:
            stream.close()
