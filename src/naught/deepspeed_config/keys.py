"""DeepSpeed's keys, old and new, and how each is treated: applied, ignored as tuning, or refused."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from naught.deepspeed_config.syntax import DEEPEST, is_comment
from naught.deepspeed_config.values import AUTO, Kind, checked, flag, number, one_of, plain, text, whole
from naught.errors import ConfigError, nearest, suggestion

ZERO = "zero_optimization."
MOST_KEYS = 1000  # in one section; the search for a suggestion is slow
_DEVICE = one_of("none", "cpu", "nvme")
DTYPE = one_of("fp32", "bf16", "fp16", float32="fp32", float="fp32", bfloat16="bf16", float16="fp16", half="fp16")

HONOURED: Mapping[str, Kind] = {
    "train_batch_size": whole(1),
    "train_micro_batch_size_per_gpu": whole(1),
    "gradient_accumulation_steps": whole(1),
    "gradient_clipping": number,
    "dataloader_drop_last": flag,
    "optimizer.type": text,
    "optimizer.params": plain,
    "scheduler.type": text,
    "scheduler.params": plain,
    "bf16.enabled": flag,
    "fp16.enabled": flag,
    "fp16.loss_scale": number,
    "fp16.initial_scale_power": whole(0, 60),
    "fp16.loss_scale_window": whole(0),
    "fp16.hysteresis": whole(0),
    "fp16.min_loss_scale": number,
    "data_types.grad_accum_dtype": DTYPE,
    "tensor_parallel.autotp_size": whole(0),
    "sequence_parallel_size": whole(1),
    "expert_parallel.enabled": flag,
    "expert_parallel.autoep_size": whole(1),
    ZERO + "stage": whole(0, 3),
    ZERO + "offload_optimizer.device": _DEVICE,
    ZERO + "offload_optimizer.nvme_path": text,
    ZERO + "offload_param.device": _DEVICE,
    ZERO + "offload_param.nvme_path": text,
    ZERO + "cpu_offload": flag,
    ZERO + "cpu_offload_param": flag,
    ZERO + "zero_hpz_partition_size": whole(0),
    ZERO + "zero_quantized_weights": flag,
    ZERO + "zero_quantized_gradients": flag,
    ZERO + "mics_shard_size": whole(-1),
}

RENAMED = {"bfloat16": "bf16", ZERO + "cpu_offload_params": ZERO + "cpu_offload_param"}

# These change speed, memory or logs, but not the result. A section's name stands for all its keys.
_TUNING = {
    "": """activation_checkpointing aio allgather_size autotuning comet comms_logger communication_data_type compile
        csv_monitor datastates disable_allgather disable_python_gc dump_state flops_profiler fp32_allreduce
        gradient_predivide_factor graph_harvesting hybrid_engine log_level memory_breakdown monitor_config nebula
        pipeline prescale_gradients seq_parallel_communication_data_type sparse_gradients steps_per_print tensorboard
        timers use_data_before_expert_parallelism vocabulary_size wall_clock_breakdown wandb
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer""",
    "optimizer.": "legacy_fusion",
    "fp16.": "auto_cast opt_level",
    "bf16.": """auto_cast check_grad_overflow check_overflow immediate_grad_update
        hysteresis initial_scale_power loss_scale loss_scale_window min_loss_scale""",
    "checkpoint.": "checkpoint_serialization load_universal parallel_write tag_validation writer",
    "tensor_parallel.": """dtype keep_module_on_host partition_config preset_model tp tp_grain_size tp_overlap_comm
        vocab_parallel_ce_backend vocab_parallel_embedding vocab_parallel_lm_head""",
    "expert_parallel.": """async_split_plan combine_impl comm_backend comm_max_tokens_per_rank comm_num_sm
        comm_qp_margin deferred_dw_flush_period deferred_dw_rows_per_expert disable_triton_grouped_mm expert_pattern
        expert_tensor_parallel_size expert_w1 expert_w2 expert_w3 gate_up_impl has_shared_experts moe_layer_pattern
        num_experts_attr overlap_weight_grad preset_model router_pattern row_weighting_impl shared_experts_gate_pattern
        shared_experts_pattern skip_recompute_combine top_k_attr use_grouped_mm validate_folding_routing""",
    ZERO: """allgather_bucket_size allgather_partitions compute_grad_norm contiguous_gradients
        cpu_offload_use_pin_memory elastic_checkpoint enable_sanity_checks ignore_unused_parameters leaf_module
        legacy_stage1 load_from_fp32_weights log_trace_cache_warnings memory_efficient_linear
        mics_hierarchical_params_gather overlap_comm override_module_apply parameter_alignment
        pipeline_loading_checkpoint reduce_bucket_size reduce_scatter reflow retain_gpu_grad_partition_until_step
        round_robin_gradients save_muon_momentum_buffer_in_memory sub_group_size use_multi_rank_bucket_allreduce""",
    ZERO + "stage3_": """allgather_sequential gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save
        max_live_parameters max_reuse_distance model_persistence_threshold module_granularity_threshold
        param_persistence_threshold prefetch_bucket_size use_all_reduce_for_fetch_params""",
    ZERO + "offload_param.": "buffer_count buffer_size max_in_cpu pin_memory",
    ZERO + "offload_optimizer.": """buffer_count cpuadam_cores_perc fast_init pin_memory pipeline pipeline_read
        pipeline_write ratio super_offload""",
}
TUNING = frozenset(
    spelling + name
    for prefix, names in _TUNING.items()
    for spelling in (prefix, prefix.removesuffix("stage3_"))
    for name in names.split()
)

_FP32_STATE = "keeps master weights and optimizer states in fp32"
_ROUTING = (
    *("expert_activation", "load_balance_coeff", "num_expert_groups", "num_limited_groups", "route_norm"),
    *("route_scale", "routed_scaling_factor", "score_apply", "score_func", "top_k"),
)
_SWITCH = object()  # the feature is off unless an "enabled" somewhere in its section is true

# These change the result. Each has the value that leaves its feature off, and what naught does instead.
REFUSED: Mapping[str, tuple[Any, str]] = {
    "amp": (_SWITCH, "has no Apex AMP. Enable bf16 or fp16 instead"),
    "torch_autocast": (_SWITCH, "applies it only in deepspeed.initialize. Enable bf16 or fp16 instead"),
    "compression_training": (_SWITCH, "neither prunes nor quantizes a model"),
    "quantize_training": (_SWITCH, "neither prunes nor quantizes a model"),
    "eigenvalue": (_SWITCH, "neither prunes nor quantizes a model"),
    "quantization": (_SWITCH, "neither prunes nor quantizes a model"),
    "weight_quantization": (None, "neither prunes nor quantizes a model"),
    "curriculum_learning": (_SWITCH, "does not choose or shorten your data"),
    "data_efficiency": (_SWITCH, "does not choose or shorten your data"),
    "progressive_layer_drop": (_SWITCH, "drops no layers"),
    "elasticity": (_SWITCH, "does not choose the batch size. Set train_batch_size instead"),
    **{
        f"expert_parallel.{name}": (1 if name == "route_scale" else None, "routes tokens as the model itself does")
        for name in _ROUTING
    },
    "sparse_attention": (None, "does not replace attention"),
    "gradient_allreduce_op": ("mean", "takes the mean over ranks. Multiply the loss instead"),
    "managed_gradient_accumulation": (True, "counts the micro-batches itself. Set gradient_accumulation_steps"),
    "checkpoint.use_node_local_storage": (False, "needs a checkpoint folder that all ranks see"),
    "data_types.param_dtype": (None, "takes the weights' dtype from bf16 and fp16"),
    "data_types.buffer_dtype": (None, "leaves buffers in the dtypes that they have"),
    "data_types.keep_in_fp32_modules": (None, "takes such modules as keep_fp32, and follows transformers' own lists"),
    "fp16.consecutive_hysteresis": (False, "restores the hysteresis only when the loss scale grows"),
    "fp16.fp16_master_weights_and_grads": (False, _FP32_STATE),
    "bf16.bf16_master_weights_and_grads": (False, _FP32_STATE),
    "bf16.bf16_optimizer_states": (False, _FP32_STATE),
    ZERO + "zero_quantized_nontrainable_weights": (False, "stores frozen weights in the compute precision"),
    ZERO + "zeropp_loco_param": (None, "does not have LoCo's error feedback"),
    ZERO + "zenflow": (None, "updates every weight in every step"),
}

_KEYS = sorted({*HONOURED, *TUNING, *REFUSED})
_SECTIONS = frozenset(key.rpartition(".")[0] for key in _KEYS) - {""}
_KNOWN = sorted({*_KEYS, *_SECTIONS}, key=lambda key: (key.count("."), key))


@dataclass
class ClassifiedKeys:
    """A configuration's keys by their dotted names."""

    values: dict[str, Any] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def classify_keys(document: Mapping[str, Any]) -> ClassifiedKeys:
    found = ClassifiedKeys()
    _section("", document, found)
    if found.notes and not found.values and not found.ignored:
        raise ConfigError(f"none of its keys is DeepSpeed's. Check that it is the right file. {found.notes[0]}")
    return found


