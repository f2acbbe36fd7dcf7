"""Turns DeepSpeed's keys into the fields of `Config`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from naught.deepspeed_config.keys import ZERO, ClassifiedKeys
from naught.deepspeed_config.values import AUTO
from naught.errors import ConfigError


def fields_of(found: ClassifiedKeys, precision: str | None, ranks: int | None) -> dict[str, Any]:
    """Return the fields as plain data. What has no effect or a slightly different one is added to `found`."""
    values = {key: value for key, value in found.values.items() if value != AUTO}
    # A missing stage is DeepSpeed's default, and an "auto" one is `Config`'s.
    fields: dict[str, Any] = {"stage": values.get(ZERO + "stage", 3 if ZERO + "stage" in found.values else 0)}
    if precision is not None:
        fields["precision"] = precision
    if precision == "fp16":
        fields["loss_scale"] = values.get("fp16.loss_scale") or _dynamic_scale(values)
    if "data_types.grad_accum_dtype" in values:
        fields["grad_precision"] = values["data_types.grad_accum_dtype"]
    if values.get("tensor_parallel.autotp_size", 0) > 1:
        fields["tensor_parallel"] = values["tensor_parallel.autotp_size"]
    if values.get("expert_parallel.enabled") and values.get("expert_parallel.autoep_size", 1) > 1:
        fields["expert_parallel"] = values["expert_parallel.autoep_size"]
    if values.get("sequence_parallel_size", 1) > 1:
        fields["sequence_parallel"] = values["sequence_parallel_size"]
    if fields["stage"] != 3:
        for name in _STAGE_3:
            if values.pop(ZERO + name, "none") not in ("none", False, -1):
                found.notes.append(f"{ZERO}{name} has no effect below stage 3, in DeepSpeed either.")
    data_ranks = None if ranks is None else max(1, ranks // fields.get("tensor_parallel", 1))
    return fields | _offload(values, found.notes) | _traffic(values, data_ranks, found.notes)


_STAGE_3 = (
    *("offload_param.device", "cpu_offload_param", "mics_shard_size"),
    *("zero_hpz_partition_size", "zero_quantized_weights", "zero_quantized_gradients"),
)


def _dynamic_scale(values: Mapping[str, Any]) -> dict[str, Any]:
    initial = 2.0 ** values.get("fp16.initial_scale_power", 16)
    window, minimum = values.get("fp16.loss_scale_window", 1000), values.get("fp16.min_loss_scale", 1.0)
    if not window:
        raise ConfigError("fp16.loss_scale_window must be 1 or more for a dynamic loss scale, not 0.")
    if not 0 < minimum <= initial:
        raise ConfigError(f"fp16.min_loss_scale must be above 0 and at most the first scale, {initial:g}: {minimum:g}.")
    hysteresis = max(1, values.get("fp16.hysteresis", 2))
    return {"initial": initial, "window": window, "hysteresis": hysteresis, "minimum": minimum}


def _offload(values: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    fields = {}
    for name, section, old in (
        ("offload_optimizer", ZERO + "offload_optimizer", ZERO + "cpu_offload"),
        ("offload_parameters", ZERO + "offload_param", ZERO + "cpu_offload_param"),
    ):
        device = values.get(section + ".device", "cpu" if values.get(old) else "none")
        if device == "none" and values.get(old):
            raise ConfigError(f'{old} is true, but {section}.device is "none". Keep one.')
        if device != "none":
            fields[name] = "cpu" if device == "cpu" else "disk"
        if device == "nvme":
            if (path := values.get(section + ".nvme_path")) is None:
                raise ConfigError(f'{section}.device is "nvme", which needs {section}.nvme_path. Set it to a folder.')
            if fields.setdefault("offload_folder", path) != path:
                notes.append(f"naught offloads to one folder, so {fields['offload_folder']} gets the weights too.")
    return fields


def _traffic(values: Mapping[str, Any], ranks: int | None, notes: list[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if quantized := [kind for kind in ("weights", "gradients") if values.get(f"{ZERO}zero_quantized_{kind}")]:
        fields["quantize"] = len(quantized) == 2 or quantized[0]
        notes.append(f"naught quantizes {' and '.join(quantized)} in its own way, so the rounding is not DeepSpeed's.")
    if (size := values.get(ZERO + "zero_hpz_partition_size", 1)) > 1:
        fields["host_copy"] = True
        notes.append(f"zero_hpz_partition_size is {size}, but naught divides the second copy over the ranks of a host.")
    if (size := values.get(ZERO + "mics_shard_size", -1)) > 0:
        if ranks is None:
            notes.append(f"mics_shard_size is {size}, but the number of ranks is not known, so all share one replica.")
        elif ranks > size:
            if ranks % size:
                raise ConfigError(f"{ZERO}mics_shard_size, {size}, does not divide the {ranks} data-parallel ranks.")
            fields["replicas"] = ranks // size
    return fields
