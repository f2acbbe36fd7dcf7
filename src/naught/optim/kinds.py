"""What naught knows of optimizer classes."""

from __future__ import annotations

import enum

import torch

from naught import private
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
    UNKNOWN = enum.auto()  # runs on proxies, in lockstep


def kind_of(optimizer: torch.optim.Optimizer, declared: bool | None) -> Kind:
    """Only the very classes are known: a subclass may do anything in its `step`."""
    name = type(optimizer).__name__
    if isinstance(optimizer, _optim.LBFGS):
        raise ConfigError(
            f"{name} searches along all parameters at once, so its update cannot be sharded. Use another optimizer."
        )
    if isinstance(optimizer, _optim.SparseAdam):
        raise ConfigError(f"{name} needs sparse gradients, but naught reduces them as dense ones. Use Adam or SGD.")
    if type(optimizer).__module__.startswith("torch.distributed."):
        raise ConfigError(f"{name} runs collectives of its own, which naught already does. Pass the plain optimizer.")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ConfigError(f"{name} has differentiable=True, but a sharded step has no graph. Leave it out.")
    if private.wrapped_step(optimizer) is not None:  # nothing can come between that and the step that it calls
        return Kind.UNKNOWN
    if type(optimizer) in _TENSORWISE:
        if declared:
            raise ConfigError(
                f"elementwise=True, but {name} needs whole tensors: shards would silently change its update. "
                "Leave elementwise out."
            )
        return Kind.TENSORWISE
    if type(optimizer) in _ELEMENTWISE:
        return Kind.TENSORWISE if declared is False else Kind.ELEMENTWISE
    return Kind.UNKNOWN if declared is None else Kind.ELEMENTWISE if declared else Kind.TENSORWISE


def is_torchs_own(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer) in _ELEMENTWISE or type(optimizer) in _TENSORWISE


def inner_optimizers(optimizer: torch.optim.Optimizer) -> dict[str, torch.optim.Optimizer]:
    """The optimizers that this one holds, at any depth, by the path of their attribute."""
    found: dict[str, torch.optim.Optimizer] = {}

    def visit(path: str, value: object) -> None:
        if isinstance(value, _optim.Optimizer):
            if value is not optimizer and all(value is not each for each in found.values()):
                found[path] = value
                for name, each in vars(value).items():
                    visit(f"{path}.{name}", each)
        elif type(value) in (list, tuple, dict) and not path.endswith(("param_groups", "state")):
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):  # type: ignore[arg-type]
                if isinstance(each, _optim.Optimizer) and isinstance(key, str | int):
                    visit(f"{path}.{key}", each)

    for name, each in vars(optimizer).items():
        visit(name, each)
    return found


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