def members(key: str, section: Any) -> list[tuple[str, Any]]:
    """Return a section's keys in lower case, with their values, but no comments and no nulls."""
    if not isinstance(section, Mapping):
        raise ConfigError(f"{key} must be a section in braces, not a {type(section).__name__}.")
    if len(section) > MOST_KEYS:
        raise ConfigError(f"{key or 'the top level'} has more than the limit of {MOST_KEYS:,} keys.")
    found: dict[str, Any] = {}
    for spelt, value in section.items():
        name = str(spelt).strip().lower()
        if value is not None and not is_comment(name) and found.setdefault(name, value) is not value:
            raise ConfigError(f"{key or 'the top level'} has the key {name} in two spellings. Keep one.")
    return list(found.items())


def _section(section: str, contents: Any, found: ClassifiedKeys) -> None:
    for name, value in members(section, contents):
        key = f"{section}.{name}" if section else name
        key = RENAMED.get(key, key)
        if key + "." == ZERO and isinstance(plain(value), bool):
            value = {"stage": int(plain(value))}  # the oldest spelling
        if key == "expert_parallel" and not _is_on(value, _SWITCH):
            continue
        if key in HONOURED:
            value = checked(key, HONOURED[key], value)
            if found.values.setdefault(key, value) is not value and found.values[key] != value:
                raise ConfigError(f"{key} is there in two spellings, with different values. Keep one.")
        elif key in REFUSED:
            off, instead = REFUSED[key]
            if _is_on(value, off):
                raise ConfigError(f"{key} would change the result, but naught {instead}. Remove the key to go on.")
        elif key in TUNING:
            found.ignored.append(key)
        elif key in _SECTIONS:
            _section(key, value, found)
        else:
            _unknown(section, name, found)


