"""The control plane: small messages between ranks. They travel over gloo on the CPU, so no GPU waits for them."""

from __future__ import annotations

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from naught import errors
from naught.comm import frames
from naught.comm.doubling import Gathered, Hop, all_gather_hops, gather_hops
from naught.comm.failure import Connections, FailureLog, RankReport
from naught.errors import CheckpointError, NaughtError, RankError

EXCHANGE_TAG = 0  # other tags of the group are free for messages between two ranks
_GRACE = 2.0  # seconds in which the other ranks can report what they were doing
_CONNECTION_ERRORS = RuntimeError, ConnectionError  # gloo's and a pipe's; NCCL and CUDA raise subclasses
SILENT = "did not answer (dead, stuck, cut off, or busy outside naught)"
ADVICE = (
    "Look at the output of a rank that failed or did not answer. If it had finished, call naught.close(model) before "
    "destroy_process_group. If it went on to wait for something else, put the code before that in "
    "`with naught.uneven(model):`. If it is only slow, raise `timeout`."
)


def name_ranks(ranks: Sequence[int]) -> str:
    """'rank 1', 'ranks 0, 2' or 'ranks 0, 1, ... (64 in all)'."""
    listed = ", ".join(map(str, ranks[:8])) + (f", ... ({len(ranks)} in all)" if len(ranks) > 8 else "")
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


