"""Follows a model that changes after `shard`: new parameters join the engine as new units.

Note [New parameters]
Sharding a parameter is a collective, so it waits for a point that all ranks reach after the change: the next forward
pass with gradients, the next step, or a call that needs the model's parameters. Until then the parameter is a plain
one, which a library may still initialize or convert. A parameter that leaves the model keeps its place.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from naught import private
from naught.engine.validation import ShardSpec, agree_on, distinct, sources_of
from naught.errors import ConfigError, UsageError
from naught.patching import Patches
from naught.proxy.tensor import is_proxy, materialize, source_of
from naught.zero.guard import Sharded, find_info
from naught.zero.precision import choose_dtypes
from naught.zero.scopes import find_scopes
from naught.zero.states import ModelStates

_watchers: weakref.WeakValueDictionary[int, Watcher] = weakref.WeakValueDictionary()  # by the ids of their modules


def _on_registration(module: nn.Module, name: str, value: Any) -> None:
    if torch.compiler.is_compiling():
        return
    if (watcher := _watchers.get(id(module))) is not None:  # after the module's death, it costs a needless walk
        watcher.changed = True


@functools.cache
def _listen() -> None:
    """torch has these hooks only for all modules at once. Nothing changes for a model that is not sharded."""
    nn.modules.module.register_module_parameter_registration_hook(_on_registration)
    nn.modules.module.register_module_module_registration_hook(_on_registration)
    construct = parametrize.ParametrizationList.__init__

    @functools.wraps(construct)
    def init(self: Any, modules: Sequence[Any], original: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        with Patches() as patches:
            for module in modules[-1:] if isinstance(original, Sharded) else ():
                if hasattr(module, "right_inverse"):
                    patches.replace(module, "right_inverse", functools.partial(_inverse, module.right_inverse))
            construct(self, modules, original, *args, **kwargs)

    parametrize.ParametrizationList.__init__ = init  # type: ignore[method-assign]


def _inverse(right_inverse: Callable[[torch.Tensor], Any], weight: torch.Tensor) -> Any:
    """`weight_norm` makes new parameters of the weight itself and of its norm, so it needs a plain copy."""
    result = right_inverse(weight)
    reused = isinstance(result, Sequence) and any(each is weight for each in result)
    return right_inverse(weight.detach().clone()) if reused else result


def _copy_views(parameters: Sequence[tuple[str, nn.Parameter]], present: set[int]) -> None:
    """Give `nn.Parameter(old.data)` its own memory, if the old parameter has left the model."""
    for name, parameter in (each for each in parameters if is_proxy(each[1])):
        if id((info := source_of(parameter).info).parameter) in present:
            raise ConfigError(
                f"The new parameter {name} shares its memory with {info.name}, and they would drift apart. Tie them by "
                "making them one object, `b.weight = a.weight`, or give it a `.clone()`."
            )
        private.become_ordinary(parameter, materialize(parameter), type(parameter))


class Watcher:
    """Knows whether a parameter or submodule has been assigned to a module, so that a pass need not walk the model."""

    def __init__(self, follow: Callable[[bool], None]) -> None:
        self.changed, self.follow = False, follow
        self._roots: Sequence[nn.Module] = ()
        self._known: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        _listen()

    def watch(self, roots: Sequence[nn.Module]) -> None:
        for module in self.new_modules(roots):
            self._known.add(module)
            _watchers[id(module)] = self
        self.changed, self._roots = False, roots

    def has(self, parameter: torch.Tensor) -> bool:
        return any(each is parameter for root in self._roots for each in root.parameters())

    def new_modules(self, roots: Sequence[nn.Module]) -> list[nn.Module]:
        return [module for root in roots for module in root.modules() if module not in self._known]


def shard_if_added(parameter: torch.Tensor) -> None:
    """Shard a parameter now if it has been added to a sharded model. All ranks call it."""
    for watcher in dict.fromkeys(_watchers.values()) if find_info(parameter) is None else ():
        if watcher.changed and watcher.has(parameter):
            watcher.follow(True)


def addition(
    roots: Sequence[tuple[str, nn.Module]],
    new_modules: Sequence[nn.Module],
    states: ModelStates,
    experts: Collection[nn.Module],
) -> ShardSpec:
    """The parameters that no engine has yet and the buffers of the new modules, with the scopes of the whole model."""
    config, infos, models = states.policy.config, states.infos, [root for _, root in roots]
    named = distinct(each for name, root in roots for each in root.named_parameters(name))
    parameters = [(name, parameter) for name, parameter in named if find_info(parameter) is None]
    inside = {p for m in new_modules if not set(m.children()).isdisjoint(experts) for p in map(id, m.parameters())}
    inside |= {id(parameter) for module in experts for parameter in module.parameters()}
    for name in (name for name, parameter in parameters if id(parameter) in inside):
        raise UsageError(
            f"{name} was added after naught.shard, but expert_parallel has dealt these experts already. "
            "Add it before naught.shard."
        )
    fresh = {id(buffer) for module in new_modules for buffer in module.buffers(recurse=False)}
    buffers = distinct(each for name, root in roots for each in root.named_buffers(name) if id(each[1]) in fresh)
    ours = infos.keys() | {id(parameter) for _, parameter in parameters}  # a submodule may be another engine's
    scopes = [
        dataclasses.replace(scope, parameters=own)
        for scope in find_scopes(roots, config.units, strict=False, experts=experts)
        if (own := tuple(parameter for parameter in scope.parameters if id(parameter) in ours))
    ]
    dtypes = choose_dtypes(models, config, {key: info.given_dtype for key, info in infos.items()})
    dtypes = dataclasses.replace(dtypes, of={**dtypes.of, **{key: info.flat.dtype for key, info in infos.items()}})
    return ShardSpec(config, states.policy.device, list(roots), parameters, buffers, {}, [], scopes, dtypes)


def usable_as_given(spec: ShardSpec) -> bool:
    """Whether a pass without gradients can use the new parameters unsharded, so that one rank may run it alone."""
    return all(
        (parameter.dtype, parameter.device) == (spec.dtypes.of[id(parameter)], spec.device)
        for _, parameter in spec.parameters
    )


def agree(spec: ShardSpec, states: ModelStates) -> None:
    """Check the new parameters on all ranks, as `shard` does."""
    groups, config = states.comms.groups, spec.config
    name = spec.parameters[0][0]
    for field in "tensor_parallel", "pipeline_parallel":
        if getattr(config, field) > 1:
            raise UsageError(
                f"{name} was added after naught.shard, but {field} has placed the model's layers already. "
                "Add it before naught.shard."
            )
    with torch.inference_mode(False):
        _copy_views(spec.parameters, {id(each) for _, root in spec.roots for each in root.parameters()})
    states.barrier("the sharding of new parameters")
    states.grad_sync.wait()

    def check() -> ShardSpec:
        spec.sources = sources_of(spec.parameters, spec.buffers)
        return spec

    agree_on(check, groups.world.control)
