"""What naught knows of optimizer classes."""

from __future__ import annotations

import enum

import torch

from naught.errors import ConfigError

_optim = torch.optim
_ELEMENTWISE = (
    *(_optim.Adam, _optim.AdamW, _optim.SGD, _optim.RMSprop, _optim.Adagrad),
    *(_optim.Adadelta, _optim.Adamax, _optim.ASGD, _optim.NAdam, _optim.RAdam, _optim.Rprop),
)
_TENSORWISE = (_optim.Adafactor, _optim.Muon)
# The keys of state under which ASGD, schedule-free optimizers, MADGRAD, Prodigy and Ranger keep weights.
_WEIGHT_COPIES = {"ax", "z", "x0", "p0", "slow_buffer"}


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()  # any slice can be updated by itself
    TENSORWISE = enum.auto()  # any full tensor can
    UNKNOWN = enum.auto()  # gets full tensors, in one call of its `step`


def kind_of(optimizer: torch.optim.Optimizer, declared: bool | None) -> Kind:
    """Only the very classes are known: a subclass may do anything in its `step`."""
    name = type(optimizer).__name__
    if isinstance(optimizer, _optim.LBFGS):
        raise ConfigError(
            f"{name} searches along all parameters at once, so its update cannot be sharded. Use another optimizer."
        )
    if isinstance(optimizer, _optim.SparseAdam):
        raise ConfigError(f"{name} needs sparse gradients, but naught reduces them as dense ones. Use Adam or SGD.")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ConfigError(f"{name} has differentiable=True, but a sharded step has no graph. Leave it out.")
    if type(optimizer) in _TENSORWISE:
        if declared:
            raise ConfigError(
                f"elementwise=True, but {name} needs whole tensors: shards would silently change its update. "
                "Leave elementwise out."
            )
        return Kind.TENSORWISE
    if type(optimizer) in _ELEMENTWISE:
        return Kind.TENSORWISE if declared is False else Kind.ELEMENTWISE
    return Kind.ELEMENTWISE if declared else Kind.UNKNOWN


def state_precision_of(key: str, asked: str) -> str:
    """State that is a copy of the weights stays in fp32: rounding it would round the model."""
    return "fp32" if key in _WEIGHT_COPIES else asked


def is_known_elementwise(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer) in _ELEMENTWISE


def can_fuse(optimizer: torch.optim.Optimizer, group: dict[str, object]) -> bool:
    """Whether to use the fused kernel, because the user has left the choice to torch.

    Not SGD's: it wants all of a call's parameters to have momentum already, or none.
    """
    return type(optimizer) in (_optim.Adam, _optim.AdamW) and group["fused"] is None and group["foreach"] is None
