"""Pipeline schedules as data: what each rank does, in order. Pure.

The model is cut into `ranks * chunks` chunks, numbered in the order in which they run. Chunk c is on rank c % ranks.
"""

from __future__ import annotations

import enum
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

_GATHERED = 2  # chunks at once: one going forward and one going backward, or one in use and one prefetched


class Do(enum.Enum):
    """The kinds of `Action`."""

    GATHER = "gather"  # starts; the first pass that needs the chunk waits for it
    FORWARD = "forward"
    BACKWARD = "backward"
    REDUCE = "reduce"  # starts, unit by unit, while the backward pass before it runs
    RELEASE = "release"


class Action(NamedTuple):
    """One step of a rank's schedule. Only forward and backward passes have a micro-batch."""

    do: Do
    chunk: int
    micro_batch: int = -1

    def __str__(self) -> str:
        return f"{self.do.value} of chunk {self.chunk}" + f", micro-batch {self.micro_batch}" * self.computes

    @property
    def computes(self) -> bool:
        return self.do in (Do.FORWARD, Do.BACKWARD)


@dataclass(frozen=True)
class Schedule:
    """The actions of every pipeline rank in one training or evaluation step."""

    actions: tuple[tuple[Action, ...], ...]  # by rank
    chunks: int  # on each rank
    micro_batches: int
    stage: int
    training: bool = True
    naive: bool = False  # each pass gathers and reduces for itself, a unit at a time

    @property
    def ranks(self) -> int:
        return len(self.actions)

    def source(self, action: Action) -> Action | None:
        """The pass on a neighbouring rank whose result `action` needs."""
        return self._neighbour(action, -1)

    def target(self, action: Action) -> Action | None:
        """The pass on a neighbouring rank that needs the result of `action`."""
        return self._neighbour(action, 1)

    def _neighbour(self, action: Action, step: int) -> Action | None:
        chunk = action.chunk + (step if action.do is Do.FORWARD else -step)
        return action._replace(chunk=chunk) if action.computes and 0 <= chunk < self.ranks * self.chunks else None


def default_schedule(stage: int, chunks: int | None, round_size: int | None) -> str:
    if round_size == 1:
        return "1f1b" if chunks in (None, 1) else "interleaved"
    if stage >= 2 or round_size is not None:
        return "rounds"
    return "1f1b" if chunks in (None, 1) else "interleaved"


