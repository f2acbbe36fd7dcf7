"""Makes the methods of nn.Module that touch weights or gradients right for a sharded model, or refuses them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from naught import private
from naught.engine import copying
from naught.engine.state_dicts import StateDicts
from naught.errors import UsageError
from naught.patching import Patches
from naught.zero.flat import ParamInfo
from naught.zero.states import ModelStates


def install(roots: Sequence[nn.Module], states: ModelStates, elsewhere: set[int], patches: Patches) -> None:
    """`elsewhere` has the ids of the modules that only some pipeline ranks run."""

    def held(parameters: Iterable[nn.Parameter]) -> list[ParamInfo]:
        """A submodule that was added later may be another engine's."""
        return [info for parameter in parameters if (info := states.infos.get(id(parameter))) is not None]

    saving = StateDicts(states.infos, states.policy.device, elsewhere)
    for root in roots:
        if own := held(root.parameters()):
            patches.replace(root, private.MODULE_CONVERSION, partial(_convert, root, own))
    for module in dict.fromkeys(module for root in roots for module in root.modules()):
        if inside := held(module.parameters()):
            patches.replace(module, "zero_grad", partial(_zero_grad, inside))
        saving.attach(module, inside, patches)
        copying.attach(module, inside, patches)
        # A scripted module has no such hook, so it assigns a new parameter.
        if (own := held(module.parameters(recurse=False))) and not isinstance(module, torch.jit.ScriptModule):
            patches.add_hooks(module.register_load_state_dict_pre_hook(partial(_before_load_state_dict, own)))
        if isinstance(module, nn.RNNBase):  # cuDNN would move the weights into a buffer of its own
            patches.replace(module, "flatten_parameters", _nothing)


def _nothing() -> None:
    pass


def _zero_grad(infos: Sequence[ParamInfo], set_to_none: bool = True) -> None:
    infos[0].engine.states.zero_grad(infos, set_to_none)


def _convert(
    root: nn.Module, infos: Sequence[ParamInfo], convert: Callable[..., Any], recurse: bool = True
) -> nn.Module:
    """`.to()`, `.cuda()`, `.float()` and their like. Batch norm, which stays in fp32, has no say."""
    info = max(infos, key=lambda each: each.span.size)
    now = torch.empty(0, dtype=info.flat.dtype, device=info.flat.device)
    asked = convert(now)
    if (asked.device, asked.dtype) != (now.device, now.dtype):
        raise UsageError(
            f"A sharded model cannot be converted with .to() or its like: {info.name} is {now.dtype} on {now.device}, "
            f"and would become {asked.dtype} on {asked.device}. Choose device and precision in naught.shard."
        )
    return root


def _before_load_state_dict(infos: Sequence[ParamInfo], module: nn.Module, *arguments: Any) -> None:
    _, _, metadata, *_ = arguments
    if metadata.get("assign_to_params_buffers"):
        raise UsageError(
            f"load_state_dict(assign=True) would replace the sharded parameter {infos[0].name} by one that nothing "
            "trains. Leave assign out."
        )
