"""`--config FILE`: a file's values go through the command's own parser, and the flags override them."""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping
from typing import Any

from naught import errors
from naught.config import Config
from naught.console.messages import flag
from naught.errors import ConfigError
from naught.train import config_file

_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_ALTERNATIVES = ({"steps", "epochs"}, {"resume", "overwrite"}, {"held_out", "eval_data"})
# What axolotl, LLaMA-Factory and transformers call the same settings. These are suggested, never taken.
_OTHER_NAMES = {
    **dict.fromkeys(("base_model", "model_name_or_path"), "model"),
    **dict.fromkeys(("dataset", "datasets"), "data"),
    **dict.fromkeys(("num_epochs", "num_train_epochs"), "epochs"),
    **dict.fromkeys(("sequence_len", "cutoff_len", "max_length"), "sequence"),
    **dict.fromkeys(("micro_batch_size", "per_device_train_batch_size"), "micro_batch"),
    **dict.fromkeys(("lora_r", "lora_rank"), "lora"),
    **dict.fromkeys(("packing", "sample_packing"), "pack"),
    **dict.fromkeys(("val_set_size", "val_size"), "held_out"),
    **{"learning_rate": "lr", "max_steps": "steps", "max_grad_norm": "clip", "gradient_checkpointing": "recompute"},
    **{"modules_to_save": "train_whole", "gradient_accumulation_steps": "batch_size"},
}


def with_config(parser: argparse.ArgumentParser, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags `given`, with the values in their --config file underneath."""
    flags = dict(given)
    if (path := flags.pop("config", None)) is None:
        return flags
    actions = {each.dest: each for each in parser._actions if each.option_strings[-1] == flag(each.dest)}
    del actions["config"], actions["help"]
    values: dict[str, Any] = {}
    seen = set()
    for place, key, value in config_file.read(path):
        if (name := key.strip().lower().lstrip("-").replace("-", "_")) not in actions:
            hint = errors.suggestion(_OTHER_NAMES.get(name, name), actions)
            raise ConfigError(f"{place}: there is no setting {key!r}.{hint} The keys are the flags of {parser.prog}.")
        if name in seen:
            raise ConfigError(f"{place}: {key} is set twice. Delete one.")
        seen.add(name)
        try:
            values |= _parsed(parser, actions[name], value)
        except ConfigError as error:
            raise ConfigError(f"{place}: {error}") from None
    overridden = {name for names in _ALTERNATIVES if any(map(flags.get, names)) for name in names}
    return {name: value for name, value in values.items() if name not in overridden} | flags


def _parsed(parser: argparse.ArgumentParser, action: argparse.Action, value: Any) -> dict[str, Any]:
    name = action.dest
    if value is None or value == [] or value == {}:
        return {}
    if action.nargs in (0, "?") and isinstance(value, str) and value.lower() in _SWITCH:
        return {name: _SWITCH[value.lower()]}
    if action.nargs == 0:
        raise ConfigError(f"{name} must be true or false, not {value!r}.")
    if action.nargs == "+":
        words = [f"{key}={each}" for key, each in value.items()] if isinstance(value, dict) else value
        return {name: [words] if isinstance(words, str) else words}
    if isinstance(value, dict) and hasattr(Config, name):
        value = json.dumps({key: _number(each) for key, each in value.items()})
    if not isinstance(value, str):
        raise ConfigError(f"{name} takes one value, not {value!r}.")
    return {name: getattr(parser.parse_args([f"{flag(name)}={value}"]), name)}


def _number(word: str) -> Any:
    try:
        return json.loads(word)
    except ValueError:
        return word
