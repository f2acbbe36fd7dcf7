"""Frozen quantized weights of bitsandbytes and torchao, as plain parameters of bytes that the engine can shard."""

from naught.quantized.layers import PackedLinear, count_parameters, packed_linear, packing

__all__ = ["PackedLinear", "count_parameters", "packed_linear", "packing"]
