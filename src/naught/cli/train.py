"""The flags of `naught train`."""

from __future__ import annotations

import argparse
import dataclasses
import os
from typing import Any

from naught.cli.config import with_config
from naught.cli.fields import config_flag
from naught.config import BASE_PRECISIONS, Config
from naught.console.messages import flag
from naught.train.data import files
from naught.train.options import DATA_FORMATS, LR_SCHEDULES, Options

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
        ("attn_implementation", str, "NAME", "of transformers: sdpa, eager, flash_attention_2, ... (default: its own)"),
        ("compile", bool, "", "run each block through torch.compile"),
        ("lora", int, "RANK", "train LoRA adapters of this rank, and leave the model's own weights as they are"),
        ("lora_alpha", float, "X", "scales the adapters by X / RANK (default: twice the rank)"),
        ("lora_dropout", float, "P", "dropout of the adapters' input (default: {})"),
        ("dora", bool, "", "train each adapted layer's magnitudes too, as DoRA does"),
        ("train_whole", list, "NAME", "modules to train in full beside the adapters, such as embed_tokens lm_head"),
        ("merge", bool, "", "export the model with the adapters merged in, and the adapters to OUTPUT/adapter"),
        ("lora_targets", list, "NAME", "the layers to adapt, such as q_proj (default: all linear ones but the head)"),
        ("base_precision", str, "|".join(BASE_PRECISIONS), "quantize the frozen weights, for QLoRA (default: not)"),
    ],
    "data": [
        ("data", list, "PATH", "files, folders or patterns of text, JSON, CSV or Parquet; hf:NAME on the hub"),
        ("eval_data", list, "PATH", "the data to measure the held-out loss on (default: some of --data)"),
        ("pack", bool, "", "let examples share a sequence, with no attention across them"),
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
        ("optimizer", str, "NAME", "adamw, sgd, muon, adafactor, or the import path of a class (default: {})"),
        ("optimizer_args", list, "KEY=VALUE", "more arguments for the optimizer, as in betas=0.9,0.99 eps=1e-6"),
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
        ("keep_best", bool, "", "also keep the checkpoint with the lowest held-out loss, and export that one"),
        ("eval_every", int, "N", "steps between held-out losses; 0 measures before and after only (default: {})"),
        ("tensorboard", bool, "", "also write the metrics for TensorBoard, into OUTPUT/tensorboard"),
        ("wandb", str, "PROJECT", "also send the metrics to this project of Weights & Biases"),
        ("mlflow", str, "EXPERIMENT", "also send the metrics to this experiment of MLflow"),
        ("sample", int, "N", "tokens to generate at the end (default: 48; 240 for the built-in GPT)"),
        ("prompt", str, "TEXT", "how the sample starts, or the question that it answers (default: from held-out data)"),
    ],
}


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train or fine-tune a language model on text or conversations",
        usage="naught train [--config FILE] [--model NAME] [--data PATH ...] [--output FOLDER] [more flags]",
        description="Fine-tune a Hugging Face causal language model, or train a small built-in GPT, on text, "
        "instructions or conversations. It starts its own ranks, or joins the job under `torchrun -m naught train`.",
        # A resumed run must tell the flags that were given from those that were not.
        argument_default=argparse.SUPPRESS,
    )
    parser.set_defaults(run=lambda given: run(with_config(parser, given)))
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="YAML with any of the flags below as keys. Flags override it, and --no-NAME turns off a switch",
    )
    defaults = Options()
    for title, flags in _FLAGS.items():
        group = parser.add_argument_group(title)
        for name, kind, metavar, help in flags:
            settings: dict[str, Any] = {"type": kind, "metavar": metavar}
            if kind is bool:
                settings = {"action": "store_true"}
                group.add_argument(flag(f"no_{name}"), dest=name, action="store_false", help=argparse.SUPPRESS)
            elif kind is list:
                settings.update(type=str, nargs="+", action="extend")
            elif "|" in metavar:
                settings.update(choices=metavar.split("|"))
            group.add_argument(flag(name), help=help.format(getattr(defaults, name)), **settings)
    group = parser.add_argument_group("sharding (the fields of naught.Config)")
    for field in dataclasses.fields(Config):
        group.add_argument(flag(field.name), **config_flag(field))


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
        files.find([*options.data, *options.eval_data], options.output)
    if given.get("dry_run"):
        return _dry_run(given, int(os.environ["WORLD_SIZE"]) if joined else None)
    from naught.train.launch import start_ranks

    return start_ranks(given)


def _dry_run(given: dict[str, Any], joined_ranks: int | None) -> int:
    if joined_ranks is None or os.environ["RANK"] == "0":
        from naught.console.messages import show_warnings
        from naught.console.progress import Progress
        from naught.train.prepare import dry_run

        show_warnings(progress := Progress())
        dry_run(given, progress, joined_ranks)
    return 0
