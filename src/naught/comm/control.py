"""Small messages between ranks. They travel on the CPU, so they never make a GPU wait."""

from __future__ import annotations

import contextlib
import json
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from naught import errors
from naught.errors import CheckpointError, NaughtError, RankError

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
        self.exchanges = 0  # a count, for tests and reports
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

    def exchange(self, message: bytes, summand: torch.Tensor | None = None) -> tuple[list[bytes], torch.Tensor | None]:
        """Return every rank's message, and the sum of the ranks' `summand`, a float64 vector on the CPU.

        The sum is bitwise the same on all ranks. It is None unless every rank gave a summand of one length.
        """
        self.exchanges += 1
        if self.size == 1:
            return [message], None if summand is None else summand.clone()
        numbers = b"" if summand is None else b"+" + summand.numpy().tobytes()
        mine = len(message).to_bytes(8, "big") + message + numbers
        lengths = [int.from_bytes(each, "big") for each in self._all_to_all(len(mine).to_bytes(8, "big"))]
        messages, summands = [], []
        for each, length in zip(self._all_to_all(mine.ljust(max(lengths))), lengths, strict=True):
            end = 8 + int.from_bytes(each[:8], "big")
            messages.append(each[8:end])
            summands.append(each[end:length])
        if summand is None or any(len(each) != len(numbers) for each in summands):
            return messages, None
        return messages, torch.from_numpy(np.sum([np.frombuffer(each[1:]) for each in summands], axis=0))

    def _all_to_all(self, message: bytes) -> list[bytes]:
        received = bytearray(len(message) * self.size)
        with self.watching():
            dist.all_to_all_single(
                torch.frombuffer(received, dtype=torch.uint8),
                torch.frombuffer(bytearray(message * self.size), dtype=torch.uint8),
                group=self.group,
            )
        return [bytes(received[at : at + len(message)]) for at in range(0, len(received), len(message))]

    def all_gather_bytes(self, message: bytes) -> list[bytes]:
        """Return every rank's message."""
        return self.exchange(message)[0]

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every rank's value, which is anything that JSON holds."""
        return [json.loads(each) for each in self.all_gather_bytes(json.dumps(value).encode())]

    def all_reduce(self, values: torch.Tensor) -> None:
        """Replace a CPU tensor by its sum over the ranks, computed in float64."""
        if self.size > 1:
            _, total = self.exchange(b"", values.detach().flatten().double())
            if total is None:
                raise RankError(f"The ranks are in different calls: this one is in {self.doing}.")
            values.copy_(total.view(values.shape))

    def run_on_all_ranks(
        self, work: Callable[[], Any], failed: str, error_type: type[NaughtError] = CheckpointError
    ) -> list[Any]:
        """Return every rank's `work()`, which JSON must hold. If it raises on any rank, raise on all.

        A `NaughtError` keeps its type and text. Any other exception becomes an `error_type` that begins with `failed`.
        """
        result, problem = None, None
        try:
            result = work()
        except NaughtError as error:
            problem = error
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            if isinstance(error, OSError) and error.strerror:
                reason = error.strerror + (f" ({error.filename})" if error.filename else "")
            problem = error_type(f"{failed}: {reason}.")
            problem.__cause__ = error
        answers = []
        with contextlib.suppress(*[RankError] * (problem is not None)):
            answers = self.all_gather_object([result, problem and type(problem).__name__, str(problem)])
        if problem is not None:
            raise problem
        if ranks := [rank for rank, answer in enumerate(answers) if answer[1]]:
            _, name, message = answers[ranks[0]]
            raise getattr(errors, name, error_type)(f"On {name_ranks(ranks)}: {message}")
        return [answer[0] for answer in answers]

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
