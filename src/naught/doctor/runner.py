"""Runs the checks on every rank of a job, after starting the ranks if no launcher has."""

from __future__ import annotations

import json
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from naught import hardware
from naught.comm.groups import join
from naught.comm.selection import this_host
from naught.console.progress import Progress, counted
from naught.doctor import machine, smoke_test, speeds
from naught.doctor.context import Context
from naught.doctor.findings import Line, merged
from naught.errors import ConfigError
from naught.launcher.failures import explain_to_command_user
from naught.launcher.processes import Statuses
from naught.launcher.rank import end_with_launcher, take_share_of_cores
from naught.launcher.restarts import Launch
from naught.launcher.supervisor import Program, supervise

CHECKS = {
    "versions": machine.versions,
    "devices": machine.devices,
    "bf16": machine.bf16,
    "memory": machine.memory,
    "compute": speeds.compute,
    "link": speeds.link,
    "disk": speeds.disk,
    "training": smoke_test.training,
    "saving": smoke_test.checkpoint,
}


class DoctorProgram(Program):
    exit_seconds = 30

    def exit_status(self, statuses: Statuses) -> int | None:
        """A rank that exits with an error has printed it, as a finding."""
        exited = [status for status in statuses if status is not None]
        return int(any(exited)) if exited and min(exited) >= 0 else None


def start_ranks(given: Mapping[str, Any]) -> int:
    """Check this machine, and return the exit status."""
    gpu = hardware.compute_device(given["device"], ()).type == "cuda"
    count = given["ranks"] or (2 if not gpu else torch.cuda.device_count() if given["device"] in (None, "cuda") else 1)
    flags = [f"--{name}" + ("" if value is True else f"={value}") for name, value in given.items() if value]
    program, launch = DoctorProgram(["-m", "naught", "doctor", *flags]), Launch(ranks=count, gpu=gpu)
    return supervise(program, launch, Progress(silent=given["json"]))


def run_checks(given: Mapping[str, Any]) -> int:
    """Run the checks as one rank of a job, and return the exit status."""
    end_with_launcher()
    ranks = int(os.environ["WORLD_SIZE"])
    if given["ranks"] not in (None, ranks):
        raise ConfigError(f"--ranks is {given['ranks']}, but the launcher started {ranks}. Leave --ranks out.")
    device = hardware.compute_device(given["device"], ())
    if device.type == "cuda":
        torch.cuda.set_device(device)
    take_share_of_cores()
    groups = join(given["timeout"])
    hosts = _named(groups.control.all_gather_object([this_host(), socket.gethostname()]))
    context = Context(groups, hosts, device, Path(given["folder"]).expanduser().absolute(), given["timeout"])
    progress, lines = Progress(silent=groups.rank > 0 or given["json"]), []
    for line in _lines(context):
        progress.say(line.shown(hosts))
        lines.append(line)
    failures, warnings = ([line.verdict for line in lines].count(verdict) for verdict in ("FAILED", "warning"))
    progress.say(
        f"{counted(failures, 'failure')} and {counted(warnings, 'warning')} "
        f"on {counted(ranks, 'rank')} of {counted(len(set(hosts)), 'host')}."
    )
    if given["json"] and groups.rank == 0:
        report = {"ok": not failures, "hosts": hosts, "findings": [line._asdict() for line in lines]}
        print(json.dumps(report, indent=2), flush=True)
    if groups.control.failure is None:
        groups.control.all_gather_bytes(b".")  # Once a rank has failed, torchrun ends the one that is printing.
    return int(failures > 0)


def _named(places: list[list[str]]) -> list[str]:
    """Name each rank's host. Hosts that share a name, as containers may, are numbered."""
    numbers = {host: number for number, host in enumerate(dict.fromkeys(host for host, _ in places))}
    unique = len({name for _, name in places}) == len(numbers)
    return [name if unique else f"{name}/{numbers[host]}" for host, name in places]


def _lines(context: Context) -> Iterator[Line]:
    control = context.groups.control
    for topic, check in CHECKS.items():
        control.doing = f"the {topic} check"
        try:
            yield from merged(topic, control.all_gather_object(list(check(context))))
        except Exception as error:
            control.abort(error)
            text = explain_to_command_user(error)
            if control.rank in context.local_ranks[:1] and control.rank > 0:  # Rank 0 may be out of reach.
                print(f"error: {text}", file=sys.stderr)
            yield Line(topic, "FAILED", text, [control.rank])
            return
