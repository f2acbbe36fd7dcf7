"""The update for elementwise optimizers: one walk over the shards, which shows the user's optimizer views of them.

On a CPU each call of the optimizer gets a tile that fits the cache. On a GPU it gets many flat buffers at once.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from naught import foreach, private
from naught.errors import UsageError
from naught.layout import Layout, Span
from naught.memory.arena import aligned, trim_heap, zeroed
from naught.memory.precision import Encoded, state_bytes, state_format
from naught.memory.store import Access, Stored, walk, write_from
from naught.optim.kinds import state_precision_of
from naught.optim.update import (
    ShardParam,
    Share,
    State,
    first_state,
    is_elementwise,
    placed_scalar,
    restore,
    swap_params,
)
from naught.weights import made_real
from naught.zero.flat import FlatBuffer, ParamInfo
from naught.zero.guard import tensors_in
from naught.zero.states import ModelStates

# The optimizer's attribute that counts its updates, for Note [State precision]. A checkpoint keeps such numbers.
_UPDATES = "naught_updates"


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

    keys: set[str] = field(default_factory=set)  # those with a value for each element, in the state buffer
    scalars: State = field(default_factory=dict)


class _UpdateTile(NamedTuple):
    """A span of a shard, and the parameters in it that are to be updated. It may have none."""

    buffer: StateBuffer
    size: int
    members: list[tuple[ParamInfo, Span]]
    keys: list[str]  # of the state that is stored already
    last: bool  # of its state buffer

    @property
    def span(self) -> Span:
        return Span(self.members[0][1].start, self.members[-1][1].stop)

    @property
    def place(self) -> Span:
        return Span(self.buffer.place(*self.members[0]).start, self.buffer.place(*self.members[-1]).stop)


class _Opened(NamedTuple):
    """A tile in the memory of the device that updates it."""

    tile: _UpdateTile
    gradient: torch.Tensor
    master: torch.Tensor
    state: dict[str, torch.Tensor]  # packed, where it is stored so, until `_decoded`
    weights: torch.Tensor | None  # where they are kept beside the master


def _copied(scalars: State) -> State:
    return {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in scalars.items()}


class ElementwiseUpdate:
    def __init__(self, optimizer: torch.optim.Optimizer, states: ModelStates) -> None:
        self._optimizer, self._gradients = optimizer, states.grad_sync.buffers
        self._policy, self._store = states.policy, states.stores.optimizer
        self._device = states.policy.update_device
        self._adoptions: list[list[StateBuffer]] = []  # no flat buffer is twice in one
        self._params: dict[ParamInfo, ParamState] = {}
        self._buffers: dict[ParamInfo, StateBuffer] = {}
        self._members: dict[StateBuffer, list[tuple[int, list[tuple[ParamInfo, Span]]]]] = {}  # of each tile
        self._scratch = zeroed(0, self._device)
        self.scratch = 0

    def adopt(self, states: Mapping[ParamInfo, State]) -> None:
        buffers = []
        for flat in self._gradients:
            if any(info in states for info in flat.infos):
                mine = [info for info in flat.infos if info in states and info.owned.size]
                places = Layout(tuple(info.owned.size for info in mine), 1).spans
                buffers.append(StateBuffer(flat, dict(zip(mine, places, strict=True))))
        self._adoptions.append(buffers)
        for buffer in buffers:
            for info in buffer.places:
                self._buffers[info] = buffer
                self._params[info] = param = ParamState()
                for key, value in _copied(states[info]).items():
                    if is_elementwise(key, value, info.shape):
                        owned = value.reshape(-1)[info.owned.within(info.span)].to(self._device)
                        dtype = info.flat.precise.dtype if value.is_floating_point() else value.dtype
                        write_from(owned, self._stored(buffer, key, dtype), buffer.places[info].start)
                        param.keys.add(key)
                    else:
                        param.scalars[key] = placed_scalar(key, made_real(value), self._device)

    def _stored(self, buffer: StateBuffer, key: str, dtype: torch.dtype) -> Stored:
        """The state under `key`. Its first use makes room, in one block, for all that are likely to need it."""
        if key not in buffer.stored:
            buffers = next(each for each in self._adoptions if buffer in each)
            needy = [each for each in buffers if key not in each.stored and (each.flat.trainable or each is buffer)]
            kept = state_format(state_precision_of(key, self._policy.config.state_precision), dtype)
            sizes = [state_bytes(kept, each.size, dtype) for each in needy]
            self._store.reserve(sum(map(aligned, sizes)))
            for each, nbytes in zip(needy, sizes, strict=True):
                if kept is None:
                    each.stored[key] = self._store.allocate(each.size, dtype)
                else:
                    each.stored[key] = Encoded(self._store.allocate(nbytes, torch.uint8), kept, each.size, dtype)
        return buffer.stored[key]

    def detached(self, optimizer: torch.optim.Optimizer) -> ElementwiseUpdate:
        other = copy.copy(self)
        other._optimizer = optimizer
        other._gradients = {flat: each.snapshot() for flat, each in self._gradients.items()}
        return other

    def step(self, group_of: Mapping[ParamInfo, int]) -> Iterator[FlatBuffer]:
        optimizer = self._optimizer
        if self._policy.config.state_precision != "fp32":
            vars(optimizer)[_UPDATES] = vars(optimizer).get(_UPDATES, 0) + 1
        # An optimizer may count its steps in a group or in itself. Each call must find the counts of the last step.
        counters = [optimizer.__dict__, *optimizer.param_groups]
        before, after = [dict(each) for each in counters], [dict(each) for each in counters]
        last = {buffer.flat: buffer for buffers in self._adoptions for buffer in buffers}
        for buffers in self._adoptions:
            calls = list(self._calls([tile for buffer in buffers for tile in self._tiles(buffer, group_of)]))
            accesses = ([access for tile in tiles for access in self._accesses(tile)] for tiles in calls)
            finished: list[FlatBuffer] = []
            for tensors, tiles in zip(walk(accesses, self._device), calls, strict=True):
                yield from finished  # their windows have closed by now
                finished = [each.buffer.flat for each in tiles if each.last and last[each.buffer.flat] is each.buffer]
                if tensors:
                    with _decoded(opened := list(_opened(tiles, tensors)), vars(optimizer).get(_UPDATES, 0)):
                        self._update(opened, group_of)
                    for index in {0, *(1 + group_of[info] for tile in tiles for info, _ in tile.members)}:
                        after[index] = dict(counters[index])
                    restore(counters, before)
                if any(tile.last and len(tile.buffer.stored) > len(tile.keys) for tile in tiles):
                    trim_heap()  # the optimizer made its first state on the heap, and left holes that grow with depth
            yield from finished
        restore(counters, after)

    def _tiles(self, buffer: StateBuffer, group_of: Mapping[ParamInfo, int]) -> list[_UpdateTile]:
        if not any(info in group_of for info in buffer.flat.infos):
            return []
        if buffer not in self._members:
            self._members[buffer] = [
                (tile.size, [(info, span) for info in buffer.places if (span := info.span & tile).size])
                for tile in buffer.flat.owned.tiles(self._policy.update_size)
            ]
        tiles = [(size, [each for each in members if each[0] in group_of]) for size, members in self._members[buffer]]
        tiles = [tile for tile in tiles if tile[1]] or [(0, [])]
        return [_UpdateTile(buffer, *tile, list(buffer.stored), tile is tiles[-1]) for tile in tiles]

    def _calls(self, tiles: Sequence[_UpdateTile]) -> Iterator[list[_UpdateTile]]:
        """Put small tiles together. Offloaded ones go one by one, since each takes staging buffers of a fixed size."""
        policy = self._policy
        most = 0 if policy.offloads else policy.update_size
        call: list[_UpdateTile] = []
        size = 0
        for tile in tiles:
            if call and size + tile.size > most:
                yield call
                call, size = [], 0
            call.append(tile)
            size += tile.size
        if call:
            yield call

    def _accesses(self, tile: _UpdateTile) -> list[Access]:
        if not tile.members:
            return []
        flat = tile.buffer.flat
        span = tile.span.shifted(-flat.owned.start)
        return [
            Access(self._gradients[flat].allocate(), *span),
            Access(flat.precise, *span, write=True),
            *(_state_access(tile.buffer.stored[key], tile.place) for key in tile.keys),
            *([] if flat.master is None else [Access(flat.weights, *span, read=False, write=True)]),
        ]

    def _update(self, tiles: Sequence[_Opened], group_of: Mapping[ParamInfo, int]) -> None:
        """Call the user's optimizer once, on views of the masters and of its state."""
        shard_params, places = [], []
        for (tile, _, master, state, _), gradients in zip(tiles, self._unscaled(tiles), strict=True):
            span, place = tile.span, tile.place
            for (info, part), gradient in zip(tile.members, gradients, strict=True):
                param, tensor = self._params[info], master[part.within(span)]
                tensor.grad = gradient
                views = {key: values[tile.buffer.place(info, part).within(place)] for key, values in state.items()}
                scalars = param.scalars if part.stop == info.owned.stop else _copied(param.scalars)
                first = {} if param.keys else first_state(self._optimizer, tensor)
                shown = first | scalars | {key: views[key] for key in param.keys}
                shard_params.append(ShardParam(tensor, info, group_of[info], shown))
                places.append((tile.buffer, part, views, tensor.detach()))
        with swap_params(self._optimizer, shard_params):
            private.step_without_hooks(self._optimizer)
        for (tensor, info, _, shown), (buffer, part, views, home) in zip(shard_params, places, strict=True):
            self._keep(buffer, info, part, shown, views)
            if tensor.data_ptr() != home.data_ptr():  # the optimizer has set `parameter.data`
                home.copy_(tensor)
        foreach.copy([(each.weights, each.master) for each in tiles if each.weights is not None])

    def _unscaled(self, tiles: Sequence[_Opened]) -> Iterator[list[torch.Tensor]]:
        """Yield the gradient of each tile's members, in new memory: the optimizer may write to it."""
        sizes = [aligned(each.master.nbytes) for each in tiles]
        self.scratch = max(self.scratch, sum(sizes))
        if self._device.type == "cpu" and self._scratch.numel() < self.scratch:
            self._scratch = zeroed(self.scratch, self._device)
        for (tile, stored, master, _, _), start in zip(tiles, itertools.accumulate(sizes, initial=0), strict=False):
            states, span = self._gradients[tile.buffer.flat].states, tile.span
            members = [(states[info], part.within(span)) for info, part in tile.members]
            if self._device.type == "cpu":
                out = self._scratch[start : start + master.nbytes].view(master.dtype)
                yield [state.unscale(stored[place], out[place]) for state, place in members]
            else:
                factors = [state.factor or 0.0 for state, _ in members]
                gradients = foreach.scaled([stored[place] for _, place in members], factors, master.dtype)
                foreach.zero([each for each, (state, _) in zip(gradients, members, strict=True) if not state.factor])
                yield gradients

    def _keep(
        self, buffer: StateBuffer, info: ParamInfo, part: Span, state: State, views: Mapping[str, torch.Tensor]
    ) -> None:
        """Move the state that the optimizer has made anew into the store."""
        param = ParamState()
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == (part.size,):
                param.keys.add(key)
                if key not in views:
                    write_from(value, self._stored(buffer, key, value.dtype), buffer.place(info, part).start)
                elif value is not views[key]:
                    views[key].copy_(value)
            elif any(tensor.numel() > 1 for tensor in tensors_in(value)):
                raise UsageError(
                    f"elementwise=True, but {type(self._optimizer).__name__} keeps the state {key!r} for {info.name}, "
                    "which is neither a number nor one value for each element. Leave elementwise out."
                )
            else:
                param.scalars[key] = value
        if part.stop == info.owned.stop:
            self._params[info] = param

    def held(self, info: ParamInfo) -> State | None:
        info.flat.wait_update()
        if (param := self._params.get(info)) is None:
            return None
        buffer, span = self._buffers[info], info.owned.shifted(-info.span.start)
        start = buffer.places[info].start
        return param.scalars | {key: Share(buffer.stored[key], start, span) for key in sorted(param.keys)}

    def speaks_for(self, info: ParamInfo) -> bool:
        return info.first_rank == info.flat.group.rank

    def owner(self, info: ParamInfo) -> None:
        return None

    def reset(self, info: ParamInfo, other: State, elementwise: Mapping[str, torch.dtype]) -> State:
        for key, dtype in elementwise.items():
            self._stored(self._buffers[info], key, dtype)
        self._params[info] = ParamState(set(elementwise), dict(other))
        return self.held(info) or {}

    def bytes_by_tier(self) -> dict[str, int]:
        stored = [each for buffers in self._adoptions for buffer in buffers for each in buffer.stored.values()]
        stored = [each.packed if isinstance(each, Encoded) else each for each in stored]
        return {self._store.tier: sum(each.numel * each.dtype.itemsize for each in stored)}

    def close(self) -> None:
        self._adoptions.clear()
        self._params.clear()
        self._buffers.clear()
        self._members.clear()
        self._scratch, self.scratch = zeroed(0, self._device), 0


