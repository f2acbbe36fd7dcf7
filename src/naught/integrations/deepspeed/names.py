"""The names in each of DeepSpeed's modules that programs use, and what stands for them."""

from __future__ import annotations

import enum
from typing import Any

import torch
import torch.distributed as dist

from naught.deepspeed_config import scheduler
from naught.errors import ConfigError, UsageError
from naught.integrations.deepspeed import accelerator, checkpointing, comm, leaves, ops, reporting, tensors, zero
from naught.integrations.deepspeed.dataloader import RepeatingLoader
from naught.integrations.deepspeed.engine import DeepSpeedEngine
from naught.integrations.deepspeed.entry import add_config_arguments, initialize

VERSION = "0.20.3"  # the release whose behaviour the stand-in has

_PIPELINE = "Shard the ordinary model with pipeline_parallel, and train it with naught.forward_backward."
_INFERENCE = "For a model that one device cannot hold, call initialize at stage 3 without an optimizer."
_TENSOR = "Set tensor_parallel.autotp_size in the config, and call initialize alone."
_OPTIMIZER = "initialize returns the torch optimizer itself, and shards any that it is given."
_CONVERSION = "naught's checkpoints load as they are: use naught.load on a plain model, or the command `naught export`."
_KERNELS = "naught compiles nothing. Use torch's own layers and optimizers."
_SEQUENCES = "Set sequence_parallel_size in the config, and give the ordinary model whole batches."

# What to use in the place of anything under these names.
ADVICE = {
    **dict.fromkeys(("pipe", "runtime.pipe", "PipelineModule", "PipelineEngine"), _PIPELINE),
    **dict.fromkeys(("inference", "init_inference", "runtime.hybrid_engine", "DeepSpeedHybridEngine"), _INFERENCE),
    **dict.fromkeys(("module_inject", "tp_model_init", "runtime.tensor_parallel"), _TENSOR),
    **dict.fromkeys(("runtime.zero.stage3", "runtime.zero.stage_1_and_2", "runtime.base_optimizer"), _OPTIMIZER),
    **dict.fromkeys(("runtime.fp16", "runtime.bf16_optimizer"), _OPTIMIZER),
    **dict.fromkeys(("utils.zero_to_fp32", "checkpoint"), _CONVERSION),
    **dict.fromkeys(("sequence", "runtime.sequence_parallel"), _SEQUENCES),
    "ops": _KERNELS,
    "moe": "Use an nn.ModuleList of experts: naught's expert_parallel and expert_plan deal it over the ranks.",
    "profiling": "Use torch.utils.flop_counter.FlopCounterMode, or naught.plan.",
    "launcher": "naught run starts the ranks, and joins those of torchrun.",
    "runtime.zero.tiling": "Use nn.Linear, and for a large head naught.chunked_cross_entropy.",
    "runtime.config": "Pass initialize the path or the dict. naught.deepspeed.read parses one.",
}


def _absent(under: str, words: str, advice: str | None = None) -> dict[str, Any]:
    """Classes and functions that a program may import and test for, as many do at their top, but not call."""

    def placeholder(name: str) -> type:
        def refuse(cls: type, *args: Any, **kwargs: Any) -> None:
            raise UsageError(f"naught has no counterpart of DeepSpeed's {name}. {advice or ADVICE[under]}")

        return type(name, (), {"__new__": refuse})

    return {name: placeholder(name) for name in words.split()}


def _of(source: Any, words: str | None = None) -> dict[str, Any]:
    return {name: getattr(source, name) for name in (source.__all__ if words is None else words.split())}


def _schedule(name: str) -> Any:
    def build(optimizer: torch.optim.Optimizer, **params: Any) -> Any:
        return scheduler.scheduler_of(name, params).build(optimizer)

    return build


def _split_for_experts(param_groups: Any, max_group_size: int | None = None) -> list[dict[str, Any]]:
    """No parameter is an expert of DeepSpeed's MoE layer, so the groups stay as they are."""
    return [param_groups] if isinstance(param_groups, dict) else list(param_groups)


def _own_storages(item: Any, device: torch.device | str = "cpu") -> Any:
    if isinstance(item, list | tuple):
        return type(item)(_own_storages(each, device) for each in item)
    if isinstance(item, dict):
        return type(item)({key: _own_storages(each, device) for key, each in item.items()})
    return item.detach().to(device, copy=True) if isinstance(item, torch.Tensor) else item


def _get_nested(root: Any, name: str) -> Any:
    return root if not name else _get_nested(getattr(root, name.partition(".")[0]), name.partition(".")[2])


def _set_nested(root: Any, name: str, value: Any) -> None:
    setattr(_get_nested(root, name.rpartition(".")[0]), name.rpartition(".")[2], value)


_SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]
_STATES = "optim_states hp_params lp_params lp_grads contiguous_grad_buffer"
_pipe = _absent("pipe", "PipelineModule PipelineEngine LayerSpec TiedLayerSpec")
_inference = _absent("inference", "init_inference InferenceEngine DeepSpeedHybridEngine")
_wrappers = _absent("runtime.base_optimizer", "DeepSpeedOptimizer ZeROOptimizer")
_flops = _absent("profiling", "FlopsProfiler get_model_profile")
_nested = {"recursive_getattr": _get_nested, "recursive_setattr": _set_nested}
_logging = _of(reporting, "logger log_dist")
_zero = _of(zero, "Init MiCS_Init GatheredParameters ZeroParamStatus register_external_parameter")
_zero |= _of(zero, "unregister_external_parameter is_zero_param")
_checkpointing = _of(checkpointing, "checkpoint non_reentrant_checkpoint configure is_configured")
_comm = _of(comm, "init_distributed get_local_rank get_world_group")
_adam, _lion, _lamb = _of(ops.adam, "FusedAdam DeepSpeedCPUAdam"), {"FusedLion": ops.FusedLion}, _of(ops, "FusedLamb")

