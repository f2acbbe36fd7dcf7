"""Quantizes a Hugging Face model whose weights are deferred: each is quantized as `shard` reads it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from naught.errors import ConfigError, require
from naught.quantized.formats import Bnb4Bit, Bnb8Bit, PackedFormat, QuantizedWeight, Torchao
from naught.quantized.layers import PackedLinear, packed_linear, packed_parameter
from naught.weights.cell import Cell, view_of
from naught.weights.deferral import wrap
from naught.weights.prequantized import packed_source
from naught.weights.recipe import CPU, Recipe, View

Quantize = Callable[[Tensor], QuantizedWeight | None]  # None for a matrix that the library leaves as it is
_BY_TRANSFORMERS = "Load the model with transformers' from_pretrained, and pass that to naught.shard."


class _Packed(Recipe):
    """A matrix, quantized and packed. It is made whole, by the ranks that keep a part of it."""

    def __init__(self, matrix: View, kept: PackedFormat, quantize: Quantize) -> None:
        super().__init__(kept.nbytes, kept.storage, kept, [matrix], streams=False)
        self._format, self._quantize = kept, quantize

    def make(self, inputs: list[Tensor]) -> Tensor:
        device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else CPU
        found = self._quantize(self.inputs[0].of(inputs[0]).to(device).contiguous())
        assert found is not None and found.format.parts == self._format.parts
        return self._format.pack(found.tensors).cpu()


def _in_4_bits(settings: dict[str, Any], matrix: Tensor) -> QuantizedWeight:
    from bitsandbytes import functional

    if matrix.is_meta:  # it keeps the code book of its first call for good, which must not be a meta tensor
        functional.quantize_blockwise(torch.ones(1, dtype=torch.float32, device=CPU))
    return Bnb4Bit.of(*functional.quantize_4bit(matrix, **settings))


def _in_8_bits(matrix: Tensor) -> QuantizedWeight:
    from bitsandbytes import functional

    return Bnb8Bit.of(*functional.int8_vectorwise_quant(matrix.half())[:2])


def _by_torchao(config: Any, matrix: Tensor) -> QuantizedWeight | None:
    from torchao.quantization import quantize_

    layer = nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(matrix, requires_grad=False)
    quantize_(layer, config)
    if (found := Torchao.of(layer.weight)) is None and type(layer.weight) is not nn.Parameter:
        raise ConfigError(
            f"{type(config).__name__} makes weights of {type(layer.weight).__name__}, which has no backward pass. "
            "Use Int8WeightOnlyConfig, or bitsandbytes for 4 bits."
        )
    return found


def _quantize_for(module: Any, config: Any) -> Quantize:
    if type(module).__name__ == "Linear4bit":
        names = "blocksize", "compress_statistics", "quant_type", "quant_storage"
        return partial(_in_4_bits, {name: getattr(module.weight, name) for name in names})
    if type(module).__name__ == "Linear8bitLt":
        return _in_8_bits
    return partial(_by_torchao, config.get_apply_tensor_subclass())


def _quantizer(config: Any) -> Any:
    """transformers' own object, which decides the layers to quantize, and which peft and the Trainer look for."""
    from transformers.quantizers import AutoHfQuantizer

    kind = type(config).__name__
    if kind not in ("BitsAndBytesConfig", "TorchAoConfig"):
        raise ConfigError(f"quantization_config must be transformers' BitsAndBytesConfig or TorchAoConfig, not {kind}.")
    if kind == "BitsAndBytesConfig":
        require("bitsandbytes", "qlora", "Quantization")
        if config.llm_int8_has_fp16_weight or not (config.load_in_4bit or config.load_in_8bit):
            raise ConfigError("Set load_in_4bit=True or load_in_8bit=True, and leave llm_int8_has_fp16_weight out.")
    elif config.include_input_output_embeddings:
        raise ConfigError("naught shards quantized linear layers alone. Leave include_input_output_embeddings out.")
    elif type(config.quant_type).__name__ in ("FqnToConfig", "ModuleFqnToConfig"):
        raise ConfigError(f"naught.from_pretrained takes one torchao config for all layers. {_BY_TRANSFORMERS}")
    quantizer = AutoHfQuantizer.from_config(config, pre_quantized=False)
    try:
        quantizer.validate_environment(device_map=None)
    except ImportError as error:
        raise ConfigError(f"{error}.") from error
    return quantizer


def quantize(model: Any, config: Any) -> None:
    """Give a deferred or meta model the layers that transformers would for `config`, with packed weights."""
    quantizer, before = _quantizer(config), dict(model.named_modules())
    quantizer.preprocess_model(model, device_map=None)
    formats: dict[Any, PackedFormat | None] = {}
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear) or not quantizer.param_needs_quantization(model, f"{name}.weight"):
            continue
        old, how = before[name], _quantize_for(module, config)
        matrix = old.weight.detach() if isinstance(old, nn.Linear) else old.weight.detach().T  # or else a Conv1D
        if (key := (matrix.shape, matrix.dtype)) not in formats:
            found = how(torch.empty(matrix.shape, dtype=matrix.dtype, device="meta"))
            formats[key] = found and found.format
        if (kept := formats[key]) is None:
            continue
        stored = None if matrix.is_meta else packed_source(view_of(matrix))
        kept = stored.format if stored else kept
        packed = torch.empty(kept.nbytes, dtype=kept.storage, device="meta")
        if not matrix.is_meta:
            packed = wrap(Cell(stored or _Packed(view_of(matrix), kept, how)), packed, CPU)
        module.weight, module.bias = packed_parameter(packed, module.weight), old.bias
        vars(module)["forward"] = PackedLinear(module, kept)
        if module is not old:
            module.requires_grad_(False).train(old.training)
    if not any(map(packed_linear, model.modules())):
        raise ConfigError(f"{type(model).__name__} has no linear layer to quantize. Load it without quantization.")
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)


def quantize_base(model: Any, precision: str) -> None:
    """What `--base-precision` does. The layers compute in their inputs' dtype, which is the run's precision."""
    from transformers import BitsAndBytesConfig

    require("bitsandbytes", "qlora", "--base-precision")
    if any(map(packed_linear, model.modules())):
        raise ConfigError("The model is quantized already. Leave --base-precision out.")
    if precision == "int8":
        quantize(model, BitsAndBytesConfig(load_in_8bit=True))
        return
    quantize(
        model, BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=precision, bnb_4bit_use_double_quant=True)
    )
    for module in filter(packed_linear, model.modules()):
        module.compute_dtype = None
