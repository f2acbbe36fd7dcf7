"""The flags of `naught doctor`."""

from __future__ import annotations

import os
from typing import Any

from naught.config import Config
from naught.errors import ConfigError


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check that this machine, or a whole job, can train",
        description="Check versions, devices, native bf16, memory limits, and the speed of compute, links and disk. "
        "Then train a small model against plain PyTorch, and save and load it. It starts its own ranks, or checks a "
        "whole job under `torchrun -m naught doctor`. The exit status is 1 if a check fails.",
    )
    parser.set_defaults(run=run)
    parser.add_argument("--ranks", type=int, metavar="N", help="processes to start (default: one per GPU, or 2)")
    parser.add_argument("--device", metavar="cpu|cuda|cuda:N", help="default: a GPU per rank if there are any")
    parser.add_argument("--folder", default=".", help="where checkpoints or offloaded states would go (default: here)")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="for another rank (default: 120)")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(given: dict[str, Any]) -> int:
    Config(timeout=given["timeout"])
    if given["ranks"] is not None and given["ranks"] < 1:
        raise ConfigError(f"--ranks must be a number from 1 up, not {given['ranks']}.")
    if not given["folder"]:
        raise ConfigError("--folder is empty. Give it a value, or leave it out.")
    joined = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    # In a job it may be missing on some hosts only, which is a finding.
    if not joined and not os.path.isdir(os.path.expanduser(given["folder"])):
        raise ConfigError(f"--folder {given['folder']} is not a folder. Create it, or choose another.")
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        raise ConfigError(f"torch fails to import ({error}). Install it again, for this Python.") from error
    from naught.doctor import runner

    return runner.run_checks(given) if joined else runner.start_ranks(given)
