"""One rank of `naught run`, whether naught or torchrun started it: runs the program as `python` would."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from naught import config
from naught.comm import rendezvous
from naught.console.messages import explain
from naught.errors import ConfigError, NaughtError
from naught.integrations.deepspeed import importer
from naught.launcher.failures import Failure, describe, exhausted
from naught.launcher.rank import end_with_launcher, exit_with, take_share_of_cores
from naught.launcher.store import JobStore
from naught.run import huggingface, lightning
from naught.run.launch import advise
from naught.run.request import Request
from naught.run.status import ShardingStatus

_START_SECONDS = 1800
_PATH = str(Path(__file__).with_name("path"))


def join(request: Request | None = None) -> int:
    """Run the rank that the environment describes. Without a `request`, naught's launcher has one."""
    rank, supervised = int(os.environ["RANK"]), request is None
    if request is not None:
        _check_joined(request)
    store = rendezvous.launchers_store(_START_SECONDS)
    job_store = JobStore(store if supervised else rendezvous.unused_part(store, _START_SECONDS))
    if request is None:
        if (description := job_store.job()) is None:
            return 1
        request = Request.loads(description)
        del os.environ["PYTHONSAFEPATH"]  # the program's own children are ordinary ones
    try:
        take_share_of_cores()
        _set_environment(request)
        status = _substitute(request)
        try:
            _run(request.program)
        except SystemExit as exit:
            if exit.code:
                raise
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        sys.stdout.flush()
        exit_with(_failure(error, rank), job_store, supervised)
    status.warn_if_unused()
    return 0


def _check_joined(request: Request) -> None:
    if request.ranks not in (None, size := int(os.environ["WORLD_SIZE"])):
        raise ConfigError(
            f"--ranks, or num_processes in the launch file, is {request.ranks}, but the launcher started {size}. "
            f"Give --ranks {size}."
        )
    if request.max_restarts > int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        raise ConfigError(
            "--max-restarts cannot restart ranks that another launcher has started. Give it to torchrun, before -m."
        )


def _set_environment(request: Request) -> None:
    # The launcher has applied the file's gpu_ids, and may have left one out since.
    os.environ.update(
        {k: v for k, v in request.variables.items() if k != "CUDA_VISIBLE_DEVICES" or k not in os.environ}
    )
    if request.flags.get("device") == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or the program would put its batches on a GPU
    # Libraries tell by these that their ranks have been started already.
    for name, value in ("TORCHELASTIC_RUN_ID", "naught"), ("GROUP_RANK", "0"), ("CROSS_RANK", "0"):
        os.environ.setdefault(name, value)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_PATH, os.environ.get("PYTHONPATH"))))
    sys.path.insert(0, _PATH)


def _substitute(request: Request) -> ShardingStatus:
    config.command_line.update(config.fields_of_flags(request.flags))
    importer.install()
    huggingface.substitute()
    lightning.substitute()
    _pass_local_rank()
    return ShardingStatus()


def _pass_local_rank() -> None:
    """DeepSpeed's launcher gives every script `--local_rank`, and torchrun none. Give it to a parser that takes it."""
    parse = argparse.ArgumentParser.parse_known_args

    def parse_known_args(parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        flags = [flag for action in parser._actions for flag in action.option_strings]
        flag = next((flag for flag in flags if flag in ("--local_rank", "--local-rank")), None)
        return parse(parser, [f"{flag}={os.environ.get('LOCAL_RANK', 0)}", *words] if flag else words, namespace)

    argparse.ArgumentParser.parse_known_args = parse_known_args  # type: ignore[method-assign,assignment]


def _run(program: list[str]) -> None:
    if program[0] != "-m":
        sys.argv = list(program)
        sys.path.insert(0, str(Path(program[0]).resolve().parent))
        runpy.run_path(program[0], run_name="__main__")
        return
    sys.argv = program[1:]
    sys.path.insert(0, os.getcwd())
    if not (package := program[1].partition(".")[0]) or importlib.util.find_spec(package) is None:
        raise ConfigError(
            f"There is no module {program[1]}. Install it, or start naught run in the folder that has it."
        )
    runpy.run_module(program[1], run_name="__main__", alter_sys=True)


def _failure(error: Exception, rank: int) -> Failure:
    """Unlike naught's own commands, this one runs the user's code, so the user needs to see where it failed."""
    failure = describe(error, rank, advise)
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename in (__file__, runpy.run_path.__code__.co_filename):
        frames = frames.tb_next
    if failure.origin == "peer" or frames is None:
        return failure
    if isinstance(error, NaughtError) or exhausted(error):
        where = "".join(traceback.format_tb(frames))
        cause = explain(error) if isinstance(error, NaughtError) else failure.message
        return dataclasses.replace(failure, message=f"Rank {rank} failed:\n{where}{cause}")
    told = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return dataclasses.replace(failure, message=f"Rank {rank} failed:\n{told}")


if __name__ == "__main__":
    end_with_launcher()
    sys.exit(join())
