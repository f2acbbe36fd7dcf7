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
from naught.memory.store import Access, Stored, tile_size, walk, write_from
from naught.optim.update import ShardParam, Share, State, first_state, is_elementwise, swap_params
from naught.weights import made_real
from naught.zero.flat import FlatBuffer, ParamInfo
from naught.zero.gradient import Gradient
from naught.zero.guard import tensors_in
from naught.zero.resources import Resources


@dataclass(eq=False)
class StateBuffer:
    """The state for this rank's part of some parameters of one flat buffer: for each key, those parts end to end."""

    flat: FlatBuffer
    places: dict[ParamInfo, Span]
    stored: dict[str, Stored] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return max((place.stop for place in self.places.values()), default=0)

    def place(self, info: ParamInfo, span: Span) -> Span:
        """Where a span of the flat buffer lies in the state."""
        return span.shifted(self.places[info].start - info.owned.start)


@dataclass
class ParamState:
    """One parameter's state, on a rank that owns a part of it."""

    keys: set[str] = field(default_factory=set)  # those with a value for each element, in the stretch
    scalars: State = field(default_factory=dict)


class _Stop(NamedTuple):
    buffer: StateBuffer
    members: list[tuple[ParamInfo, Span]]
    keys: list[str]
    last: bool  # of its flat buffer

    @property
    def span(self) -> Span:
        return Span(self.members[0][1].start, self.members[-1][1].stop)

    @property
    def place(self) -> Span:
        return Span(self.buffer.place(*self.members[0]).start, self.buffer.place(*self.members[-1]).stop)


def _copied(scalars: State) -> State:
    return {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in scalars.items()}


