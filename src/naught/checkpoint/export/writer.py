"""`naught.export`: every rank writes its pieces directly to their offsets in shared safetensors files."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from naught.checkpoint import background
from naught.checkpoint.contents import pieces_of_weight
from naught.checkpoint.export.description import describe
from naught.checkpoint.export.plan import Destination, ExportPlan
from naught.checkpoint.foreign.reader import open_checkpoint
from naught.checkpoint.format import boxes, files, folder
from naught.checkpoint.format.boxes import Box
from naught.checkpoint.state import shards
from naught.checkpoint.state.shards import Piece
from naught.checkpoint.state.stateful import Stateful, key_of
from naught.comm.control import ControlPlane
from naught.errors import CheckpointError, ConfigError, NaughtWarning
from naught.layout import Span
from naught.zero import policy

_UNFINISHED = re.compile(r"\.naught-export-[0-9a-f]{16}")
_EARLIER = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json")
Progress = Callable[[int, int], object]  # bytes done, and bytes in all


def _dtype_of(precision: Any) -> torch.dtype | None:
    if precision is None or precision in policy.DTYPES.values():
        return precision
    if not isinstance(precision, str) or precision not in policy.DTYPES:
        raise ConfigError(f"precision={precision!r} is not one of None, {', '.join(map(repr, policy.DTYPES))}.")
    return policy.DTYPES[precision]


def export(where: folder.Folder, model: Any, precision: Any) -> None:
    path, dtype = folder.path_of(where), _dtype_of(precision)
    stateful = Stateful(model, None, f"naught.export(precision={precision!r})")
    control = stateful.control
    failed = f"Could not export to {path}"
    stateful.run_on_all_ranks(background.finish, failed)
    stateful.run_on_all_ranks(stateful.survey, failed)
    described = [describe(index, each) for index, each in enumerate(stateful.models)]
    stateful.barrier()
    plan = ExportPlan(
        control.all_gather_object([description for description, _ in described] if stateful.rank == 0 else None)[0],
        dtype,
    )
    shapes = {weight.key: weight.shape for weight in stateful.weights.values()}
    pieces = [piece for weight in stateful.weights.values() for piece in pieces_of_weight(weight, stateful.rank)]
    for index, (each, (_, computed)) in enumerate(zip(stateful.models, described, strict=True)):
        for key, tensor in ({key_of(index, name): value for name, value in each.buffers.items()} | computed).items():
            if stateful.rank == 0 and key in plan.targets:
                shapes[key] = tensor.shape
                pieces += shards.pieces_of_tensor(key, tensor)
    _export(path, plan, pieces, shapes, {weight.key for weight in stateful.weights.values()}, control)


def export_checkpoint(
    checkpoint: folder.Folder, where: folder.Folder, precision: str | None = None, progress: Progress | None = None
) -> list[Path]:
    """Verify a checkpoint, and write what `naught.export` would have written when it was saved. Return the files.

    It needs one process, little memory and none of the model's code. `progress(done, total)` counts bytes.
    """
    path, dtype, source = folder.path_of(where), _dtype_of(precision), open_checkpoint(folder.path_of(checkpoint))
    with source.parsing():
        records = source.contents["models"]
        plan = ExportPlan([record["export"] for record in records], dtype)
        tensors = {key: source.tensors[key] for key in plan.targets}
        parameters = {entry["tensor"] for record in records for entry in record["parameters"].values()}
        if any(target.span.stop > tensors[key].numel for key in tensors for target in plan.targets[key]):
            raise ValueError("its export names elements that it does not have")
    advance = source.meter(progress, tensors)

    def chunks(key: str, box: Box) -> Iterator[tuple[Box, torch.Tensor]]:
        for slab in boxes.slabs(box, tensors[key].shape, files.CHUNK):
            yield slab, source.tensor(key, slab)
            advance(boxes.volume(slab) * tensors[key].dtype.itemsize)

    source.verify(advance=advance)
    full = {key: boxes.full(tensor.shape) for key, tensor in tensors.items()}
    pieces = [Piece(key, box, tensors[key].dtype, partial(chunks, key, box)) for key, box in full.items()]
    _export(path, plan, pieces, {key: tensor.shape for key, tensor in tensors.items()}, parameters, ControlPlane(None))
    return [path / name for name in plan.heads]


def _export(
    path: Path,
    plan: ExportPlan,
    pieces: Iterable[Piece],
    shapes: Mapping[str, Sequence[int]],
    parameters: set[str],
    control: ControlPlane,
) -> None:
    failed, first = f"Could not export to {path}", control.rank == 0
    with contextlib.ExitStack() as stack:
        name = control.run_on_all_ranks(lambda: first and stack.enter_context(_unfinished(path, plan)), failed)[0]
        control.run_on_all_ranks(partial(_write, path / name, plan, pieces, shapes, parameters), failed)

        def publish() -> None:
            if first:
                _publish(path / name, path, plan)
                stack.close()

        control.run_on_all_ranks(publish, failed)
    for note in plan.notes:
        warnings.warn(note, NaughtWarning, stacklevel=4)


@contextlib.contextmanager
def _unfinished(path: Path, plan: ExportPlan) -> Iterator[str]:
    """Yield the name of a hidden folder in which every file has its header and its final size."""
    with folder.claimed(path):
        for leftover in path.iterdir():
            if _UNFINISHED.fullmatch(leftover.name):
                shutil.rmtree(leftover, ignore_errors=True)
        unfinished = path / f".naught-export-{secrets.token_hex(8)}"
        try:
            for name, (head, size) in plan.heads.items():
                (unfinished / name).parent.mkdir(parents=True, exist_ok=True)
                files.write_file(unfinished / name, head)
                os.truncate(unfinished / name, size)
            yield unfinished.name
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)


def _write(
    unfinished: Path,
    plan: ExportPlan,
    pieces: Iterable[Piece],
    shapes: Mapping[str, Sequence[int]],
    parameters: set[str],
) -> None:
    folder.check_shared(unfinished)
    sinks: dict[str, files.Sink] = {}
    with contextlib.ExitStack() as stack:
        for piece in (piece for piece in pieces if piece.key in plan.targets):
            shape = shapes[piece.key]
            for box, values in piece.chunks():
                hull = boxes.hull(box, shape)
                for target in (target for target in plan.targets[piece.key] if (target.span & hull).size):
                    if target.file not in sinks:
                        sinks[target.file] = files.Sink(unfinished / target.file, create=False)
                        stack.callback(sinks[target.file].close)
                    cast = values.to(target.dtype)
                    if piece.key in parameters and target.dtype is torch.float16:
                        _check_range(target.name, values, cast)
                    _scatter(files.bytes_of(cast), boxes.runs(box, shape), target, sinks[target.file])
        for sink in sinks.values():
            sink.finish()


def _check_range(name: str, values: torch.Tensor, cast: torch.Tensor) -> None:
    if not all(bound.isfinite() for bound in cast.aminmax()) and (cast.isinf() & values.isfinite()).any():
        raise CheckpointError(f'{name} has values too large for fp16. Export with precision="bf16" or "fp32".')


def _scatter(data: memoryview, runs: Iterable[Span], target: Destination, sink: files.Sink) -> None:
    """Write the part of `data` that lies in `target`. `data` is the concatenation of a tensor's ranges `runs`."""
    width, at = target.dtype.itemsize, 0
    for run in runs:
        if (part := run & target.span).size:
            start = (at + part.start - run.start) * width
            sink.write(
                data[start : start + part.size * width], target.offset + (part.start - target.span.start) * width
            )
        at += run.size


def _publish(unfinished: Path, path: Path, plan: ExportPlan) -> None:
    """Move the files into place. An earlier index goes first and the new one comes last, so shards never mix."""
    indexes = [name for name in plan.heads if name.endswith(".index.json")]
    for place in {(path / name).parent for name in plan.heads if _EARLIER.fullmatch(Path(name).name)}:
        (place / "model.safetensors.index.json").unlink(missing_ok=True)
        for earlier in place.glob("model*"):
            if _EARLIER.fullmatch(earlier.name) and earlier.relative_to(path).as_posix() not in plan.heads:
                earlier.unlink()
    for name in sorted(plan.heads, key=lambda name: (name in indexes, name.endswith(".safetensors"))):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(unfinished / name, path / name)
    for place in {(path / name).parent for name in plan.heads} | {path}:
        folder.sync(place)
