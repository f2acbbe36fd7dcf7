"""`naught.plan`, and the steps that it shares with the command."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from naught import private
from naught.config import Config, configured
from naught.errors import ConfigError
from naught.planning.hosts import device_kind, machine_of, whole_number
from naught.planning.machines import Machine
from naught.planning.plan import Plan, plan_of
from naught.planning.search import UNSEARCHED, Space
from naught.planning.tracing import attention_of
from naught.planning.workload import Workload
from naught.quantized import packing
from naught.zero.policy import DTYPES

MOST_ROWS = 2**24


def trace_config(fields: Mapping[str, Any]) -> Config:
    """Validate the fields, and return a `Config` of those that the trace depends on."""
    known = {field.name for field in dataclasses.fields(Config)}
    configured(None, {name: value for name, value in fields.items() if name not in known})
    if fields.get("quantize"):
        raise ConfigError("A plan does not price quantize, which changes the result. Plan without it.")
    split = {"tensor_plan": fields["tensor_plan"], "tensor_parallel": 2} if fields.get("tensor_plan") else {}
    split |= {"expert_plan": fields["expert_plan"], "expert_parallel": 2} if fields.get("expert_plan") else {}
    return configured(None, {name: fields[name] for name in UNSEARCHED if name in fields} | split)


def calibrated(machine: Machine, kind: str, workload: Workload) -> Machine:
    """Return `machine` with speeds that are measured here, in the dtype that most of the parameters compute in."""
    from naught.planning.calibration import calibrate

    if kind not in ("cpu", "cuda"):
        raise ConfigError("A calibration measures this machine, so the device must be cpu or cuda.")
    commonest = Counter(workload.dtypes.values()).most_common(1)[0][0]
    precision: Any = next((name for name, dtype in DTYPES.items() if dtype == commonest), "fp32")
    return machine.replace(speeds=calibrate(machine, precision), calibrated=True)


def _forward(model: nn.Module, sample: Any) -> Any:
    if isinstance(sample, Mapping):
        output = model(**sample)
    else:
        output = model(*sample) if isinstance(sample, tuple | list) else model(sample)
    loss = output.get("loss") if isinstance(output, Mapping) else None
    return output if loss is None else loss


def plan(
    model: nn.Module,
    sample: Any,
    optimizer: Any = "adamw",
    *,
    loss: Callable[[Any, Any], Any] | None = None,
    batch_size: int | None = None,
    micro_batch: int | None = None,
    device: torch.device | str | None = None,
    devices: int | None = None,
    per_host: int | None = None,
    memory: int | str | None = None,
    host_memory: int | str | None = None,
    disk: int | str | None = None,
    network: int | str | None = None,
    calibrate: bool = False,
    **fields: Any,
) -> Plan:
    """Predict the memory and time of training `model`, and find the fastest configurations that fit.

    `sample` is one micro-batch: a tensor, a tuple of arguments or a dict of keywords, or whatever `loss(model, sample)`
    takes. No weight is read or changed, so the model may be on the meta device or deferred. The other keywords are
    fields of `Config`: those given are kept, and the search chooses the rest. It needs no process group.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    sample = dict(sample) if isinstance(sample, Mapping) else sample
    batched = [leaf for leaf in private.tree_leaves(sample) if isinstance(leaf, torch.Tensor) and leaf.ndim]
    if not batched or not len(batched[0]):
        raise ConfigError("The sample must hold a tensor whose first dimension is the rows of one micro-batch.")
    config, rows = trace_config(fields), len(batched[0])
    kind = device_kind(device, whole_number(devices, "devices", MOST_ROWS), memory)
    half = config.precision != "fp32" and (bool(config.precision) or any(p.itemsize == 2 for p in model.parameters()))
    machine = machine_of(kind, half, devices, per_host, memory, host_memory, disk, network, attention_of(model))
    whole_number(batch_size, "batch_size", MOST_ROWS), whole_number(micro_batch, "micro_batch", MOST_ROWS)
    if batch_size is None:
        micro_batch = micro_batch or rows
        batch_size = micro_batch * machine.devices
    with packing(model, keep=False):
        workload = Workload(model, loss or _forward, sample, rows, optimizer, config, machine.gpu)
    machine = calibrated(machine, kind, workload) if calibrate else machine
    return plan_of(Space(workload, machine, fields, batch_size, micro_batch), type(model).__name__)
