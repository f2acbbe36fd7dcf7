"""The user's optimizer, with its `step` and `zero_grad` turned to the shards. Its groups keep the user's parameters."""

from __future__ import annotations

import contextlib
import copy
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch

from naught import private
from naught.errors import ConfigError, UsageError
from naught.hardware import share_of_cores
from naught.optim.elementwise import ElementwiseUpdate
from naught.optim.kinds import Kind
from naught.optim.tensorwise import TensorwiseUpdate
from naught.optim.update import Update, lock_state, options_on_cpu
from naught.patching import Patches
from naught.zero.flat import FlatBuffer, ParamInfo, tp_shard_of
from naught.zero.states import ModelStates

_sharded: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def foreign(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> ConfigError:
    return ConfigError(
        f"{type(optimizer).__name__} holds a parameter of shape {tuple(parameter.shape)} that is not in the model. "
        "Build the optimizer over model.parameters(), or pass all the models that it trains to naught.shard as a list."
    )


def needs_whole(optimizer: torch.optim.Optimizer, name: str) -> ConfigError:
    return ConfigError(
        f"{type(optimizer).__name__} is given whole tensors, but tensor_parallel splits {name}, and shards could "
        "silently change the update. Train split layers with an elementwise optimizer such as AdamW, pass "
        "elementwise=True if this is one, or leave tensor_parallel out."
    )


def _state_here(info: ParamInfo, state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: tp_shard_of(value, info.split)
        if isinstance(value, torch.Tensor) and value.shape == info.full_shape
        else value
        for key, value in state.items()
    }


class ShardedOptimizer:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        kind: Kind,
        states: ModelStates,
        step: Callable[[ShardedOptimizer], None],
    ) -> None:
        """`optimizer.step()` will call `step`, which is `Optimizers.step`."""
        self.optimizer, self._states, self._step = optimizer, states, step
        self.update: Update = (
            ElementwiseUpdate(optimizer, states)
            if kind is Kind.ELEMENTWISE
            else TensorwiseUpdate(optimizer, states, once=kind is Kind.UNKNOWN)
        )
        self._adopted: set[ParamInfo] = set()
        self._patches = Patches()
        self.group_of()
        self._replace_methods()
        lock_state(optimizer, True)
        _sharded.add(optimizer)

    def group_of(self) -> dict[ParamInfo, int]:
        """The group of each parameter, on other pipeline ranks too. Those added since the last call are taken on."""
        group_of = {}
        for index, group in enumerate(self.optimizer.param_groups):
            for parameter in group["params"]:
                if id(parameter) not in self._states.infos:
                    self._states.follow_changes(True)
                if (info := self._states.infos.get(id(parameter))) is None:
                    raise foreign(self.optimizer, parameter)
                group_of[info] = index
        if new := [info for info in group_of if info not in self._adopted]:
            for flat in self._states.flats:
                flat.wait_update()
            if not isinstance(self.update, ElementwiseUpdate):
                for info in (info for info in new if info.split):
                    raise needs_whole(self.optimizer, info.name)
            states = {info: _state_here(info, self.optimizer.state.pop(info.parameter, {})) for info in new}
            states = {info: state for info, state in states.items() if info.flat.here}
            if type(self.optimizer) is torch.optim.Adagrad and isinstance(self.update, ElementwiseUpdate):
                states = {info: state if state and state["step"] else {} for info, state in states.items()}
            self.update.adopt(states)
            self._adopted.update(new)
        return group_of

    def detached(self, optimizer: torch.optim.Optimizer) -> ShardedOptimizer:
        """A copy that updates the same shards through `optimizer`, by the gradients as they are now."""
        assert isinstance(self.update, ElementwiseUpdate)
        other = copy.copy(self)
        other.optimizer, other.update = optimizer, self.update.detached(optimizer)
        return other

    def update_weights(
        self, group_of: Mapping[ParamInfo, int], then: Callable[[FlatBuffer], None] = FlatBuffer.start_all_gather
    ) -> None:
        """Update these parameters, and start to bring every copy of their weights up to date."""
        group_of = {info: group for info, group in group_of.items() if info.flat.here}
        offloaded = self._states.policy.update_device != self._states.policy.device
        with self._on_cpu() if offloaded else contextlib.nullcontext(), torch.no_grad():
            for flat in self.update.step(group_of):
                then(flat)

    @contextlib.contextmanager
    def _on_cpu(self) -> Iterator[None]:
        """An update that is offloaded from a GPU takes this rank's cores, though torchrun allows one thread."""
        threads = torch.get_num_threads()
        torch.set_num_threads(max(threads, share_of_cores()))
        try:
            with options_on_cpu(self.optimizer):
                yield
        finally:
            torch.set_num_threads(threads)

    def remove(self) -> None:
        """Free the state, and give the optimizer its own methods back."""
        self.update.close()
        self._patches.close()
        lock_state(self.optimizer, False)
        _sharded.discard(self.optimizer)

    def _replace_methods(self) -> None:
        @torch.compiler.disable
        def step(optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            private.tell_schedulers(optimizer)
            self._step(self)
            return loss

        @torch.compiler.disable
        def zero_grad(optimizer: torch.optim.Optimizer, set_to_none: bool = True) -> None:
            self._states.zero_grad(self.group_of(), set_to_none)

        def add_param_group(optimizer: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
            known = len(optimizer.param_groups)
            lock_state(optimizer, False)  # some optimizers make state here
            try:
                type(optimizer).add_param_group(optimizer, param_group)
                self.group_of()
            except ConfigError:
                del optimizer.param_groups[known:]
                raise
            finally:
                lock_state(optimizer, True)

        def refuse(optimizer: torch.optim.Optimizer, *_: Any) -> NoReturn:
            raise UsageError(
                f"The state of this {type(optimizer).__name__} is sharded, so no rank can give, take or copy it as one "
                "dict. Use naught.save and naught.load, or call load_state_dict before naught.shard."
            )

        hooked = torch.optim.Optimizer.profile_hook_step(step)
        private.mark_for_schedulers(hooked)
        methods: dict[str, Any] = {"step": hooked, "zero_grad": zero_grad, "add_param_group": add_param_group}
        for name, method in (
            methods | dict.fromkeys(["state_dict", "load_state_dict", "__reduce_ex__"], refuse)
        ).items():
            # Schedulers built later want a bound method.
            self._patches.replace(self.optimizer, name, types.MethodType(method, self.optimizer))


def is_sharded(optimizer: torch.optim.Optimizer) -> bool:
    return optimizer in _sharded
