"""Tells the scheduler when the program calls a collective of its own. See Note [Steady steps]."""

from __future__ import annotations

import threading
import weakref

import torch.distributed as dist

from naught import private
from naught.comm.scheduler import CollectiveScheduler

OWN_GROUP = "naught"  # the description of every process group that naught makes


class _Interceptor:
    def __init__(self) -> None:
        self._scheduler: weakref.ref[CollectiveScheduler] | None = None
        self._thread = threading.main_thread()

    def follow(self, scheduler: CollectiveScheduler) -> None:
        if self._scheduler is None:
            private.before_collectives(self._before)
        self._scheduler, self._thread = weakref.ref(scheduler), threading.current_thread()

    def _before(self, group: dist.ProcessGroup) -> None:
        scheduler = None if self._scheduler is None else self._scheduler()
        # Only the thread that trains may use the scheduler. On a GPU, autograd's thread takes its place in backward.
        training = threading.current_thread() is self._thread or private.backward_id() is not None
        if scheduler is not None and training and group.group_desc != OWN_GROUP:
            scheduler.before_user_collective()


follow_user_collectives = _Interceptor().follow
