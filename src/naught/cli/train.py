"""The flags of `naught train`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
from typing import Any

from naught.cli.parser import suggestion
from naught.config import CHOICES, Config
from naught.errors import ConfigError
from naught.sizes import byte_count
from naught.train.data import files
from naught.train.options import DATA_FORMATS, LR_SCHEDULES, Options, flag

# The name in `Options`, the type, the word for the value, and the help, in which {} is the default.
_FLAGS: dict[str, list[tuple[str, type, str, str]]] = {
    "model": [
        (
            "model",
            str,
            "NAME",
            "a Hugging Face causal language model: a hub name or a folder (default: a built-in GPT)",
        ),
        ("layers", int, "N", "blocks of the built-in GPT (default: {})"),
        ("width", int, "N", "width of the built-in GPT, a multiple of 32 (default: {})"),
        ("dropout", float, "P", "dropout of the built-in GPT (default: {})"),
        ("lora", int, "RANK", "train LoRA adapters of this rank, and leave the model's own weights as they are"),
        ("lora_alpha", float, "X", "scales the adapters by X / RANK (default: twice the rank)"),
        ("lora_targets", list, "NAME", "the layers to adapt, such as q_proj (default: all linear ones but the head)"),
    ],
    "data": [
        ("data", list, "PATH", "files, folders or patterns: text, JSON, JSON Lines, CSV or Parquet, gzipped or not"),
        ("dry_run", bool, "", "read the data, show the counts and the first example as the model sees it, and stop"),
        ("data_format", str, "|".join(DATA_FORMATS), "of all the files (default: by their extensions)"),
        ("columns", list, "PART=KEY", "the keys of records with unusual ones, as in prompt=query completion=reply"),
        ("chat_template", str, "FILE", "a Jinja template in place of the model's own, or none"),
        ("skip_bad_records", bool, "", "leave out bad records with a warning, rather than stop at the first"),
        ("encoding", str, "NAME", "the encoding of files that are not UTF-8 or UTF-16, such as cp1252"),
        (
            "sequence",
            int,
            "N",
            "tokens in a sequence (default: the longest example, up to 2048; for text 256, with the built-in GPT 128)",
        ),
        ("held_out", float, "N", "sequences to measure on and never train on, or a fraction (default: 5%%, up to 32)"),
    ],
    "training": [
        (
            "deepspeed",
            str,
            "FILE",
            'take sharding, optimizer, schedule and batch from a DeepSpeed config; flags fill "auto"',
        ),
        ("ranks", int, "N", "processes to start (default: one per GPU, or as few as will do)"),
        ("auto", bool, "", "choose the fastest sharding and micro-batch that fit this machine, as naught plan does"),
        ("steps", int, "N", "optimizer steps (default: one epoch; 300 for the built-in GPT)"),
        ("epochs", float, "N", "passes over the data, in place of --steps"),
        ("batch_size", int, "N", "sequences in a step, over all ranks (default: 8; 16 for the built-in GPT)"),
        (
            "micro_batch",
            int,
            "N",
            "the most sequences that a rank runs at once (default: its share, but in a pipeline)",
        ),
        (
            "lr",
            float,
            "RATE",
            "the peak learning rate (default: 5e-5; 2e-4 with --lora; 0.5 / width for the built-in GPT)",
        ),
        ("lr_schedule", str, "|".join(LR_SCHEDULES), "the rate after the warm-up (default: {})"),
        ("warmup", int, "N", "steps over which the rate rises (default: a tenth of them, up to 1000)"),
        ("weight_decay", float, "X", "the decay of weight matrices (default: {})"),
        ("clip", float, "NORM", "the largest global gradient norm, or 0 for any (default: {})"),
        ("max_restarts", int, "N", "times to resume from the last checkpoint after a rank fails (default: {})"),
        ("seed", int, "N", "decides initial weights, batches and dropout (default: {})"),
    ],
    "output": [
        ("output", str, "FOLDER", "where metrics, checkpoints and the model go (default: a new folder under runs/)"),
        ("resume", bool, "", "go on from the last checkpoint in --output, with that run's flags"),
        ("overwrite", bool, "", "replace the run in --output"),
        ("save_every", int, "N", "steps between checkpoints; 0 saves only when stopped (default: {})"),
        ("keep", int, "N", "checkpoints to keep (default: {})"),
        ("eval_every", int, "N", "steps between held-out losses; 0 measures before and after only (default: {})"),
        ("tensorboard", bool, "", "also write the metrics for TensorBoard, into OUTPUT/tensorboard"),
        ("sample", int, "N", "tokens to generate at the end (default: 48; 240 for the built-in GPT)"),
        ("prompt", str, "TEXT", "how the sample starts, or the question that it answers (default: from held-out data)"),
    ],
}

# Every field of `Config` gets a flag, with or without a line here.
_CONFIG_HELP = {
    "stage": ("", "shard nothing (0), optimizer states (1), gradients too (2), or weights too (3, the default)"),
    "precision": ("", "of the computation (default: bf16 where the hardware has instructions for it, else fp32)"),
    "grad_precision": ("", "of the gradients (default: fp32)"),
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
    "round_size": ("N", "micro-batches that pass through a chunk while it is gathered"),
    "replicas": ("N", "groups of ranks that each shard a whole copy of the model (default: 1)"),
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


def _config_flag(field: dataclasses.Field[Any]) -> dict[str, Any]:
    metavar, help = _CONFIG_HELP.get(field.name, ("VALUE", "see docs/configuration.md"))
    settings: dict[str, Any] = {"type": _value, "metavar": metavar, "help": help}
    if choices := CHOICES.get(field.name):
        settings.update(type=_one_of(choices), metavar="|".join(str(c).lower() for c in choices if c is not None))
    if field.name == "units":
        settings.update(type=str, nargs="+")
    elif metavar == "SIZE":
        settings.update(type=_size)
    elif "PathLike" in str(field.type):
        settings.update(type=lambda word: None if word == "none" else os.path.abspath(word))
    elif "bool" in str(field.type):
        settings.update(nargs="?", const=True)
    return settings


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train or fine-tune a language model on text or conversations",
        usage="naught train [--model NAME] [--data PATH ...] [--ranks N] [--output FOLDER] [more flags]",
        description="Fine-tune a Hugging Face causal language model, or train a small built-in GPT, on text, "
        "instructions or conversations. It starts its own ranks, or joins the job under `torchrun -m naught train`.",
        # A resumed run must tell the flags that were given from those that were not.
        argument_default=argparse.SUPPRESS,
    )
    parser.set_defaults(run=run)
    defaults = Options()
    for title, flags in _FLAGS.items():
        group = parser.add_argument_group(title)
        for name, kind, metavar, help in flags:
            settings: dict[str, Any] = {"type": kind, "metavar": metavar}
            if kind is bool:
                settings = {"action": "store_true"}
            elif kind is list:
                settings.update(type=str, nargs="+", action="extend")
            elif "|" in metavar:
                settings.update(choices=metavar.split("|"))
            group.add_argument(flag(name), help=help.format(getattr(defaults, name)), **settings)
    group = parser.add_argument_group("sharding (the fields of naught.Config)")
    for field in dataclasses.fields(Config):
        group.add_argument(flag(field.name), **_config_flag(field))


def run(given: dict[str, Any]) -> int:
    joined = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if joined and not given.get("dry_run"):
        from naught.train.rank import join

        return join(given)
    # What can be refused without torch is refused before the seconds that its import takes.
    if not given.get("resume"):
        options = Options.of(given)
        if not options.deepspeed:
            options.config()
        files.find(options.data, options.output)
    if given.get("dry_run"):
        return _dry_run(given, int(os.environ["WORLD_SIZE"]) if joined else None)
    from naught.train.launch import supervise

    return supervise(given)


def _dry_run(given: dict[str, Any], joined_ranks: int | None) -> int:
    if joined_ranks is None or os.environ["RANK"] == "0":
        from naught.train.messages import show_warnings
        from naught.train.prepare import dry_run
        from naught.train.progress import Progress

        show_warnings(progress := Progress())
        dry_run(given, progress, joined_ranks)
    return 0
