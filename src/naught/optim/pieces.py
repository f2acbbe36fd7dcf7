"""The update for elementwise optimizers: one walk over the shards, in pieces that fit the cache."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from naught import private
from naught.errors import UsageError
from naught.layout import Layout, Span
from naught.memory.arena import aligned, trim_heap, zeroed
from naught.memory.store import Access, Stored, piece, walk
from naught.optim.update import Share, StandIn, State, first_state, is_elementwise, showing
from naught.weights import made_real
from naught.zero.flat import Flat, Slot, write_from
from naught.zero.gradient import Gradient
from naught.zero.guard import tensors_in
from naught.zero.resources import Resources


@dataclass(eq=False)
class Stretch:
    """The state for this rank's part of some parameters of one flat buffer: for each key, those parts end to end."""

    flat: Flat
    places: dict[Slot, Span]
    stored: dict[str, Stored] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return max((place.stop for place in self.places.values()), default=0)

    def place(self, slot: Slot, span: Span) -> Span:
        """Where a span of the flat buffer lies in the state."""
        return span.shifted(self.places[slot].start - slot.owned.start)


@dataclass
class Record:
    """One parameter's state, on a rank that owns a part of it."""

    keys: set[str] = field(default_factory=set)  # those with a value for each element, in the stretch
    scalars: State = field(default_factory=dict)


class _Stop(NamedTuple):
    stretch: Stretch
    members: list[tuple[Slot, Span]]
    keys: list[str]
    last: bool  # of its flat buffer

    @property
    def span(self) -> Span:
        return Span(self.members[0][1].start, self.members[-1][1].stop)

    @property
    def place(self) -> Span:
        return Span(self.stretch.place(*self.members[0]).start, self.stretch.place(*self.members[-1]).stop)


def _copied(scalars: State) -> State:
    return {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in scalars.items()}


