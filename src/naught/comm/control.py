"""Small messages between ranks. They travel on the CPU, so they never make a GPU wait."""

from __future__ import annotations

import contextlib
import json
import re
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from naught.errors import NaughtError, RankError

_GRACE = 2.0  # seconds in which the other ranks can say what they were doing
SILENT = "did not answer (dead, stuck, cut off, or busy outside naught)"
ADVICE = (
    "Look at the output of a rank that failed or did not answer. If it had finished, end the program with "
    "naught.close(model). If it went on to a collective of your own, put the code before that in "
    "`with naught.uneven(model):`. If it is only slow, raise `timeout`."
)


def name_ranks(ranks: Sequence[int]) -> str:
    """'rank 1', 'ranks 0, 2' or 'ranks 0, 1, ... (64 in all)'."""
    listed = ", ".join(map(str, ranks[:8])) + (f", ... ({len(ranks)} in all)" if len(ranks) > 8 else "")
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


class ControlPlane:
    """The line between the ranks of a group. After one failure it stays down, and says why.

    The lines of a mesh's groups fail together with `job`, the line between all ranks, which speaks for them.
    """

    def __init__(self, group: dist.ProcessGroup | None, job: ControlPlane | None = None) -> None:
        self.group, self._job = group, job
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.world_ranks = [0] if group is None else dist.get_process_group_ranks(group)
        self._doing = "naught.shard()"
        self._failure: NaughtError | None = None
        # Every gloo group to hang up on after a failure.
        self.lines: list[dist.ProcessGroup] = [] if job is None else job.lines
        self.lines += [] if group is None else [group]
        # And all else that has a `hang_up`.
        self.listeners: weakref.WeakSet[Any] = weakref.WeakSet() if job is None else job.listeners
        self.timeout = 0.0  # seconds
        self._lock = threading.Lock()

    @property
    def doing(self) -> str:
        return (self._job or self)._doing

    @doing.setter
    def doing(self, doing: str) -> None:
        (self._job or self)._doing = doing

    @property
    def failure(self) -> NaughtError | None:
        return (self._job or self)._failure

    def all_gather_bytes(self, message: bytes) -> list[bytes]:
        """Return every rank's message. All must have one length."""
        if self.size == 1:
            return [message]
        received = bytearray(len(message) * self.size)
        # Each rank hears from each directly, so all of them notice at once when one has died.
        with self.watching():
            dist.all_to_all_single(
                torch.frombuffer(received, dtype=torch.uint8),
                torch.frombuffer(bytearray(message * self.size), dtype=torch.uint8),
                group=self.group,
            )
        return [bytes(received[at : at + len(message)]) for at in range(0, len(received), len(message))]

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every rank's value, which is anything that JSON holds."""
        text = json.dumps(value).encode()
        longest = max(int.from_bytes(length, "big") for length in self.all_gather_bytes(len(text).to_bytes(8, "big")))
        return [json.loads(each) for each in self.all_gather_bytes(text.ljust(longest))]

    def all_reduce(self, values: torch.Tensor) -> None:
        """Replace a CPU tensor by its sum over the ranks."""
        if self.size > 1:
            with self.watching():
                dist.all_reduce(values, group=self.group)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Turn an error of torch.distributed into one that says which rank was doing what."""
        if self.failure:
            raise self.failure
        try:
            yield
        except (NaughtError, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            raise (self._job or self)._explain(error) from error

    def abort(self, error: Exception) -> None:
        """This rank cannot play its part any more: end the others' waiting now."""
        if self._job is not None:
            return self._job.abort(error)
        with self._lock:
            if self.size > 1 and not self.failure:
                self._failure = RankError(f"This rank failed earlier, in {self.doing}: {error}")
                self._roll_call(f"failed in {self.doing} ({error})", 0)

    def _explain(self, error: RuntimeError) -> NaughtError:
        with self._lock:
            if not self._failure:
                timed_out = re.search(r"Timed out waiting (\d+)ms", str(error))
                lost = re.search(r"(?i)connection|closed|closure|broken pipe|has ended", str(error))
                cause = "A connection was lost" if lost else f"A transfer failed ({error})"
                cause = f"No answer in {int(timed_out[1]) / 1000:g} s" if timed_out else cause
                answers = self._roll_call(f"waited in {self.doing}", _GRACE)
                by_answer: dict[str, list[int]] = {}
                for rank, world_rank in enumerate(self.world_ranks):
                    answer = answers.get(rank, SILENT)
                    by_answer.setdefault(answer, []).append(world_rank)
                story = "; ".join(f"{name_ranks(ranks)} {answer}" for answer, ranks in by_answer.items())
                self._failure = RankError(f"{cause}: {story}. {ADVICE}")
            return self._failure

    def _roll_call(self, answer: str, patience: float) -> dict[int, str]:
        """Post this rank's answer in the job's store, hang up, and collect the answers of the others."""
        assert self.group is not None
        store, answers = self.group.get_group_store(), {self.rank: answer}

        def call() -> None:
            deadline = time.monotonic() + patience
            with contextlib.suppress(RuntimeError):
                store.set(f"naught/doing/{self.rank}", answer)
            self._hang_up()
            with contextlib.suppress(RuntimeError):
                while len(answers) < self.size and time.monotonic() < deadline:
                    for rank in range(self.size):
                        if rank not in answers and store.check([f"naught/doing/{rank}"]):
                            answers[rank] = store.get(f"naught/doing/{rank}").decode()
                    time.sleep(0.02)

        # The store's host may be the very rank that froze.
        caller = threading.Thread(target=call, daemon=True)
        caller.start()
        caller.join(max(patience, 1))
        return dict(answers)

    def _hang_up(self) -> None:
        for listener in self.listeners:
            listener.hang_up()
        # Gloo closes all connections of a group when a receive times out, and offers no other way to.
        for group in self.lines:
            for rank in range(group.size()):
                if rank != group.rank():
                    with contextlib.suppress(RuntimeError):
                        group.recv([torch.empty(1, device="cpu")], rank, 2**20).wait(timedelta(milliseconds=1))
