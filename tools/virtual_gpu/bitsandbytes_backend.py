"""Stands in for bitsandbytes' CUDA back end, with its CPU kernels. Its other operators are composed of torch's."""

import functools
import sys
import types

import torch
from torch.utils._pytree import tree_map_only

_OPERATORS = "quantize_4bit", "dequantize_4bit", "quantize_blockwise", "dequantize_blockwise"
_LARGE = 2**14  # elements from which a dry run skips a kernel, as in native/tensors.h
_registrations = torch.library.Library("bitsandbytes", "IMPL")  # they last as long as this object


def _kernel(name: str, dry: bool, *args):
    """One launch that reads the inputs, and no memory but the results'."""
    inputs = [each for each in args if isinstance(each, torch.Tensor)]
    torch._foreach_max(inputs)
    skipped = dry and any(each.numel() > _LARGE for each in inputs)
    alias = functools.partial(torch.empty_like, device="meta") if skipped else torch.ops.vgpu.on_cpu

    def result(values):
        out = torch.empty(values.shape, dtype=values.dtype, device=inputs[0].device)
        if not skipped:
            torch.ops.vgpu.on_cpu(out).copy_(values)
        return out

    operator = getattr(torch.ops.bitsandbytes, name).default
    return tree_map_only(torch.Tensor, result, operator(*tree_map_only(torch.Tensor, alias, args)))


def install(dry: bool) -> None:
    """It imports nothing, so it serves whether or not bitsandbytes is installed."""
    name = "bitsandbytes.backends.cuda.ops"
    sys.modules[name] = types.ModuleType(name)
    for operator in _OPERATORS:
        _registrations.impl(operator, functools.partial(_kernel, operator, dry), "CUDA")
