"""What `naught inspect` shows of a checkpoint."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from naught.checkpoint.foreign.reader import open_checkpoint
from naught.checkpoint.format import folder, values
from naught.checkpoint.format.reader import CheckpointReader
from naught.sizes import bytes_cell

_LONGEST_EXTRA = 200  # characters


class TensorSummary(NamedTuple):
    name: str
    kind: str  # "parameter", "frozen" or "buffer"
    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    optimizer_bytes: int


@dataclass(frozen=True)
class Summary:
    """Print it for the text of `naught inspect`."""

    folder: Path
    version: int
    writer: dict[str, str]
    step: int | None  # extra["step"], or else the most steps that an optimizer has counted
    layout: dict[str, Any]
    models: list[str]
    optimizers: list[str]
    loss_scale: float | None
    extra: str
    tensors: list[TensorSummary]
    files: int
    nbytes: int
    verified: bool
    left_out: str | None = None  # the frozen weights that it was saved without

    def __str__(self) -> str:
        sizes, counts = Counter[str](), Counter[str]()
        for tensor in self.tensors:
            sizes.update({tensor.kind: tensor.nbytes, "optimizer": tensor.optimizer_bytes})
            counts[tensor.kind] += tensor.nbytes // tensor.dtype.itemsize
        names = {"parameter": "trained weights", "frozen": "frozen weights", "buffer": "buffers"}
        parts = ", ".join(f"{names.get(kind, kind)} {bytes_cell(size)}" for kind, size in sizes.items() if size)
        writer = ", ".join(f"{name} {version}" for name, version in self.writer.items())
        parameters = f"{counts['parameter'] + counts['frozen']:,} parameters"
        facts = {
            "Checkpoint": self.folder,
            "Format": f"version {self.version}, written by {writer}",
            "Step": "not recorded" if self.step is None else self.step,
            "Layout": ", ".join(f"{name} {value}" for name, value in self.layout.items()),
            "Model": f"{', '.join(self.models)}: {parameters}"
            + f", {counts['frozen']:,} frozen" * ("frozen" in counts),
            "Left out": self.left_out,
            "Optimizer": ", ".join(self.optimizers) or "none",
            "Loss scale": self.loss_scale and f"{self.loss_scale:g}",
            "Extra": self.extra,
            "Size": f"{bytes_cell(self.nbytes)} in {self.files} file{'s' * (self.files > 1)}: {parts}",
            "Checksums": "all match" if self.verified else "not verified",
        }
        rows = [("tensor", "kind", "shape", "dtype", "size", "optimizer")]
        for name, kind, shape, dtype, nbytes, state in self.tensors:
            sides = " x ".join(map(str, shape)) or "scalar"
            rows.append((name, kind, sides, str(dtype).removeprefix("torch."), bytes_cell(nbytes), bytes_cell(state)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, "<<<<>>", widths, strict=True)) for row in rows]
        # The summary comes last, so that a long table does not scroll it off the screen.
        return "\n".join([*table, "", *(f"{name:12}{value}" for name, value in facts.items() if value is not None)])


def inspect(where: folder.Folder, verify: bool = True, progress: Callable[[int, int], object] | None = None) -> Summary:
    """Summarize a checkpoint. With `verify`, raise CheckpointError unless all checksums match.

    `progress(done, total)` is called with the bytes verified so far.
    """
    checkpoint = open_checkpoint(folder.path_of(where))
    if verify:
        checkpoint.verify(advance=checkpoint.meter(progress))
    contents = checkpoint.contents
    with checkpoint.parsing():
        scales = [record["loss_scale"]["value"] for record in contents["models"] if record["loss_scale"]]
        return Summary(
            folder=checkpoint.folder,
            version=checkpoint.version,
            writer=contents["writer"],
            step=_step(checkpoint),
            layout=contents["layout"],
            models=[record["class"] for record in contents["models"]],
            optimizers=[record["class"] for record in contents["optimizers"]],
            loss_scale=scales[0] if scales else None,
            extra=_brief(contents["extra"]),
            tensors=_tensors(checkpoint),
            files=len(checkpoint.files),
            nbytes=checkpoint.nbytes,
            verified=verify,
            left_out=_left_out(contents["models"]),
        )


def _left_out(records: list[dict[str, Any]]) -> str | None:
    found = [record["left_out"] for record in records if "left_out" in record]
    words = [
        f"{len(each['parameters']):,} frozen tensors" + f" of {each['from']}" * bool(each["from"]) for each in found
    ]
    return ", ".join(words) or None


def _entries(encoded: Any) -> dict[str, Any]:
    """The entries of an encoded dict that have string keys. Their values stay encoded."""
    pairs = (encoded.get("dict") or encoded.get("OrderedDict") or []) if isinstance(encoded, dict) else []
    return {key: value for key, value in pairs if isinstance(key, str)}


def _brief(extra: Any) -> str:
    def word(value: Any) -> str:
        return "..." if isinstance(value, dict | list) else repr(value)

    text = ", ".join(f"{key!r}: {word(value)}" for key, value in _entries(extra).items())
    text = f"{{{text}}}" if text else word(extra)
    return text if len(text) <= _LONGEST_EXTRA else f"{text[:_LONGEST_EXTRA]}..."


def _step(checkpoint: CheckpointReader) -> int | None:
    contents = checkpoint.contents
    states = [state["other"] for record in contents["optimizers"] for state in record["state"].values()]
    for holders in [contents["extra"]], states:
        steps = [checkpoint.value(_entries(each).get("step")) for each in holders]
        steps = [step.item() if getattr(step, "shape", None) == () else step for step in steps]
        if numbers := [int(step) for step in steps if type(step) in (int, float) and abs(step) < 2**63]:
            return max(numbers)
    return None


def _tensors(checkpoint: CheckpointReader) -> list[TensorSummary]:
    contents, states = checkpoint.contents, Counter[str]()
    for record in contents["optimizers"]:
        for key, state in record["state"].items():
            keys = itertools.chain(state["elementwise"].values(), values.keys_in(state["other"]))
            states[key] += sum(checkpoint.tensors[each].nbytes for each in keys)
    found: dict[str, TensorSummary] = {}
    for index, record in enumerate(contents["models"]):
        prefix = f"{index}." if len(contents["models"]) > 1 else ""
        for name, entry in (record["parameters"] | record["buffers"]).items():
            if isinstance(entry, dict) and (key := entry.get("tensor")):
                kind = "buffer" if name in record["buffers"] else "parameter" if entry["trainable"] else "frozen"
                tensor = checkpoint.tensors[key]
                summary = TensorSummary(prefix + name, kind, tensor.shape, tensor.dtype, tensor.nbytes, states[key])
                found.setdefault(key, summary)
    return list(found.values())
