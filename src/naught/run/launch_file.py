"""Reads a configuration file of `accelerate launch`, into the variables by which that passes it to a program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from naught import textfile
from naught.errors import ConfigError, require, suggestion

_LONGEST = 2**16  # characters
_KINDS = ("DEEPSPEED", "FSDP", "MULTI_GPU", "MULTI_CPU", "NO")
_DEEPSPEED = {
    **{key: f"ACCELERATE_{key.upper()}" for key in ("gradient_accumulation_steps", "gradient_clipping")},
    **{key: f"ACCELERATE_{key.upper()}" for key in ("deepspeed_config_file", "deepspeed_moe_layer_cls_names")},
    **{
        key: f"ACCELERATE_DEEPSPEED_{key.upper()}"
        for key in ("zero_stage", "offload_optimizer_device", "offload_param_device")
    },
    **{
        f"offload_{of}_nvme_path": f"ACCELERATE_DEEPSPEED_OFFLOAD_{of.upper()}_NVME_PATH"
        for of in ("optimizer", "param")
    },
}
# How DeepSpeed starts its ranks, builds a model and saves it. None of these changes the result.
_DEEPSPEED_IDLE = (
    *("zero3_init_flag", "zero3_save_16bit_model", "deepspeed_multinode_launcher", "deepspeed_hostfile"),
    *("deepspeed_exclusion_filter", "deepspeed_inclusion_filter"),
)
_IDLE = (
    *("compute_environment", "debug", "downcast_bf16", "enable_cpu_affinity", "machine_rank", "main_process_ip"),
    *("main_process_port", "main_training_function", "rdzv_backend", "same_network", "ipex_config", "mpirun_config"),
    *("tpu_env", "tpu_name", "tpu_use_cluster", "tpu_use_sudo", "tpu_vm", "tpu_zone", "commands", "command_file"),
)
_READ = ("distributed_type", "mixed_precision", "num_processes", "num_machines", "gpu_ids", "use_cpu")
_SECTIONS = ("deepspeed_config", "fsdp_config", "dynamo_config")
_REFUSED = ("parallelism_config", "megatron_lm_config", "fp8_config")


@dataclass(frozen=True)
class LaunchFile:
    variables: dict[str, str]
    ranks: int | None = None
    hosts: int = 1
    cpu: bool = False


def read(path: str) -> LaunchFile:
    yaml = require("yaml", "trainer", "--config-file")
    text = textfile.read_text(path, _LONGEST)
    try:
        # Every value stays text, so that `no` is not false. Tabs, which JSON files have, mean nothing in this file.
        document = yaml.load(text.expandtabs(2), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path} is neither YAML nor JSON: {' '.join(str(error).split())}") from None
    try:
        return _settings(document)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _settings(document: Any) -> LaunchFile:
    if not isinstance(document, Mapping) or "distributed_type" not in document:
        raise ConfigError(
            "it has no distributed_type, so it is no file of `accelerate launch`. A DeepSpeed config is an argument of "
            "the program, and goes after the script."
        )
    values = _values("", {k: v for k, v in document.items() if k not in (*_SECTIONS, *_REFUSED, *_IDLE)}, _READ)
    kind = values.get("distributed_type", "no").upper()
    if kind not in _KINDS:
        raise ConfigError(f"distributed_type is {kind}, which is not one of {', '.join(_KINDS)}.")
    for key in (key for key in _REFUSED if not _is_empty(document.get(key))):
        raise ConfigError(f"naught cannot honour `{key}`. Take it out of the file.")
    variables = {f"ACCELERATE_USE_{kind}": "true"} if kind in ("DEEPSPEED", "FSDP") else {}
    if kind == "DEEPSPEED":
        section = _values("deepspeed_config.", document.get("deepspeed_config"), (*_DEEPSPEED, *_DEEPSPEED_IDLE))
        variables |= {_DEEPSPEED[key]: value for key, value in section.items() if key in _DEEPSPEED}
    for key, value in _values("fsdp_config.", document.get("fsdp_config") if kind == "FSDP" else None).items():
        variables["FSDP_" + key.removeprefix("fsdp_").upper()] = value
    for key, value in _values("dynamo_config.", document.get("dynamo_config")).items():
        variables["ACCELERATE_DYNAMO_" + key.removeprefix("dynamo_").upper()] = value
    if (precision := values.get("mixed_precision", "no").lower()) not in ("no", "false", "bf16", "fp16"):
        raise ConfigError(f"mixed_precision is {precision}, which is not one of no, bf16, fp16.")
    if precision in ("bf16", "fp16"):
        variables["ACCELERATE_MIXED_PRECISION"] = precision
    if values.get("gpu_ids", "all") != "all":
        variables["CUDA_VISIBLE_DEVICES"] = values["gpu_ids"].replace(" ", "")
    cpu = kind == "MULTI_CPU" or values.get("use_cpu", "").lower() in ("true", "yes")
    return LaunchFile(variables, _count(values, "num_processes"), _count(values, "num_machines") or 1, cpu)


def _is_empty(value: Any) -> bool:
    return not value or value in ("null", "~")


def _values(prefix: str, section: Any, known: tuple[str, ...] | None = None) -> dict[str, str]:
    """A section's values that are not null, with a list's joined by commas."""
    if _is_empty(section):
        return {}
    if not isinstance(section, Mapping):
        raise ConfigError(f"{prefix[:-1]} must be a section of indented keys.")
    values = {}
    for key, value in section.items():
        if known is not None and key not in known:
            advice = suggestion(key, (*known, *(() if prefix else (*_IDLE, *_SECTIONS)))) or " Remove it."
            raise ConfigError(f"{prefix}{key} is not a key of accelerate's.{advice}")
        parts = value if isinstance(value, list) else [value]
        if not all(isinstance(part, str) and "\0" not in part + key and "=" not in key for part in parts):
            raise ConfigError(f"{prefix}{key} must be a plain value.")
        if not _is_empty(value):
            values[key] = ",".join(parts)
    return values


def _count(values: Mapping[str, str], key: str) -> int | None:
    if values.get(key, "-1") == "-1":
        return None
    if not (values[key].isdecimal() and len(values[key]) < 8 and int(values[key])):
        raise ConfigError(f"{key} must be a whole number, 1 or more, not {values[key]}.")
    return int(values[key])
