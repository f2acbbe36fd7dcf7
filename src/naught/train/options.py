"""The options of `naught train`, their defaults and their checks."""

from __future__ import annotations

import codecs
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from naught.config import Config, configured
from naught.errors import ConfigError

LR_SCHEDULES = ("cosine", "linear", "constant")
FINAL_LR = 0.1  # Where the cosine and linear schedules end, as a fraction of the peak.
BUILT_IN_ONLY = ("layers", "width", "dropout")

_LEAST = {
    **dict.fromkeys(("ranks", "batch_size", "micro_batch", "sequence", "steps", "keep", "layers", "width"), 1),
    **dict.fromkeys(("lr", "warmup", "weight_decay", "clip", "seed", "dropout"), 0),
    **dict.fromkeys(("held_out", "eval_every", "save_every", "sample", "max_restarts"), 0),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user asked for. A `None` is settled by `prepare`, from the model, the data and the hardware."""

    model: str | None = None
    layers: int = 4
    width: int = 128
    dropout: float = 0.0

    data: Sequence[str] = ()
    encoding: str | None = None
    sequence: int | None = None
    held_out: float | None = None

    steps: int | None = None
    epochs: float | None = None
    batch_size: int | None = None
    micro_batch: int | None = None
    lr: float | None = None
    lr_schedule: str = "cosine"
    warmup: int | None = None
    weight_decay: float = 0.1
    clip: float = 1.0
    seed: int = 0
    ranks: int | None = None
    max_restarts: int = 0

    output: str | None = None
    resume: bool = False
    overwrite: bool = False
    save_every: int = 500
    keep: int = 2
    eval_every: int = 100
    sample: int | None = None
    prompt: str | None = None

    sharding: Mapping[str, Any] = field(default_factory=dict)  # Fields of `Config`, as plain data.

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        """Return the options for the flags that were given, by name, the fields of `Config` among them."""
        own = {each.name for each in dataclasses.fields(cls)}
        for name in BUILT_IN_ONLY:
            if name in given and given.get("model"):
                raise ConfigError(f"{flag(name)} shapes a new built-in GPT, but --model is given. Leave one out.")
        if given.get("steps") is not None and given.get("epochs") is not None:
            raise ConfigError("--steps and --epochs both set the length of the run. Leave one out.")
        if given.get("resume") and given.get("overwrite"):
            raise ConfigError("--resume continues a run and --overwrite deletes it. Leave one out.")
        sharding = {name: value for name, value in given.items() if name not in own}
        return cls(**{name: value for name, value in given.items() if name in own}, sharding=sharding)

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and not least <= value < math.inf:
                raise ConfigError(f"{flag(name)} must be a number from {least} up, not {value}.")
        if self.epochs is not None and not 0 < self.epochs < math.inf:
            raise ConfigError(f"--epochs must be a number above 0, not {self.epochs}.")
        if self.dropout >= 1:
            raise ConfigError(f"--dropout must be below 1, not {self.dropout}.")
        if self.held_out is not None and self.held_out > 1 and self.held_out % 1:
            raise ConfigError(f"--held-out must be a number of sequences or a fraction below 1, not {self.held_out}.")
        for name in ("model", "output", "prompt"):
            if getattr(self, name) == "":
                raise ConfigError(f"{flag(name)} is empty. Give it a value, or leave it out.")
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise ConfigError(f"--encoding {self.encoding} is not a text encoding. Try cp1252 or utf-16.") from None
        if self.model and not self.data:
            raise ConfigError("--model needs --data, the text files to fine-tune it on.")

    def config(self) -> Config:
        """Return the `Config` to shard with."""
        fields = dict(self.sharding)
        if names := fields.get("units"):
            fields["units"] = lambda module: type(module).__name__ in names
        if "disk" in fields.values() and fields.get("offload_folder") is None:
            fields["offload_folder"] = f"{self.output or '.'}/offload"
        return configured(None, fields)
