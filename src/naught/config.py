"""The settings of a sharded model. Imports no torch, so that the command line can read it at once."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from naught import deepspeed_config
from naught.errors import ConfigError, suggestion

if TYPE_CHECKING:
    import torch

    Picker = type | str | Callable[[torch.nn.Module], bool]

Precision = Literal["fp32", "bf16", "fp16"]
Tier = Literal["cpu", "disk"]

BASE_PRECISIONS = ("nf4", "fp4", "int8")  # of the flag --base-precision
SEQUENCE_TILE = 16384  # tokens, by default under sequence_parallel
MESH_FIELDS = ("tensor_parallel", "pipeline_parallel", "replicas", "sequence_parallel", "expert_parallel")
CHOICES: Mapping[str, tuple[Any, ...]] = {
    "stage": (0, 1, 2, 3),
    "precision": (None, "fp32", "bf16", "fp16"),
    "grad_precision": ("fp32", "bf16", "fp16"),
    "state_precision": ("fp32", "bf16", "int8"),
    "transport": ("auto", "shared", "collective"),
    "elementwise": (None, True, False),
    "partition_activations": (False, True),
    "offload_optimizer": (None, "cpu", "disk"),
    "offload_parameters": (None, "cpu", "disk"),
    "offload_activations": (None, "cpu", "disk"),
    "schedule": (None, "1f1b", "interleaved", "breadth-first", "rounds"),
    "host_copy": (False, True),
    "quantize": (False, True, "weights", "gradients"),
}


# The flags of `naught run`. They replace what the program and its files say, for every model that it shards.
command_line: dict[str, Any] = {}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _suggestion(word: object, known: Sequence[object]) -> str:
    return suggestion(str(word), [each for each in known if isinstance(each, str)], shown=repr)


@dataclass(frozen=True, kw_only=True)
class LossScale:
    """Dynamic loss scaling for fp16.

    The scale is divided by `factor` once `hysteresis` steps have overflowed, never below `minimum`,
    and multiplied by it after `window` steps in a row that have not.
    """

    initial: float = 2.0**16
    window: int = 1000
    hysteresis: int = 1
    minimum: float = 1.0
    factor: float = 2.0

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not _is_number(value) or value <= 0:
                raise ConfigError(f"LossScale's {name} must be a number above 0, not {value!r}.")
        if self.factor < 1:
            raise ConfigError(f"LossScale's factor must be at least 1, not {self.factor!r}.")
        if self.minimum > self.initial:
            raise ConfigError(f"LossScale's minimum, {self.minimum}, is above its initial scale, {self.initial}.")


@dataclass(frozen=True, kw_only=True)
class Config:
    """How `naught.shard` shards a model. docs/configuration.md describes each field."""

    stage: int = 3
    precision: Precision | None = None
    keep_fp32: Picker | Sequence[Picker] | None = None
    grad_precision: Precision = "fp32"
    state_precision: Literal["fp32", "bf16", "int8"] = "fp32"
    loss_scale: Literal["dynamic"] | float | LossScale = "dynamic"
    device: torch.device | str | int | None = None
    transport: Literal["auto", "shared", "collective"] = "auto"
    units: type | Sequence[type] | Callable[[torch.nn.Module], bool] | None = None
    elementwise: bool | None = None
    recompute: bool | float = False
    offload_optimizer: Tier | None = None
    offload_parameters: Tier | None = None
    offload_activations: Tier | None = None
    offload_folder: str | os.PathLike[str] | None = None
    tensor_parallel: int = 1
    tensor_plan: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)
    partition_activations: bool = False
    pipeline_parallel: int = 1
    schedule: Literal["1f1b", "interleaved", "breadth-first", "rounds"] | None = None
    chunks: int | None = None
    round_size: int | None = None
    replicas: int = 1
    sequence_parallel: int = 1
    sequence_tile: int | None = None
    expert_parallel: int = 1
    expert_plan: Picker | Sequence[Picker] | None = None
    keep_gathered: int = 0
    host_copy: bool = False
    quantize: bool | Literal["weights", "gradients"] = False
    timeout: float = 1800

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if not any(type(value) is type(choice) and value == choice for choice in choices):
                listed = ", ".join(map(repr, choices))
                raise ConfigError(f"{name}={value!r} is not one of {listed}.{_suggestion(value, choices)}")
        if not _is_number(self.timeout) or self.timeout <= 0:
            raise ConfigError(f"timeout must be a number of seconds above 0, not {self.timeout!r}.")
        self._check_precision()
        self._check_units()
        self._check_pickers("keep_fp32", '["gate", "lm_head"]')
        self._check_pickers("expert_plan", '["experts"]')
        self._check_offload()
        self._check_mesh()
        self._check_pipeline()
        self._check_traffic()

    @property
    def ranks_per_batch(self) -> int:
        """How many ranks read the same data."""
        return self.tensor_parallel * self.pipeline_parallel * self.sequence_parallel

    @property
    def tile_tokens(self) -> int | None:
        """How many tokens a block's MLP and norms take at a time, if they run in tiles."""
        return self.sequence_tile or (SEQUENCE_TILE if self.sequence_parallel > 1 else None)

    @property
    def least_ranks(self) -> int:
        """The smallest job that can run it. Any other has a multiple of these ranks."""
        inside = math.lcm(self.sequence_parallel, self.expert_parallel)
        return self.tensor_parallel * self.pipeline_parallel * self.replicas * inside

    @staticmethod
    def from_deepspeed(source: deepspeed_config.Source | deepspeed_config.Settings, **fields: Any) -> Config:
        """Return the sharding that a DeepSpeed config, a path or a dict, asks for. `fields` replace what it says.

        One warning names the keys that a `Config` cannot hold and the tuning that naught does not need. `Settings`
        give no warning, because whoever read them applies the rest.
        """
        fields |= command_line
        if isinstance(source, deepspeed_config.Settings):
            settings = source
        else:  # A `Config` does not clip, so the default for that needs no remark.
            settings = deepspeed_config.read(source, deepspeed_config.Auto(precision=fields.get("precision"), clip=0))
        found = dict(settings.fields)
        if fields.get("precision", "fp16") != "fp16":
            found.pop("loss_scale", None)
        if isinstance(found.get("loss_scale"), Mapping):
            found["loss_scale"] = LossScale(**found["loss_scale"])
        config = configured(None, found | fields)
        if settings is not source:
            left = (
                f"A Config holds only the sharding, so your loop must see to {', '.join(settings.training_keys)}. "
                "`naught train`, the Trainer and `initialize` apply them."
            )
            settings.warn(*([left] if settings.training_keys else []))
        return config

    def _check_traffic(self) -> None:
        if not _is_number(self.keep_gathered) or self.keep_gathered < 0:
            raise ConfigError(f"keep_gathered must be a number of bytes, 0 or more, not {self.keep_gathered!r}.")
        object.__setattr__(self, "keep_gathered", int(self.keep_gathered))
        for name in "keep_gathered", "host_copy":
            if getattr(self, name) and self.stage != 3:
                raise ConfigError(
                    f"{name} spares gathers, but at stage {self.stage} every rank keeps all the weights anyway. "
                    f"Set stage=3, or leave {name} out."
                )
        if self.keep_gathered and self.pipeline_parallel > 1:
            raise ConfigError(
                "In a pipeline the schedule decides what stays gathered. Leave keep_gathered out, and raise round_size."
            )
        if self.host_copy and self.offload_parameters:
            raise ConfigError(
                "host_copy keeps more of the weights on the device, and offload_parameters none. Leave one of them out."
            )
        if self.quantize in (True, "weights") and self.stage != 3:
            raise ConfigError(
                f"quantize={self.quantize!r} quantizes the weights that are gathered for a pass, which only stage 3 "
                f'does, but stage is {self.stage}. Set stage=3, or quantize="gradients".'
            )

    def _check_mesh(self) -> None:
        for name in MESH_FIELDS:
            if type(value := getattr(self, name)) is not int or value < 1:
                raise ConfigError(f"{name} must be a whole number of ranks, 1 or more, not {value!r}.")
        if (tile := self.sequence_tile) is not None and (type(tile) is not int or tile < 1):
            raise ConfigError(f"sequence_tile must be a whole number of tokens, such as {SEQUENCE_TILE}, not {tile!r}.")
        plan = self.tensor_plan
        if plan is not None and not (isinstance(plan, Mapping) and plan and all(isinstance(key, str) for key in plan)):
            raise ConfigError(
                'tensor_plan must give styles by module name, as in {"blocks.*.up": "colwise", "blocks.*.down": '
                f'"rowwise"}}, not {plan!r}.'
            )
        for name in "tensor_plan", "partition_activations":
            if getattr(self, name) and self.tensor_parallel == 1:
                raise ConfigError(f"{name} is for tensor parallelism. Set tensor_parallel, or leave {name} out.")
        if self.expert_plan and self.expert_parallel == 1:
            raise ConfigError("expert_plan is for expert parallelism. Set expert_parallel, or leave expert_plan out.")
        if self.partition_activations and not self.recompute:
            raise ConfigError(
                "partition_activations divides the checkpoints that recompute keeps, but recompute is off. "
                "Set recompute=True."
            )

    def _check_pipeline(self) -> None:
        ranks, schedule, size = self.pipeline_parallel, self.schedule, self.round_size
        for name in "schedule", "chunks", "round_size":
            if (value := getattr(self, name)) is None:
                continue
            if name != "schedule" and (type(value) is not int or value < 1):
                raise ConfigError(f"{name} must be a whole number, 1 or more, not {value!r}.")
            if ranks == 1 and name != "round_size":
                raise ConfigError(f"{name}={value!r} is for a pipeline. Set pipeline_parallel, or leave {name} out.")
        if ranks == 1:
            return
        if schedule == "1f1b" and self.chunks not in (None, 1):
            raise ConfigError(f'schedule="1f1b" has one chunk on each rank, not {self.chunks}. Use "interleaved".')
        if size == 1 and schedule in (None, "1f1b", "interleaved"):
            if self.stage < 2:
                raise ConfigError(
                    f"round_size=1 reduces after each micro-batch, which saves nothing at stage {self.stage}. "
                    "Leave round_size out."
                )
        elif size is not None and schedule not in (None, "rounds"):
            raise ConfigError(f'schedule="{schedule}" has no rounds of {size}. Set schedule="rounds".')
        elif size is not None and size < ranks:
            raise ConfigError(
                f"round_size={size} would leave some of the {ranks} pipeline ranks idle. Set it to {ranks} or more."
            )

    def _check_precision(self) -> None:
        scale = self.loss_scale
        if scale != "dynamic":
            if not isinstance(scale, LossScale) and not (_is_number(scale) and scale > 0):
                raise ConfigError(f'loss_scale must be "dynamic", a number above 0 or a LossScale, not {scale!r}.')
            if self.precision != "fp16":
                raise ConfigError(
                    f"loss_scale={scale!r} applies to fp16 alone, but precision is {self.precision!r}. "
                    'Set precision="fp16", or leave loss_scale out.'
                )
        if self.grad_precision == "fp16" and self.precision != "fp16":
            raise ConfigError(
                f'grad_precision="fp16" needs the loss scale of precision="fp16", but precision is {self.precision!r}: '
                'small gradients would round to zero. Set grad_precision="bf16".'
            )

    def _check_units(self) -> None:
        units = self.units
        if isinstance(units, list | tuple | set | frozenset) and units and all(isinstance(u, type) for u in units):
            object.__setattr__(self, "units", tuple(units))
        elif units is not None and (not callable(units) or hasattr(units, "named_modules") != isinstance(units, type)):
            raise ConfigError(f"units must be a module class, a list of them or a function of a module, not {units!r}.")

    def _check_pickers(self, name: str, example: str) -> None:
        given = getattr(self, name)
        items = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,) * (given is not None)
        for each in items:
            picks = callable(each) and hasattr(each, "named_modules") == isinstance(each, type)
            if not picks and not (isinstance(each, str) and each):
                raise ConfigError(
                    f"{name} must be module classes, names or a function of a module, not {each!r}. "
                    f"For example: {name}={example}."
                )
        object.__setattr__(self, name, items or None)

    def _check_offload(self) -> None:
        if not isinstance(self.recompute, bool) and not (_is_number(self.recompute) and 0 <= self.recompute <= 1):
            raise ConfigError(f"recompute must be True, False or a fraction from 0 to 1, not {self.recompute!r}.")
        if self.offload_parameters and self.stage != 3:
            raise ConfigError(
                f'offload_parameters="{self.offload_parameters}" needs stage 3, but stage is {self.stage}: below '
                "stage 3 every rank keeps all the weights. Set stage=3, or offload only the optimizer."
            )
        if self.offload_activations and not self.recompute:
            raise ConfigError(
                f'offload_activations="{self.offload_activations}" moves the checkpoints that recompute keeps, '
                "but recompute is off. Set recompute=True."
            )
        on_disk = "disk" in (self.offload_optimizer, self.offload_parameters, self.offload_activations)
        if self.offload_folder is not None and not isinstance(self.offload_folder, str | os.PathLike):
            raise ConfigError(f"offload_folder must be a path, not {self.offload_folder!r}.")
        if on_disk and self.offload_folder is None:
            raise ConfigError('Offload to "disk" needs offload_folder. Set it to a folder on a fast local disk.')
        if not on_disk and self.offload_folder is not None:
            raise ConfigError(
                'offload_folder is set, but nothing is offloaded to "disk". '
                'Set offload_optimizer="disk", or leave offload_folder out.'
            )


def fields_of_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return values for `Config` from the plain data of a command line."""
    fields = dict(flags)
    if names := fields.get("units"):
        fields["units"] = lambda module: type(module).__name__ in names
    if isinstance(scale := fields.get("loss_scale"), Mapping):
        if not scale.keys() <= {each.name for each in dataclasses.fields(LossScale)}:
            raise ConfigError(f"--loss-scale must be dynamic or a number, not {scale}.")
        fields["loss_scale"] = LossScale(**scale)
    return fields


def configured(config: Config | None, fields: Mapping[str, Any]) -> Config:
    """Return `config`, or the defaults, with `fields` replaced."""
    if config is not None and not isinstance(config, Config):
        raise ConfigError(f"config must be a naught.Config, not a {type(config).__name__}. Pass naught.Config(...).")
    known = [field.name for field in dataclasses.fields(Config)]
    for name in fields:
        if name not in known:
            raise ConfigError(f"There is no option {name!r}.{_suggestion(name, known)} Options: {', '.join(known)}.")
    fields = {**fields, **command_line}
    return Config(**fields) if config is None else dataclasses.replace(config, **fields)
