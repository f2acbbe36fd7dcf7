"""Sends a run's metrics to TensorBoard, Weights & Biases and MLflow, each on request."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Protocol

from naught.errors import ConfigError, require
from naught.train.job import Job
from naught.train.options import Options
from naught.train.output import Output

_MODULES = {"tensorboard": ("tensorboard", "torch.utils.tensorboard"), "wandb": ("wandb",), "mlflow": ("mlflow",)}


class MetricsSink(Protocol):
    id: str | None  # The service's name for the run, under which a resumed run goes on.

    def add(self, step: int, values: Mapping[str, float]) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


def _module(name: str) -> Any:
    return [require(module, name, f"--{name}") for module in _MODULES[name]][-1]


def check_trackers(options: Options) -> None:
    for name in _MODULES:
        if getattr(options, name):
            _module(name)


def _settings(job: Job) -> dict[str, Any]:
    options = dataclasses.asdict(job.options)
    resolved = {name: getattr(job, name) for name in ("ranks", "batch_size", "micro_batch", "steps", "lr", "warmup")}
    sharding = options.pop("sharding")
    return options | sharding | resolved


class _TensorBoard:
    def __init__(self, job: Job, output: Output, id: str | None) -> None:
        self.id: str | None = None
        # TensorBoard then hides what an earlier attempt wrote after its last checkpoint.
        purged = job.resumed + 1 if job.resumed else 0
        self._writer = _module("tensorboard").SummaryWriter(str(output.tensorboard), purge_step=purged)

    def add(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, job: Job, output: Output, id: str | None) -> None:
        place = {"project": job.options.wandb, "name": output.folder.name, "dir": str(output.folder)}
        self._run = _module("wandb").init(**place, id=id, resume="allow" if id else None, config=_settings(job))
        # Its own step may never go back, but a run does that after a crash.
        self._run.define_metric("*", step_metric="step")
        self.id: str | None = self._run.id

    def add(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def flush(self) -> None:
        """It sends in the background, all the time."""

    def close(self) -> None:
        self._run.finish()


class _MLflow:
    def __init__(self, job: Job, output: Output, id: str | None) -> None:
        self._mlflow = _module("mlflow")
        self._mlflow.set_experiment(job.options.mlflow)
        self.id: str | None = self._mlflow.start_run(run_id=id, run_name=output.folder.name).info.run_id
        if id is None:  # A run's parameters cannot change.
            self._mlflow.log_params(_settings(job))

    def add(self, step: int, values: Mapping[str, float]) -> None:
        self._mlflow.log_metrics(dict(values), step=step, synchronous=False)

    def flush(self) -> None:
        self._mlflow.flush_async_logging()

    def close(self) -> None:
        self.flush()
        self._mlflow.end_run()


def open_trackers(job: Job, output: Output) -> list[MetricsSink]:
    ids = json.loads(output.trackers.read_text()) if job.resumed and output.trackers.exists() else {}
    opened: list[MetricsSink] = []
    for name, kind in ("tensorboard", _TensorBoard), ("wandb", _Wandb), ("mlflow", _MLflow):
        if project := getattr(job.options, name):
            try:
                opened.append(kind(job, output, ids.get(key := f"{name}/{project}")))
            except Exception as error:  # Each service has exceptions of its own, for a missing login or server.
                raise ConfigError(
                    f"--{name} cannot start: {str(error).rstrip('.')}. Fix that, or leave it out."
                ) from error
            if opened[-1].id:
                ids[key] = opened[-1].id
                output.trackers.write_text(json.dumps(ids) + "\n")
    return opened
