"""`copy.deepcopy` and pickling of a sharded model give a plain one, without naught's hooks."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from naught.errors import UsageError
from naught.hardware import check_fits
from naught.patching import Patches, unpatched
from naught.zero.flat import ParamInfo

COPY_FIX = (
    "Write it with naught.export, and build the other model from that with naught.from_pretrained or naught.load."
)


def attach(module: nn.Module, inside: Sequence[ParamInfo], patches: Patches) -> None:
    patches.replace(module, "__deepcopy__", partial(_deepcopy, module, inside))
    patches.replace(module, "__reduce_ex__", partial(_reduce, module, inside))


def _check(module: nn.Module, inside: Sequence[ParamInfo]) -> None:
    if infos := [info for info in inside if not info.lent]:
        if isinstance(module, torch.jit.ScriptModule):
            raise UsageError(
                f"TorchScript would copy the shard of {infos[0].name}, not its weights. Copy the scripted module "
                "inside `with naught.gathered(module):`, on every rank."
            )
        nbytes = sum(info.full_shape.numel() * info.given_dtype.itemsize for info in infos)
        check_fits(f"A copy of this {type(module).__name__}", nbytes, infos[0].flat.device, COPY_FIX)


def _deepcopy(module: nn.Module, inside: Sequence[ParamInfo], memo: dict[int, Any]) -> nn.Module:
    _check(module, inside)
    with unpatched(module):
        return copy.deepcopy(module, memo)


def _reduce(module: nn.Module, inside: Sequence[ParamInfo], protocol: int) -> Any:
    _check(module, inside)
    with unpatched(module):
        return module.__reduce_ex__(protocol)