def _state_access(stored: Stored, place: Span) -> Access:
    if isinstance(stored, Encoded):
        return Access(stored.packed, *stored.format.bytes_of(place), write=True)
    return Access(stored, *place, write=True)


@contextlib.contextmanager
def _decoded(tiles: Sequence[_Opened], step: int) -> Iterator[None]:
    """Replace the tiles' packed state by its values, and pack those again. All tiles share the launches."""
    alike: dict[tuple[str, Any, torch.dtype], list[_Opened]] = {}
    for each in tiles:
        for key in each.state:
            if isinstance(stored := each.tile.buffer.stored[key], Encoded):
                alike.setdefault((key, stored.format, stored.dtype), []).append(each)
    decoded = []
    for (key, kept, dtype), holders in alike.items():
        packed = [each.state[key] for each in holders]
        values, views = kept.decode_together(packed, dtype)
        decoded.append((kept, values, packed))
        for each, view in zip(holders, views, strict=True):
            each.state[key] = view
    yield
    for kept, values, packed in decoded:
        kept.encode_together(values, packed, step)
    for each in tiles:
        each.state.clear()  # or the values would live on beside those of the next call


def _opened(tiles: Sequence[_UpdateTile], tensors: Sequence[torch.Tensor]) -> Iterator[_Opened]:
    """Name the tensors that `_accesses` asked for."""
    rest = iter(tensors)
    for tile in (tile for tile in tiles if tile.members):
        gradient, master, state = next(rest), next(rest), {key: next(rest) for key in tile.keys}
        yield _Opened(tile, gradient, master, state, None if tile.buffer.flat.master is None else next(rest))
