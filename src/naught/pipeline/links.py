"""Sends activations to the next pipeline rank, and their gradients to the previous one.

Note [Links]
NCCL has no tags, runs a group's transfers in order, and holds a send until its receive is posted. So a link has one
sender, one receiver, and a process group that carries nothing else for either. It is then a FIFO queue. A header with
the shapes goes ahead of the tensors, over gloo.

Over gloo, a thread posts each receive as soon as its header arrives. NCCL can deadlock if two threads launch on
different communicators, or if a communicator connects while another has a kernel waiting. So its links connect when
they are made, and the calling thread launches everything, in one order that all ranks derive from the schedule. That
order completes even if every send blocks until it is received, as it does when the host synchronizes the device.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from naught import streams
from naught.comm import frames
from naught.comm.control import EXCHANGE_TAG, ControlPlane
from naught.comm.groups import Group
from naught.comm.transport import Transport, as_bytes
from naught.pipeline.schedule import Action, Do, Schedule, in_order
from naught.streams import DONE, Pending

_CPU = torch.device("cpu")
_DURATIONS = {Do.FORWARD: 1, Do.BACKWARD: 2}  # relative. They only decide how early a receive is posted.


@dataclass
class Message:
    note: Any = None  # anything that JSON holds
    tensors: list[torch.Tensor] = field(default_factory=list)


def describe(tensor: torch.Tensor) -> list[Any]:
    return [list(tensor.shape), str(tensor.dtype).removeprefix("torch.")]


class Transfer(NamedTuple):
    """One end of a message: the pass on this rank that sends it or receives it."""

    action: Action
    sends: bool


@cache
def transfer_order(schedule: Schedule) -> list[list[Transfer]]:
    """Each rank's sends and receives, in the order in which the sending passes would finish. See Note [Links]."""
    clocks, finishes, timed = [0] * schedule.ranks, dict[Action | None, int](), []
    for rank, action in in_order(schedule):
        if action.computes:
            start = max(clocks[rank], finishes.get(schedule.source(action), 0))
            clocks[rank] = finishes[action] = start + _DURATIONS[action.do]
            if target := schedule.target(action):
                timed.append((clocks[rank], rank % 2, rank, action, target))  # even ranks first: ties form no chain
    order: list[list[Transfer]] = [[] for _ in range(schedule.ranks)]
    for *_, rank, action, target in sorted(timed, key=lambda each: each[:3]):
        order[rank].append(Transfer(action, sends=True))
        order[target.chunk % schedule.ranks].append(Transfer(target, sends=False))
    return order


def expect_schedule(links: Mapping[Do, Link], schedule: Schedule, rank: int, micro_batches: int) -> None:
    """Announce to a rank's links the transfers of its first `micro_batches` micro-batches."""
    own = [each for each in transfer_order(schedule)[rank] if each.action.micro_batch < micro_batches]
    order = deque((links[each.action.do], each.sends) for each in own)
    for link in links.values():
        link.expect(order)


class Link:
    """This rank's two ends of the ring that runs one way: `step` is 1 for activations, and -1 for gradients.

    Every rank of `group` constructs it at the same point. Without `ring`, the last rank never sends to the first.
    """

    def __init__(self, group: Group, step: int, counter: Transport, device: torch.device, ring: bool = True) -> None:
        self._control, self._counter, self._device = group.control, counter, device
        self._to, self._from = (group.rank + step) % group.size, (group.rank - step) % group.size
        self._tag = EXCHANGE_TAG + 1 + (step < 0)
        self._headers: Any = group.control.group
        self._control.connect([self._to, self._from])
        # Every other link shares a process group, so no rank has two in one.
        lanes = {
            sender: f"{step} {sender % 2 if sender + step in range(group.size) else 'around'}"
            for sender in range(group.size)
            if ring or sender + step in range(group.size)
        }
        groups: dict[str, Any] = {lane: group.data_group(device, lane) for lane in lanes.values()}
        outgoing, incoming = (groups.get(lanes.get(sender, "")) for sender in (group.rank, self._from))
        self._channel: _GlooChannel | _NcclChannel
        if dist.get_backend(outgoing or incoming) == "nccl":
            self._channel = _NcclChannel(self._control, outgoing, self._to, incoming, self._from, device)
            for each in groups.values():
                self._channel.connect(each)
        else:
            self._channel = _GlooChannel(self._control, outgoing, self._to, incoming, self._from)
        self._order: deque[tuple[Link, bool]] = deque()
        self._posted: deque[Callable[[], Message]] = deque()  # each waits for one message
        self._unsent_headers: list[dist.Work] = []

    def expect(self, order: deque[tuple[Link, bool]]) -> None:
        """`order` has this rank's coming transfers: the link, and whether it sends. The links share and consume it."""
        self._order = order
        if isinstance(self._channel, _GlooChannel):
            for _ in range(order.count((self, False))):
                self._post()
            self._order = deque()

    def send(self, note: Any, tensors: Sequence[torch.Tensor] = ()) -> None:
        """Start to send. Nothing may write to the tensors afterwards."""
        self._post_until(sends=True)
        header = json.dumps([note, [describe(tensor) for tensor in tensors]], separators=(",", ":")).encode()
        with self._control.watching():
            self._unsent_headers += frames.send(self._headers, self._to, self._tag, header)
        if payload := [each.detach().to(self._channel.device).contiguous() for each in tensors if each.numel()]:
            self._counter.sent += sum(each.nbytes for each in payload)
            self._channel.send(payload)

    def receive(self) -> Message:
        if not self._posted:
            self._post_until(sends=False)
            self._post()
        message = self._posted.popleft()()
        return Message(message.note, [tensor.to(self._device) for tensor in message.tensors])

    def finish(self) -> None:
        """Wait until all that was sent has left."""
        self._channel.finish()
        with self._control.watching():
            while self._unsent_headers:
                self._unsent_headers.pop().wait(_timeout(self._control))

    def close(self) -> None:
        self._channel.close()

    def _post_until(self, sends: bool) -> None:
        """Post the receives, on either link, that precede this link's next send or receive."""
        while self._order and (transfer := self._order.popleft()) != (self, sends):
            transfer[0]._post()

    def _post(self) -> None:
        self._posted.append(self._channel.post(self._read_header))

    def _read_header(self) -> Message:
        """Return the next message, with tensors that are yet to be filled."""
        with self._control.watching():
            header = frames.Incoming(self._headers, self._from, self._tag).wait(_timeout(self._control))
        note, shapes = json.loads(bytes(header))
        device = self._channel.device
        return Message(note, [torch.empty(size, dtype=getattr(torch, dtype), device=device) for size, dtype in shapes])