class ElementwiseUpdate:
    def __init__(
        self, optimizer: torch.optim.Optimizer, gradients: Mapping[FlatBuffer, Gradient], resources: Resources
    ) -> None:
        self._optimizer, self._gradients, self._resources = optimizer, gradients, resources
        self._device = resources.policy.update_device
        self.batches: list[list[StateBuffer]] = []  # one for each adoption; no flat buffer is twice in one
        self.records: dict[ParamInfo, ParamState] = {}
        self._buffers: dict[ParamInfo, StateBuffer] = {}
        self._scratch = zeroed(0, self._device)
        self._members: dict[StateBuffer, list[list[tuple[ParamInfo, Span]]]] = {}  # of each piece

    def adopt(self, states: Mapping[ParamInfo, State]) -> None:
        batch = []
        for flat in self._gradients:
            if any(info in states for info in flat.infos):
                mine = [info for info in flat.infos if info in states and info.owned.size]
                places = Layout(tuple(info.owned.size for info in mine), 1).spans
                batch.append(StateBuffer(flat, dict(zip(mine, places, strict=True))))
        self.batches.append(batch)
        for buffer in batch:
            for info in buffer.places:
                self._buffers[info] = buffer
                self.records[info] = record = ParamState()
                for key, value in _copied(states[info]).items():
                    if is_elementwise(key, value, info.shape):
                        mine_ = value.reshape(-1)[info.owned.within(info.span)].to(self._device)
                        dtype = info.flat.precise.dtype if value.is_floating_point() else value.dtype
                        write_from(mine_, self.stored(buffer, key, dtype), buffer.places[info].start)
                        record.keys.add(key)
                    else:
                        record.scalars[key] = made_real(value)

    def stored(self, buffer: StateBuffer, key: str, dtype: torch.dtype) -> Stored:
        """The state under `key`. Its first use makes room, in one piece, for all that are likely to need it."""
        if key not in buffer.stored:
            batch = next(each for each in self.batches if buffer in each)
            needy = [each for each in batch if key not in each.stored and (each.flat.trainable or each is buffer)]
            store = self._resources.optimizer_store
            store.reserve(sum(aligned(each.size * dtype.itemsize) for each in needy))
            for each in needy:
                each.stored[key] = store.allocate(each.size, dtype)
        return buffer.stored[key]

    def step(self, group_of: Mapping[ParamInfo, int]) -> Iterator[FlatBuffer]:
        optimizer = self._optimizer
        # An optimizer may count its steps in a group or in itself. Each call must find the counts of the last step.
        counters = [optimizer.__dict__, *optimizer.param_groups]
        before, after = [dict(each) for each in counters], [dict(each) for each in counters]
        last = {buffer.flat: buffer for batch in self.batches for buffer in batch}
        for batch in self.batches:
            stops = [stop for buffer in batch for stop in self._stops(buffer, group_of)]
            finished: FlatBuffer | None = None
            for tensors, stop in zip(walk(map(self._accesses, stops), self._device), stops, strict=True):
                if finished is not None:  # its windows have closed by now
                    yield finished
                finished = stop.buffer.flat if stop.last and last[stop.buffer.flat] is stop.buffer else None
                if stop.members:
                    self._update(stop, tensors, group_of)
                    for index in {0, *(1 + group_of[info] for info, _ in stop.members)}:
                        after[index] = dict(counters[index])
                    _restore(counters, before)
                if stop.last and len(stop.buffer.stored) > len(stop.keys):
                    trim_heap()  # the optimizer made its first state on the heap, and left holes that grow with depth
            if finished is not None:
                yield finished
        _restore(counters, after)

    def _stops(self, buffer: StateBuffer, group_of: Mapping[ParamInfo, int]) -> list[_Stop]:
        if not any(info in group_of for info in buffer.flat.infos):
            return []
        if buffer not in self._members:
            self._members[buffer] = [
                [(info, span) for info in buffer.places if (span := info.span & window).size]
                for window in buffer.flat.owned.tiles(tile_size(self._device))
            ]
        members = [[member for member in each if member[0] in group_of] for each in self._members[buffer]]
        members = [each for each in members if each] or [[]]
        return [_Stop(buffer, each, list(buffer.stored), each is members[-1]) for each in members]

    def _accesses(self, stop: _Stop) -> list[Access]:
        if not stop.members:
            return []
        flat = stop.buffer.flat
        span = stop.span.shifted(-flat.owned.start)
        return [
            Access(self._gradients[flat].allocate(), *span),
            Access(flat.precise, *span, write=True),
            *(Access(stop.buffer.stored[key], *stop.place, write=True) for key in stop.keys),
            *([] if flat.master is None else [Access(flat.weights, *span, read=False, write=True)]),
        ]

    def _update(self, stop: _Stop, tensors: list[torch.Tensor], group_of: Mapping[ParamInfo, int]) -> None:
        buffer, span, place = stop.buffer, stop.span, stop.place
        sums, master, *rest = tensors
        windows = dict(zip(stop.keys, rest, strict=False))
        if self._scratch.numel() < master.nbytes:
            self._scratch = zeroed(master.nbytes, self._device)
        gradient = self._scratch[: master.nbytes].view(master.dtype)
        shard_params, views = [], []
        for info, part in stop.members:
            record, here = self.records[info], part.within(span)
            tensor = master[here]
            tensor.grad = self._gradients[buffer.flat].tallies[info].true(sums[here], gradient[here])
            there = buffer.place(info, part).within(place)
            views.append({key: window[there] for key, window in windows.items()})
            scalars = record.scalars if part.stop == info.owned.stop else _copied(record.scalars)
            shard_params.append(ShardParam(tensor, info, group_of[info], self._first_state(tensor, record) | scalars))
            shard_params[-1].state.update({key: views[-1][key] for key in record.keys})
        with swap_params(self._optimizer, shard_params):
            private.step_without_hooks(self._optimizer)
        for (info, part), (tensor, _, _, state), view in zip(stop.members, shard_params, views, strict=True):
            self._keep(buffer, info, part, state, view)
            if tensor.data_ptr() != master.data_ptr() + (part.start - span.start) * master.itemsize:
                master[part.within(span)].copy_(tensor)  # the optimizer has set `parameter.data`
        if buffer.flat.master is not None:
            rest[-1].copy_(master)

    def _first_state(self, tensor: torch.Tensor, record: ParamState) -> State:
        return {} if record.keys else first_state(self._optimizer, tensor)

    def _keep(
        self, buffer: StateBuffer, info: ParamInfo, part: Span, state: State, views: Mapping[str, torch.Tensor]
    ) -> None:
        """Move the state that the optimizer has made anew into the store."""
        record = ParamState()
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == (part.size,):
                record.keys.add(key)
                if key not in views:
                    write_from(value, self.stored(buffer, key, value.dtype), buffer.place(info, part).start)
                elif value is not views[key]:
                    views[key].copy_(value)
            elif any(tensor.numel() > 1 for tensor in tensors_in(value)):
                raise UsageError(
                    f"elementwise=True, but {type(self._optimizer).__name__} keeps the state {key!r} for {info.name}, "
                    "which is neither a number nor one value for each element. Leave elementwise out."
                )
            else:
                record.scalars[key] = value
        if part.stop == info.owned.stop:
            self.records[info] = record

    def held(self, info: ParamInfo) -> State | None:
        if (record := self.records.get(info)) is None:
            return None
        buffer, span = self._buffers[info], info.owned.shifted(-info.span.start)
        start = buffer.places[info].start
        return record.scalars | {key: Share(buffer.stored[key], start, span) for key in sorted(record.keys)}

    def speaks_for(self, info: ParamInfo) -> bool:
        return info.first_rank == self._resources.transport.rank

    def reset(self, info: ParamInfo, other: State, elementwise: Mapping[str, torch.dtype]) -> State:
        for key, dtype in elementwise.items():
            self.stored(self._buffers[info], key, dtype)
        self.records[info] = ParamState(set(elementwise), dict(other))
        return self.held(info) or {}

    @property
    def scratch(self) -> int:
        return self._scratch.numel()

    def bytes_by_tier(self) -> dict[str, int]:
        stored = [each for batch in self.batches for buffer in batch for each in buffer.stored.values()]
        return {self._resources.optimizer_store.tier: sum(each.numel * each.dtype.itemsize for each in stored)}

    def close(self) -> None:
        self.batches.clear()
        self.records.clear()
        self._buffers.clear()
        self._members.clear()
        self._scratch = zeroed(0, self._device)


def _restore(targets: list[dict[str, Any]], contents: list[dict[str, Any]]) -> None:
    for target, content in zip(targets, contents, strict=True):
        target.clear()
        target.update(content)
