"""Parses the folders of torch.distributed.checkpoint, and finds the model and the optimizers in what was saved."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from naught.checkpoint.foreign import unpickling
from naught.checkpoint.foreign.archive import MAX_PICKLE, Archive, FileTensor
from naught.checkpoint.foreign.saved import Elements, Saved, SavedOptimizer, Scattered, original_name, scattered
from naught.checkpoint.format import boxes, files
from naught.checkpoint.format.boxes import Box
from naught.checkpoint.state.stateful import EXTRA_STATE
from naught.errors import CheckpointError
from naught.layout import Span

METADATA = ".metadata"
_MODEL_KEYS = ("model", "module", "state_dict", "model_state", "model_state_dict")
Tree = dict[Any, Any]


@dataclass(frozen=True)
class _SavedChunk:
    """A box of a tensor. Its archive is opened when it is first read, so a rank opens only those that it needs."""

    archive: Archive
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read(self, span: Span, out: torch.Tensor) -> None:
        tensor = self.archive.contents
        if not isinstance(tensor, FileTensor) or (tensor.dtype, tensor.shape) != (self.dtype, self.shape):
            raise files.damaged(self.archive.path, f"does not hold the tensor that {METADATA} describes")
        tensor.read(span, out)


def _entries(folder: Path, archives: list[Archive]) -> Iterator[tuple[Sequence[Any], Any]]:
    """Yield each saved value with its path in the nested dict that was given to `save`."""
    path = folder / METADATA
    if path.stat().st_size > MAX_PICKLE:
        raise files.damaged(path, f"is above the limit of {MAX_PICKLE:,} bytes")
    with open(path, "rb") as file:
        metadata = unpickling.unpickle(file, path).state
    places = {}
    for index, info in metadata["storage_data"].items():
        name, start = info.state["relative_path"], info.state["offset"]
        if Path(name).name != name:
            raise files.damaged(path, f"names the file {name!r}, which lies outside its folder")
        if transforms := info.state.get("transform_descriptors"):
            raise CheckpointError(
                f"{folder} was written with the extension {transforms[0]}, which naught does not read."
            )
        archives.append(Archive(folder / name, Span(start, start + info.state["length"])))
        places[index.state["fqn"], tuple(index.state.get("offset") or ())] = archives[-1]
    for key, entry in metadata["state_dict_metadata"].items():
        if entry.kind == "BytesStorageMetadata":
            value = scattered(places[key, ()].contents)
        else:
            properties = entry.state["properties"].state
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            pieces: list[tuple[Box, Elements]] = []
            for chunk in (each.state for each in entry.state["chunks"]):
                box = tuple(Span(at, at + size) for at, size in zip(chunk["offsets"], chunk["sizes"], strict=True))
                if boxes.volume(box):
                    pieces.append((box, _SavedChunk(places[key, tuple(chunk["offsets"])], dtype, boxes.sizes(box))))
            value = Scattered(dtype, tuple(entry.state["size"]), pieces)
        yield (metadata.get("planner_data") or {}).get(key, (key,)), value


def _nested(tree: Any) -> Any:
    """Undo the flattening, in which a list's indices became integer keys, and a dict's integer keys became strings."""
    if not isinstance(tree, _Branch):
        return tree
    if all(isinstance(key, int) for key in tree):
        return [_nested(tree.get(index, {})) for index in range(max(tree) + 1)]
    return {int(key) if key.isascii() and key.isdecimal() else key: _nested(value) for key, value in tree.items()}


class _Branch(dict[Any, Any]):
    """A container that the flattening took apart, unlike one that was saved as a value."""


def parse(folders: Sequence[Path]) -> Saved:
    """Several folders are read as one. accelerate writes one for the model and one for the optimizer."""
    saved, root = Saved({"torch.distributed.checkpoint": "files"}, {}, []), _Branch()
    for folder in folders:
        for (*path, leaf), value in _entries(folder, saved.archives):
            branch = root
            for key in path:
                branch = branch.setdefault(key, _Branch())
            branch[leaf] = value
    saved.layout["files"] = len({archive.path for archive in saved.archives})
    return with_tree(saved, _nested(root) if root else {}, folders[0])


def with_tree(saved: Saved, tree: Tree, folder: Path) -> Saved:
    """Take the optimizers and the model out of a nested dict. What is left is `extra`."""
    for _, branch in list(_branches(tree)):
        if (found := _optimizer(branch)) is not None:
            saved.optimizers.append(found)
    model = _model(tree, folder)
    for name, value in list(model.items()):
        if isinstance(value, Scattered | FileTensor) or str(name).endswith(EXTRA_STATE):
            saved.weights[original_name(name)] = scattered(model.pop(name))
    saved.extra = _pruned(tree)
    return saved


def _branches(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tree]]:
    if isinstance(tree, dict):
        yield path, tree
    if isinstance(tree, dict | list):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _branches(value, (*path, key))


def _optimizer(branch: Tree) -> SavedOptimizer | None:
    """Take an optimizer's `state_dict` out of a dict, if it holds one."""
    if isinstance(branch.get("param_groups"), list):
        return SavedOptimizer.of_state_dict(
            {key: branch.pop(key) for key in ("param_groups", "state") if key in branch}
        )
    # With `flatten_optimizer_state_dict`, the keys are "state.NAME.exp_avg" and "param_groups.NAME.lr".
    if not any(str(key).startswith("param_groups.") for key in branch):
        return None
    parts: dict[str, Tree] = {"state": {}, "param_groups": {}}
    for key in [key for key in branch if str(key).partition(".")[0] in parts]:
        part, *name, entry = key.split(".")
        parts[part].setdefault(original_name(".".join(name)), {})[entry] = branch.pop(key)
    groups = parts["param_groups"]
    return SavedOptimizer(
        list(groups.values()), {name: index for index, name in enumerate(groups)}, parts["state"], True
    )


def _model(tree: Tree, folder: Path) -> Tree:
    """The dict of tensors under a usual name for a model, or else the one that has most of the elements."""
    sizes = {}
    for path, branch in _branches(tree):
        tensors = [each for each in branch.values() if isinstance(each, Scattered | FileTensor)]
        if size := sum(math.prod(each.shape) for each in tensors):
            sizes[path] = size, branch
    found = [path for path in sizes if path and path[-1] in _MODEL_KEYS]
    found = found or [path for path in sizes if sizes[path][0] > 0.1 * sum(size for size, _ in sizes.values())]
    if len(found) != 1:
        listed = " and ".join(repr(".".join(map(str, path))) for path in found[:5])
        problem = f"several dicts that may be the model, {listed}" if found else "no dict of tensors that is a model"
        raise CheckpointError(f'{folder} holds {problem}. Save the one model\'s state_dict under the key "model".')
    return sizes[found[0]][1]


def _pruned(tree: Tree) -> Tree:
    inner = {key: _pruned(value) if type(value) is dict else value for key, value in tree.items()}
    return {key: value for key, value in inner.items() if not isinstance(value, dict) or value}