def _timeout(control: ControlPlane) -> timedelta:
    return timedelta(seconds=control.timeout)


def _launch(operation: Any, peer: int, tensors: Sequence[torch.Tensor]) -> list[dist.Work]:
    return [operation([as_bytes(tensor.view(-1))], peer, 0) for tensor in tensors if tensor.numel()]


class _GlooChannel:
    """Moves a link's tensors through host memory, on threads that never touch a GPU."""

    device = _CPU

    def __init__(self, control: ControlPlane, outgoing: Any, to: int, incoming: Any, source: int) -> None:
        self._control, self._outgoing, self._to, self._incoming, self._from = control, outgoing, to, incoming, source
        self._sending, self._receiving = streams.open_stream(_CPU), streams.open_stream(_CPU)
        self._listener = streams.ThreadStream()
        self._last_send: Pending = DONE

    def send(self, tensors: Sequence[torch.Tensor]) -> None:
        self._last_send = self._sending.submit(self._start(self._outgoing.send, self._to, tensors))

    def post(self, read_header: Callable[[], Message]) -> Callable[[], Message]:
        started: list[tuple[Message, Pending]] = []

        def listen() -> None:
            message = read_header()
            arrival = self._start(self._incoming.recv, self._from, message.tensors) if message.tensors else None
            started.append((message, DONE if arrival is None else self._receiving.submit(arrival)))

        header = self._listener.submit(listen)

        def wait() -> Message:
            header.wait()
            message, payload = started.pop()
            payload.wait()
            return message

        return wait

    def _start(self, operation: Any, peer: int, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
        """Launch at once, since on a busy CPU another thread is milliseconds late. Return the wait for a stream."""
        with self._control.watching():
            return partial(self._wait, _launch(operation, peer, tensors))

    def _wait(self, works: Sequence[dist.Work]) -> None:
        with self._control.watching():
            for work in works:
                work.wait(_timeout(self._control))

    def finish(self) -> None:
        self._last_send.wait()

    def close(self) -> None:
        for stream in self._listener, self._sending, self._receiving:
            stream.close()


class _NcclChannel:
    """Launches a link's transfers from the calling thread, on a side stream for each direction."""

    def __init__(
        self, control: ControlPlane, outgoing: Any, to: int, incoming: Any, source: int, device: torch.device
    ) -> None:
        self._control, self._outgoing, self._to, self._incoming, self._from = control, outgoing, to, incoming, source
        self.device = device
        self._sending, self._receiving = (torch.cuda.Stream(device, priority=-1) for _ in range(2))

    def connect(self, group: dist.ProcessGroup) -> None:
        """NCCL makes the communicator of two ranks at their first transfer, and blocks both hosts until it is made."""
        token = [torch.zeros(1, device=self.device)]
        if group is self._outgoing:
            self._move(group.send, self._to, token)
        elif group is self._incoming:
            self._move(group.recv, self._from, token)

    def send(self, tensors: Sequence[torch.Tensor]) -> None:
        self._sending.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._sending):
            self._move(self._outgoing.send, self._to, tensors)
        for tensor in tensors:  # the caller frees them without waiting for the send
            tensor.record_stream(self._sending)

    def post(self, read_header: Callable[[], Message]) -> Callable[[], Message]:
        # The buffers belong to the side stream, so the receive need not wait for the compute that is queued.
        with torch.cuda.stream(self._receiving):
            message = read_header()
            self._move(self._incoming.recv, self._from, message.tensors)
        received = self._receiving.record_event()

        def wait() -> Message:
            compute = torch.cuda.current_stream(self.device)
            compute.wait_event(received)
            for tensor in message.tensors:
                tensor.record_stream(compute)
            return message

        return wait

    def _move(self, operation: Any, peer: int, tensors: Sequence[torch.Tensor]) -> None:
        with self._control.watching():
            for work in _launch(operation, peer, tensors):
                work.wait()  # the stream waits. With a timeout the host would, and NCCL follows the group's anyway.

    def finish(self) -> None:
        torch.cuda.current_stream(self.device).wait_stream(self._sending)

    def close(self) -> None:
        if not self._control.failure:
            for stream in self._sending, self._receiving:
                stream.synchronize()
