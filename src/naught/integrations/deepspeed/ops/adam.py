"""`deepspeed.ops.adam`. Both make torch's own Adam or AdamW, which naught runs fused on the shard."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from naught.deepspeed_config.optimizer import Optimizer, optimizer_of

_made_by: weakref.WeakKeyDictionary[torch.optim.Optimizer, type] = weakref.WeakKeyDictionary()


class _MakesTorchAdam(type):
    """Calling one of the two classes gives torch's very class, which `isinstance` takes for one of them."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        if cls not in (FusedAdam, DeepSpeedCPUAdam):  # the script's own subclass
            return super().__call__(*args, **options)
        params, settings = _arguments(cls, args, options)
        _made_by[optimizer := settings.build(params)] = cls
        return optimizer

    def __instancecheck__(cls, instance: Any) -> bool:
        made = isinstance(instance, torch.optim.Optimizer) and _made_by.get(instance) is cls
        return made or super().__instancecheck__(instance)


def _arguments(cls: Any, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Iterable[Any], Optimizer]:
    options = dict(zip(cls.ORDER, args, strict=False)) | options
    params = options.pop(cls.ORDER[0])
    return params, optimizer_of("Adam", options)


class _DeepSpeedAdam(torch.optim.Adam, metaclass=_MakesTorchAdam):
    def __init__(self, *args: Any, **options: Any) -> None:
        params, settings = _arguments(type(self), args, options)
        super().__init__(params, **settings.params, decoupled_weight_decay=settings.name == "AdamW")


class FusedAdam(_DeepSpeedAdam):
    ORDER = ("params", "lr", "bias_correction", "betas", "eps", "adam_w_mode", "weight_decay", "amsgrad")
    __signature__ = inspect.signature(lambda params, lr=1e-3, *others, **options: None)


class DeepSpeedCPUAdam(_DeepSpeedAdam):
    ORDER = ("model_params", "lr", "bias_correction", "betas", "eps", "weight_decay", "amsgrad", "adamw_mode")
    __signature__ = inspect.signature(lambda model_params, lr=1e-3, *others, **options: None)
