"""The `naught` command. Its modules import torch only once a subcommand runs, so that help comes at once."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Sequence

import naught
from naught.cli import checkpoints, doctor, plan, run, train
from naught.cli.parser import Parser
from naught.console.messages import explain
from naught.errors import ConfigError, NaughtError

# Under torchrun every rank finds the same bad flag. The first says so, and torchrun ends the others as they wait.
_ECHO_SECONDS = 5


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 2 for bad input, 1 for a failure, 128 + N after signal N."""
    parser = Parser(prog="naught", description=naught.__doc__)
    parser.add_argument("--version", action="version", version=f"naught {naught.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    run.add_to(commands)
    train.add_to(commands)
    plan.add_to(commands)
    checkpoints.add_to(commands)
    doctor.add_to(commands)
    try:
        given = vars(parser.parse_args(arguments))
        if "run" not in given:
            parser.print_help()
            return 2
        return given.pop("run")(given)
    except (NaughtError, OSError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(_ECHO_SECONDS)
        print(f"error: {explain(error)}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 128 + signal.SIGINT
