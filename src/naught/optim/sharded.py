"""The user's optimizer, with its `step` and `zero_grad` turned to the shards. Its groups keep the user's parameters."""

from __future__ import annotations

import contextlib
import copy
import types
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from naught import private
from naught.errors import ConfigError, NaughtWarning, UsageError
from naught.hardware import share_of_cores
from naught.mesh import Split
from naught.optim import state_dicts
from naught.optim.elementwise import ElementwiseUpdate
from naught.optim.hyperparameters import Hyperparameters
from naught.optim.kinds import Kind, inner_optimizers, is_torchs_own
from naught.optim.lockstep import LockstepUpdate
from naught.optim.state_view import StateView
from naught.optim.tensorwise import TensorwiseUpdate
from naught.optim.update import State, Update, options_on_cpu, own_state, restore, with_own_state
from naught.patching import Patches
from naught.proxy.tensor import NeedsMemory, is_proxy, materialize
from naught.zero.flat import FlatBuffer, ParamInfo, tp_shard_of
from naught.zero.states import ModelStates

_sharded: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def foreign(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> ConfigError:
    return ConfigError(
        f"{type(optimizer).__name__} holds a parameter of shape {tuple(parameter.shape)} that is not in the model. "
        "Build the optimizer over model.parameters(), or pass all the models that it trains to naught.shard as a list."
    )


def needs_whole(optimizer: torch.optim.Optimizer, name: str, split: Split) -> ConfigError:
    field = "tensor_parallel" if split.axis == "tensor" else "expert_parallel"
    return ConfigError(
        f"{type(optimizer).__name__} is given whole tensors, but {field} splits {name}, and shards could "
        "silently change the update. Train split layers with an elementwise optimizer such as AdamW, pass "
        f"elementwise=True if this is one, or leave {field} out."
    )


def _state_here(info: ParamInfo, state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: tp_shard_of(value, info.split)
        if isinstance(value, torch.Tensor) and value.shape == info.full_shape
        else value
        for key, value in state.items()
    }


def _undoing(optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    """A function that takes back what a step does before it changes a large tensor: counting, and making state."""

    def copied(value: Any) -> Any:
        return value.clone() if type(value) is torch.Tensor and value.numel() == 1 else value

    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    dicts: list[Any] = [vars(optimizer), optimizer.state, *optimizer.param_groups, *states]
    saved = [{key: copied(value) for key, value in each.items()} for each in dicts]
    return partial(restore, dicts, saved)


class _Skipped(Exception):
    """Leaves an optimizer's `step` when its closure has given no finite gradient."""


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
        self._access = next(iter(states.infos.values())).engine.tensors
        self._hyperparameters = Hyperparameters(optimizer)
        self._view: StateView | None = None
        self._adopted: set[ParamInfo] = set()
        self._patches = Patches()
        self._has_stepped = False
        self._use(kind)
        try:
            self.group_of()
        except ConfigError:
            self._remove_view()
            raise
        self._replace_methods()
        _sharded.add(optimizer)

    def _use(self, kind: Kind) -> None:
        optimizer, states = self.optimizer, self._states
        if kind is Kind.UNKNOWN:
            self.update: Update = LockstepUpdate(optimizer, states, self._access)
            return
        if kind is Kind.ELEMENTWISE:
            self.update = ElementwiseUpdate(optimizer, states)
        else:
            self.update = TensorwiseUpdate(optimizer, states, once=not is_torchs_own(optimizer))
        self._view = StateView(optimizer, self.update, states, self._access)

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
            self._adopt(new)
        return group_of

    def _adopt(self, new: Sequence[ParamInfo]) -> None:
        states: dict[ParamInfo, State] = {info: {} for info in new}
        if self._view is not None:
            if not isinstance(self.update, ElementwiseUpdate):
                for name, split in ((info.name, info.split) for info in new if info.split):
                    raise needs_whole(self.optimizer, name, split)
            states = {info: _state_here(info, own_state(self.optimizer).pop(info.parameter, {})) for info in new}
            states = {info: state for info, state in states.items() if info.flat.here}
            if type(self.optimizer) is torch.optim.Adagrad and isinstance(self.update, ElementwiseUpdate):
                states = {info: state if state and state["step"] else {} for info, state in states.items()}
            self._view.infos += new
        self.update.adopt(states)
        self._adopted.update(new)

    def agree(self, call: str) -> None:
        """Finalize the gradients of a step. The same exchange shows whether the ranks' optimizers are alike."""
        edits = [] if self._view is None else [info.name for info in self._view.changes()]
        world = self._states.comms.groups.world
        digest = zlib.crc32(repr((self._hyperparameters.values(), edits)).encode()) if world.size > 1 else 0
        if not self._states.finalize(call, step=True, digest=digest):
            self._hyperparameters.compare(world.control, edits)
        self.commit_state()

    def commit_state(self) -> None:
        """Take over what the user has changed in `optimizer.state`. All ranks call it, after a barrier."""
        if self._view is not None:
            self._view.commit()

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
        here = {info: group for info, group in group_of.items() if info.flat.here}
        offloaded = self._states.policy.update_device != self._states.policy.device
        with self._on_cpu() if offloaded else contextlib.nullcontext(), torch.no_grad():
            if isinstance(self.update, LockstepUpdate) and (work := self.update.work) is not None:
                self._try_in_lockstep(work)
            if not isinstance(self.update, LockstepUpdate):
                with self._hyperparameters.updating():
                    for flat in self.update.step(here):
                        then(flat)

    def _try_in_lockstep(self, work: Callable[[], object]) -> None:
        """If the first step turns out to need the tensors' memory, undo it, and change to whole tensors on owners."""
        update, optimizer, writes = self.update, self.optimizer, self._access.weight_writes
        assert isinstance(update, LockstepUpdate)
        undo = None if self._has_stepped else _undoing(optimizer)
        try:
            with update.running():
                work()
        except RuntimeError as error:
            if not isinstance(error, NeedsMemory) and "Cannot access data pointer" not in str(error):
                raise
            name = type(optimizer).__name__
            if undo is None or writes != self._access.weight_writes or inner_optimizers(optimizer):
                raise UsageError(
                    f"{name} needs the memory of whole tensors. Pass elementwise=True to naught.shard if it updates "
                    "each element by itself, or elementwise=False if it updates each tensor by itself."
                ) from error
            warnings.warn(
                f"{name} needs the memory of whole tensors, so each rank gives it only some of them. That is wrong "
                "if it combines values of several tensors. If not, pass elementwise=True or False to naught.shard.",
                NaughtWarning,
                stacklevel=1,
            )
            undo()
            with self._access.in_lockstep():
                for state in (state for state in optimizer.state.values() if isinstance(state, dict)):
                    state.update({key: materialize(value) for key, value in state.items() if is_proxy(value)})
            self._use(Kind.TENSORWISE)
            self._adopted.clear()
            self.group_of()
        self._has_stepped = True

    def _step_in_lockstep(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `step` on all ranks, once the gradients are final. A closure is passed on, and leaves the lockstep."""
        closure = kwargs.get("closure", args[0] if args else None)
        if not callable(closure):
            results: list[Any] = []
            self._finalize_and(lambda: results.append(step(*args, **kwargs)))
            return results[0] if results else None
        losses, writes = [], self._access.weight_writes

        def evaluate(*arguments: Any, **options: Any) -> Any:
            with self._access.in_lockstep(False):
                losses.append(closure(*arguments, **options))
                if not self._finalize_and(None) and writes == self._access.weight_writes:
                    raise _Skipped
            return losses[-1]

        args, kwargs = (
            (args, kwargs | {"closure": evaluate}) if "closure" in kwargs else ((evaluate, *args[1:]), kwargs)
        )
        self._states.finalize("optimizer.step(closure)")
        results = []
        with contextlib.suppress(_Skipped):
            self._try_in_lockstep(lambda: results.append(step(*args, **kwargs)))
            if not isinstance(self.update, LockstepUpdate):
                losses += [] if losses else [torch.enable_grad()(closure)()]
                self._step(self)
        return results[0] if results else losses[-1]

    def _finalize_and(self, work: Callable[[], object] | None) -> bool:
        """A step of the engine, whose update is `work`. Return whether it was not skipped."""
        update, ran = self.update, []
        assert isinstance(update, LockstepUpdate)

        def noted() -> None:
            ran.append(True)
            if work is not None:
                work()

        update.work, has_stepped = noted, self._has_stepped
        try:
            self._step(self)
        finally:
            update.work = None
        self._has_stepped = has_stepped if work is None else self._has_stepped
        return bool(ran)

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
        self._remove_view()
        _sharded.discard(self.optimizer)

    def _remove_view(self) -> None:
        if self._view is not None:
            self._view.remove()

    def _replace_inner_step(self, inner: torch.optim.Optimizer) -> None:
        """SAM's `second_step`, for one, steps the optimizer that it wraps without passing its own `step`."""
        own = inner.step

        def step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            private.tell_schedulers(optimizer)
            return own(*args, **kwargs) if self._access.lockstep else self._step_in_lockstep(own, *args, **kwargs)

        private.mark_for_schedulers(step)
        self._patches.replace(inner, "step", types.MethodType(step, inner))

    def _replace_methods(self) -> None:
        own = partial(private.step_without_hooks, self.optimizer, private.wrapped_step(self.optimizer))

        @torch.compiler.disable
        def step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            private.tell_schedulers(optimizer)
            if isinstance(self.update, LockstepUpdate):
                return own(*args, **kwargs) if self._access.lockstep else self._step_in_lockstep(own, *args, **kwargs)
            return step_on_shards(*args, **kwargs)

        def step_on_shards(closure: Callable[[], Any] | None = None) -> Any:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            self._step(self)
            return loss

        @torch.compiler.disable
        def zero_grad(optimizer: torch.optim.Optimizer, set_to_none: bool = True) -> None:
            self._states.zero_grad(self.group_of(), set_to_none)

        def add_param_group(optimizer: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
            known = len(optimizer.param_groups)
            try:
                with with_own_state(optimizer):  # some optimizers make state here
                    type(optimizer).add_param_group(optimizer, param_group)
                self.group_of()
            except ConfigError:
                del optimizer.param_groups[known:]
                raise

        def load_state_dict(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            infos = self.group_of()
            self._states.barrier("optimizer.load_state_dict()")
            result = state_dicts.load_state_dict(optimizer, *args, keeps_tensors=self._view is None, **kwargs)
            if self._view is None:
                self.update.adopt({info: {} for info in infos})
            self.commit_state()
            return result

        for inner in inner_optimizers(self.optimizer).values() if isinstance(self.update, LockstepUpdate) else ():
            self._replace_inner_step(inner)
        if getattr(self.optimizer, private.UNSCALES_ITSELF, False):
            self._patches.replace(self.optimizer, private.UNSCALES_ITSELF, False)
        hooked = torch.optim.Optimizer.profile_hook_step(step) if private.has_step_hooks(self.optimizer) else step
        private.mark_for_schedulers(hooked)
        methods: dict[str, Any] = {"step": hooked, "zero_grad": zero_grad, "add_param_group": add_param_group}
        methods |= {"state_dict": state_dicts.state_dict, "load_state_dict": load_state_dict}
        for name, method in (methods | {"__reduce_ex__": state_dicts.reduce}).items():
            # Schedulers built later want a bound method.
            self._patches.replace(self.optimizer, name, types.MethodType(method, self.optimizer))


def is_sharded(optimizer: torch.optim.Optimizer) -> bool:
    return optimizer in _sharded
