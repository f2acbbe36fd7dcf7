"""The flags of `naught plan`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from naught.cli.fields import config_flag
from naught.config import BASE_PRECISIONS, MESH_FIELDS, Config
from naught.console.messages import flag
from naught.errors import ConfigError
from naught.planning.machines import ATTENTIONS, KNOWN
from naught.sizes import byte_count, byte_rate, parameter_count

_SHAPE = ("parameters", "layers", "width", "heads", "vocabulary")
_FIELDS = (
    *("stage", "precision", "keep_fp32", "grad_precision", "state_precision", "transport", "recompute"),
    *("partition_activations", "offload_optimizer", "offload_parameters", "offload_activations"),
    *MESH_FIELDS,
    *("schedule", "chunks", "round_size", "sequence_tile", "keep_gathered", "host_copy"),
)


def _number(kind: type, most: int) -> Callable[[str, str], Any]:
    def read(word: str, name: str) -> Any:
        try:
            value = kind(word.replace(",", "") if kind is int and word[-4:-3] == "," else word)
        except ValueError:
            value = math.nan
        if not 0 < value <= most:
            raise ConfigError(
                f"{name} must be a {'whole ' * (kind is int)}number above 0, up to {most:,}, not {word!r}."
            )
        return value

    return read


_count = _number(int, 2**20)

# For each flag: its name, the parser of its value, its metavar and its help.
_FLAGS: dict[str, list[tuple[str, Any, str, str]]] = {
    "a model by its size, in place of MODEL": [
        ("parameters", parameter_count, "N", "such as 7b, 7.5B or 7.5e9"),
        ("layers", _count, "N", "(default: usual for the size)"),
        ("width", _count, "N", "(default: usual for the size)"),
        ("heads", _count, "N", "attention heads (default: as many as tensor parallelism needs)"),
        ("vocabulary", _number(int, 2**24), "N", "(default: 50257)"),
    ],
    "hardware (default: this machine)": [
        (
            "device",
            None,
            "NAME",
            f"cpu, cuda, or one of {', '.join(KNOWN)} (default for --devices or --memory: GPUs as fast as an a100)",
        ),
        ("devices", _count, "N", "ranks in all"),
        ("per_host", _count, "N", "devices on each host (default: as is usual for the device)"),
        ("memory", byte_count, "SIZE", "of each device, such as 80GB or 80GiB"),
        ("host_memory", byte_count, "SIZE", "of each host (default elsewhere: twice that of its GPUs)"),
        ("disk", None, "SIZE", "of each host, for offload (default elsewhere: 0)"),
        ("network", byte_rate, "SPEED", "out of each host, such as 100GB/s or 800Gbit/s"),
    ],
    "training": [
        ("sequence", _number(int, 2**24), "N", "tokens in a sequence (default: 1024)"),
        (
            "batch_size",
            _number(int, 2**24),
            "N",
            "sequences in a step (default: a micro-batch, or else 4, for each device)",
        ),
        ("micro_batch", _count, "N", "sequences that a rank runs at once (default: searched)"),
        ("tokens", parameter_count, "N", "in the whole run, such as 500M or 2T, to predict how long it takes"),
        (
            "optimizer",
            None,
            "NAME",
            "adamw (default), adam, sgd, sgd-momentum, adagrad, rmsprop, adafactor or muon",
        ),
        ("lora", _number(int, 2**16), "RANK", "freeze the model, and train adapters on its linear layers"),
        ("base_precision", None, "|".join(BASE_PRECISIONS), "quantize the frozen weights of --lora, for QLoRA"),
        ("attn_implementation", None, "|".join(ATTENTIONS), "the attention kernel (default: sdpa)"),
        ("loss", None, "chunked|whole", "chunked as in naught train (the default), or on the whole logits"),
        (
            "activation_factor",
            _number(float, 1000),
            "X",
            "values that a block keeps per token and unit of width (default: traced; 12 in the ZeRO paper)",
        ),
    ],
}


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="predict whether a run fits, and which configuration is fastest",
        usage="naught plan (MODEL | --parameters N) [--device NAME] [--devices N] [--memory SIZE] [more flags]",
        description="Predict the memory and the step time of training a language model, and search for the fastest "
        "configurations that fit. No weights are read.",
        argument_default=argparse.SUPPRESS,
    )
    parser.set_defaults(run=run)
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a Hugging Face hub name, or a folder with config.json"
    )
    parser.add_argument("--model", dest="named", help=argparse.SUPPRESS)  # as `naught train` takes it
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser.add_argument("--plot", metavar="FILE", help="draw memory by stage into a .png, .svg or .pdf")
    parser.add_argument("--compile", action="store_true", help="price the blocks as torch.compile fuses them")
    parser.add_argument("--calibrate", action="store_true", help="first measure this machine's speeds")
    parser.add_argument(
        "--paper",
        action="store_true",
        help="count model states as the ZeRO paper does: 2 + 2 + 12 bytes for each parameter with Adam",
    )
    for title, flags in _FLAGS.items():
        group = parser.add_argument_group(title)
        for name, read, metavar, help in flags:
            choices = metavar.split("|") if "|" in metavar else None
            group.add_argument(
                flag(name), type=partial(_read, read, flag(name)), metavar=metavar, choices=choices, help=help
            )
    group = parser.add_argument_group("sharding (a flag that is given is kept, and the search chooses the rest)")
    for field in dataclasses.fields(Config):
        if field.name in _FIELDS:
            settings = config_flag(field)
            group.add_argument(
                flag(field.name),
                **{**settings, "help": settings["help"].partition(" (default")[0].replace(", the default", "")},
            )


def _read(read: Any, name: str, word: str) -> Any:
    try:
        return word if read is None else read(word, name)
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix(f"{name} ")) from None


def run(given: dict[str, Any]) -> int:
    if "named" in given and given.setdefault("model", given["named"]) != given["named"]:
        raise ConfigError(f"Two models are given, {given['model']} and {given['named']}. Leave one out.")
    shape = [flag(name) for name in _SHAPE if name in given]
    if given.get("model") and shape:
        raise ConfigError(f"{shape[0]} describes a model, but {given['model']} is given too. Leave one out.")
    if not given.get("model") and "parameters" not in given and not ("layers" in given and "width" in given):
        raise ConfigError(
            "Give a model's name or folder, or its size, as in: naught plan --parameters 7B --device h100"
        )
    from naught.planning.command import plan_for
    from naught.planning.display import render
    from naught.planning.plot import blank_figure

    if "plot" in given:
        blank_figure(given["plot"])
    plan = plan_for(given)
    if "plot" in given:
        plan.plot(given["plot"])
    blocks = (sys.stdout.encoding or "").lower().startswith("utf")
    print(json.dumps(plan.as_dict(), indent=2) if given.get("json") else render(plan, blocks))
    return 0
