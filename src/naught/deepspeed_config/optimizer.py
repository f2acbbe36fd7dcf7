"""The optimizer of a DeepSpeed configuration: DeepSpeed's names and defaults, on torch's classes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from naught.deepspeed_config.keys import members
from naught.deepspeed_config.params import check_resolved, checked_params, constructed, kinds_of, typed
from naught.deepspeed_config.values import Kind, betas, flag, number, one_of
from naught.errors import ConfigError

if TYPE_CHECKING:
    import torch

_LION: Mapping[str, Kind] = {"lr": number, "betas": betas, "weight_decay": number}
_MOMENTS = {**_LION, "eps": number, "bias_correction": flag}
_SWITCHES = ("adam_w_mode", "adamw_mode", "amsgrad", "torch_adam", "fp32_optimizer_states", "maximize")
_IDLE = ("set_grad_none", "foreach", "fused")  # they choose a kernel
_ADAM = {**_MOMENTS, **dict.fromkeys(_SWITCHES + _IDLE, flag)}
_OWN = {
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "Lamb": {**_MOMENTS, "eps_inside_sqrt": flag, "max_coeff": number, "min_coeff": number},
    "Lion": {**_LION, "set_grad_none": flag},
    "Muon": {
        **{**_LION, "eps": number, "momentum": number, "muon_lr": number, "adam_lr": number, "adam_w_mode": flag},
        **{"ns_method": one_of("gram", "standard"), "torch_adam": flag},
    },
}
_TORCH = ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
_REFUSED = {
    **dict.fromkeys(("onebitadam", "zerooneadam"), 'does not compress updates to one bit. Use "Adam"'),
    "onebitlamb": 'does not compress updates to one bit. Use "Lamb"',
    **dict.fromkeys(("muadam", "muadamw", "musgd"), "does not build it. Pass mup's optimizer yourself"),
}


@dataclass(frozen=True)
class Optimizer:
    """The class that does what the file asks for, and its arguments. A value may still be "auto".

    `name` is "Lamb", "Lion", "Muon" or a class of `torch.optim`. DeepSpeed's "Adam" is "AdamW" here, as a rule.
    """

    name: str
    params: Mapping[str, Any]

    @property
    def elementwise(self) -> bool | None:
        """The field of `Config` for this optimizer."""
        return True if self.name == "Lion" else None

    def build(self, parameters: Iterable[Any], model: torch.nn.Module | None = None) -> torch.optim.Optimizer:
        """Return the optimizer over parameters or groups of them. A group's own options win.

        Muon needs the `model`, because it treats parameters by their names.
        """
        import torch

        from naught.deepspeed_config import lion_lamb, muon

        check_resolved("optimizer", self.params)
        if self.name == "Muon":
            return muon.build(parameters, model, self.params)
        make = getattr(torch.optim if self.name not in ("Lamb", "Lion") else lion_lamb, self.name)
        return constructed("optimizer", make, parameters, self.params)


def optimizer_of(name: str, given: Any) -> Optimizer:
    if name.lower() in _REFUSED:
        raise ConfigError(f"optimizer.type is {name}, but naught {_REFUSED[name.lower()]}.")
    name = typed("optimizer", name, [*_OWN, *_TORCH])
    if "max_grad_norm" in dict(members("optimizer.params", given)):
        raise ConfigError("optimizer.params.max_grad_norm does not clip, in DeepSpeed either. Set gradient_clipping.")
    if name in _TORCH:
        import torch

        return Optimizer(name, checked_params("optimizer", name, given, kinds_of(getattr(torch.optim, name))))
    params = checked_params("optimizer", name, given, _OWN[name])
    params = {key: value for key, value in params.items() if key not in _IDLE}
    if name in ("Lamb", "Lion", "Muon"):
        return Optimizer(name, params)
    for key in "bias_correction", "fp32_optimizer_states":
        if not params.pop(key, True):
            raise ConfigError(f"optimizer.params.{key} is false, which torch's Adam cannot do. Remove the key.")
    decoupled = all([params.pop("adam_w_mode", True), params.pop("adamw_mode", True)]) or name == "AdamW"
    # With torch_adam, DeepSpeed leaves the default to torch, whose AdamW decays.
    decay = 0.01 if params.pop("torch_adam", False) and decoupled else 0.0
    return Optimizer("AdamW" if decoupled else "Adam", {"lr": 1e-3, "weight_decay": decay, **params})
