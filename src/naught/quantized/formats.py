"""How a library's quantized weight lies in one flat tensor of bytes, and how the library computes with that."""

from __future__ import annotations

import dataclasses
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_ALIGNMENT = 64  # bytes. The libraries' kernels load vectors, so every part begins at a multiple


class PackedPart(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _parts_of(tensors: Mapping[str, Tensor]) -> tuple[PackedPart, ...]:
    return tuple(PackedPart(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items())


@dataclass(frozen=True)
class PackedFormat(ABC):
    """The tensors of one quantized matrix end to end: its values, its scales and its code books."""

    shape: tuple[int, ...]  # of the matrix: output and input features
    parts: tuple[PackedPart, ...]

    storage = torch.uint8  # the packed tensor's dtype, by which some models tell that a layer is quantized

    @cached_property
    def _starts(self) -> list[int]:
        return list(itertools.accumulate((part.nbytes + -part.nbytes % _ALIGNMENT for part in self.parts), initial=0))

    @property
    def nbytes(self) -> int:
        return self._starts[-1]

    def unpack(self, packed: Tensor) -> dict[str, Tensor]:
        """Views of the parts."""
        return {
            part.name: packed[start : start + part.nbytes].view(part.dtype).view(part.shape)
            for part, start in zip(self.parts, self._starts, strict=False)
        }

    def pack(self, tensors: Mapping[str, Tensor]) -> Tensor:
        packed = torch.zeros(self.nbytes, dtype=self.storage, device=tensors[self.parts[0].name].device)
        for name, view in self.unpack(packed).items():
            view.copy_(tensors[name].detach())
        return packed

    def compute_dtype(self, module: Any, x: Tensor) -> torch.dtype:
        return x.dtype

    @abstractmethod
    def linear(self, module: Any, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        """The library's own product, without a graph."""

    @abstractmethod
    def dequantize(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """The matrix that the library's backward pass uses."""

    def forget(self, module: Any) -> None:  # noqa: B027
        """Drop the references that the layer has to the library's tensors."""

    @abstractmethod
    def parameter(self, module: Any, packed: Tensor) -> Tensor:
        """The library's own parameter, on the memory of `packed`."""


class QuantizedWeight(NamedTuple):
    format: PackedFormat
    tensors: Mapping[str, Tensor]


@dataclass(frozen=True)
class Bnb4Bit(PackedFormat):
    """The weight of bitsandbytes' `Linear4bit`: NF4 or FP4, with or without double quantization."""

    quant_type: str
    blocksize: int
    nested_blocksize: int | None
    dtype: torch.dtype  # before it was quantized

    @classmethod
    def of(cls, data: Tensor, state: Any) -> QuantizedWeight:
        tensors = {"data": data, "absmax": state.absmax, "code": state.code}
        if state.nested:
            tensors |= {"nested_absmax": state.state2.absmax, "nested_code": state.state2.code, "offset": state.offset}
        nested = state.state2.blocksize if state.nested else None
        found = cls(tuple(state.shape), _parts_of(tensors), state.quant_type, state.blocksize, nested, state.dtype)
        return QuantizedWeight(found, tensors)

    def _opened(self, packed: Tensor) -> tuple[Tensor, Any]:
        from bitsandbytes.functional import QuantState

        parts, nested = self.unpack(packed), None
        if self.nested_blocksize:
            absmax, code = parts["nested_absmax"], parts["nested_code"]
            nested = QuantState(absmax, code=code, blocksize=self.nested_blocksize, dtype=torch.float32)
        settings = {"blocksize": self.blocksize, "quant_type": self.quant_type, "dtype": self.dtype, "state2": nested}
        state = QuantState(
            parts["absmax"], torch.Size(self.shape), parts["code"], offset=parts.get("offset"), **settings
        )
        return parts["data"], state

    def compute_dtype(self, module: Any, x: Tensor) -> torch.dtype:
        return module.compute_dtype or x.dtype

    def linear(self, module: Any, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        import bitsandbytes

        data, state = self._opened(packed)
        return bitsandbytes.matmul_4bit(x, data, bias=bias, quant_state=state)

    def dequantize(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(*self._opened(packed)).to(dtype)

    def forget(self, module: Any) -> None:
        module.quant_state = None

    def parameter(self, module: Any, packed: Tensor) -> Tensor:
        from bitsandbytes.nn import Params4bit

        data, module.quant_state = self._opened(packed)
        settings = self.blocksize, bool(self.nested_blocksize), self.quant_type, data.dtype
        return Params4bit(data, False, module.quant_state, *settings, module=module, bnb_quantized=True)


@dataclass(frozen=True)
class Bnb8Bit(PackedFormat):
    """The weight of bitsandbytes' `Linear8bitLt` (LLM.int8()): integers, and a scale for each row."""

    storage = torch.int8

    @classmethod
    def of(cls, data: Tensor, scales: Tensor) -> QuantizedWeight:
        tensors = {"data": data, "scales": scales}
        return QuantizedWeight(cls(tuple(data.shape), _parts_of(tensors)), tensors)

    def linear(self, module: Any, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        import bitsandbytes

        data, scales = self.unpack(packed).values()
        state = bitsandbytes.MatmulLtState(CB=data, SCB=scales)
        state.threshold, state.is_training, state.has_fp16_weights = module.state.threshold, module.training, False
        return bitsandbytes.matmul(x, data, bias=bias, state=state)

    def dequantize(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        data, scales = self.unpack(packed).values()
        return data.to(dtype).mul_(scales[:, None] * (1 / 127))

    def forget(self, module: Any) -> None:
        module.state.CB = module.state.SCB = None

    def parameter(self, module: Any, packed: Tensor) -> Tensor:
        from bitsandbytes.nn import Int8Params

        data, scales = self.unpack(packed).values()
        return Int8Params(data, requires_grad=False, CB=data, SCB=scales)


@dataclass(frozen=True)
class Torchao(PackedFormat):
    """One of torchao's tensor subclasses, taken apart as torch.compile does it."""

    kind: Any
    context: Any

    @classmethod
    def of(cls, weight: Any) -> QuantizedWeight | None:
        """None unless its inner tensors are plain, and it can be dequantized, which backward needs."""
        kind = type(weight)
        if not kind.__module__.startswith("torchao.") or not hasattr(kind, "__tensor_flatten__"):
            return None
        names, context = weight.__tensor_flatten__()
        tensors = {name: getattr(weight, name) for name in names}
        if kind.dequantize is Tensor.dequantize or any(type(each) is not Tensor for each in tensors.values()):
            return None
        return QuantizedWeight(cls(tuple(weight.shape), _parts_of(tensors), kind, context), tensors)

    def _opened(self, packed: Tensor) -> Any:
        context = self.context
        if "tensor_meta" in context:  # NF4Tensor takes its device from there
            context = {**context, "tensor_meta": dataclasses.replace(context["tensor_meta"], device=packed.device)}
        return self.kind.__tensor_unflatten__(self.unpack(packed), context, self.shape, (self.shape[1], 1))

    def linear(self, module: Any, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, self._opened(packed), bias)

    def dequantize(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        weight = self._opened(packed)
        return getattr(weight, "get_original_weight", weight.dequantize)().to(dtype)

    def parameter(self, module: Any, packed: Tensor) -> Tensor:
        return nn.Parameter(self._opened(packed), requires_grad=False)


def _forward_from(module: nn.Module) -> str:
    forward = type(module).forward
    return f"{forward.__module__.partition('.')[0]}.{forward.__qualname__.removesuffix('.forward')}"


def quantized_weight(module: Any) -> QuantizedWeight | None:
    """The weight of a linear layer, if a library has quantized it and computes with it in its usual way."""
    layer, weight = _forward_from(module), dict(module.named_parameters(recurse=False)).get("weight")
    if weight is None or weight.is_meta:
        return None
    if layer == "torch.Linear":
        return Torchao.of(weight)
    # bitsandbytes quantizes when a layer is moved to its device, which `shard` does for the user.
    if (layer, type(weight).__name__) == ("bitsandbytes.Linear4bit", "Params4bit"):
        weight = module.weight if module.weight.bnb_quantized else module.weight.to(weight.device)
        module.state_dict()  # undoes the layout that it gives a weight for inference on some CPUs
        return Bnb4Bit.of(weight.data, module.weight.quant_state or module.quant_state)
    if (layer, type(weight).__name__) == ("bitsandbytes.Linear8bitLt", "Int8Params"):
        if module.state.has_fp16_weights:
            return None
        weight = module.weight if weight.dtype is torch.int8 else module.weight.to(weight.device)
        return Bnb8Bit.of(weight.data, module.state.SCB if module.weight.SCB is None else module.weight.SCB)
    return None
