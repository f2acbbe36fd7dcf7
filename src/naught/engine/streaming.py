"""`naught.named_weights`: whole weights one at a time, with peft's adapters merged on request."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from naught.engine.lookup import infos_of
from naught.errors import UsageError, require
from naught.zero import full
from naught.zero.guard import find_info

Named = Iterator[tuple[str, torch.Tensor]]


def named_weights(model: nn.Module, merge: bool) -> Named:
    infos_of(model)  # so that a misuse raises now, and not at the first `next`
    model = getattr(model, "_orig_mod", model)
    if not merge or not any(getattr(module, "peft_config", None) for module in model.modules()):
        return ((name, _whole(parameter)) for name, parameter in model.named_parameters())
    peft = require("peft", "lora", "named_weights(merge=True)")
    for module in model.modules():
        if isinstance(module, peft.PeftModel) and module.active_peft_config.is_prompt_learning:
            raise UsageError("A learned prompt cannot be merged into the weights. Leave merge out.")
    return _merged(model, "", set(), peft)


def _whole(parameter: nn.Parameter) -> torch.Tensor:
    info = find_info(parameter)
    assert info is not None
    info.engine.barrier(f"naught.named_weights(), at {info.name}")
    flat = info.flat
    with torch.inference_mode(False), torch.no_grad():
        weight = full.assemble(info.engine.comms, info, flat.read, flat.dtype, flat.device)
    assert weight is not None
    return weight


def _merged(module: Any, prefix: str, seen: set[int], peft: Any) -> Named:
    """The names and values that `merge_and_unload` would leave."""
    module = module.get_base_model() if isinstance(module, peft.PeftModel) else module
    if _is_adapted(module):
        with torch.no_grad():
            plain = _replica(module)
            while _is_adapted(plain):  # adapters for several parameters of one module are nested
                if hasattr(plain, "unload_and_optionally_merge_module"):
                    plain = plain.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
                else:
                    plain.merge()
                    plain = plain.get_base_layer()
        yield from ((prefix + name, parameter.detach()) for name, parameter in plain.named_parameters())
        return
    for name, parameter in module.named_parameters(recurse=False):
        if id(parameter) not in seen:
            seen.add(id(parameter))
            yield prefix + name, _whole(parameter)
    for name, child in module.named_children():
        yield from _merged(child, f"{prefix}{name}.", seen, peft)


def _is_adapted(module: nn.Module) -> bool:
    return any(base.__name__ in ("BaseTunerLayer", "AuxiliaryTrainingWrapper") for base in type(module).__mro__)


def _replica(module: nn.Module) -> Any:
    """A copy of a layer with whole weights and no hooks, which peft may change as it merges."""
    replica = object.__new__(type(module))
    vars(replica).update(vars(module))
    vars(replica).update(
        {name: copy.copy(each) for name, each in vars(module).items() if isinstance(each, list | dict)}
    )
    vars(replica).update({name: hooks for name, hooks in vars(nn.Module()).items() if "hooks" in name})
    for name, child in module.named_children():
        setattr(replica, name, _replica(child))
    for name, parameter in module.named_parameters(recurse=False):
        replica.register_parameter(name, nn.Parameter(_whole(parameter), requires_grad=False))
    return replica