class PiecewiseUpdate:
    def __init__(
        self, optimizer: torch.optim.Optimizer, gradients: Mapping[Flat, Gradient], resources: Resources
    ) -> None:
        self._optimizer, self._gradients, self._resources = optimizer, gradients, resources
        self._device = resources.policy.update_device
        self.batches: list[list[Stretch]] = []  # one for each adoption; no flat buffer is twice in one
        self.records: dict[Slot, Record] = {}
        self._stretches: dict[Slot, Stretch] = {}
        self._scratch = zeroed(0, self._device)
        self._members: dict[Stretch, list[list[tuple[Slot, Span]]]] = {}  # of each piece

    def adopt(self, states: Mapping[Slot, State]) -> None:
        batch = []
        for flat in self._gradients:
            if any(slot in states for slot in flat.slots):
                mine = [slot for slot in flat.slots if slot in states and slot.owned.size]
                places = Layout(tuple(slot.owned.size for slot in mine), 1).spans
                batch.append(Stretch(flat, dict(zip(mine, places, strict=True))))
        self.batches.append(batch)
        for stretch in batch:
            for slot in stretch.places:
                self._stretches[slot] = stretch
                self.records[slot] = record = Record()
                for key, value in _copied(states[slot]).items():
                    if is_elementwise(key, value, slot.shape):
                        mine_ = value.reshape(-1)[slot.owned.within(slot.span)].to(self._device)
                        dtype = slot.flat.precise.dtype if value.is_floating_point() else value.dtype
                        write_from(mine_, self.stored(stretch, key, dtype), stretch.places[slot].start)
                        record.keys.add(key)
                    else:
                        record.scalars[key] = made_real(value)

    def stored(self, stretch: Stretch, key: str, dtype: torch.dtype) -> Stored:
        """The state under `key`. Its first use makes room, in one piece, for all that are likely to need it."""
        if key not in stretch.stored:
            batch = next(each for each in self.batches if stretch in each)
            needy = [each for each in batch if key not in each.stored and (each.flat.trainable or each is stretch)]
            store = self._resources.optimizer_store
            store.reserve(sum(aligned(each.size * dtype.itemsize) for each in needy))
            for each in needy:
                each.stored[key] = store.allocate(each.size, dtype)
        return stretch.stored[key]

    def step(self, groups: Mapping[Slot, int]) -> Iterator[Flat]:
        optimizer = self._optimizer
        # An optimizer may count its steps in a group or in itself. Each call must find the counts of the last step.
        counters = [optimizer.__dict__, *optimizer.param_groups]
        before, after = [dict(each) for each in counters], [dict(each) for each in counters]
        last = {stretch.flat: stretch for batch in self.batches for stretch in batch}
        for batch in self.batches:
            stops = [stop for stretch in batch for stop in self._stops(stretch, groups)]
            finished: Flat | None = None
            for tensors, stop in zip(walk(map(self._accesses, stops), self._device), stops, strict=True):
                if finished is not None:  # its windows have closed by now
                    yield finished
                finished = stop.stretch.flat if stop.last and last[stop.stretch.flat] is stop.stretch else None
                if stop.members:
                    self._update(stop, tensors, groups)
                    for index in {0, *(1 + groups[slot] for slot, _ in stop.members)}:
                        after[index] = dict(counters[index])
                    _restore(counters, before)
                if stop.last and len(stop.stretch.stored) > len(stop.keys):
                    trim_heap()  # the optimizer made its first state on the heap, and left holes that grow with depth
            if finished is not None:
                yield finished
        _restore(counters, after)

    def _stops(self, stretch: Stretch, groups: Mapping[Slot, int]) -> list[_Stop]:
        if not any(slot in groups for slot in stretch.flat.slots):
            return []
        if stretch not in self._members:
            self._members[stretch] = [
                [(slot, span) for slot in stretch.places if (span := slot.span & window).size]
                for window in stretch.flat.owned.pieces(piece(self._device))
            ]
        members = [[member for member in each if member[0] in groups] for each in self._members[stretch]]
        members = [each for each in members if each] or [[]]
        return [_Stop(stretch, each, list(stretch.stored), each is members[-1]) for each in members]

    def _accesses(self, stop: _Stop) -> list[Access]:
        if not stop.members:
            return []
        flat = stop.stretch.flat
        span = stop.span.shifted(-flat.owned.start)
        return [
            Access(self._gradients[flat].allocate(), *span),
            Access(flat.precise, *span, write=True),
            *(Access(stop.stretch.stored[key], *stop.place, write=True) for key in stop.keys),
            *([] if flat.master is None else [Access(flat.weights, *span, read=False, write=True)]),
        ]

    def _update(self, stop: _Stop, tensors: list[torch.Tensor], groups: Mapping[Slot, int]) -> None:
        stretch, span, place = stop.stretch, stop.span, stop.place
        sums, master, *rest = tensors
        windows = dict(zip(stop.keys, rest, strict=False))
        if self._scratch.numel() < master.nbytes:
            self._scratch = zeroed(master.nbytes, self._device)
        gradient = self._scratch[: master.nbytes].view(master.dtype)
        stand_ins, views = [], []
        for slot, part in stop.members:
            record, here = self.records[slot], part.within(span)
            tensor = master[here]
            tensor.grad = self._gradients[stretch.flat].tallies[slot].true(sums[here], gradient[here])
            there = stretch.place(slot, part).within(place)
            views.append({key: window[there] for key, window in windows.items()})
            scalars = record.scalars if part.stop == slot.owned.stop else _copied(record.scalars)
            stand_ins.append(StandIn(tensor, slot, groups[slot], self._first_state(tensor, record) | scalars))
            stand_ins[-1].state.update({key: views[-1][key] for key in record.keys})
        with showing(self._optimizer, stand_ins):
            private.step_without_hooks(self._optimizer)
        for (slot, part), (tensor, _, _, state), view in zip(stop.members, stand_ins, views, strict=True):
            self._keep(stretch, slot, part, state, view)
            if tensor.data_ptr() != master.data_ptr() + (part.start - span.start) * master.itemsize:
                master[part.within(span)].copy_(tensor)  # the optimizer has set `parameter.data`
        if stretch.flat.master is not None:
            rest[-1].copy_(master)

    def _first_state(self, tensor: torch.Tensor, record: Record) -> State:
        return {} if record.keys else first_state(self._optimizer, tensor)

    def _keep(self, stretch: Stretch, slot: Slot, part: Span, state: State, views: Mapping[str, torch.Tensor]) -> None:
        """Move the state that the optimizer has made anew into the store."""
        record = Record()
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == (part.size,):
                record.keys.add(key)
                if key not in views:
                    write_from(value, self.stored(stretch, key, value.dtype), stretch.place(slot, part).start)
                elif value is not views[key]:
                    views[key].copy_(value)
            elif any(tensor.numel() > 1 for tensor in tensors_in(value)):
                raise UsageError(
                    f"elementwise=True, but {type(self._optimizer).__name__} keeps the state {key!r} for {slot.name}, "
                    "which is neither a number nor one value for each element. Leave elementwise out."
                )
            else:
                record.scalars[key] = value
        if part.stop == slot.owned.stop:
            self.records[slot] = record

    def held(self, slot: Slot) -> State | None:
        if (record := self.records.get(slot)) is None:
            return None
        stretch, span = self._stretches[slot], slot.owned.shifted(-slot.span.start)
        start = stretch.places[slot].start
        return record.scalars | {key: Share(stretch.stored[key], start, span) for key in sorted(record.keys)}

    def speaks_for(self, slot: Slot) -> bool:
        return slot.first_rank == self._resources.transport.rank

    def reset(self, slot: Slot, other: State, elementwise: Mapping[str, torch.dtype]) -> State:
        for key, dtype in elementwise.items():
            self.stored(self._stretches[slot], key, dtype)
        self.records[slot] = Record(set(elementwise), dict(other))
        return self.held(slot) or {}

    @property
    def scratch(self) -> int:
        return self._scratch.numel()

    def bytes_by_tier(self) -> dict[str, int]:
        stored = [each for batch in self.batches for stretch in batch for each in stretch.stored.values()]
        return {self._resources.optimizer_store.tier: sum(each.numel * each.dtype.itemsize for each in stored)}

    def close(self) -> None:
        self.batches.clear()
        self.records.clear()
        self._stretches.clear()
        self._members.clear()
        self._scratch = zeroed(0, self._device)


def _restore(targets: list[dict[str, Any]], contents: list[dict[str, Any]]) -> None:
    for target, content in zip(targets, contents, strict=True):
        target.clear()
        target.update(content)
