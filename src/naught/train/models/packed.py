"""Keeps the examples of a packed row apart in a Hugging Face model, and finds the models that cannot do that."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from naught.errors import ConfigError

_MASKED_LAYERS = {"full_attention", "sliding_attention"}


class _Reached(Exception):
    """Ends a probe's forward pass once the model has asked for its mask."""


@contextlib.contextmanager
def _finding_examples(find: Callable[[torch.Tensor], torch.Tensor | None]) -> Iterator[None]:
    masking = importlib.import_module("transformers.masking_utils")
    original = masking.find_packed_sequence_indices
    vars(masking)["find_packed_sequence_indices"] = find
    try:
        yield
    finally:
        vars(masking)["find_packed_sequence_indices"] = original


def knowing_rows(packed: bool) -> contextlib.AbstractContextManager[None]:
    """Tell transformers whether rows are packed. It would read the positions to find out, and wait for the GPU."""
    return _finding_examples(lambda positions: (positions == 0).cumsum(-1) if packed else None)


def check_packing(skeleton: Any, name: str) -> None:
    """Refuse a model, given on the meta device, in which one example of a row could reach the next."""
    kinds = set(getattr(skeleton.config.get_text_config(), "layer_types", None) or ()) - _MASKED_LAYERS
    if kinds or any(isinstance(module, nn.Conv1d) for module in skeleton.get_decoder().modules()):
        reason = f"its {', '.join(sorted(kinds)) or 'convolutional'} layers do not stop at the end of an example"
    elif not _masks_by_positions(skeleton):
        reason = "it does not build its attention mask from the positions"
    else:
        return
    raise ConfigError(f"--pack would let the examples of {name} see each other: {reason}. Leave --pack out.")


def _masks_by_positions(skeleton: Any) -> bool:
    positions, same = torch.zeros(1, 4, dtype=torch.long, device="meta"), []

    def find(seen: torch.Tensor) -> None:
        same.append(seen.untyped_storage() is positions.untyped_storage())
        raise _Reached

    # A model that never asks may fail in any way on the meta device.
    with _finding_examples(find), contextlib.suppress(Exception):
        skeleton(input_ids=torch.zeros_like(positions), position_ids=positions, use_cache=False)
    return any(same)
