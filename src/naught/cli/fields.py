"""The fields of `Config` as flags."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
from typing import Any

from naught.cli.parser import suggestion
from naught.config import CHOICES
from naught.errors import ConfigError
from naught.sizes import byte_count

# Every field of `Config` gets a flag, with or without a line here.
_HELP = {
    "stage": ("", "shard nothing (0), optimizer states (1), gradients too (2), or weights too (3, the default)"),
    "precision": ("", "of the computation (default: bf16 where the hardware has instructions for it, else fp32)"),
    "keep_fp32": ("NAME", "modules or parameters that compute in fp32, by class or by the end of their name"),
    "grad_precision": ("", "of the gradients (default: fp32)"),
    "state_precision": ("", "of the optimizer's state between steps; changes the result (default: fp32)"),
    "loss_scale": ("dynamic|X", "for fp16 (default: dynamic)"),
    "device": ("cpu|cuda|cuda:N", "where to compute (default: a GPU per rank if there are any)"),
    "transport": ("", "shared memory between CPU ranks, or torch.distributed alone (default: auto)"),
    "units": ("CLASS", "the module classes to gather and release as one (default: found automatically)"),
    "elementwise": ("", "whether the optimizer treats each value alone (default: true, as AdamW does)"),
    "recompute": ("FRACTION", "recompute activations in backward, for all units or a fraction of them"),
    "offload_optimizer": ("", "where to keep optimizer states and gradients"),
    "offload_parameters": ("", "where to keep the weights; needs stage 3"),
    "offload_activations": ("", "where to keep what --recompute saves"),
    "offload_folder": ("FOLDER", "for offload to disk (default: OUTPUT/offload)"),
    "tensor_parallel": ("N", "ranks that split each layer (default: 1)"),
    "tensor_plan": ("JSON", "styles by module name, for a model without a plan of its own"),
    "partition_activations": ("", "divide what --recompute saves among the tensor ranks"),
    "pipeline_parallel": ("N", "ranks that each hold some of the layers (default: 1)"),
    "schedule": ("", "the order of a pipeline's work (default: rounds at stages 2 and 3)"),
    "chunks": ("N", "runs of layers on each pipeline rank (default: chosen from the model)"),
    "round_size": ("N", "micro-batches that pass through a unit or a pipeline's chunk while it is gathered"),
    "replicas": ("N", "groups of ranks that each shard a whole copy of the model (default: 1)"),
    "sequence_parallel": ("N", "ranks that share each sequence (default: 1)"),
    "sequence_tile": ("N", "tokens that MLPs and norms take at a time (default: 16384 with --sequence-parallel)"),
    "expert_parallel": ("N", "ranks over which the experts of a mixture are dealt (default: 1)"),
    "expert_plan": ("NAME", "the modules that hold experts, for a model without a plan of its own"),
    "keep_gathered": ("SIZE", "memory for units that stay gathered between passes, such as 2GB (default: 0)"),
    "host_copy": ("", "keep one copy of the weights on each host, so that they cross between hosts once a step"),
    "quantize": ("", "send weights, gradients or both as 8-bit integers; changes the result"),
    "timeout": ("SECONDS", "how long to wait for another rank (default: 1800)"),
}
_WORDS = {"none": None, "true": True, "false": False}


def _value(word: str) -> Any:
    """Read a field of `Config`: none, true, false, a number, JSON, or else a word."""
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    for read in (int, float, json.loads):
        with contextlib.suppress(ValueError):
            return read(word)
    return word


def _size(word: str) -> int:
    try:
        return 0 if word.lower() in ("0", "none") else byte_count(word, "it")
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _one_of(choices: tuple[Any, ...]) -> Any:
    words = {str(choice).lower(): choice for choice in choices}

    def read(word: str) -> Any:
        if word.lower() not in words:
            raise argparse.ArgumentTypeError(f"{word} is not one of {', '.join(words)}.{suggestion(word, words)}")
        return words[word.lower()]

    return read


def config_flag(field: dataclasses.Field[Any]) -> dict[str, Any]:
    """The keywords for `add_argument`."""
    metavar, help = _HELP.get(field.name, ("VALUE", "see docs/configuration.md"))
    settings: dict[str, Any] = {"type": _value, "metavar": metavar, "help": help}
    if choices := CHOICES.get(field.name):
        settings.update(type=_one_of(choices), metavar="|".join(str(c).lower() for c in choices if c is not None))
    if field.name in ("units", "keep_fp32", "expert_plan"):
        settings.update(type=str, nargs="+")
    elif metavar == "SIZE":
        settings.update(type=_size)
    elif "PathLike" in str(field.type):
        settings.update(type=lambda word: None if word == "none" else os.path.abspath(word))
    elif "bool" in str(field.type):
        settings.update(nargs="?", const=True)
    return settings
