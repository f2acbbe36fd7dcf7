"""`--config FILE`: a file's values go through the command's own parser, and the flags override them."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from naught import errors
from naught.config import Config
from naught.console.messages import flag
from naught.errors import ConfigError
from naught.train import config_file

_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MOST_FAULTS = 60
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
    **dict.fromkeys(("adapter", "finetuning_type"), "lora"),
    **dict.fromkeys(("lora_target_modules", "lora_target"), "lora_targets"),
    **dict.fromkeys(("modules_to_save", "lora_modules_to_save", "additional_target"), "train_whole"),
    **dict.fromkeys(("load_in_4bit", "load_in_8bit", "quantization_bit"), "base_precision"),
    **dict.fromkeys(("bf16", "fp16"), "precision"),
    **dict.fromkeys(("flash_attention", "flash_attn", "sdp_attention"), "attn_implementation"),
    **dict.fromkeys(("test_datasets", "eval_dataset"), "eval_data"),
    **dict.fromkeys(("lr_scheduler", "lr_scheduler_type"), "lr_schedule"),
    **dict.fromkeys(("warmup_steps", "warmup_ratio"), "warmup"),
    **dict.fromkeys(("save_steps", "saves_per_epoch"), "save_every"),
    **dict.fromkeys(("eval_steps", "evals_per_epoch"), "eval_every"),
    **dict.fromkeys(("use_dora", "peft_use_dora"), "dora"),
    **{"learning_rate": "lr", "max_steps": "steps", "max_grad_norm": "clip", "gradient_checkpointing": "recompute"},
    **{"output_dir": "output", "overwrite_output_dir": "overwrite", "resume_from_checkpoint": "resume"},
    **{"save_total_limit": "keep", "load_best_model_at_end": "keep_best", "optim": "optimizer"},
    **{"torch_compile": "compile", "template": "chat_template", "wandb_project": "wandb"},
}


def with_config(parser: argparse.ArgumentParser, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags `given`, with the values in their --config file underneath."""
    flags = dict(given)
    if (path := flags.pop("config", None)) is None:
        return flags
    actions = {each.dest: each for each in parser._actions if each.option_strings[-1] == flag(each.dest)}
    del actions["config"], actions["help"]
    values: dict[str, Any] = {}
    seen, faults = set(), []
    for entry in config_file.read(path):
        name = entry.key.strip().lower().lstrip("-").replace("-", "_")
        try:
            if name not in actions:
                raise ConfigError(f"there is no setting {entry.key!r}.{_hint(name, actions)}")
            if name in seen:
                raise ConfigError(f"{entry.key} is set twice. Delete one.")
            seen.add(name)
            values |= _parsed(parser, actions[name], entry.value if name == "prompt" else _at_home(entry.value))
        except ConfigError as error:
            faults.append(f"{entry.place}: {error}")
    if faults:  # all at once, since another program's file has dozens
        more = [f"And {len(faults) - _MOST_FAULTS:,} more."] * (len(faults) > _MOST_FAULTS)
        raise ConfigError("\n".join([*faults[:_MOST_FAULTS], *more, f"The keys are the flags of {parser.prog}."]))
    overridden = {name for names in _ALTERNATIVES if any(map(flags.get, names)) for name in names}
    return {name: value for name, value in values.items() if name not in overridden} | flags


def _hint(name: str, known: Iterable[str]) -> str:
    if name == "gradient_accumulation_steps":
        return " Give batch_size, the sequences in a step over all ranks, and micro_batch."
    return errors.suggestion(_OTHER_NAMES.get(name, name), known, cutoff=0.8)


def _at_home(value: Any) -> Any:
    """Expand a leading ~, as a shell does in a flag."""
    if isinstance(value, list):
        return [_at_home(each) for each in value]
    return os.path.expanduser(value) if isinstance(value, str) else value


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
