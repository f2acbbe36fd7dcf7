"""The figures of a plan: each stage, the fastest configurations that fit, and what to change if none does."""

from __future__ import annotations

import dataclasses
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from naught.config import Config
from naught.console.messages import flag
from naught.errors import ConfigError
from naught.planning.memory import needed, peak_memory
from naught.planning.search import FOLDER, UNSEARCHED, Estimate, Space
from naught.sizes import in_bytes

_ROUND_UP = 1.005  # so that a size is still enough once it is rounded to three digits
_LOSSY = (  # what a search never chooses, from the least change of the result to the most
    {"grad_precision": "bf16"},
    {"state_precision": "bf16"},
    {"state_precision": "int8"},
    {"state_precision": "int8", "grad_precision": "bf16"},
)
_DOUBLINGS = 14  # of the number of devices, tried until a configuration fits


def changed_fields(config: Config) -> dict[str, Any]:
    """The stage, and each other field that is not at its default."""
    values = {field.name: (getattr(config, field.name), field.default) for field in dataclasses.fields(config)}
    return {name: value for name, (value, usual) in values.items() if value != usual or name == "stage"}


def as_flags(fields: Mapping[str, Any]) -> list[str]:
    """The command-line arguments that give `naught train` these values."""
    words = []
    for name, value in fields.items():
        if name != "offload_folder" or value != FOLDER:  # the command has a folder of its own
            values = value if isinstance(value, tuple) else [value] * (value is not True)
            words += [flag(name), *(json.dumps(each) if isinstance(each, Mapping) else str(each) for each in values)]
    return words


