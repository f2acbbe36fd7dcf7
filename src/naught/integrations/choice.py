"""What a user may pass to an integration: a `Config`, a dict of its fields, or a DeepSpeed configuration."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from naught import deepspeed_config
from naught.config import Config
from naught.errors import ConfigError

Choice = Config | deepspeed_config.Source


def normalized(given: Any) -> Choice:
    """Return a `Config` unless `given` is in DeepSpeed's format."""
    if not isinstance(given, Config | str | os.PathLike | Mapping):
        raise ConfigError(
            f"naught takes a naught.Config, or a DeepSpeed config as a path or a dict, not a {type(given).__name__}."
        )
    if isinstance(given, Mapping):
        fields = {field.name for field in dataclasses.fields(Config)}
        # The one name that both have is a section in DeepSpeed's format.
        if fields.issuperset(given) and not isinstance(given.get("tensor_parallel"), Mapping):
            return Config(**given)
    return given


def read_matching(
    source: deepspeed_config.Source, auto: deepspeed_config.Auto, names: Mapping[str, str]
) -> deepspeed_config.Settings:
    """Read a DeepSpeed configuration that must not contradict `auto`. `names` says what the user calls its fields."""
    settings = deepspeed_config.read(source, auto)
    if settings.conflicts:
        listed = [f"{each.key} is {each.value}, but {names[each.name]} is {each.given}" for each in settings.conflicts]
        raise ConfigError(f'{settings.origin}: {"; ".join(listed)}. Make them agree, or write "auto" in the config.')
    return settings


def config_of(settings: deepspeed_config.Settings) -> Config:
    """The `Config`, for a caller that builds the file's own optimizer."""
    return Config.from_deepspeed(settings, elementwise=settings.optimizer and settings.optimizer.elementwise)
