"""A backend that shows missing waits for the CPU's worker threads, which the virtual GPU does not check.

Work starts only when somebody waits for it, and until then its outputs are NaN. So a missing wait reads NaN, or
changes an input before the work has read it. The collectives are the ones that NCCL is given.
"""

import contextlib
import threading
import time
from unittest import mock

import torch

from naught import streams
from naught.comm import selection, transport
from naught.comm.transport import Transport
from naught.memory.pool import Pool
from naught.private import storage_users

PATIENCE = 0.03  # seconds; then work starts unasked, since another rank may be waiting for it


def poison(tensor):
    tensor.fill_(torch.nan if tensor.is_floating_point() else 1 if tensor.dtype is torch.bool else 113)


class LateStream(streams.ThreadStream):
    late = False

    def __init__(self):
        super().__init__()
        self.submitted = self.wanted = 0
        self.wanting = threading.Condition()

    def submit(self, work, overwrites=()):
        if not LateStream.late:
            return super().submit(work)
        for tensor in overwrites:
            poison(tensor)
        self.submitted += 1
        number, deadline = self.submitted, time.monotonic() + PATIENCE

        def delayed():
            with self.wanting:
                self.wanting.wait_for(lambda: self.wanted >= number, deadline - time.monotonic())
            work()

        return LatePending(self, number, super().submit(delayed))


class LatePending:
    def __init__(self, stream, number, pending):
        self.stream, self.number, self.pending = stream, number, pending

    def wait(self):
        with self.stream.wanting:
            self.stream.wanted = max(self.stream.wanted, self.number)
            self.stream.wanting.notify()
        self.pending.wait()


def install():
    """Make this process's CPU streams able to run late. Streams outlive a test, so this comes first."""
    real = streams.open_stream
    streams.open_stream = lambda device: LateStream() if device.type == "cpu" else real(device)


@contextlib.contextmanager
def running_late():
    take_back, all_gather = Pool.take_back, transport._all_gather

    def all_gather_by_copy(whole, own, group):
        # Gloo's thread keeps its tensors for a moment after it has finished, which would make the pool's size a race.
        all_gather(copy := torch.empty_like(whole), own.clone(), group=group)
        whole.copy_(copy)

    def take_back_poisoned(pool, tensor):
        storage, users = pool._lent[tensor.data_ptr()]
        if storage_users(storage) == users + 1:  # nobody but the borrower looks into it
            poison(tensor)
        take_back(pool, tensor)

    with (
        mock.patch.object(LateStream, "late", True),
        mock.patch.object(selection, "Pairwise", Transport),
        mock.patch.object(transport, "_all_gather", all_gather_by_copy),
        mock.patch.object(Pool, "take_back", take_back_poisoned),
    ):
        yield
