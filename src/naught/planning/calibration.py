"""Fits this machine's speeds, so that the planner predicts the measured times of a few small training steps."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import torch

from naught.config import Config, Precision
from naught.errors import ConfigError, NaughtError
from naught.planning.language import language_workload
from naught.planning.machines import Machine, Speeds
from naught.planning.probes import Probe, probes_for, update_probe
from naught.planning.setting import Setting
from naught.planning.timing import Step, compute_seconds, update_bytes
from naught.planning.workload import Workload

_MOST_FACTOR = 100  # the factor by which a fitted speed may differ from the assumed one
_SWEEPS = 6
_LEAST_DISK = 2**33
_TIMEOUT = 1800


def calibrate(machine: Machine, precision: Precision) -> Speeds:
    """Time the engine on as many ranks as a host has. The link between hosts stays as given."""
    if machine.gpu and machine.local > torch.cuda.device_count():
        raise ConfigError(f"A calibration needs a host's {machine.local} GPUs, but this one has fewer.")
    disk = (machine.disk or 0) >= _LEAST_DISK and os.access(".", os.W_OK)
    job = json.dumps([machine.gpu, machine.local, disk, precision])
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    command = [sys.executable, "-m", "naught.planning.probes", job]
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | loopback, timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise NaughtError(f"The calibration did not end in {_TIMEOUT} seconds. Plan without it.") from None
    if done.returncode:
        raise NaughtError(f"The calibration failed, so plan without it. The end of its output:\n{done.stderr[-1500:]}")
    measured = json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))
    return fitted(machine, precision, probes_for(machine.gpu, machine.local, disk), measured)


class ProbePredictor:
    """Predicts the probes' times on one host of a machine."""

    def __init__(self, machine: Machine, precision: Precision) -> None:
        self._machine, self._precision = machine.replace(devices=machine.local), precision
        self._workloads: dict[Any, Workload] = {}

    def setting(self, probe: Probe, speeds: Speeds) -> Setting:
        config, machine = Config(precision=self._precision, **probe.fields or {}), self._machine
        if probe.shape not in self._workloads:
            with torch.device("meta"):
                model = probe.shape.build()
            self._workloads[probe.shape] = language_workload(model, probe.shape.sequence, "adamw", config, machine.gpu)
        rows, readers = probe.shape.rows, machine.devices // config.ranks_per_batch
        batch_size = rows * probe.passes * readers
        return Setting(self._workloads[probe.shape], machine.replace(speeds=speeds), config, batch_size, rows)

    def seconds(self, probe: Probe, speeds: Speeds) -> float:
        setting = self.setting(probe, speeds)
        if probe.fields is None:
            return float(sum(compute_seconds(setting.costs, speeds)).sum())  # type: ignore[union-attr]
        return Step(setting).timing().seconds


def fitted(machine: Machine, precision: Precision, probes: Mapping[str, Probe], measured: Mapping[str, Any]) -> Speeds:
    """Bisect each speed until its probe is predicted right. Repeat, since a probe depends on the other speeds too."""
    predictor, speeds = ProbePredictor(machine, precision), machine.speeds
    updated = update_bytes(predictor.setting(update_probe(machine.gpu), speeds))
    speeds = dataclasses.replace(speeds, update=updated / measured["update"], **measured["speeds"])
    for name, probe in list(probes.items()) * _SWEEPS:
        assumed, target = getattr(machine.speeds, name), measured["seconds"][name]
        slow, fast = assumed / _MOST_FACTOR, assumed * _MOST_FACTOR
        if assumed < 1:  # seconds, not a rate
            slow, fast = fast, slow
        for _ in range(12):
            middle = math.sqrt(slow * fast)
            speeds = dataclasses.replace(speeds, **{name: middle})
            slow, fast = (middle, fast) if predictor.seconds(probe, speeds) > target else (slow, middle)
    return speeds
