"""Makes the plan that the flags of `naught plan` ask for."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from naught.config import Config
from naught.errors import ConfigError
from naught.planning.entry import calibrated, trace_config
from naught.planning.hosts import device_kind, machine_of, usual_precision
from naught.planning.language import language_workload, skeleton_of, with_lora
from naught.planning.plan import Plan, plan_of
from naught.planning.result import as_flags
from naught.planning.search import Space
from naught.planning.transformer import transformer_of
from naught.weights.quantizing import quantize_base

_SHAPE = ("parameters", "layers", "width", "heads", "vocabulary")
_MACHINE = ("devices", "per_host", "memory", "host_memory", "disk", "network")
_IN_TRAIN = {  # the optimizers that `naught train` has no name for
    **{name.lower(): {"optimizer": f"torch.optim.{name}"} for name in ("Adam", "Adagrad", "RMSprop")},
    "sgd-momentum": {"optimizer": "sgd", "optimizer_args": "momentum=0.9"},
}
_SEQUENCE = 1024
_ROWS = 4  # for each device, where neither a batch nor a micro-batch is given


def _paper_precisions(given: Mapping[str, Any], kind: str) -> dict[str, str]:
    """The paper's accounting is for 16-bit weights and 16-bit gradients."""
    if given.get("state_precision", "fp32") != "fp32":
        raise ConfigError("--paper counts fp32 optimizer state, but --state-precision is given. Leave one out.")
    for name in "precision", "grad_precision":
        if given.get(name) == "fp32":
            flags = " ".join(as_flags({name: "fp32"}))
            raise ConfigError(f"--paper counts 16-bit weights and gradients, but {flags} is given. Leave one out.")
    half = given.get("precision") or given.get("grad_precision") or usual_precision(kind).replace("fp32", "bf16")
    return {"precision": half, "grad_precision": half}


def plan_for(given: Mapping[str, Any]) -> Plan:
    name, kind = given.get("model"), device_kind(given.get("device"), given.get("devices"), given.get("memory"))
    known = {field.name for field in dataclasses.fields(Config)} - {"device"}
    defaults = _paper_precisions(given, kind) if given.get("paper") else {"precision": usual_precision(kind)}
    fields = {**defaults, **{key: value for key, value in given.items() if key in known}}
    config = trace_config(fields)
    attention, hardware = given.get("attn_implementation", "sdpa"), {key: given.get(key) for key in _MACHINE}
    machine = machine_of(kind, config.precision != "fp32", **hardware, attention=attention)
    if attention == "eager" and not name:
        raise ConfigError("--attn-implementation eager is for a named model. Give one, or leave the flag out.")
    model: Any = skeleton_of(name) if name else transformer_of(*map(given.get, _SHAPE))
    if attention == "eager":
        model.set_attn_implementation(attention)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) if name else None
    context = context if context and context > 0 else None
    sequence = given.get("sequence") or min(_SEQUENCE, context or _SEQUENCE)
    if context and sequence > context:
        raise ConfigError(f"--sequence is {sequence}, but {name} has {context} positions. Lower --sequence.")
    if "base_precision" in given:
        if not name or "lora" not in given or given.get("paper"):
            raise ConfigError(
                "--base-precision quantizes a named model under --lora. Give both, and leave --paper out."
            )
        quantize_base(model, given["base_precision"])
    if "lora" in given:
        with_lora(model, given["lora"])
    chunked = given.get("loss", "chunked") == "chunked"
    workload = language_workload(model, sequence, given.get("optimizer", "adamw"), config, machine.gpu, chunked)
    workload.paper_accounting = bool(given.get("paper"))
    if "activation_factor" in given:
        workload.assume_kept(given["activation_factor"])
    if given.get("compile"):
        workload.assume_compiled()
    machine = calibrated(machine, kind, workload) if given.get("calibrate") else machine
    batch_size = given.get("batch_size") or machine.devices * given.get("micro_batch", _ROWS)
    flags = {"model": name or "MODEL", "data": "FILE", "sequence": sequence}
    flags |= {key: given[key] for key in ("lora", "base_precision", "attn_implementation", "compile") if key in given}
    if (optimizer := given.get("optimizer", "adamw").lower()) != "adamw":
        flags |= _IN_TRAIN.get(optimizer, {"optimizer": optimizer})
    space = Space(workload, machine, fields, batch_size, given.get("micro_batch"))
    plan = plan_of(space, name or f"a plain decoder, {model.title}", as_flags(flags))
    remedies = list(plan.remedies)
    if remedies and name and "lora" in given and not given.keys() & {"base_precision", "paper", "calibrate"}:
        with contextlib.suppress(ConfigError):  # bitsandbytes may be missing, or the model quantized already
            if plan_for({**given, "base_precision": "nf4"}).best:
                remedies.insert(-1, "It fits with --base-precision nf4, which changes the result.")
    return dataclasses.replace(plan, remedies=remedies, tokens=given.get("tokens"))