@dataclass(frozen=True, kw_only=True, repr=False)
class PlanResult:
    """The figures of a plan. All sizes are bytes on one device, and all times are predictions."""

    title: str
    space: Space
    stages: Mapping[int, Estimate]  # with the fields that were given, and nothing searched
    model_states: Mapping[int, int]  # by stage, on the device that has most
    activations: Mapping[str, int]  # at stage 3: "kept", "recomputed", "partitioned" and "offloaded"
    fastest: Sequence[Estimate]
    remedies: Sequence[str]  # if nothing fits
    train_flags: Sequence[str] = ()  # what `naught train` needs besides the configuration
    tokens: int | None = None  # of the whole run, to give its duration

    @property
    def best(self) -> Estimate | None:
        return self.fastest[0] if self.fastest else None

    @property
    def config(self) -> Config:
        """The best configuration, for `naught.shard`."""
        if self.best is None:
            raise ConfigError(f"No configuration fits. {' '.join(self.remedies)}")
        return self.best.config

    def max_parameters(self, stage: int) -> int | None:
        """The largest model of this architecture whose model states alone fill the device."""
        memory, held = self.space.machine.memory, self.model_states[stage]
        return memory * self.space.workload.size // held if memory and held else None

    def throughput(self, each: Estimate) -> dict[str, float | None]:
        """Tokens a second on all devices, model FLOPs utilisation, and the seconds for `tokens`. None if unknown."""
        space, logits = self.space, self.space.workload.logits
        costs = space.workload.costs(1, Config())
        operations = space.batch_size * float((costs.matmul + costs.matmul_backward + 3 * costs.attention).sum())
        speed = space.batch_size * logits.sequence / each.seconds if logits else None
        return {
            "tokens_per_second": speed,
            "mfu": space.machine.peak and operations / (each.seconds * space.machine.devices * space.machine.peak),
            "run_seconds": self.tokens / speed if self.tokens and speed else None,
        }

    def command(self, each: Estimate) -> str:
        machine, batches = self.space.machine, {"batch_size": self.space.batch_size, "micro_batch": each.micro_batch}
        flags = [*self.train_flags, *as_flags(batches | changed_fields(each.config))]
        if machine.devices <= machine.per_host:
            return shlex.join(["naught", "train", "--ranks", str(machine.devices), *flags])
        hosts = as_flags({"nnodes": machine.devices // machine.per_host, "nproc_per_node": machine.per_host})
        return shlex.join(
            [
                "torchrun",
                *hosts,
                "--rdzv-backend",
                "c10d",
                "--rdzv-endpoint",
                "HOST:PORT",
                "-m",
                "naught",
                "train",
                *flags,
            ]
        )

    def call(self, each: Estimate) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in changed_fields(each.config).items())
        return f"naught.shard(model, optimizer, {fields})".replace("'", '"')

    def _entry(self, each: Estimate) -> dict[str, Any]:
        fields = json.loads(json.dumps(changed_fields(each.config), default=str))
        sizes = {"model_states": each.memory.model_states, **dataclasses.asdict(each.memory), "peak": each.memory.peak}
        sizes["needed"] = round(needed(each.memory.peak))
        step = {name: getattr(each, name) for name in ("fits", "sent", "seconds", "bubble")} | self.throughput(each)
        return {"config": fields, "micro_batch": each.micro_batch, "micro_batches": each.micro_batches, **sizes, **step}

    def as_dict(self) -> dict[str, Any]:
        """Plain data, as `naught plan --json` prints it."""
        workload, stages = self.space.workload, {}
        for stage, each in self.stages.items():
            most = {} if self.space.machine.memory is None else {"max_parameters": self.max_parameters(stage)}
            stages[str(stage)] = {**self._entry(each), "model_states": self.model_states[stage], **most}
        fastest = [
            {**self._entry(each), "command": self.command(each), "shard": self.call(each)} for each in self.fastest
        ]
        return {
            "model": {"name": self.title, "parameters": workload.size, "trainable": workload.trained},
            "machine": dataclasses.asdict(self.space.machine),
            "batch_size": self.space.batch_size,
            "paper": workload.paper_accounting,
            "stages": stages,
            "activations": dict(self.activations),
            "fastest": fastest,
            "best": fastest[0] if fastest else None,
            "remedies": list(self.remedies),
        }


def remedies(space: Space) -> Iterator[str]:
    """Changes that would each make some configuration fit."""
    machine, replace = space.machine, dataclasses.replace
    free = {name: value for name, value in space.fixed.items() if name in UNSEARCHED}
    if (space.micro_batch or 1) > 1 and replace(space, micro_batch=1).any_fit():
        yield "It fits with a smaller micro-batch."
    elif (names := [name for name in space.fixed if name not in free]) and replace(space, fixed=free).any_fit():
        yield f"It fits if the search may choose {', '.join(names)}."
    unlimited = machine.replace(host_memory=None, disk=0)
    if machine.gpu and (setting := replace(space, machine=unlimited).any_fit()):
        room = needed(peak_memory(setting).host) * machine.local
        yield f"It fits with {in_bytes(room * _ROUND_UP)} of memory on each host, for offload."
    if setting := replace(space, machine=machine.replace(disk=None)).any_fit():
        room = peak_memory(setting).disk * machine.local
        yield f"It fits with {in_bytes(room * _ROUND_UP)} of disk on each host, for offload."
    for doubling in range(1, _DOUBLINGS):
        devices = machine.devices * 2**doubling
        per_host = machine.per_host if devices <= machine.per_host or devices % machine.per_host == 0 else machine.local
        if replace(space, machine=machine.replace(devices=devices, per_host=per_host)).any_fit():
            yield f"It fits on {devices:,} devices" + f", {per_host} on each host" * (devices > per_host) + "."
            break
    for lossy in _LOSSY if not space.workload.paper_accounting else ():
        if not lossy.keys() & space.fixed.keys() and replace(space, fixed={**space.fixed, **lossy}).any_fit():
            yield f"It fits with {shlex.join(as_flags(lossy))}, which changes the result."
            break
    if least := space.least_memory():
        yield f"It fits on devices of {in_bytes(least * _ROUND_UP)}."
    yield "A shorter sequence, or training fewer of the weights as LoRA does, takes less too."
