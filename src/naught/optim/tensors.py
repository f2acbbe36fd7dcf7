"""The update for optimizers that need whole tensors: each one goes to an owner rank, and comes back updated.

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
from naught.memory.store import Stored, piece
from naught.optim.update import Share, StandIn, State, first_state, is_elementwise, showing
from naught.weights import made_real
from naught.zero.flat import Flat, Slot, read_into, write_from
from naught.zero.gradient import Gradient
from naught.zero.resources import Resources

_WAVE = 4  # pieces that an owner receives in one exchange, unless one tensor is larger


class Parked(NamedTuple):
    """A tensor of the state that lies on the disk between steps."""

    stored: Stored
    shape: torch.Size


class TensorwiseUpdate:
    def __init__(
        self, optimizer: torch.optim.Optimizer, gradients: Mapping[Flat, Gradient], resources: Resources, once: bool
    ) -> None:
        """With `once`, the optimizer's `step` is called once, with all of this rank's tensors."""
        self._optimizer, self._gradients, self._resources, self._once = optimizer, gradients, resources, once
        self._device, self._transport = resources.policy.update_device, resources.transport
        self._alone = resources.policy.config.stage == 0 or resources.peers.size == 1
        self._loads = [0] * resources.peers.size
        self.owners: dict[Slot, int] = {}
        self.states: dict[Slot, State] = {}
        self._tensors: dict[Slot, nn.Parameter] = {}  # the same objects in every step, for optimizers that key by them

    def adopt(self, states: Mapping[Slot, State]) -> None:
        sizes = [slot.span.size * slot.flat.trainable for slot in states]
        for (slot, state), size, owner in zip(states.items(), sizes, balance(sizes, self._loads), strict=True):
            self._loads[owner] += size
            self.owners[slot] = self._transport.rank if self._alone else owner
            if self.owners[slot] == self._transport.rank:
                self._tensors[slot] = nn.Parameter(torch.empty(0, device=self._device))
                self._tensors[slot].__dict__.update(slot.parameter.__dict__)
                self.keep(slot, private.tree_map(partial(self._placed, slot), made_real(state)))

    def _placed(self, slot: Slot, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.dim() == 0:
            return value
        return value.to(self._device, slot.flat.precise.dtype if value.is_floating_point() else value.dtype)

    def step(self, groups: Mapping[Slot, int]) -> Iterator[Flat]:
        for slot in groups:
            self._gradients[slot.flat].allocate()
        waves = list(self._waves(list(groups)))
        for together in [waves] if self._once else [[wave] for wave in waves]:
            for wave in together:
                self._collect(wave)
            mine = [slot for wave in together for slot in wave if slot in self._tensors]
            stand_ins = [StandIn(self._tensors[slot], slot, groups[slot], self.state(slot)) for slot in mine]
            if stand_ins or self._once:  # an unknown optimizer may count its calls
                with showing(self._optimizer, stand_ins):
                    private.step_without_hooks(self._optimizer)
            for slot, stand_in in zip(mine, stand_ins, strict=True):
                self.keep(slot, stand_in.state)
            for wave in together:
                self._return(wave)
        yield from dict.fromkeys(slot.flat for slot in groups)

    def _waves(self, slots: Sequence[Slot]) -> Iterator[list[Slot]]:
        wave: list[Slot] = []
        loads: Counter[int] = Counter()
        for slot in slots:
            if (load := loads[self.owners[slot]]) and load + slot.span.size > _WAVE * piece(self._device):
                yield wave
                wave, loads = [], Counter()
            wave.append(slot)
            loads[self.owners[slot]] += slot.span.size
        if wave:
            yield wave

    def _holders(self, slot: Slot) -> list[tuple[int, Span]]:
        return [(self._transport.rank, slot.span)] if self._alone else list(slot.flat.layout.holders(slot.span))

    def _exchange(self, sends: list[list[torch.Tensor]], receives: list[list[torch.Tensor]]) -> None:
        if self._alone:
            for source, target in zip(sends[self._transport.rank], receives[self._transport.rank], strict=True):
                target.copy_(source)
        else:
            arriving = [tensor for each in receives for tensor in each]
            self._transport.run(partial(self._transport.exchange, sends, receives), arriving)

    def _lists(self) -> list[list[torch.Tensor]]:
        return [[] for _ in range(self._transport.size)]

    def _new(self, slot: Slot, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=slot.flat.precise.dtype, device=self._device)

    def _collect(self, wave: Sequence[Slot]) -> None:
        sends, receives = self._lists(), self._lists()
        for slot in wave:
            if slot.owned.size:
                master, gradient = self._new(slot, 2, slot.owned.size)
                read_into(master, slot.flat.precise, slot.owned.start - slot.flat.owned.start)
                self._gradients[slot.flat].read(slot, slot.owned, gradient)
                sends[self.owners[slot]] += [master, gradient]
            if (tensor := self._tensors.get(slot)) is not None:
                tensor.data = self._new(slot, *slot.shape)
                tensor.grad = self._new(slot, *slot.shape)
                for rank, span in self._holders(slot):
                    receives[rank] += [each.view(-1)[span.within(slot.span)] for each in (tensor.data, tensor.grad)]
        self._exchange(sends, receives)

    def _return(self, wave: Sequence[Slot]) -> None:
        sends, receives = self._lists(), self._lists()
        arriving = {slot: self._new(slot, slot.owned.size) for slot in wave if slot.owned.size}
        for slot in wave:
            if slot in arriving:
                receives[self.owners[slot]].append(arriving[slot])
            if (tensor := self._tensors.get(slot)) is not None:
                for rank, span in self._holders(slot):
                    sends[rank].append(tensor.data.contiguous().view(-1)[span.within(slot.span)])
                tensor.grad = None
                tensor.data = self._new(slot, 0)
        self._exchange(sends, receives)
        for slot, values in arriving.items():
            slot.flat.write(slot.owned, values)

    def state(self, slot: Slot) -> State:
        """The state of a parameter that this rank owns, in memory."""
        state = {key: self._in_memory(value) for key, value in self.states[slot].items()}
        return state or first_state(self._optimizer, self._tensors[slot].data)

    def _in_memory(self, value: Any) -> Any:
        if not isinstance(value, Parked):
            return value
        tensor = torch.empty(value.shape, dtype=value.stored.dtype, device=self._device)
        read_into(tensor.view(-1), value.stored)
        return tensor

    def held(self, slot: Slot) -> State | None:
        if slot not in self.states:
            return None
        state, span = {}, Span(0, slot.span.size)
        for key, value in self.states[slot].items():
            if isinstance(value, Parked) and isinstance(key, str) and value.shape == slot.shape:
                state[key] = Share(value.stored, 0, span)
            elif is_elementwise(key, value, slot.shape):
                state[key] = Share(Resident(value.detach().contiguous().view(-1)), 0, span)
            else:
                state[key] = self._in_memory(value)
        return state

    def speaks_for(self, slot: Slot) -> bool:
        return self._transport.rank == (slot.first_rank if self._alone else self.owners[slot])

    def reset(self, slot: Slot, other: State, elementwise: Mapping[str, torch.dtype]) -> State:
        # The tensors in memory go before new ones come; those on the disk keep their places.
        self.states[slot] = {key: value for key, value in self.states[slot].items() if isinstance(value, Parked)}
        fresh = {key: torch.empty(slot.shape, dtype=dtype, device=self._device) for key, dtype in elementwise.items()}
        self.keep(slot, other | fresh)
        return self.held(slot) or {}

    def keep(self, slot: Slot, state: State) -> None:
        store, before = self._resources.optimizer_store, self.states.get(slot, {})
        self.states[slot] = kept = dict(state)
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
        in_memory = "device" if self._device == self._resources.device else "cpu"
        for value in (value for state in self.states.values() for value in state.values()):
            if isinstance(value, Parked):
                sizes["disk"] += value.stored.numel * value.stored.dtype.itemsize
            else:
                sizes[in_memory] += sum(t.nbytes for t in private.tree_leaves(value) if isinstance(t, torch.Tensor))
        return dict(sizes)

    def close(self) -> None:
        self.states.clear()
        self._tensors.clear()
