"""The Python state that a unit's forward may depend on, as it was before the first run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from naught import private
from naught.activations import generators

_SCALARS = (bool, int, float, str, type(None))
_LONGEST = 256  # items of a list, dict or set that is copied


def _copy(value: Any) -> Any:
    """Copy a small container of scalars, such as peft's active adapters and their scales."""
    if type(value) not in (list, dict, set) or len(value) > _LONGEST:
        return value
    scalars = all(type(each) in _SCALARS for each in (value.values() if type(value) is dict else value))
    return value.copy() if scalars else value


_CURRENT = object()  # stands for a tensor with a graph: keeping it would chain each step's graph to the one before


class Snapshot:
    """The modules' attributes, which parameters require gradients, and the random generators."""

    def __init__(self, unit: nn.Module, given: Sequence[generators.Generator]) -> None:
        """`given` are the generators among the call's arguments."""
        self._attributes = {
            module: {
                name: _CURRENT if type(value) is torch.Tensor and value.grad_fn is not None else _copy(value)
                for name, value in private.own_attributes(module).items()
            }
            for module in unit.modules()
        }
        self._trainable = [(parameter, parameter.requires_grad) for parameter in unit.parameters()]
        found = [*generators.GLOBAL, *generators.owned_by(self._attributes), *given]
        self._generators = [(each, generators.state_of(each)) for each in found]

    def finish(self) -> None:
        """Forget the generators that the first run did not use, which another thread may be using."""
        self._generators = [(each, state) for each, state in self._generators if generators.state_of(each) != state]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Put the state back for a second run, whose own changes to it are then undone."""
        with contextlib.ExitStack() as undo:
            for module, then in self._attributes.items():
                now = private.own_attributes(module)
                undo.callback(_replace, module, now)
                shown = {name: now.get(name) if each is _CURRENT else _copy(each) for name, each in then.items()}
                _replace(module, shown)
            for parameter, trainable in self._trainable:
                if parameter.requires_grad != trainable:
                    undo.callback(parameter.requires_grad_, not trainable)
                    parameter.requires_grad_(trainable)
            for generator, state in self._generators:
                undo.callback(generators.set_state, generator, generators.state_of(generator))
                generators.set_state(generator, state)
            yield


def _replace(module: nn.Module, attributes: dict[str, Any]) -> None:
    own = vars(module)
    for name in private.own_attributes(module).keys() - attributes.keys():
        del own[name]
    own.update(attributes)
