"""Reads the weights of a model that was saved after bitsandbytes had quantized it, without quantizing them again.

transformers is shown each as a deferred matrix, so that it renames and ties as usual. `packed_source` then finds the
stored bytes behind such a matrix.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from naught.errors import CheckpointError, NaughtWarning, require
from naught.quantized.formats import Bnb4Bit, Bnb8Bit, QuantizedWeight
from naught.weights.cell import Cell, view_of
from naught.weights.deferral import made_real, wrap
from naught.weights.recipe import CPU, Recipe, View

_SETTINGS = "weight.quant_state."  # how the name of a 4-bit weight's JSON begins
_PARTS = ("weight.", "SCB", "weight_format")


def is_bitsandbytes(config: Any) -> bool:
    saved = getattr(config, "quantization_config", None)
    return isinstance(saved, Mapping) and saved.get("quant_method") == "bitsandbytes"


def take_saved_quantization(config: Any, asked: Any) -> Any:
    """Remove the `BitsAndBytesConfig` that a model's config was saved with, and return it. None if it has none."""
    if not is_bitsandbytes(config):
        return None
    from transformers import BitsAndBytesConfig

    if asked is not None:
        message = (
            f"{config.name_or_path} is quantized already. As in transformers, its own quantization_config applies."
        )
        warnings.warn(message, NaughtWarning, stacklevel=3)
    return BitsAndBytesConfig.from_dict(vars(config).pop("quantization_config"))


def _assembled(parts: Mapping[str, Tensor]) -> QuantizedWeight:
    if "SCB" in parts:
        return Bnb8Bit.of(parts["weight"], parts["SCB"])
    from bitsandbytes.functional import QuantState

    statistics = {name: value for name, value in parts.items() if name != "weight"}
    return Bnb4Bit.of(parts["weight"], QuantState.from_dict(statistics, parts["weight"].device))


class StoredWeight(Recipe):
    """The tensors that a file has for one quantized weight, packed."""

    def __init__(self, parts: Mapping[str, Tensor]) -> None:
        shapes = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in parts.items()}
        settings = {name: made_real(each) for name, each in parts.items() if name.startswith(_SETTINGS)}
        self.format, self._names = _assembled(shapes | settings).format, list(parts)
        views = [view_of(each) for each in parts.values()]
        super().__init__(self.format.nbytes, self.format.storage, self.format, views, streams=False)

    def make(self, inputs: list[Tensor]) -> Tensor:
        parts = {name: view.of(each) for name, view, each in zip(self._names, self.inputs, inputs, strict=True)}
        return self.format.pack(_assembled(parts).tensors)


class _Dequantized(Recipe):
    def __init__(self, stored: StoredWeight, like: Tensor) -> None:
        super().__init__(like.numel(), like.dtype, None, [stored.view()], streams=False)
        self.stored = stored

    def make(self, inputs: list[Tensor]) -> Tensor:
        return self.stored.format.dequantize(inputs[0], self.dtype).reshape(-1)


def as_matrices(name: str, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """A file's deferred tensors, with those of each quantized weight replaced by one matrix."""
    require("bitsandbytes", "qlora", f"{name}, which is quantized,")
    found = dict(tensors)
    for key in tensors:
        if not key.endswith(".SCB") and f".{_SETTINGS}" not in key:
            continue
        layer = key.removesuffix("SCB").partition(_SETTINGS)[0]
        inside = [each.removeprefix(layer) for each in found if each.startswith(layer)]
        parts = {each: found.pop(layer + each) for each in inside if each == "weight" or each.startswith(_PARTS)}
        try:
            stored = StoredWeight(parts)
        except (LookupError, ValueError, AssertionError, AttributeError) as error:
            raise CheckpointError(
                f"{name} does not have {layer}weight as bitsandbytes saves it ({type(error).__name__}: {error}). "
                "Copy or download it again."
            ) from error
        like = torch.empty(stored.format.shape, dtype=dtype, device="meta")
        found[f"{layer}weight"] = wrap(Cell(_Dequantized(stored, like)), like, CPU)
    return found


def packed_source(matrix: View) -> StoredWeight | None:
    """What the file has for a matrix of `as_matrices`, if that has at most been cast since."""
    view = matrix
    while view.contiguous and view.numel == view.recipe.numel == matrix.numel:
        if isinstance(view.recipe, _Dequantized):
            return view.recipe.stored if view.recipe.stored.format.shape == matrix.shape else None
        if len(view.recipe.inputs) != 1:
            break
        (view,) = view.recipe.inputs
    return None
