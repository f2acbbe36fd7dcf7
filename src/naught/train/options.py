"""The options of `naught train`, their defaults and their checks."""

from __future__ import annotations

import ast
import codecs
import contextlib
import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from naught.config import BASE_PRECISIONS, Config, configured, fields_of_flags
from naught.console.messages import flag
from naught.errors import ConfigError, suggestion
from naught.train.data.records import KEYS, LEADING

LR_SCHEDULES = ("cosine", "linear", "constant")
FINAL_LR = 0.1  # Where the cosine and linear schedules end, as a fraction of the peak.
BETAS = (0.9, 0.95)
BUILT_IN_ONLY = ("layers", "width", "dropout")
DATA_FORMATS = ("text", "json", "csv", "tsv", "parquet")
OPTIMIZERS = ("adamw", "sgd", "muon", "adafactor")

_LEAST = {
    **dict.fromkeys(("ranks", "batch_size", "micro_batch", "sequence", "steps", "keep", "layers", "width"), 1),
    "lora": 1,
    **dict.fromkeys(("lr", "warmup", "weight_decay", "clip", "seed", "dropout", "lora_dropout"), 0),
    **dict.fromkeys(("held_out", "eval_every", "save_every", "sample", "max_restarts"), 0),
}
_NEEDS = {
    **dict.fromkeys(("lora", "chat_template", "attn_implementation"), "model"),
    **dict.fromkeys(("lora_alpha", "lora_targets", "lora_dropout", "base_precision"), "lora"),
    **dict.fromkeys(("dora", "train_whole", "merge"), "lora"),
    **dict.fromkeys(("data_format", "columns", "skip_bad_records"), "data"),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user asked for. A `None` is resolved by `prepare`, from the model, the data and the hardware."""

    model: str | None = None
    layers: int = 4
    width: int = 128
    dropout: float = 0.0
    attn_implementation: str | None = None
    compile: bool = False
    lora: int | None = None
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    dora: bool = False
    train_whole: Sequence[str] = ()
    merge: bool = False
    lora_targets: Sequence[str] = ()
    base_precision: str | None = None

    data: Sequence[str] = ()
    eval_data: Sequence[str] = ()
    pack: bool = False
    encoding: str | None = None
    data_format: str | None = None
    columns: Sequence[str] = ()
    chat_template: str | None = None
    skip_bad_records: bool = False
    dry_run: bool = False
    sequence: int | None = None
    held_out: float | None = None

    deepspeed: str | None = None
    steps: int | None = None
    epochs: float | None = None
    batch_size: int | None = None
    micro_batch: int | None = None
    optimizer: str = "adamw"
    optimizer_args: Sequence[str] = ()
    lr: float | None = None
    lr_schedule: str = "cosine"
    warmup: int | None = None
    weight_decay: float = 0.1
    clip: float = 1.0
    seed: int = 0
    ranks: int | None = None
    auto: bool = False
    max_restarts: int = 0

    output: str | None = None
    resume: bool = False
    overwrite: bool = False
    save_every: int = 500
    keep: int = 2
    keep_best: bool = False
    eval_every: int = 100
    tensorboard: bool = False
    wandb: str | None = None
    mlflow: str | None = None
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
        for name in "epochs", "lora_alpha":
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ConfigError(f"{flag(name)} must be a number above 0, not {value}.")
        if self.base_precision not in (None, *BASE_PRECISIONS):
            raise ConfigError(f"--base-precision {self.base_precision} is not one of {', '.join(BASE_PRECISIONS)}.")
        for name in "dropout", "lora_dropout":
            if getattr(self, name) >= 1:
                raise ConfigError(f"{flag(name)} must be below 1, not {getattr(self, name)}.")
        if self.eval_data and self.held_out:
            raise ConfigError("--eval-data and --held-out both choose the data to measure on. Leave one out.")
        if self.optimizer.lower() not in OPTIMIZERS and not {".", ":"} & set(self.optimizer):
            raise ConfigError(
                f"--optimizer {self.optimizer} is not one of {', '.join(OPTIMIZERS)}, or an import path such as "
                f"torch.optim.RMSprop.{suggestion(self.optimizer, OPTIMIZERS)}"
            )
        if self.held_out is not None and self.held_out > 1 and self.held_out % 1:
            raise ConfigError(f"--held-out must be a number of sequences or a fraction below 1, not {self.held_out}.")
        for name in ("model", "output", "prompt", "deepspeed", "chat_template", "wandb", "mlflow"):
            if getattr(self, name) == "":
                raise ConfigError(f"{flag(name)} is empty. Give it a value, or leave it out.")
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise ConfigError(f"--encoding {self.encoding} is not a text encoding. Try cp1252 or utf-16.") from None
        if self.model and not self.data:
            raise ConfigError("--model needs --data, the files to fine-tune it on.")
        for name, needed in _NEEDS.items():
            if getattr(self, name) and not getattr(self, needed):
                raise ConfigError(f"{flag(name)} needs {flag(needed)}. Add that, or leave {flag(name)} out.")
        self.named_columns()
        self.optimizer_settings()

    def optimizer_settings(self) -> dict[str, Any]:
        """Return the keyword arguments that --optimizer-args gives. A value is JSON, a Python literal or a word."""
        settings: dict[str, Any] = {}
        for word in self.optimizer_args:
            key, _, text = word.partition("=")
            if not key.isidentifier() or not text or key in settings:
                raise ConfigError(f"--optimizer-args takes KEY=VALUE once for each key, as in eps=1e-6, not {word!r}.")
            if key in ("lr", "weight_decay"):
                raise ConfigError(f"--optimizer-args cannot set {key}. Give {flag(key)} {text}.")
            settings[key] = text
            for read in json.loads, ast.literal_eval:
                with contextlib.suppress(ValueError, SyntaxError):
                    settings[key] = tuple(value) if isinstance(value := read(text), list) else value
        return settings

    def named_columns(self) -> dict[str, str]:
        """Return the key that --columns gives for each part of a record."""
        named = {}
        for word in self.columns:
            part, _, key = word.partition("=")
            if part not in KEYS or not key.strip() or part in named:
                raise ConfigError(
                    f"--columns takes PART=KEY once for each part, not {word!r}. The parts are {', '.join(KEYS)}."
                )
            named[part] = key
        if named and not named.keys() & set(LEADING):
            raise ConfigError(f"--columns replaces all the usual keys, so it needs one of {', '.join(LEADING)} too.")
        for part, needed in ("prompt", "completion"), ("instruction", "output"):
            if part in named and needed not in named:
                raise ConfigError(f"--columns replaces all the usual keys, so with {part} it needs {needed}=KEY too.")
        return named

    def config(self) -> Config:
        """Return the `Config` to shard with."""
        fields = fields_of_flags(self.sharding)
        if "disk" in fields.values() and fields.get("offload_folder") is None:
            fields["offload_folder"] = f"{self.output or '.'}/offload"
        return configured(None, fields)
