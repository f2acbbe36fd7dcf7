"""What a release promises: its public interface as data, and the small jobs whose files it wrote.

tests/scripts/record_release.py runs this on the release's source, so it uses public names alone.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import types
import typing
from pathlib import Path
from unittest import mock

import torch

RELEASES = sorted((Path(__file__).parents[1] / "data").glob("release-*"))
_PLAIN = (type(None), bool, int, float, str)


def resolve(path):
    """Return what a path names: a module, `module:name.member`, or `module:function().member` for its result."""
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    for name in filter(None, names.split(".")):
        if name.endswith("()"):
            found = result_class(getattr(found, name[:-2]))
        elif dataclasses.is_dataclass(found) and name in {field.name for field in dataclasses.fields(found)}:
            found = None
        else:
            found = getattr(found, name)
    return found


def result_class(function):
    """The class of naught's that a function is annotated to return, if any."""
    hint = eval(inspect.signature(function).return_annotation, inspect.unwrap(function).__globals__)
    return next((each for each in (hint, *typing.get_args(hint)) if isinstance(each, type) and is_ours(each)), None)


def is_ours(value):
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return isinstance(name, str) and name.partition(".")[0] == "naught"


def parameters_of(value, inherited=False):
    """Return each parameter as Python writes it, with "*" before keyword-only ones and `...` for a complex default."""
    if not (callable(value) and (is_ours(value) or (inherited and inspect.isfunction(value)))):
        return None
    if isinstance(value, type):  # Parameters that come from another library are that library's to keep.
        foreign = [each for each in value.__mro__ if not is_ours(each)]
        if not is_ours(value.__init__) or any(map(dataclasses.is_dataclass, foreign)):
            return None
    words = []
    for each in inspect.signature(value).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = repr(each.default) if isinstance(each.default, _PLAIN) else "..."
        words.append(stars + each.name + ("" if each.default is each.empty else f"={default}"))
    return words


def incompatibilities(old, new):
    """Yield how a call that was written against the parameters `old` could fail, or mean something else, with `new`."""

    def parsed(words):
        named = dict(word.partition("=")[::2] for word in words if not word.startswith("*"))
        first_star = next((index for index, word in enumerate(words) if word.startswith("*")), len(words))
        return (
            named,
            list(named)[:first_star],
            {word.count("*") for word in words if word.startswith("*") and word != "*"},
        )

    (old_named, old_order, old_stars), (named, order, stars) = parsed(old), parsed(new)
    if order[: len(old_order)] != old_order:
        yield f"the positional parameters {old_order} are now {order}"
    if old_stars - stars:
        yield "it no longer takes any further arguments"
    for name, default in old_named.items():
        if name not in named:
            yield f"{name} is gone"
        elif default and named[name] != default:
            yield f"the default of {name} was {default}, and is {named[name] or 'gone'}"
    yield from (f"{name} is new and required" for name in named if name not in old_named and not named[name])


def command_flags():
    """Return, by "command flag", whether it takes values and which. A positional argument goes by its index."""
    from naught.cli import main

    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        with contextlib.suppress(SystemExit):
            main([])
        parsers, flags = [parse.call_args.args[0]], {}
    for parser in parsers:
        positional = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions:
            if isinstance(action.choices, dict):
                parsers += action.choices.values()
            for name in action.option_strings or [positional.index(action)]:
                choices = None if action.choices is None else sorted(map(str, action.choices))
                flags[f"{parser.prog} {name}"] = [action.nargs, action.required, choices]
    return flags


TEXT = "".join(f"{i} cubed is {i**3}.\n" for i in range(30))
TRAIN_FLAGS = [
    *("--data", "text.txt", "--output", "run", "--device", "cpu", "--precision", "fp32", "--ranks", "2"),
    *("--layers", "1", "--width", "32", "--sequence", "16", "--batch-size", "4", "--held-out", "2"),
    *("--steps", "6", "--save-every", "3", "--lr", "0.01", "--sample", "0"),
]


def trainer_losses(folder, resume=None):
    """Train a tiny Llama for 6 steps of 8 examples with AdamW, saving every third, and return the losses by step."""
    import transformers

    from naught.integrations.transformers import Trainer, TrainingArguments

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, initializer_range=0.2, **sizes))
    data = [{"input_ids": ids, "labels": ids} for ids in ((torch.arange(6) * i + i // 11) % 11 for i in range(64))]
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    options = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "learning_rate": 0.05, "adam_epsilon": 1e-2}
    options |= {"per_device_train_batch_size": 8 // ranks, "disable_tqdm": True, "dataloader_pin_memory": False}
    trainer = Trainer(model, TrainingArguments(str(folder), optim="adamw_torch", **options), train_dataset=data)
    trainer.train(resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
