"""Reads a whole DeepSpeed configuration, and fills in what it leaves "auto"."""

from __future__ import annotations

import math
import os
import sys
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from naught.deepspeed_config import syntax
from naught.deepspeed_config.batch import KEYS, Batch
from naught.deepspeed_config.keys import ClassifiedKeys, classify_keys, members
from naught.deepspeed_config.optimizer import Optimizer, optimizer_of
from naught.deepspeed_config.scheduler import Scheduler, scheduler_of
from naught.deepspeed_config.sharding import fields_of
from naught.deepspeed_config.values import AUTO
from naught.errors import ConfigError, NaughtWarning

Part = TypeVar("Part", Optimizer, Scheduler)

DEFAULT_CLIP = "gradient_clipping is missing, so it is 1.0, as in DeepSpeed since 0.19.3. Set it to 0 for no clipping."


@dataclass(frozen=True, kw_only=True)
class Auto:
    """The caller's values for the keys that say "auto"; None where it has none.

    The batch sizes, `clip` and `precision` also stand in for keys that are missing. An optimizer's or a scheduler's
    missing parameter has DeepSpeed's default. `clip=0` is no clipping, and `precision="fp32"` neither bf16 nor fp16.
    """

    batch_size: int | None = None
    micro_batch: int | None = None
    accumulation: int | None = None
    clip: float | None = None
    precision: str | None = None
    lr: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    warmup_steps: int | None = None
    total_steps: int | None = None


_NAMES = {
    **dict(zip(KEYS, ("batch_size", "micro_batch", "accumulation"), strict=True)),
    "gradient_clipping": "clip",
    **{f"optimizer.params.{name}": name for name in ("lr", "betas", "eps", "weight_decay")},
    "scheduler.params.warmup_max_lr": "lr",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "total_steps",
}


@dataclass(frozen=True)
class Conflict:
    """The file has `value` under `key`, but the field `name` of `Auto` is `given`. The settings hold the file's."""

    key: str
    value: Any
    name: str
    given: Any


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a DeepSpeed configuration means. `Config.from_deepspeed(settings)` is its `Config`."""

    origin: str  # what to call the file in a message
    document: Mapping[str, Any]  # its keys as they were written
    fields: Mapping[str, Any]  # of `Config`, as plain data: a dynamic `loss_scale` is the arguments of `LossScale`
    optimizer: Optimizer | None
    scheduler: Scheduler | None
    clip: float | None  # the largest gradient norm; 0 for no clipping; None for an unresolved "auto"
    batch: Batch
    drop_last: bool
    training_keys: tuple[str, ...]  # the top-level keys behind the five above that the file has
    ignored: tuple[str, ...]  # tuning that naught does not need
    notes: tuple[str, ...]  # sentences on defaults that were taken, unknown keys and small differences
    conflicts: tuple[Conflict, ...]  # for the caller to refuse or to resolve

    def remarks(self) -> list[str]:
        """Return the sentences that the user should see once."""
        tuning = f"naught does not need these keys, which leave the result as it is: {', '.join(self.ignored)}."
        return [*self.notes, *([tuning] if self.ignored else [])]

    def warn(self, *more: str, stacklevel: int = 2) -> None:
        """Give the remarks as one warning, on the first rank."""
        if (sentences := [*more, *self.remarks()]) and not _from_launcher("RANK"):
            warnings.warn(f"{self.origin}: {' '.join(sentences)}", NaughtWarning, stacklevel=stacklevel + 1)


def read(
    source: syntax.Source, auto: Auto | None = None, *, ranks: int | None = None, without: Collection[str] = ()
) -> Settings:
    """Read a path, a dict or JSON text. It warns of nothing, so it may be called again once more is known.

    `ranks` is the size of the job, by default the launcher's. `without` names top-level keys to leave unread, such
    as "optimizer" where the caller has its own.
    """
    origin, document = syntax.load(source)
    wanted = {key: value for key, value in document.items() if str(key).lower() not in without}
    try:
        return _SettingsReader(classify_keys(wanted), auto or Auto()).settings(
            origin, document, ranks or _from_launcher("WORLD_SIZE")
        )
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from None


def _from_launcher(variable: str) -> int | None:
    """Return "RANK" or "WORLD_SIZE", from the process group or else from the launcher."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return dist.get_rank() if variable == "RANK" else dist.get_world_size()
    return int(value) if (value := os.environ.get(variable, "")).isdecimal() else None