class ControlPlane:
    """Exchanges messages among the ranks of a gloo group, in O(log N) hops. See Note [Recursive doubling].

    Every rank of the group constructs it at the same point. After one failure every call raises that failure again.
    The control planes of a mesh's groups fail together with `job`, that of all ranks. See Note [Failures].
    """

    def __init__(self, group: dist.ProcessGroup | None, job: ControlPlane | None = None, timeout: float = 1800) -> None:
        self.group, self._job = group, job or self
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.world_ranks = [0] if group is None else dist.get_process_group_ranks(group)
        self.timeout = timeout  # seconds
        self.connections: Connections = Connections() if job is None else job.connections
        self.exchanges = self.sent = 0  # calls of `exchange`, and the bytes that all calls have sent
        self._doing = "naught.shard()"
        self._failure: NaughtError | None = None
        self._waits: dict[object, float] = {}  # when each `watching` block that is still open began
        self._lock = threading.Lock()
        self._log: FailureLog | None = None
        self._name = ""  # the same on all its ranks, and new for each group
        self._exchanging: ControlPlane | None = None  # the group of the job that has begun an exchange last
        self._begun: tuple[int, dict[ControlPlane, int]] | None = None  # the exchanges before `waiting_for_all`
        self._hops: list[Hop] = []  # none on torch's fake process group, where all ranks are taken to be like this one
        if group is not None and self.size > 1 and dist.get_backend(group) != "fake":
            self._hops = all_gather_hops(self.rank, self.size)
            self._name = self.all_gather_bytes(uuid.uuid4().hex.encode() * (self.rank == 0))[0].decode()  # it connects
            self.connections.add_gloo(group, {hop.peer for hop in self._hops})
            if job is None:
                self._log = FailureLog(group, self._name, self.connections)
                self._log.start_watchdog(self._waits, self._look_for_deadlock)

    @property
    def doing(self) -> str:
        """What this rank reports as its activity if the job fails now."""
        return self._job._doing

    @doing.setter
    def doing(self, doing: str) -> None:
        self._job._doing = doing

    @property
    def failure(self) -> NaughtError | None:
        return self._job._failure

    def exchange(self, message: bytes, summand: torch.Tensor | None = None) -> tuple[list[bytes], torch.Tensor | None]:
        """Return every rank's message, and the sum of the ranks' `summand`, a float64 vector on the CPU.

        The sum is bitwise the same on all ranks. It is None unless every rank gave a summand of one length.
        """
        self.exchanges += 1
        self._job._exchanging = self
        if not self._hops:
            return [message] * self.size, None if summand is None else summand.clone()
        result = self._route(Gathered([(message, 1)], None if summand is None else summand.numpy()), self._hops)
        return result.messages(), None if result.total is None else torch.from_numpy(result.total.copy())

    def all_gather_bytes(self, message: bytes) -> list[bytes]:
        """Return every rank's message."""
        return self.exchange(message)[0]

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every rank's value, which is anything that JSON holds. Ranks with equal values share one object."""
        messages = self.all_gather_bytes(json.dumps(value).encode())
        values = {message: json.loads(message) for message in set(messages)}
        return [values[message] for message in messages]

    def gather_object(self, value: Any) -> list[Any]:
        """Return every rank's value on rank 0, and an empty list on the others, which do not wait for rank 0."""
        own = Gathered([(json.dumps(value).encode(), 1 if self._hops else self.size)], None)
        result = self._route(own, gather_hops(self.rank, self.size)) if self._hops else own
        return [json.loads(message) for message in result.messages()] if self.rank == 0 else []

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

    def _route(self, known: Gathered, hops: Sequence[Hop]) -> Gathered:
        assert self.group is not None
        timeout = timedelta(seconds=self.timeout)
        try:
            with self.watching():
                for peer, sends, receives in hops:
                    incoming = frames.Incoming(self.group, peer, EXCHANGE_TAG) if receives else None
                    outgoing = []
                    if sends:
                        outgoing = frames.send(self.group, peer, EXCHANGE_TAG, encoded := known.encode())
                        self.sent += frames.wire_bytes(encoded)
                    if incoming is not None:
                        theirs = Gathered.decode(incoming.wait(timeout))
                        first, second = (theirs, known) if peer < self.rank else (known, theirs)
                        known = theirs if theirs.ranks == self.size else first.followed_by(second)
                    for work in outgoing:
                        work.wait(timeout)
        except BaseException as error:  # such as KeyboardInterrupt: half an exchange cannot be taken up again
            self.abort(RuntimeError(type(error).__name__))
            raise
        return known

    def connect(self, peers: Sequence[int]) -> None:
        """Connect to `peers` for messages under other tags. Each of them names this rank at the same point."""
        if self.group is not None and self._hops:
            self._route(Gathered([(b"", 0)], None), [Hop(peer) for peer in sorted(set(peers))])
            self.connections.add_gloo(self.group, peers)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For a wait on other ranks: turn its error into a `RankError` that says which rank was doing what."""
        job, token = self._job, object()
        if job._failure:
            raise job._failure
        start = job._waits[token] = time.monotonic()
        try:
            yield
        except (NaughtError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, ConnectionError, TimeoutError) as error:
            # Gloo raises the same type for a timeout as for a lost connection, so the clock tells them apart.
            timed_out = time.monotonic() - start >= 0.99 * self.timeout
            raise job._explain(error, self.timeout if timed_out else None) from error
        finally:
            del job._waits[token]

    @contextlib.contextmanager
    def waiting_at_least(self, seconds: float) -> Iterator[None]:
        """Raise the timeout for a wait that stands in for one in a process group of the user's."""
        before, self.timeout = self.timeout, max(self.timeout, seconds)
        try:
            yield
        finally:
            self.timeout = before

    @contextlib.contextmanager
    def waiting_for_all(self, groups: Sequence[ControlPlane]) -> Iterator[None]:
        """A block of the job's control plane that needs all ranks. `groups` have exchanges that serve nobody."""
        before, self._begun = self._begun, (self.exchanges, {each: each.exchanges for each in groups if each._name})
        try:
            yield
        finally:
            self._begun = before

    def _look_for_deadlock(self) -> None:
        """The watchdog calls it. See Note [Deadlocks on a mesh]."""
        assert self._log is not None
        if (group := self._exchanging) is not None and group is not self and group._name:
            self._log.post_counts(group._name, [group.exchanges, self.exchanges])
        of_job, of_groups = self._begun or (0, {})
        for group, begun in of_groups.items():
            if (theirs := self._log.counts_of(group._name)) is not None and theirs[0] > begun and theirs[1] <= of_job:
                self.abort(
                    RankError(
                        f"it needs all ranks, but another of the tensor or pipeline {name_ranks(group.world_ranks)} "
                        "has gone on to its next forward pass. Make the call on all ranks, not under `if rank == 0`."
                    )
                )

    def abort(self, error: Exception) -> None:
        """This rank cannot go on: report `error`, and end the other ranks' waiting now."""
        job = self._job
        with job._lock:
            if job.size > 1 and not job._failure:
                job._failure = RankError(f"This rank failed earlier, in {job.doing}: {error}")
                job._report(RankReport(job.rank, f"failed in {job.doing} ({error})"), 0)

    def _explain(self, error: Exception, timeout: float | None) -> NaughtError:
        with self._lock:
            if not self._failure:
                reports = self._report(RankReport(self.rank, f"waited in {self.doing}", timeout), _GRACE)
                activities = {report.rank: report.activity for report in reports}
                by_activity: dict[str, list[int]] = {}
                for rank, world_rank in enumerate(self.world_ranks):
                    by_activity.setdefault(activities.get(rank, SILENT), []).append(world_rank)
                if timeout := timeout or max(report.timeout or 0 for report in reports):
                    cause = f"No answer in {timeout:g} s"
                elif reports[0].rank != self.rank or (SILENT in by_activity and type(error) in _CONNECTION_ERRORS):
                    cause = "A connection was lost"
                else:
                    cause = f"A transfer failed ({error})"
                story = "; ".join(f"{name_ranks(ranks)} {activity}" for activity, ranks in by_activity.items())
                self._failure = RankError(f"{cause}: {story}. {ADVICE}")
                self._failure.timed_out = bool(timeout)
            return self._failure

    def _report(self, own: RankReport, patience: float) -> list[RankReport]:
        if self._log is None:
            self.connections.abort()
            return [own]
        return self._log.report(own, patience)