def rounds_of(micro_batches: int, ranks: int, round_size: int | None) -> list[range]:
    """Rounds of even sizes: none larger than `round_size`, or by default none too small to fill the pipeline."""
    count = max(1, micro_batches // ranks if round_size is None else -(-micro_batches // round_size))
    bounds = [-(-micro_batches * index // count) for index in range(count + 1)]
    return [range(*pair) for pair in itertools.pairwise(bounds)]


@cache
def make_schedule(
    name: str,
    ranks: int,
    chunks: int,
    micro_batches: int,
    stage: int,
    round_size: int | None = None,
    training: bool = True,
) -> Schedule:
    """`name` and `round_size` are those of a valid Config."""
    naive = round_size == 1 and name != "rounds"
    size = micro_batches if name == "breadth-first" else None if naive else round_size
    rounds = rounds_of(micro_batches, ranks, size or None)
    lean = name in ("rounds", "breadth-first")
    actions = []
    for rank in range(ranks):
        own = range(rank, ranks * chunks, ranks)
        forwards = [Action(Do.FORWARD, chunk, each) for batch in rounds for chunk in own for each in batch]
        backwards = [Action(Do.BACKWARD, chunk, each) for batch in rounds for chunk in own[::-1] for each in batch]
        lead = len(forwards) if name == "breadth-first" else _lead(rank, ranks, chunks, rounds)
        passes = _alternate(forwards, backwards, lead) if training else forwards
        if naive and stage >= 2:
            actions.append(tuple(_with_naive_collectives(passes, stage)))
            continue
        passes = list(_with_reductions(passes, each_round=lean and stage >= 2))
        actions.append(tuple(_with_gathers(passes, _GATHERED if lean else chunks) if stage == 3 else passes))
    return Schedule(tuple(actions), chunks, micro_batches, stage, training, naive and stage >= 2)


def _lead(rank: int, ranks: int, chunks: int, rounds: Sequence[range]) -> int:
    """The warm-up: how many forward passes a rank runs before it alternates forward and backward.

    A lead of two passes over the next rank lets transfers overlap compute. Where a micro-batch goes round the ranks
    several times, the first rank can be ahead of the last by no more than two rounds, or each would wait for the other.
    """
    sizes = [len(batch) for batch in rounds]
    slack = 2 if chunks > 1 and (len(sizes) == 1 or min(sizes) >= ranks - 1) else 1
    return (chunks - 1) * max(sizes) + slack * (ranks - 1 - rank)


def _alternate(forwards: list[Action], backwards: list[Action], lead: int) -> list[Action]:
    steady = forwards[lead:]
    return [*forwards[:lead], *itertools.chain(*zip(steady, backwards, strict=False)), *backwards[len(steady) :]]


def _with_naive_collectives(passes: list[Action], stage: int) -> Iterator[Action]:
    for action in passes:
        yield from [Action(Do.GATHER, action.chunk)] * (stage == 3)
        yield action
        yield from [Action(Do.REDUCE, action.chunk)] * (action.do is Do.BACKWARD)
        yield from [Action(Do.RELEASE, action.chunk)] * (stage == 3)


def _with_reductions(passes: list[Action], each_round: bool) -> Iterator[Action]:
    """Reduce a chunk when backward passes turn to another, or only after its last."""
    backwards = [action for action in passes if action.do is Do.BACKWARD]
    ends = set({action.chunk: action for action in backwards}.values())
    if each_round:
        ends |= {action for action, after in itertools.pairwise(backwards) if action.chunk != after.chunk}
    for action in passes:
        yield action
        if action in ends:
            yield Action(Do.REDUCE, action.chunk)


def _with_gathers(actions: list[Action], room: int) -> Iterator[Action]:
    """Hold at most `room` chunks. Evict the one that is needed latest, and start each gather once there is room."""
    uses = [(index, action.chunk) for index, action in enumerate(actions) if action.computes]
    next_use: dict[int, int] = {}
    upcoming: dict[int, int] = {}
    for index, chunk in reversed(uses):
        next_use[index], upcoming[chunk] = upcoming.get(chunk, len(actions)), index
    after: dict[int, list[Action]] = {index: [] for index in range(-1, len(actions))}
    held: dict[int, int] = {}  # each chunk's latest use
    for index, chunk in uses:
        if chunk not in held:
            free_after = -1
            if len(held) == room:
                evicted = max(held, key=lambda each: (next_use[held[each]], -held[each]))
                free_after = held.pop(evicted)
                after[free_after].append(Action(Do.RELEASE, evicted))
            after[free_after].append(Action(Do.GATHER, chunk))
        held[chunk] = index
    for chunk, index in held.items():
        after[index].append(Action(Do.RELEASE, chunk))
    waiting = after[-1]
    for index, action in enumerate(actions):
        if action.computes:  # a reduction stays next to its backward pass
            yield from waiting
            waiting = []
        yield action
        waiting += after[index]
    yield from waiting


class Held(NamedTuple):
    """The most that a rank holds at once, in chunks."""

    activations: int
    weights: int  # gathered
    gradients: int  # unsharded, and waiting for their reduction


def in_order(schedule: Schedule) -> Iterator[tuple[int, Action]]:
    """Every rank's actions, each after all that it waits for. Raises ValueError at a deadlock."""
    done: set[Action] = set()
    at = [0] * schedule.ranks
    while any(index < len(actions) for index, actions in zip(at, schedule.actions, strict=True)):
        before = list(at)
        for rank, actions in enumerate(schedule.actions):
            while at[rank] < len(actions):
                action = actions[at[rank]]
                if (source := schedule.source(action)) is not None and source not in done:
                    break
                yield rank, action
                done.add(action)
                at[rank] += 1
        if at == before:
            stuck = (f"rank {r} at the {each[at[r]]}" for r, each in enumerate(schedule.actions) if at[r] < len(each))
            raise ValueError(f"Deadlock: {'; '.join(stuck)}.")


def check(schedule: Schedule) -> list[Held]:
    """Return what each rank holds at most. Raises ValueError unless the schedule is complete and can run.

    Each link carries one kind of pass one way and has no tags, so it must be read in the order in which it is written.
    """
    for _ in in_order(schedule):
        pass
    for do, step in (Do.FORWARD, 1), (Do.BACKWARD, -1):
        for rank, actions in enumerate(schedule.actions):
            written = [target for action in actions if action.do is do and (target := schedule.target(action))]
            neighbour = schedule.actions[(rank + step) % schedule.ranks]
            if written != [action for action in neighbour if action.do is do and schedule.source(action)]:
                raise ValueError(f"Rank {rank} sends its {do.value} passes in another order than they are received.")
    return [_check_rank(schedule, rank) for rank in range(schedule.ranks)]


def _check_rank(schedule: Schedule, rank: int) -> Held:
    actions, own = schedule.actions[rank], range(rank, schedule.ranks * schedule.chunks, schedule.ranks)
    kinds = [Do.FORWARD, Do.BACKWARD][: 1 + schedule.training]
    wanted = Counter(itertools.starmap(Action, itertools.product(kinds, own, range(schedule.micro_batches))))
    if Counter(action for action in actions if action.computes) != wanted:
        raise ValueError(f"Rank {rank} does not run each of its passes exactly once.")
    activations: set[tuple[int, int]] = set()
    weights: set[int] = set()
    gradients: set[int] = set()
    most = Held(0, 0, 0)
    for action in actions:
        do, chunk, micro_batch = action
        if schedule.stage == 3 and do is not Do.REDUCE and (chunk in weights) == (do is Do.GATHER):
            raise ValueError(f"At the {action}, the chunk is {'already' if chunk in weights else 'not'} gathered.")
        if do is Do.BACKWARD and (chunk, micro_batch) not in activations:
            raise ValueError(f"The {action} comes before its forward pass.")
        if do is Do.FORWARD and schedule.training:
            activations.add((chunk, micro_batch))
        elif do is Do.BACKWARD:
            activations.remove((chunk, micro_batch))
            gradients.add(chunk)
        elif do is Do.REDUCE:
            gradients.discard(chunk)
        elif do is not Do.FORWARD:
            weights ^= {chunk}
        most = Held(*map(max, most, (len(activations), len(weights), len(gradients))))
    if weights or gradients:
        raise ValueError(f"Rank {rank} ends with chunk {min(weights | gradients)} gathered or not reduced.")
    return most
