"""TrainingArguments under naught: which are refused, and how they combine with a `Config` or a DeepSpeed file."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import transformers
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from naught import deepspeed_config
from naught.config import Config
from naught.errors import ConfigError
from naught.integrations import choice, stepwise
from naught.integrations.accelerate import launch
from naught.integrations.accelerate.accelerator import precision_of

_REFUSED = {
    "fsdp": "naught takes FSDP's place. Leave it out, and set the stage in naught=naught.Config(...)",
    "parallelism_config": "naught has its own mesh. Set tensor_parallel or sequence_parallel in naught=Config(...)",
    "save_on_each_node": "all ranks write one checkpoint together. Give an output_dir that all hosts share",
    "enable_jit_checkpoint": "the signal reaches the ranks in different steps. Set save_steps",
    "ddp_broadcast_buffers": "after the start each rank keeps its own buffers, and rank 0's are saved. Leave it out",
    "activation_offloading": 'naught does that itself. Set recompute=True and offload_activations="cpu" in its Config',
}
_NAMES = {
    "micro_batch": "per_device_train_batch_size",
    "accumulation": "gradient_accumulation_steps",
    "clip": "max_grad_norm",
    "precision": "the precision of the TrainingArguments",
    "lr": "learning_rate",
    "betas": "(adam_beta1, adam_beta2)",
    "eps": "adam_epsilon",
    "weight_decay": "weight_decay",
    "warmup_steps": "warmup_steps",
    "total_steps": "the run's number of steps",
}


class ArgumentsMixin:
    """Keeps DeepSpeed and FSDP out of TrainingArguments, so that `deepspeed=` works without DeepSpeed installed."""

    # No annotations here: HfArgumentParser would take them for the types of the arguments.

    def __post_init__(self) -> None:
        launch.take_over()
        with _without_deepspeed(self):
            super().__post_init__()  # type: ignore[misc]


class TrainingArguments(ArgumentsMixin, transformers.TrainingArguments):
    """transformers' TrainingArguments, whose `deepspeed` is for naught to read."""


@contextlib.contextmanager
def _without_deepspeed(args: Any) -> Iterator[None]:
    file, args.deepspeed = args.deepspeed, None
    try:
        yield
    finally:
        args.deepspeed = file


@contextlib.contextmanager
def taken_over(args: Any) -> Iterator[None]:
    """Undo what the stock TrainingArguments have set up for another library, and hide their `deepspeed` meanwhile."""
    with _without_deepspeed(args):
        if args.deepspeed_plugin is not None:
            args.deepspeed_plugin = args.hf_deepspeed_config = None
            unset_hf_deepspeed_config()
        if launch.take_over():
            vars(args).pop("_setup_devices", None)
            args._setup_devices  # noqa: B018
        yield


def check(args: Any) -> None:
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise ConfigError(f"naught cannot honour {name}: {reason}.")
    name = getattr(args.optim, "value", args.optim)
    if "lomo" in name or name.endswith("layerwise"):
        raise ConfigError(
            f'naught cannot honour optim="{name}": it updates the weights during backward. Choose another, such as '
            '"adamw_torch".'
        )
    if name.startswith(("galore", "apollo")) and args.save_strategy != "no" and not args.save_only_model:
        raise ConfigError(
            f'A checkpoint cannot hold the projectors of optim="{name}", which are objects. Set save_only_model=True, '
            'or save_strategy="no".'
        )
    if args.n_gpu > 1:
        raise ConfigError(
            f"The Trainer would spread this one process over {args.n_gpu} GPUs, but a rank of naught has one. Start "
            f"the program with torchrun --nproc-per-node {args.n_gpu}, or set CUDA_VISIBLE_DEVICES to one GPU."
        )


def settings_of(source: deepspeed_config.Source, args: Any, steps: int | None = None) -> deepspeed_config.Settings:
    """Fill in "auto", and refuse other values that contradict `args`, as the Trainer does for DeepSpeed."""
    auto = deepspeed_config.Auto(
        micro_batch=args.per_device_train_batch_size,
        accumulation=args.gradient_accumulation_steps,
        clip=max(0, args.max_grad_norm or 0),
        precision=precision_of(args.mixed_precision),
        lr=args.learning_rate,
        betas=(args.adam_beta1, args.adam_beta2),
        eps=args.adam_epsilon,
        weight_decay=args.weight_decay,
        warmup_steps=None if steps is None else max(1, args.get_warmup_steps(steps)),
        total_steps=steps,
    )
    return choice.read_matching(source, auto, _NAMES)


def config_of(chosen: choice.Choice, args: Any) -> Config:
    if isinstance(chosen, Config):
        config = chosen
    else:
        settings = settings_of(chosen, args)
        config = choice.config_of(settings)
        settings.batch.over(max(1, args.world_size // config.ranks_per_batch))
        replaced = []
        if settings.optimizer is not None and not args.optim.startswith("adamw_torch"):
            replaced.append("Its optimizer takes the place of `optim`.")
        if settings.scheduler is not None and args.lr_scheduler_type != "linear":
            replaced.append("Its scheduler takes the place of `lr_scheduler_type`.")
        settings.warn(*replaced)
    if config.timeout == Config.timeout:
        config = dataclasses.replace(config, timeout=args.ddp_timeout)
    precision = precision_of(args.mixed_precision)
    config = stepwise.fitted(config, args.device, precision, f"{precision}=True in {type(args).__name__}")
    for name in "bf16", "fp16":
        if getattr(args, f"{name}_full_eval") and config.precision != name:
            raise ConfigError(
                f"naught cannot honour {name}_full_eval: a sharded model evaluates in the precision that it trains "
                f"in. Set {name}=True, or leave {name}_full_eval out."
            )
    return config
