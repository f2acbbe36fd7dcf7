"""Simulates a schedule's time, traffic and memory from the speeds of compute and links. Pure.

A rank computes one pass at a time. Beside that it has one queue for gathers and reductions, and one for each
direction of the pipeline. Collectives run a unit at a time, so a pass overlaps its own transfers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from naught.pipeline.schedule import Action, Do, Schedule, in_order

_NAIVE_UNITS = 2  # the one in use, and the one that is being gathered or reduced


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """What one chunk costs. Times are seconds and sizes are bytes, for one micro-batch."""

    forward: float
    backward: float
    units: int = 1
    weights: float = 0
    gradients: float = 0
    optimizer: float = 0  # with the master weights
    activations: float = 0  # kept from forward to backward
    output: float = 0  # sent to the next chunk


@dataclass(frozen=True, kw_only=True)
class Network:
    """Speeds are the bytes that one rank sends in a second."""

    data_ranks: int = 1
    data_speed: float = math.inf
    pipeline_speed: float = math.inf
    latency: float = 0  # of one transfer


class Event(NamedTuple):
    """An action with its simulated times, in seconds."""

    action: Action
    start: float
    stop: float


@dataclass
class Timeline:
    """One rank's step. `states` and `activations` are the most bytes that it holds."""

    events: list[Event] = field(default_factory=list)
    data_sent: float = 0
    pipeline_sent: float = 0
    states: float = 0
    activations: float = 0
    busy: float = 0


@dataclass(frozen=True)
class Price:
    """The result of `simulate`: a timeline for each pipeline rank."""

    schedule: Schedule
    ranks: Sequence[Timeline]

    @property
    def time(self) -> float:
        """The seconds of a step, without the optimizer's update."""
        return max(event.stop for rank in self.ranks for event in rank.events)

    @property
    def bubble(self) -> float:
        """The time that the busiest rank waits, as a fraction of the time that it computes."""
        return self.time / max(rank.busy for rank in self.ranks) - 1


class _RankSimulator:
    """The clocks and the memory of one rank, advanced action by action."""

    def __init__(self, schedule: Schedule, chunks: Sequence[Chunk], network: Network, rank: int) -> None:
        self._schedule, self._chunks, self._network = schedule, chunks, network
        self.timeline = Timeline()
        self._own = range(rank, len(chunks), schedule.ranks)
        self._clock = self._queue = 0.0  # when compute, and the gathers and reductions, are next free
        self._links = dict.fromkeys(Do, 0.0)
        self._gathers: dict[int, Event] = {}
        self._reduced = 0.0  # when the last reduction gives its buffers back
        self._weights: set[int] = set()
        self._gradients: set[int] = set()
        self._activations = 0.0

    def _collective(self, action: Action, nbytes: float, start: float, last_unit: float = 0) -> Event:
        network, units = self._network, self._chunks[action.chunk].units
        sent = nbytes * (network.data_ranks - 1) / network.data_ranks
        duration, start = sent and sent / network.data_speed + units * network.latency, max(start, self._queue)
        event = Event(action, start, max(start + duration, last_unit + duration / units))
        self._queue = event.stop
        self.timeline.data_sent += sent
        self.timeline.events += [event] * (duration > 0)
        return event

    def act(self, action: Action, arrivals: dict[Action, float]) -> None:
        chunk = self._chunks[action.chunk]
        if action.do is Do.GATHER:
            self._weights.add(action.chunk)
            if not self._schedule.naive:
                self._gathers[action.chunk] = self._collective(action, chunk.weights, self._clock)
        elif action.do is Do.RELEASE:
            self._weights.remove(action.chunk)
        elif action.do is Do.REDUCE:
            # Gradients are sent in the dtype of the weights, unless they were accumulated.
            nbytes = min(chunk.weights, chunk.gradients) if self._schedule.naive else chunk.gradients
            first_unit = self._last_pass.start + chunk.backward / chunk.units
            self._reduced = self._collective(action, nbytes, first_unit, self._clock).stop
            self._gradients.remove(action.chunk)
        else:
            self._compute(action, chunk, arrivals)
        self.timeline.states = max(self.timeline.states, self._states())

    def _compute(self, action: Action, chunk: Chunk, arrivals: dict[Action, float]) -> None:
        schedule, timeline, forward = self._schedule, self.timeline, action.do is Do.FORWARD
        duration = chunk.forward if forward else chunk.backward
        start, stop = max(self._clock, arrivals.pop(action, 0.0)), 0.0
        if schedule.naive and schedule.stage == 3:
            self._gathers[action.chunk] = self._collective(Action(Do.GATHER, action.chunk), chunk.weights, start)
        if gather := self._gathers.pop(action.chunk, None):
            start = max(start, gather.start + (gather.stop - gather.start) / chunk.units)
            stop = gather.stop + duration / chunk.units
        if not forward and action.chunk not in self._gradients:
            self._gradients.add(action.chunk)
            stop = max(stop, self._reduced * (schedule.stage >= 2))
        self._clock = max(start + duration, stop)
        self._last_pass = Event(action, self._clock - duration, self._clock)
        timeline.events.append(self._last_pass)
        timeline.busy += duration
        self._activations += chunk.activations if forward else -chunk.activations
        timeline.activations = max(timeline.activations, self._activations)
        self._activations *= schedule.training
        if target := schedule.target(action):
            nbytes = self._chunks[min(action.chunk, target.chunk)].output
            self._links[action.do] = max(self._links[action.do], self._clock) + nbytes / self._network.pipeline_speed
            arrivals[target] = self._links[action.do] + self._network.latency
            timeline.pipeline_sent += nbytes

    def _states(self) -> float:
        stage, ranks, total = self._schedule.stage, self._network.data_ranks, 0.0
        for index in self._own:
            chunk = self._chunks[index]
            share = min(1, _NAIVE_UNITS / chunk.units) if self._schedule.naive else 1
            total += chunk.optimizer / (ranks if stage >= 1 else 1)
            for nbytes, from_stage, whole in (chunk.gradients, 2, self._gradients), (chunk.weights, 3, self._weights):
                total += (
                    nbytes / ranks + nbytes * share * (index in whole) if stage >= from_stage and ranks > 1 else nbytes
                )
        return total

    def finish(self) -> Timeline:
        """Below stage 3, a step ends with an all-gather of the updated weights, or at stage 0 of the gradients."""
        if self._schedule.training and self._schedule.stage < 3:
            for index in self._own:
                chunk = self._chunks[index]
                nbytes = chunk.weights if self._schedule.stage else chunk.gradients
                self._collective(Action(Do.GATHER, index), nbytes, self._clock)
        return self.timeline


def simulate(schedule: Schedule, chunks: Sequence[Chunk] | Chunk, network: Network | None = None) -> Price:
    """`chunks` has the costs of each chunk in order, or those of all."""
    count = schedule.ranks * schedule.chunks
    chunks = [chunks] * count if isinstance(chunks, Chunk) else chunks
    if len(chunks) != count:
        raise ValueError(f"The schedule has {count} chunks, but the costs of {len(chunks)} were given.")
    ranks = [_RankSimulator(schedule, chunks, network or Network(), rank) for rank in range(schedule.ranks)]
    arrivals: dict[Action, float] = {}
    for rank, action in in_order(schedule):
        ranks[rank].act(action, arrivals)
    return Price(schedule, [rank.finish() for rank in ranks])
