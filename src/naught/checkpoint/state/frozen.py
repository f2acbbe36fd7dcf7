"""The frozen weights that `naught.save(frozen=False)` leaves out, and the checksums by which a load knows them.

A checksum is the sum of a tensor's bit patterns, each times its position, so the ranks' pieces add up to one number
under any layout. Another precision changes the bits but not the signs, so those have a checksum of their own.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from naught.checkpoint.format import boxes, files
from naught.checkpoint.format.boxes import Box
from naught.checkpoint.format.reader import CheckpointReader
from naught.checkpoint.state.shards import pieces_of_share, pieces_of_tensor, weights_of
from naught.checkpoint.state.stateful import Model, Stateful, Weight
from naught.checkpoint.state.validation import some
from naught.errors import CheckpointError
from naught.weights.safetensors_file import DTYPES
from naught.zero.policy import is_real

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MODULUS = 2**64
Sums = dict[str, tuple[str, int, int]]  # by key: the stored dtype, and the checksums of its bits and its signs


def _checksum(values: torch.Tensor, box: Box, shape: Sequence[int]) -> torch.Tensor:
    """A position is linear in the indices, so the sums along each dimension are enough."""
    total = values.sum(dtype=torch.int64)
    for dim, (span, stride) in enumerate(zip(box, boxes.strides(shape), strict=True)):
        others = [each for each in range(len(shape)) if each != dim]
        sums = values.sum(others, dtype=torch.int64) if others else values
        total += torch.arange(*span, device=values.device).mul_(sums).sum() * stride
    return total


def _own_sums(weights: Iterable[Weight], rank: int) -> Sums:
    found: Sums = {}
    for weight in weights:
        if weight.info is not None:
            pieces = pieces_of_share(weight.key, weight.info, weights_of(weight.info))
        else:
            pieces = pieces_of_tensor(weight.key, weight.parameter) if rank == 0 else []
        bits, signs = [], []
        for box, values in (chunk for piece in pieces for chunk in piece.chunks()):
            integers = values.view(_INTEGERS[values.dtype.itemsize])
            bits.append(_checksum(integers, box, weight.shape))
            signs += [_checksum(integers < 0, box, weight.shape)] if is_real(values.dtype) else []
        if pieces:
            found[weight.key] = files.DTYPE_NAMES[pieces[0].dtype], int(sum(bits)), int(sum(signs))
    return found


def _describe(stateful: Stateful, weights: Sequence[Weight], failed: str) -> dict[str, dict[str, Any]]:
    """Each weight's entry in the manifest, by its key. All ranks call it."""
    by_rank = stateful.run_on_all_ranks(lambda: _own_sums(weights, stateful.rank), failed)
    entries = {}
    for weight in weights:
        sums = [each[weight.key] for each in by_rank if weight.key in each]
        dtypes, bits, signs = zip(*sums or [(files.DTYPE_NAMES[weight.given_dtype], 0, 0)], strict=True)
        entry = {"shape": list(weight.shape), "dtype": dtypes[0]}
        entries[weight.key] = entry | {"bits": f"{sum(bits) % _MODULUS:x}", "signs": f"{sum(signs) % _MODULUS:x}"}
    return entries


def _origin(model: Model) -> str | None:
    """Where a Hugging Face model was loaded from."""
    name = getattr(getattr(model.module, "config", None), "name_or_path", None)
    return name if isinstance(name, str) and name else None


def _trained(weight: Weight, stateful: Stateful) -> bool:
    """Whether it trains now, or is known to have trained before it was frozen."""
    if weight.info is not None:
        return weight.parameter.requires_grad or weight.info.flat.trainable
    return weight.parameter.requires_grad or any(each.state.get(weight.parameter) for each in stateful.optimizers)


def leave_out(stateful: Stateful, exports: Sequence[dict[str, Any]], failed: str) -> list[dict[str, Any]]:
    """Remove from `stateful` the weights that were never trained, and return what each model's record says of them.

    A peft adapter stays, trained or not. Any other export that needs such weights is replaced by a refusal.
    """
    exported = [pair for export in exports for pair in export.get("weights", {}).items()]
    kept = {entry["tensor"] for name, entries in exported if "adapter_model" in name for entry in entries.values()}
    weights = [each for each in stateful.weights.values() if each.key not in kept and not _trained(each, stateful)]
    entries, records = _describe(stateful, weights, failed), []
    for model, export in zip(stateful.models, exports, strict=True):
        names = {name: entries[weight.key] for name, weight in model.weights.items() if weight.key in entries}
        records.append({"left_out": {"from": _origin(model), "parameters": names}} if names else {})
        if any(entry["tensor"] in entries for each in export.get("weights", {}).values() for entry in each.values()):
            export.clear()
            export["refused"] = (
                "This checkpoint lacks the frozen weights. Load it into its model, and use naught.export."
            )
    stateful.omit(weights)
    return records


def take_left_out(checkpoint: CheckpointReader, stateful: Stateful) -> list[tuple[Weight, Mapping[str, Any], str]]:
    """Remove from `stateful` the weights that the checkpoint has left out. Return each with its entry and advice."""
    found: dict[Weight, tuple[Weight, Mapping[str, Any], str]] = {}
    for model, record in zip(stateful.models, checkpoint.contents["models"], strict=False):
        left_out = record.get("left_out", {"parameters": {}, "from": None})
        advice = f"Build the model from {left_out['from'] or 'the weights that it had then'}, quantized as it was then."
        if unknown := [name for name in left_out["parameters"] if name not in model.weights]:
            raise _other_base(checkpoint, f"the model lacks {some(unknown)}", advice)
        for name, entry in left_out["parameters"].items():
            weight, saved = model.weights[name], (tuple(entry["shape"]), DTYPES[entry["dtype"]])
            if saved[0] != weight.shape or not (saved[1] == weight.dtype or is_real(saved[1]) & is_real(weight.dtype)):
                now = f"{weight.shape} of {weight.dtype}"
                raise _other_base(checkpoint, f"{name} was {saved[0]} of {saved[1]}, and is {now}", advice)
            found[weight] = weight, entry, advice
    stateful.omit(found)
    return list(found.values())


def check_left_out(
    checkpoint: CheckpointReader, stateful: Stateful, left_out: Sequence[tuple[Weight, Mapping[str, Any], str]]
) -> None:
    """Raise on every rank unless the model has the very weights that the checkpoint has left out."""
    if not left_out:
        return
    now = _describe(stateful, [weight for weight, _, _ in left_out], f"Could not load {checkpoint.folder}")
    with checkpoint.parsing():
        kinds = ["bits" if now[weight.key]["dtype"] == entry["dtype"] else "signs" for weight, entry, _ in left_out]
        differs = [
            now[weight.key][kind] != entry[kind] for (weight, entry, _), kind in zip(left_out, kinds, strict=True)
        ]
    if other := list(itertools.compress(left_out, differs)):
        raise _other_base(checkpoint, f"the values of {some((w.name for w, _, _ in other), 3)} differ", other[0][2])


def _other_base(checkpoint: CheckpointReader, problem: str, advice: str) -> CheckpointError:
    return CheckpointError(
        f"{checkpoint.folder} has no frozen weights, and this model has another base: {problem}. {advice}"
    )
