"""Runs the `_save` of another library's trainer, such as sentence-transformers', on a sharded model.

Such a method is written for one process, so rank 0 alone runs it. Where it calls `save_pretrained` on a Hugging Face
model, all ranks export that model together, and no rank ever holds it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import transformers
from torch import nn

from naught import api
from naught.errors import CheckpointError
from naught.integrations import stepwise
from naught.patching import Patches


def _pretrained_parts(module: nn.Module) -> Iterator[Any]:
    """The outermost modules that `naught.export` writes as their `save_pretrained` would."""
    peft = sys.modules.get("peft")
    if isinstance(module, transformers.PreTrainedModel) or (peft and isinstance(module, peft.PeftModel)):
        yield module
    else:
        for child in module.children():
            yield from _pretrained_parts(child)


def run(model: nn.Module, save: Callable[[], None], first: bool) -> None:
    """All ranks call it. The one that is `first` runs `save`, and the others do what it requests."""
    parts = list(dict.fromkeys(_pretrained_parts(model)))

    def request(message: list[Any] | str | None = None) -> Any:
        """A part and its folder, or an error message, or None at the end."""
        return stepwise.from_all(model, "the trainer's _save()", message)[0]

    def save_pretrained(index: int, stock: Any, save_directory: Any, *args: Any, **options: Any) -> None:
        if options.get("state_dict") is not None or options.get("selected_adapters") or options.get("variant"):
            stock(save_directory, *args, **options)  # it has chosen the tensors or the files itself
        else:
            request([index, os.fspath(save_directory)])
            api.export(save_directory, parts[index])

    if not first:
        while isinstance(message := request(), list):
            api.export(message[1], parts[message[0]])
        if message is not None:
            raise CheckpointError(f"The trainer's _save failed on rank 0: {message}")
        return
    with Patches() as patches:
        for index, part in enumerate(parts):
            patches.replace(part, "save_pretrained", partial(save_pretrained, index, part.save_pretrained))
        try:
            save()
        except CheckpointError:  # an export fails on all ranks
            raise
        except Exception as error:
            request(f"{type(error).__name__}: {error}")
            raise
    request()