_TREE: dict[str, dict[str, Any]] = {
    "": {
        **{"initialize": initialize, "add_config_arguments": add_config_arguments, "DeepSpeedEngine": DeepSpeedEngine},
        **{"RepeatingLoader": RepeatingLoader, "DeepSpeedConfigError": ConfigError},
        **dict.fromkeys(("__version__", "version"), VERSION),
        **{
            f"__version_{part}__": int(n)
            for part, n in zip(("major", "minor", "patch"), VERSION.split("."), strict=True)
        },
        **_of(comm, "init_distributed"),
        **_of(accelerator, "get_accelerator"),
        **_logging,
        **_pipe,
        **_inference,
        **_wrappers,
        **_absent("tp_model_init", "tp_model_init"),
        **_absent("runtime.config", "DeepSpeedConfig"),
        **_absent("ops", "DeepSpeedTransformerLayer DeepSpeedTransformerConfig"),
        **_absent("", "OnDevice", "Use torch.device as a context manager, or zero.Init."),
    },
    **dict.fromkeys(("accelerator", "accelerator.real_accelerator"), _of(accelerator, "get_accelerator")),
    **dict.fromkeys(("checkpointing", "runtime.activation_checkpointing.checkpointing"), _checkpointing),
    "checkpoint.utils": {"clone_tensors_for_torch_save": _own_storages},
    **dict.fromkeys(("comm", "comm.comm"), _comm),
    "compression.helper": _nested,
    "launcher.runner": {"DEEPSPEED_ENVIRONMENT_NAME": ".deepspeed_env"},
    "moe.layer": _absent("moe", "MoE"),
    "moe.utils": {
        "is_moe_param": lambda param: False,
        "has_moe_layers": lambda model: (False, 0),
        "split_params_into_different_moe_groups_for_optimizer": _split_for_experts,
    },
    "ops": _lion | _lamb,
    **dict.fromkeys(("ops.adam", "ops.adam.fused_adam", "ops.adam.cpu_adam"), _adam),
    "ops.adagrad": {"DeepSpeedCPUAdagrad": torch.optim.Adagrad},
    "ops.lamb": _lamb,
    "ops.lion": _lion | {"DeepSpeedCPULion": ops.FusedLion},
    **dict.fromkeys(("pipe", "runtime.pipe", "runtime.pipe.module", "runtime.pipe.engine"), _pipe),
    **dict.fromkeys(("profiling.flops_profiler", "profiling.flops_profiler.profiler"), _flops),
    "runtime": _wrappers,
    "runtime.base_optimizer": _wrappers,
    "runtime.dataloader": {"RepeatingLoader": RepeatingLoader},
    "runtime.engine": {"DeepSpeedEngine": DeepSpeedEngine},
    "runtime.hybrid_engine": _inference,
    "runtime.lr_schedules": {"VALID_LR_SCHEDULES": _SCHEDULES} | {name: _schedule(name) for name in _SCHEDULES},
    "runtime.utils": _of(reporting, "see_memory_usage"),
    **dict.fromkeys(("zero", "runtime.zero", "zero.partition_parameters", "runtime.zero.partition_parameters"), _zero),
    "runtime.zero.config": {
        "ZeroStageEnum": enum.IntEnum("ZeroStageEnum", "disabled optimizer_states gradients weights", start=0)
    },
    "runtime.zero.offload_config": {
        "OffloadDeviceEnum": enum.Enum("OffloadDeviceEnum", {n: n for n in ("none", "cpu", "nvme")}, type=str),
        "OffloadStateTypeEnum": enum.Enum("OffloadStateTypeEnum", {n: n for n in _STATES.split()}, type=str),
    },
    "runtime.zero.stage3": _absent("runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3"),
    "runtime.zero.stage_1_and_2": _absent("runtime.zero.stage3", "DeepSpeedZeroOptimizer"),
    "utils": {"RepeatingLoader": RepeatingLoader} | _logging | _nested | _of(tensors) | _of(leaves),
    "utils.groups": {
        "_get_data_parallel_group": comm.get_world_group,
        "_get_data_parallel_rank": dist.get_rank,
        "_get_data_parallel_world_size": dist.get_world_size,
    },
    "utils.logging": _logging,
    "utils.tensor_fragment": _of(tensors),
    "utils.timer": _of(reporting, "ThroughputTimer"),
    "utils.zero_to_fp32": _absent(
        "checkpoint",
        "get_fp32_state_dict_from_zero_checkpoint convert_zero_checkpoint_to_fp32_state_dict "
        "load_state_dict_from_zero_checkpoint",
    ),
}

# By full name, with the packages on the way to each.
MODULES = {
    ".".join(["deepspeed", *parts[:length]]): _TREE.get(".".join(parts[:length]), {})
    for parts in (path.split(".") for path in _TREE if path)
    for length in range(len(parts) + 1)
}
FALLBACKS = dict.fromkeys(("deepspeed.comm", "deepspeed.comm.comm"), dist)
