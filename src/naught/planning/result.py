"""A plan: the stages side by side, the fastest configurations that fit, and what would fit if none does."""

from __future__ import annotations

import dataclasses
import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from naught.config import Config
from naught.errors import ConfigError
from naught.planning.memory import needed, peak_memory
from naught.planning.search import FOLDER, OFFLOADS, UNSEARCHED, Estimate, Space, estimate
from naught.planning.states import model_states, on_device
from naught.sizes import in_bytes

FASTEST = 5
_UP = 1.005  # so that a size which is printed in three digits is still enough
_DOUBLINGS = 14  # of the devices, in search of enough


def changed_fields(config: Config) -> dict[str, Any]:
    """The stage, and each other field that is not at its default."""
    values = {field.name: (getattr(config, field.name), field.default) for field in dataclasses.fields(config)}
    return {name: value for name, (value, usual) in values.items() if value != usual or name == "stage"}


def as_flags(fields: Mapping[str, Any]) -> list[str]:
    """The words that give `naught train` these values."""
    words = []
    for name, value in fields.items():
        if name != "offload_folder" or value != FOLDER:  # the command has a folder of its own
            text = json.dumps(value) if isinstance(value, Mapping) else str(value)
            words += ["--" + name.replace("_", "-"), *[text] * (value is not True)]
    return words


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """Print it for tables. All sizes are bytes on one device, and all times are predictions."""

    title: str
    space: Space
    stages: Mapping[int, Estimate]  # with the fields that were given, and nothing searched
    model_states: Mapping[int, int]  # by stage, on the device that has most
    activations: Mapping[str, int]  # at the last of those stages, by what is done about them
    fastest: Sequence[Estimate]
    remedies: Sequence[str]  # if nothing fits
    train_flags: Sequence[str] = ()  # what `naught train` needs besides the configuration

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
        """The largest model of this build whose model states alone fill the device."""
        memory, held = self.space.machine.memory, self.model_states[stage]
        return memory * self.space.workload.size // held if memory and held else None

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
        step = {name: getattr(each, name) for name in ("fits", "sent", "seconds", "bubble")}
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
            "stages": stages,
            "activations": dict(self.activations),
            "fastest": fastest,
            "best": fastest[0] if fastest else None,
            "remedies": list(self.remedies),
        }

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the memory of each stage. The file's ending gives the format."""
        from naught.planning.plot import draw

        draw(self, path)

    def __repr__(self) -> str:
        from naught.planning.display import render

        return render(self)


def plan_of(space: Space, title: str, train_flags: Sequence[str] = ()) -> Plan:
    given = _as_given(space.fixed)
    space.setting(given)
    stages = {stage: space.setting(_at_stage(given, stage)) for stage in range(4)}
    fastest = space.fastest(FASTEST)
    return Plan(
        title=title,
        space=space,
        stages={stage: estimate(setting) for stage, setting in stages.items()},
        model_states={stage: max(map(on_device, model_states(setting))) for stage, setting in stages.items()},
        activations=dict(_activations(space, given)),
        fastest=fastest,
        remedies=[] if fastest else list(remedies(space)),
        train_flags=train_flags,
    )


def _as_given(fixed: Mapping[str, Any]) -> dict[str, Any]:
    """The fixed fields, with the recomputation that some of them need."""
    needed = fixed.get("offload_activations") or fixed.get("partition_activations")
    return {**({"recompute": True} if needed else {}), **fixed}


def _at_stage(fields: Mapping[str, Any], stage: int) -> dict[str, Any]:
    """Leave out what only a higher stage can do."""
    dropped = ["offload_parameters", "keep_gathered", "host_copy"] * (stage < 3)
    dropped += ["round_size"] * (stage < 2 and fields.get("round_size") == 1)
    kept = {name: value for name, value in fields.items() if name not in dropped}
    return {**kept, "stage": stage, **({} if "disk" in map(kept.get, OFFLOADS) else {"offload_folder": None})}


def _activations(space: Space, given: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    plain = {"recompute": False, "partition_activations": False, "offload_activations": None, "offload_folder": None}
    ways: dict[str, dict[str, Any]] = {"kept": {}, "recomputed": {"recompute": True}}
    if given.get("tensor_parallel", 1) > 1:
        ways["partitioned"] = {"recompute": True, "partition_activations": True}
    ways["offloaded"] = {"recompute": True, "offload_activations": "cpu" if space.machine.gpu else "disk"}
    for name, fields in ways.items():
        yield name, peak_memory(space.setting({**given, **plain, **fields})).most_activations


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
        yield f"It fits with {in_bytes(room * _UP)} of memory on each host, for offload."
    if setting := replace(space, machine=machine.replace(disk=None)).any_fit():
        room = peak_memory(setting).disk * machine.local
        yield f"It fits with {in_bytes(room * _UP)} of disk on each host, for offload."
    for doubling in range(1, _DOUBLINGS):
        devices = machine.devices * 2**doubling
        per_host = machine.per_host if devices <= machine.per_host or devices % machine.per_host == 0 else machine.local
        if replace(space, machine=machine.replace(devices=devices, per_host=per_host)).any_fit():
            yield f"It fits on {devices:,} devices" + f", {per_host} on each host" * (devices > per_host) + "."
            break
    if least := space.least_memory():
        yield f"It fits on devices of {in_bytes(least * _UP)}."
    yield "A shorter sequence, or training fewer of the weights as LoRA does, takes less too."
