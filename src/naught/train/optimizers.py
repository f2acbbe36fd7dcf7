"""Builds the optimizers that --optimizer names."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from naught.errors import ConfigError
from naught.planning.optimizers import hidden_matrices
from naught.train.options import BETAS, Options

# With this adjustment Muon's updates are as large as AdamW's, so that one rate serves both.
_NAMED: dict[str, tuple[type, dict[str, Any]]] = {
    "adamw": (torch.optim.AdamW, {"betas": BETAS}),
    "sgd": (torch.optim.SGD, {}),
    "muon": (torch.optim.Muon, {"adjust_lr_fn": "match_rms_adamw"}),
    "adafactor": (torch.optim.Adafactor, {}),
}


def _class_of(name: str) -> tuple[type, dict[str, Any]]:
    if name.lower() in _NAMED:
        return _NAMED[name.lower()]
    try:
        kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"--optimizer {name} cannot be imported: {error}. Install it, or check the path.") from error
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise ConfigError(f"--optimizer {name} is no subclass of torch.optim.Optimizer. Name the class itself.")
    return kind, {}


def _groups(parameters: Sequence[nn.Parameter], decay: float) -> list[dict[str, Any]]:
    """Biases and norms do not decay."""
    groups = [
        {"params": [each for each in parameters if (each.ndim >= 2) == decays], "weight_decay": decay * decays}
        for decays in (True, False)
    ]
    return [group for group in groups if group["params"]]


def optimizers_for(model: nn.Module, options: Options, lr: float) -> list[torch.optim.Optimizer]:
    """Return the optimizer of the trained parameters. Muon leaves those that it is not for to AdamW."""
    kind, settings = _class_of(options.optimizer)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    own = hidden_matrices(model) if issubclass(kind, torch.optim.Muon) else set(trained)
    parts = [
        (kind, settings | options.optimizer_settings(), [each for each in trained if each in own]),
        (*_NAMED["adamw"], [each for each in trained if each not in own]),
    ]
    return [make(_groups(some, options.weight_decay), lr=lr, **arguments) for make, arguments, some in parts if some]


def check_optimizer(options: Options) -> None:
    """Build the optimizer for a tiny layer, so that a wrong name or argument shows before any rank starts."""
    try:
        optimizers_for(nn.Linear(2, 2, device="cpu"), options, options.lr or 1e-3)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"--optimizer {options.optimizer} cannot be built: {str(error).rstrip('.')}. Check --optimizer-args."
        ) from error
