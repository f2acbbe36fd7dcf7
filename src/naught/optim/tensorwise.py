"""The update for optimizers that need full tensors: each one goes to an owner rank, and comes back updated.

The master weights stay in their even shards. Only the optimizer's state lies with the owner.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from naught import private
from naught.layout import Span, balance
from naught.memory.arena import Resident
from naught.memory.store import Stored, read_into, tile_size, write_from
from naught.optim.update import ShardParam, Share, State, first_state, is_elementwise, placed_scalar, swap_params
from naught.weights import made_real
from naught.zero.flat import FlatBuffer, ParamInfo
from naught.zero.states import ModelStates

_WAVE = 4  # tiles that an owner receives in one exchange, unless one tensor is larger


class Parked(NamedTuple):
    """A tensor of the state that lies on the disk between steps."""

    stored: Stored
    shape: torch.Size


class TensorwiseUpdate:
    def __init__(self, optimizer: torch.optim.Optimizer, states: ModelStates, once: bool) -> None:
        """With `once`, the optimizer's `step` is called once, with all of this rank's tensors."""
        self._optimizer, self._gradients, self._once = optimizer, states.grad_sync.buffers, once
        self._policy, self._store = states.policy, states.stores.optimizer
        self._device, self._transport = states.policy.update_device, states.comms.shard.transport
        self._alone = states.policy.config.stage == 0 or states.policy.ranks == 1
        self._loads = [0] * states.policy.ranks
        self.owners: dict[ParamInfo, int] = {}
        self.states: dict[ParamInfo, State] = {}
        self._tensors: dict[
            ParamInfo, nn.Parameter
        ] = {}  # the same objects in every step, for optimizers that key by them

    def adopt(self, states: Mapping[ParamInfo, State]) -> None:
        sizes = [info.span.size * info.flat.trainable for info in states]
        for (info, state), size, owner in zip(states.items(), sizes, balance(sizes, self._loads), strict=True):
            self._loads[owner] += size
            self.owners[info] = self._transport.rank if self._alone else owner
            if self.owners[info] == self._transport.rank:
                self._tensors[info] = nn.Parameter(torch.empty(0, device=self._device))
                self._tensors[info].__dict__.update(info.parameter.__dict__)
                state = {key: placed_scalar(key, value, self._device) for key, value in made_real(state).items()}
                self.keep(info, private.tree_map(partial(self._placed, info), state))

    def _placed(self, info: ParamInfo, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.dim() == 0:
            return value
        return value.to(self._device, info.flat.precise.dtype if value.is_floating_point() else value.dtype)

    def step(self, group_of: Mapping[ParamInfo, int]) -> Iterator[FlatBuffer]:
        for info in group_of:
            self._gradients[info.flat].allocate()
        waves = list(self._waves(list(group_of)))
        for together in [waves] if self._once else [[wave] for wave in waves]:
            for wave in together:
                self._collect(wave)
            mine = [info for wave in together for info in wave if info in self._tensors]
            shard_params = [ShardParam(self._tensors[info], info, group_of[info], self.state(info)) for info in mine]
            if shard_params or self._once:  # an unknown optimizer may count its calls
                with swap_params(self._optimizer, shard_params):
                    private.step_without_hooks(self._optimizer)
            for info, shard_param in zip(mine, shard_params, strict=True):
                self.keep(info, shard_param.state)
            for wave in together:
                self._return(wave)
        yield from dict.fromkeys(info.flat for info in group_of)

    def _waves(self, infos: Sequence[ParamInfo]) -> Iterator[list[ParamInfo]]:
        wave: list[ParamInfo] = []
        loads: Counter[int] = Counter()
        for info in infos:
            if (load := loads[self.owners[info]]) and load + info.span.size > _WAVE * tile_size(self._device):
                yield wave
                wave, loads = [], Counter()
            wave.append(info)
            loads[self.owners[info]] += info.span.size
        if wave:
            yield wave

    def _holders(self, info: ParamInfo) -> list[tuple[int, Span]]:
        if self._alone and info.span.size:
            return [(self._transport.rank, info.span)]
        return list(info.flat.layout.holders(info.span))

    def _exchange(self, sends: list[list[torch.Tensor]], receives: list[list[torch.Tensor]]) -> None:
        if self._alone:
            for source, target in zip(sends[self._transport.rank], receives[self._transport.rank], strict=True):
                target.copy_(source)
        else:
            arriving = [tensor for each in receives for tensor in each]
            self._transport.run(partial(self._transport.all_to_all, sends, receives), arriving)

    def _lists(self) -> list[list[torch.Tensor]]:
        return [[] for _ in range(self._transport.size)]

    def _new(self, info: ParamInfo, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=info.flat.precise.dtype, device=self._device)

    def _collect(self, wave: Sequence[ParamInfo]) -> None:
        sends, receives = self._lists(), self._lists()
        for info in wave:
            if info.owned.size:
                master, gradient = self._new(info, 2, info.owned.size)
                info.flat.read_precise(info.owned, master)
                self._gradients[info.flat].read(info, info.owned, gradient)
                sends[self.owners[info]] += [master, gradient]
            if (tensor := self._tensors.get(info)) is not None:
                tensor.data = self._new(info, *info.shape)
                tensor.grad = self._new(info, *info.shape)
                for rank, span in self._holders(info):
                    receives[rank] += [each.view(-1)[span.within(info.span)] for each in (tensor.data, tensor.grad)]
        self._exchange(sends, receives)

    def _return(self, wave: Sequence[ParamInfo]) -> None:
        sends, receives = self._lists(), self._lists()
        arriving = {info: self._new(info, info.owned.size) for info in wave if info.owned.size}
        for info in wave:
            if info in arriving:
                receives[self.owners[info]].append(arriving[info])
            if (tensor := self._tensors.get(info)) is not None:
                for rank, span in self._holders(info):
                    sends[rank].append(tensor.data.contiguous().view(-1)[span.within(info.span)])
                tensor.grad = None
                tensor.data = self._new(info, 0)
        self._exchange(sends, receives)
        for info, values in arriving.items():
            info.flat.write(info.owned, values)

    def state(self, info: ParamInfo) -> State:
        """The state of a parameter that this rank owns, in memory."""
        state = {key: self._in_memory(value) for key, value in self.states[info].items()}
        return state or first_state(self._optimizer, self._tensors[info].data)

    def _in_memory(self, value: Any) -> Any:
        if not isinstance(value, Parked):
            return value
        tensor = torch.empty(value.shape, dtype=value.stored.dtype, device=self._device)
        read_into(tensor.view(-1), value.stored)
        return tensor

    def held(self, info: ParamInfo) -> State | None:
        if info not in self.states:
            return None
        state, span = {}, Span(0, info.span.size)
        for key, value in self.states[info].items():
            if isinstance(value, Parked) and isinstance(key, str) and value.shape == info.shape:
                state[key] = Share(value.stored, 0, span)
            elif is_elementwise(key, value, info.shape):
                state[key] = Share(Resident(value.detach().contiguous().view(-1)), 0, span)
            else:
                state[key] = self._in_memory(value)
        return state

    def speaks_for(self, info: ParamInfo) -> bool:
        return self._transport.rank == (info.first_rank if self._alone else self.owners[info])

    def owner(self, info: ParamInfo) -> int | None:
        return None if self._alone else self.owners.get(info, 0)

    def reset(self, info: ParamInfo, other: State, elementwise: Mapping[str, torch.dtype]) -> State:
        # The tensors in memory go before new ones come; those on the disk keep their places.
        self.states[info] = {key: value for key, value in self.states[info].items() if isinstance(value, Parked)}
        fresh = {key: torch.empty(info.shape, dtype=dtype, device=self._device) for key, dtype in elementwise.items()}
        self.keep(info, other | fresh)
        return self.held(info) or {}

    def keep(self, info: ParamInfo, state: State) -> None:
        store, before = self._store, self.states.get(info, {})
        self.states[info] = kept = dict(state)
        for key, value in state.items():
            if store.tier == "disk" and isinstance(value, torch.Tensor) and value.numel() > 1:
                parked = before.get(key)
                if not isinstance(parked, Parked) or (parked.shape, parked.stored.dtype) != (value.shape, value.dtype):
                    parked = Parked(store.allocate(value.numel(), value.dtype), value.shape)
                write_from(value.detach().contiguous().view(-1), parked.stored)
                kept[key] = parked

    scratch = 0

    def bytes_by_tier(self) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        in_memory = "device" if self._device == self._policy.device else "cpu"
        for value in (value for state in self.states.values() for value in state.values()):
            if isinstance(value, Parked):
                sizes["disk"] += value.stored.numel * value.stored.dtype.itemsize
            else:
                sizes[in_memory] += sum(t.nbytes for t in private.tree_leaves(value) if isinstance(t, torch.Tensor))
        return dict(sizes)

    def close(self) -> None:
        self.states.clear()
        self._tensors.clear()
