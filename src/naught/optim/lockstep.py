"""The update for an optimizer that naught does not know: all ranks run its own `step`, on proxies.

It sees all its parameters, in order and as themselves, so whatever it does gives one process's result: sums over all
tensors, pairs by position, options by identity. Its state stays in its own dicts, as proxies. See Note [Proxies].
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from naught import private
from naught.memory.arena import Resident
from naught.memory.store import write_from
from naught.optim.kinds import inner_optimizers
from naught.optim.update import Share, State, placed_scalar
from naught.proxy.access import TensorAccess
from naught.proxy.sources import SliceSource, WeightSource
from naught.proxy.tensor import Target, is_proxy, is_whole, source_of, view_like, whole_proxy
from naught.weights import made_real
from naught.zero.flat import FlatBuffer, ParamInfo
from naught.zero.guard import tensors_in
from naught.zero.states import ModelStates


class LockstepUpdate:
    """`inner` has one for each optimizer that this one holds, such as the one that Lookahead or SAM wraps."""

    scratch = 0

    def __init__(self, optimizer: torch.optim.Optimizer, states: ModelStates, access: TensorAccess) -> None:
        self.optimizer, self._states, self._access = optimizer, states, access
        self._policy = states.policy
        self.work: Callable[[], object] | None = None  # the call of the optimizer that is waiting for its gradients
        self._gathered: dict[int, Tensor] = {}  # for a checkpoint, by the id of the proxy

    @property
    def inner(self) -> list[LockstepUpdate]:
        return [LockstepUpdate(each, self._states, self._access) for each in inner_optimizers(self.optimizer).values()]

    def of(self, optimizer: torch.optim.Optimizer) -> LockstepUpdate | None:
        """The update of an optimizer that this one holds."""
        for each in (each for each in self.inner if each.optimizer is optimizer):
            each._gathered = self._gathered
            return each
        return None

    def _all_states(self) -> Iterator[tuple[ParamInfo, State]]:
        optimizers = self.optimizer, *inner_optimizers(self.optimizer).values()
        for by_parameter in {id(each.state): each.state for each in optimizers}.values():
            for parameter, state in list(by_parameter.items()):
                if (info := self._states.infos.get(id(parameter))) is not None and isinstance(state, dict):
                    yield info, state

    def adopt(self, states: Mapping[ParamInfo, State]) -> None:
        """Their state is in the optimizers' own dicts, and stays there."""
        for info, state in self._all_states():
            for key in state if info in states else ():
                if any(not is_proxy(each) for each in tensors_in(state[key])):
                    state[key] = self._placed(info, key, made_real(state[key]))
        self._shard_state()

    def _placed(self, info: ParamInfo, key: str, value: Any) -> Any:
        def placed(tensor: Tensor) -> Tensor:
            if tensor.dim() == 0:
                return placed_scalar(key, tensor, info.flat.device)
            precise = WeightSource(info).dtype if tensor.dtype == info.given_dtype else tensor.dtype
            return tensor if isinstance(tensor, torch.nn.Parameter) else tensor.to(info.flat.device, precise)

        return private.tree_map_only(Tensor, placed, value)

    def step(self, groups: Mapping[ParamInfo, int]) -> Iterator[FlatBuffer]:
        raise AssertionError("the optimizer's own step is called, inside `running`")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._access.in_lockstep():
            yield
        self._shard_state()

    def _shard_state(self) -> None:
        """Shard what the optimizer has made whole, and move the slices to the disk if that is their tier."""
        for info, state in self._all_states():
            for value in tensors_in(list(state.values())):
                fits = value.numel() == info.full_shape.numel() > 1 and value.device == info.flat.device
                if type(value) is Tensor and fits and not is_proxy(value) and private.is_only_tensor_of_storage(value):
                    private.become(value, self._access.sharded_copy(info, value))  # others may refer to this object
        store = self._states.stores.optimizer
        for source in self._sources() if store.tier == "disk" else ():
            if isinstance(before := source.stored, Resident) and before.numel:
                source.stored = store.allocate(before.numel, before.dtype)
                write_from(before.tensor, source.stored)

    def _tensors(self) -> list[Tensor]:
        return [each for _, state in self._all_states() for each in tensors_in(list(state.values()))]

    def _sources(self) -> list[SliceSource]:
        sources = (source_of(each) for each in self._tensors() if is_proxy(each))
        return list(dict.fromkeys(source for source in sources if isinstance(source, SliceSource)))

    def _share(self, info: ParamInfo, key: Any, value: Any) -> Share | None:
        if not isinstance(key, str) or not is_proxy(value) or not isinstance(source := source_of(value), SliceSource):
            return None
        if value.shape != info.full_shape or not is_whole(value, source) or source.layout != WeightSource(info).layout:
            return None
        return Share(source.stored, 0, source.span.shifted(-source.info.span.start))

    def gather_for_checkpoint(self) -> None:
        """State in another shape than its parameter's is saved whole, by one rank. All ranks call it."""
        for info, state in self._all_states():
            for key, value in state.items():
                for proxy in filter(is_proxy, tensors_in(value) if self._share(info, key, value) is None else ()):
                    whole = view_like(self._access.read(source_of(proxy), together=True), proxy)
                    if self.speaks_for(info):
                        self._gathered[id(proxy)] = whole.to("cpu", proxy.dtype, copy=True)
        for each in self.optimizer, *inner_optimizers(self.optimizer).values():
            by_name = [value for key, value in each.state.items() if isinstance(key, str)]
            attributes = [value for value in vars(each).values() if isinstance(value, Tensor)]
            for proxy in filter(is_proxy, tensors_in([by_name, attributes])):
                whole = view_like(self._access.read(source_of(proxy), together=True), proxy)
                if self._states.comms.groups.world.rank == 0:
                    self._gathered[id(proxy)] = whole.to("cpu", proxy.dtype, copy=True)

    def gathered(self, value: Any) -> Any:
        """`value`, with the proxies in it that this rank is to save whole replaced by their values."""
        return private.tree_map_only(Tensor, lambda tensor: self._gathered.get(id(tensor), tensor), value)

    def held(self, info: ParamInfo) -> State:
        return {
            key: self._share(info, key, value) or self.gathered(value)
            for key, value in self.optimizer.state.get(info.parameter, {}).items()
        }

    def forget_gathered(self) -> None:
        self._gathered.clear()

    def speaks_for(self, info: ParamInfo) -> bool:
        return info.first_rank == info.flat.group.rank

    def owner(self, info: ParamInfo) -> None:
        return None

    def reset(self, info: ParamInfo, other: State, elementwise: Mapping[str, torch.dtype]) -> State:
        def placed(tensor: Tensor) -> Tensor:
            tensor = tensor.to(info.flat.device) if tensor.dim() else tensor
            return self._access.sharded_copy(info, tensor) if tensor.numel() == info.full_shape.numel() > 1 else tensor

        self.optimizer.state.pop(info.parameter, None)
        state = private.tree_map_only(Tensor, placed, other)
        size, device = WeightSource(info).span.size, self._policy.update_device
        for key, dtype in elementwise.items():
            source = SliceSource(info, torch.empty(size, dtype=dtype, device=device))
            if size and (store := self._states.stores.optimizer).tier == "disk":
                source.stored = store.allocate(size, dtype)
            state[key] = whole_proxy(Target(source), dtype)
        if state:
            self.optimizer.state[info.parameter] = state
        return self.held(info)

    def bytes_by_tier(self) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        in_memory = "device" if self._policy.update_device == self._policy.device else "cpu"
        for stored in (source.stored for source in self._sources()):
            sizes[in_memory if isinstance(stored, Resident) else "disk"] += stored.numel * stored.dtype.itemsize
        sizes["device"] += sum(each.nbytes for each in self._tensors() if type(each) is Tensor)
        return dict(sizes)

    def close(self) -> None:
        for each in self.optimizer, *inner_optimizers(self.optimizer).values():
            each.state.clear()
