"""Gives a quantized linear layer a plain parameter of bytes, and a forward that computes with those.

Note [Packed weights]
The libraries keep scales beside a weight, and hand both to backward behind autograd's back, so the engine could neither
shard the one nor release the other. A packed weight is all of it in one frozen parameter, and the only thing that its
layer saves. So it is sharded, gathered, offloaded and saved like any other, and backward dequantizes it again.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from naught import private
from naught.errors import ConfigError, UsageError
from naught.quantized.formats import PackedFormat, quantized_weight

_KEPT_ATTRIBUTES = ("blocksize", "compress_statistics", "quant_type", "quant_storage")  # peft reads them


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, bias: Tensor | None, layer: PackedLinear) -> Tensor:
        ctx.format = layer.format
        ctx.save_for_backward(packed if ctx.needs_input_grad[0] else None)
        # Autograd forbids writes to a view that is made in here, and the libraries reshape their results.
        return layer.format.linear(layer.module, x, packed, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        (packed,) = ctx.saved_tensors
        of_input = None if packed is None else gradient @ ctx.format.dequantize(packed, gradient.dtype)
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
        return of_input, None, of_bias, None


@dataclass(eq=False)
class PackedLinear:
    """The `forward` of a linear layer whose `weight` is packed."""

    module: Any
    format: PackedFormat

    def __call__(self, input: Tensor) -> Tensor:
        if not input.is_floating_point():
            raise UsageError(
                f"A quantized {type(self.module).__name__} got an input of {input.dtype}. The model may have cast it "
                "to the dtype of the layer's weight, which is packed into bytes. Leave this layer unquantized."
            )
        dtype, bias = self.format.compute_dtype(self.module, input), self.module.bias
        # The view gathers the weight if the layer is called outside the forward of its unit.
        packed, bias = self.module.weight.view(-1), None if bias is None else bias.to(dtype)
        return _PackedProduct.apply(input.to(dtype), packed, bias, self).to(input.dtype)

    def dequantize(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """The layer's matrix, given the full value of its `weight`."""
        return self.format.dequantize(packed, dtype)

    def traced(self, input: Tensor) -> Tensor:
        """A forward for the planner, with the same operations and memory: the matrix is temporary in both passes."""
        weight, bias = self.module.weight, self.module.bias
        dequantized = weight.new_zeros(self.format.shape, dtype=input.dtype)
        unsaved = weight.new_empty((), dtype=input.dtype).expand_as(dequantized)
        return functional.linear(input, unsaved, None if bias is None else bias.to(input.dtype))


def packed_linear(module: nn.Module) -> PackedLinear | None:
    forward = vars(module).get("forward")
    return forward if isinstance(forward, PackedLinear) else None


def count_parameters(model: nn.Module) -> int:
    """The model's parameters, with a packed weight counted by its matrix and not by its bytes."""
    packed = {id(each.module.weight): math.prod(each.format.shape) for each in _packed_in([model])}
    return sum(packed.get(id(parameter)) or parameter.numel() for parameter in model.parameters())


def _packed_in(models: Iterable[nn.Module]) -> Iterator[PackedLinear]:
    return filter(None, (packed_linear(module) for model in models for module in model.modules()))


def packed_parameter(packed: Tensor, like: Tensor) -> nn.Parameter:
    """A frozen parameter of `packed`, with the settings of the library's parameter `like`."""
    parameter = nn.Parameter(packed, requires_grad=False)
    vars(parameter).update({name: vars(like)[name] for name in _KEPT_ATTRIBUTES if name in vars(like)})
    return parameter


def _swap(parameter: Tensor, other: Tensor) -> None:
    """Make this very object `other`, since an optimizer may hold it."""
    parameter.__class__, other.__class__ = other.__class__, parameter.__class__
    parameter.__dict__, other.__dict__ = other.__dict__, parameter.__dict__
    private.exchange(parameter, other)


def _pack(name: str, module: Any, formats: dict[int, PackedFormat], undo: contextlib.ExitStack) -> None:
    if not isinstance(weight := getattr(module, "weight", None), nn.Parameter):
        return
    if id(weight) not in formats:  # or else it is tied to one that is packed by now
        if (found := quantized_weight(module)) is None:
            return
        if weight.requires_grad:
            raise ConfigError(f"{name}.weight is quantized, so it cannot be trained. Freeze it, and train an adapter.")
        formats[id(weight)] = kept = found.format
        _swap(weight, packed_parameter(kept.pack(found.tensors), weight))
        undo.callback(lambda: _swap(weight, kept.parameter(module, weight.data)))
    formats[id(weight)].forget(module)
    if "forward" in vars(module):  # accelerate's hooks for a device map
        undo.callback(setattr, module, "forward", module.forward)
    else:
        undo.callback(delattr, module, "forward")
    module.forward = PackedLinear(module, formats[id(weight)])


@contextlib.contextmanager
def packing(models: Any, keep: bool = True) -> Iterator[None]:
    """Pack the quantized layers of a model or a list, in place and one by one.

    They are unpacked again if the block raises, or without `keep`.
    """
    listed = models if isinstance(models, list | tuple) else [models]
    named = [pair for model in listed if isinstance(model, nn.Module) for pair in model.named_modules()]
    formats: dict[int, PackedFormat] = {}
    with contextlib.ExitStack() as undo:
        with torch.no_grad():
            for name, module in named:
                if isinstance(module, nn.Linear) and packed_linear(module) is None:
                    _pack(name, module, formats, undo)
        for name, module in named:
            if getattr(module, "lora_magnitude_vector", None) and any(_packed_in([module])):
                raise ConfigError(
                    f"{name} has DoRA, which reads the base weight, but that is quantized and sharded in packed form. "
                    "Set use_dora=False, or leave the base unquantized."
                )
        yield
        if keep:
            undo.pop_all()
