"""Keeps a rank serving the others when the program calls a collective of its own, or ends.

Note [Users' collectives]
A rank that blocks in a collective of the user's cannot send its shard, so a slower rank would wait for it for ever.
Launching naught's collectives from a second thread is no answer: NCCL's communicators could deadlock. So a collective
that all ranks of a shard group must call is preceded by a barrier of the scheduler, in which a rank serves, and which
names a mismatch at once. That costs one exchange. Before any other, such as a send, a rank only does the waiting that
it has deferred.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref

import torch.distributed as dist

from naught import private
from naught.comm.scheduler import CollectiveScheduler
from naught.errors import RankError

OWN_GROUP = "naught"  # the description of every process group that naught makes
_POINT_TO_POINT = ("send", "recv")
_stand_ins: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def add_training_thread(thread: threading.Thread) -> None:
    """Say that `thread` runs only while the thread that trains waits for it, so it may use the scheduler too."""
    _stand_ins.add(thread)


class _Interceptor:
    def __init__(self) -> None:
        self._scheduler: weakref.ref[CollectiveScheduler] | None = None
        self._thread = threading.main_thread()

    def follow(self, scheduler: CollectiveScheduler) -> None:
        if self._scheduler is None:
            private.before_collectives(self._before)
            private.before_threads_end(self._at_exit)
        self._scheduler, self._thread = weakref.ref(scheduler), threading.current_thread()
        self._process, self._default_group = os.getpid(), dist.group.WORLD

    def _at_exit(self) -> None:
        """Another rank may still be saving the model, or evaluating it. A rank that failed leaves at once."""
        scheduler = None if self._scheduler is None else self._scheduler()
        connected = os.getpid() == self._process and dist.group.WORLD is self._default_group
        if scheduler is not None and connected and not hasattr(sys, "last_value"):
            with contextlib.suppress(RankError):
                scheduler.before_exit()

    def _before(self, operator: str, group: dist.ProcessGroup) -> None:
        scheduler = None if self._scheduler is None else self._scheduler()
        # Only the thread that trains may use the scheduler. On a GPU, autograd's thread takes its place in backward.
        thread = threading.current_thread()
        training = thread is self._thread or thread in _stand_ins or private.backward_id() is not None
        if scheduler is None or not training or group.group_desc == OWN_GROUP:
            return
        ranks = () if operator.startswith(_POINT_TO_POINT) else private.group_ranks(group)
        scheduler.before_user_collective(
            f"torch.distributed's {operator.strip('_')}", ranks, private.group_timeout(group)
        )


follow_user_collectives = _Interceptor().follow