def _is_on(value: Any, off: Any, depth: int = 0) -> bool:
    if off is _SWITCH and isinstance(value, Mapping):
        if depth == DEEPEST:
            raise ConfigError(f"the nesting is deeper than the limit of {DEEPEST} levels.")
        parts = dict(members("a section", value))
        if "enabled" in parts:
            return _is_on(parts["enabled"], False)
        return any(_is_on(part, off, depth + 1) for part in parts.values() if isinstance(part, Mapping))
    value = plain(value)
    value = value.lower() if isinstance(value, str) else value
    return value not in (AUTO, off, None, {}, []) and (value is not False or off is True)


def _unknown(section: str, name: str, found: ClassifiedKeys) -> None:
    """Refuse a key that may have been meant to change the result, and note any other."""
    key = f"{section}.{name}" if section else name
    beside = {each.rpartition(".")[2]: each for each in _KNOWN if each.rpartition(".")[0] == section}
    meant = beside.get(nearest(name, beside, 0.75) or "")
    if meant is None and name not in ("enabled", "type", "params", "device", "dtype"):
        meant = next((each for each in _KNOWN if each.rpartition(".")[2] == name), None)
    if meant in TUNING:
        found.notes.append(f"{key} is not a DeepSpeed key. Did you mean {meant}? naught needs neither.")
    elif meant is not None:
        raise ConfigError(f"{key} is not a DeepSpeed key. Did you mean {meant}?")
    elif section:
        raise ConfigError(f"{key} is not a DeepSpeed key.{suggestion(name, beside) or ' Remove it.'}")
    else:  # Scripts keep settings of their own at the top level.
        found.notes.append(f"{key} is not a DeepSpeed key, and DeepSpeed ignores it too.{suggestion(name, beside)}")
