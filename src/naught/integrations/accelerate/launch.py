"""Takes over a job that `accelerate launch` started for FSDP or DeepSpeed. It passes its settings as variables."""

from __future__ import annotations

import os
import warnings
from typing import Any

import torch
from accelerate.state import AcceleratorState, PartialState

from naught.config import Config
from naught.errors import ConfigError, NaughtWarning
from naught.integrations.choice import Choice, normalized

_LAUNCHED_FOR = "NAUGHT_LAUNCHED_FOR"  # keeps what accelerate's switches said before they were turned off
_REFUSED = {
    "ACCELERATE_USE_MEGATRON_LM": "distributed_type: MEGATRON_LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "parallelism_config",
    "FSDP_IGNORED_MODULES": "fsdp_ignored_modules",
    "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES": "deepspeed_moe_layer_cls_names",
}
# In the order of their numbers, which older files give. Each has its stage, and whether every host is a replica.
_STRATEGIES = {
    "FULL_SHARD": (3, False),
    "SHARD_GRAD_OP": (2, False),
    "NO_SHARD": (0, False),
    "HYBRID_SHARD": (3, True),
    "HYBRID_SHARD_ZERO2": (2, True),
}


def _value(name: str) -> str | None:
    value = os.environ.get(name, "")
    return None if value.lower() in ("", "none") else value


def _is_on(name: str) -> bool:
    return (_value(name) or "0").lower() not in ("0", "false", "no", "off")


def take_over() -> bool:
    """Keep accelerate from starting another sharding library. Return whether its state was dropped to that end."""
    for variable, key in _REFUSED.items():
        if _is_on(variable):
            raise ConfigError(f"naught cannot honour `{key}` of the launch configuration. Take it out of the file.")
    for library in "FSDP", "DEEPSPEED":
        if _is_on(f"ACCELERATE_USE_{library}"):
            os.environ.update({f"ACCELERATE_USE_{library}": "false", _LAUNCHED_FOR: library})
    unfit = {"FSDP", "DEEPSPEED"}
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not torch.accelerator.is_available():
        # Left to itself, accelerate takes each of these ranks for the only one, and gives all the same data.
        os.environ["ACCELERATE_USE_CPU"] = "true"
        unfit.add("NO")
    kind = PartialState._shared_state.get("distributed_type")
    if kind is None or kind.value not in unfit:
        return False
    AcceleratorState._reset_state(reset_partial_state=True)
    return True


def choose(given: Any) -> Choice:
    """Return what the program asks for, else what the launch configuration does, else the defaults."""
    library = os.environ.get(_LAUNCHED_FOR)
    if given is None:
        return Config() if library is None else _fsdp() if library == "FSDP" else _deepspeed()
    if library is not None and os.environ.get("RANK", "0") == "0":
        warnings.warn(
            f"The program configures naught itself, so the {library.lower()}_config of the launch configuration is "
            "not used.",
            NaughtWarning,
            stacklevel=1,
        )
    return normalized(given)


def _fsdp() -> Config:
    reshard = (_value("FSDP_RESHARD_AFTER_FORWARD") or "true").upper()
    if _value("FSDP_VERSION") == "2":
        name = "FULL_SHARD" if reshard == "TRUE" else "SHARD_GRAD_OP"
    else:  # the first version has two keys for it, and the launcher fills in both
        named = [reshard, (_value("FSDP_SHARDING_STRATEGY") or "FULL_SHARD").upper()]
        name = next((each for each in named if each not in ("TRUE", "FALSE", "FULL_SHARD", "1")), "FULL_SHARD")
    name = {str(number): each for number, each in enumerate(_STRATEGIES, 1)}.get(name, name)
    if name not in _STRATEGIES:
        raise ConfigError(f"fsdp_sharding_strategy is {name!r}, which is not one of {', '.join(_STRATEGIES)}.")
    stage, hybrid = _STRATEGIES[name]
    ranks, offload = int(os.environ.get("WORLD_SIZE", 1)), _is_on("FSDP_OFFLOAD_PARAMS")
    recompute = _is_on("FSDP_ACTIVATION_CHECKPOINTING")
    return Config(
        stage=stage,
        replicas=ranks // int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) if hybrid else 1,
        offload_optimizer="cpu" if offload else None,
        offload_parameters="cpu" if offload and stage == 3 else None,
        recompute=recompute,
        offload_activations="cpu" if recompute and _is_on("FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD") else None,
    )


def _deepspeed() -> str | dict[str, Any]:
    if file := _value("ACCELERATE_DEEPSPEED_CONFIG_FILE"):
        return file
    zero: dict[str, Any] = {"stage": _value("ACCELERATE_DEEPSPEED_ZERO_STAGE") or 2}
    for part in "optimizer", "param":
        prefix = f"ACCELERATE_DEEPSPEED_OFFLOAD_{part.upper()}"
        if device := _value(f"{prefix}_DEVICE"):
            path = _value(f"{prefix}_NVME_PATH") if device == "nvme" else None
            zero[f"offload_{part}"] = {"device": device} | ({"nvme_path": path} if path else {})
    return {
        "zero_optimization": zero,
        "gradient_accumulation_steps": _value("ACCELERATE_GRADIENT_ACCUMULATION_STEPS") or "auto",
        "gradient_clipping": _value("ACCELERATE_GRADIENT_CLIPPING") or "auto",
    }