def _agree(value: Any, given: Any) -> bool:
    if isinstance(given, list | tuple):
        return isinstance(value, list | tuple) and len(value) == len(given) and all(map(_agree, value, given))
    return isinstance(value, int | float) and math.isclose(value, given, rel_tol=1e-9)


class _SettingsReader:
    """Builds the `Settings` of one configuration, and collects its conflicts with `Auto`."""

    def __init__(self, found: ClassifiedKeys, auto: Auto) -> None:
        self._found, self._auto = found, auto
        self._conflicts: list[Conflict] = []

    def settings(self, origin: str, document: Mapping[str, Any], ranks: int | None) -> Settings:
        found = self._found
        sizes = [self._resolved(key, found.values.get(key, AUTO)) for key in KEYS]
        top_level = {key.partition(".")[0] for key in found.values}
        training = ("optimizer", "scheduler", "gradient_clipping", *KEYS, "dataloader_drop_last")
        return Settings(
            origin=origin,
            document=document,
            fields=fields_of(found, self._precision(), ranks),
            optimizer=self._part("optimizer", optimizer_of),
            scheduler=self._part("scheduler", scheduler_of),
            clip=self._clip(),
            batch=Batch(*(None if size == AUTO else size for size in sizes)),
            drop_last=found.values.get("dataloader_drop_last") is True,
            training_keys=tuple(key for key in training if key in top_level),
            # These three come last, because the others add to them.
            ignored=tuple(found.ignored),
            notes=tuple(found.notes),
            conflicts=tuple(self._conflicts),
        )

    def _resolved(self, key: str, value: Any) -> Any:
        if key == "scheduler.params.warmup_min_lr" and value == AUTO:
            return 0.0
        if key not in _NAMES or (given := getattr(self._auto, _NAMES[key])) is None:
            return value
        if value != AUTO and not _agree(value, given):
            self._conflicts.append(Conflict(key, value, _NAMES[key], given))
        return given if value == AUTO else value

    def _precision(self) -> str | None:
        given, enabled = self._auto.precision, []
        for name in "bf16", "fp16":
            value = self._found.values.get(f"{name}.enabled", AUTO)
            if value is True:
                enabled.append(name)
            if value != AUTO and given is not None and value != (given == name):
                self._conflicts.append(Conflict(f"{name}.enabled", value, "precision", given))
        if len(enabled) == 2:
            raise ConfigError("bf16.enabled and fp16.enabled are both true. Keep one.")
        if enabled:
            return enabled[0]
        return given if given in ("bf16", "fp16") and self._found.values.get(f"{given}.enabled", AUTO) else None

    def _clip(self) -> float | None:
        key = "gradient_clipping"
        if key not in self._found.values and self._auto.clip is None:
            self._found.notes.append(DEFAULT_CLIP)
            return 1.0
        clip = self._resolved(key, self._found.values.get(key, AUTO))
        return None if clip == AUTO else clip

    def _part(self, section: str, make: Callable[[str, Any], Part]) -> Part | None:
        name, given = self._found.values.get(f"{section}.type"), self._found.values.get(f"{section}.params", {})
        if name is None:
            if given:
                raise ConfigError(f"{section} has params but no type. Add {section}.type.")
            return None
        part = make(name, given)
        written = dict(members(f"{section}.params", given))
        params = {
            key: self._resolved(f"{section}.params.{key}", value) if key in written else value
            for key, value in part.params.items()
        }
        return replace(part, params=params)
