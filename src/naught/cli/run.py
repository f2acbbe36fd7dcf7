"""The flags of `naught run`."""

from __future__ import annotations

import argparse
import dataclasses
import os
from typing import Any

from naught.cli.fields import config_flag
from naught.config import Config
from naught.console.messages import flag
from naught.run.request import Request

_LISTS = ("--units", "--keep-fp32")
_HELP = {
    "stage": "shard nothing (0), optimizer states (1), gradients too (2), or weights too (3); default: the program's, "
    "or else 3",
    "precision": "of the computation (default: the program's)",
    "elementwise": "whether the optimizer treats each value alone (default: by its class)",
    "offload_folder": "for offload to disk",
}


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run an unchanged DeepSpeed, transformers, accelerate or Lightning program on naught",
        usage="naught run [--ranks N] [more flags] SCRIPT.py [ARGUMENT ...]\n"
        "       naught run [--ranks N] [more flags] -m MODULE [ARGUMENT ...]",
        description="Run a program with naught in the place of DeepSpeed. All words after the script or the module "
        "are the program's. It starts its own ranks, or joins the job under `torchrun -m naught run`.",
        argument_default=argparse.SUPPRESS,
        split=_split,
    )
    parser.set_defaults(run=run)
    group = parser.add_argument_group("launching")
    group.add_argument(
        "--ranks", "--num_gpus", type=int, metavar="N", help="processes to start (default: one per GPU, or else one)"
    )
    group.add_argument("--config-file", "--config_file", metavar="FILE", help="a file of `accelerate launch`")
    group.add_argument(
        "--max-restarts", type=int, metavar="N", help="times to run the program again after a rank fails (default: 0)"
    )
    group = parser.add_argument_group("sharding (the fields of naught.Config; they replace what the program asks for)")
    for field in dataclasses.fields(Config):
        settings = config_flag(field)
        group.add_argument(flag(field.name), **settings | {"help": _HELP.get(field.name, settings["help"])})


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """The program begins at `-m`, at a Python file, after `--`, or at a word that cannot be a flag's value."""
    for index, word in enumerate(words):
        if word == "--":
            return words[:index], words[index + 1 :]
        flags = [each for each in words[:index] if each.startswith("--")]
        is_value = bool(flags) and (flags[-1] in _LISTS or (flags[-1] == words[index - 1] and "=" not in flags[-1]))
        if word == "-m" or (not word.startswith("-") and (word.endswith(".py") or not is_value)):
            return words[:index], words[index:]
    return words, []


def run(given: dict[str, Any]) -> int:
    request = Request.of(given)
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        from naught.run.rank import join

        return join(request)
    from naught.run.launch import start_ranks

    return start_ranks(request)
