"""Shows another system's checkpoint as a manifest and its tensors, so that all code that reads naught's reads it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from naught.checkpoint.contents import UNSAVED_OPTIONS
from naught.checkpoint.foreign import folders, unpickling
from naught.checkpoint.foreign.archive import FileTensor
from naught.checkpoint.foreign.saved import Elements, Saved, SavedOptimizer, Scattered
from naught.checkpoint.format import files, manifest, values
from naught.checkpoint.format.reader import CheckpointReader, tensor_from
from naught.checkpoint.state.stateful import EXTRA_STATE, key_of
from naught.errors import CheckpointError
from naught.layout import Span


def open_checkpoint(folder: Path) -> CheckpointReader:
    """Open naught's checkpoint, DeepSpeed's, or torch.distributed.checkpoint's."""
    return ForeignReader(folder) if folders.is_foreign(folder) else CheckpointReader(folders.tag_folder(folder))


class _InMemory:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._flat = tensor.reshape(-1)

    def read(self, span: Span, out: torch.Tensor) -> None:
        out.copy_(self._flat[span.start : span.stop])


def _loaded(value: Any) -> Any:
    if isinstance(value, Scattered | FileTensor):
        return value.load()
    return value


class ForeignReader(CheckpointReader):
    """A piece's file number is its index in `_elements`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.version, self.tensors = folder, manifest.VERSION, {}
        self._elements: list[Elements] = []
        with self.parsing():
            saved = folders.parse(folder)
            self._archives = saved.archives
            paths = dict.fromkeys(archive.path for archive in saved.archives)
            self.files = [{"name": path.name, "size": path.stat().st_size} for path in paths]
            self.contents = self._manifest(saved)

    def _malformed(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.folder} {problem}. It is damaged, or of a kind that naught does not read.")

    def verify(self, rank: int = 0, ranks: int = 1, advance: Callable[[int], object] | None = None) -> None:
        with self.parsing():
            for archive in self._archives[rank::ranks]:
                archive.verify()
                if advance is not None:
                    advance(archive.span.size)

    def _read(self, number: int, entry: str, span: Span, out: torch.Tensor) -> None:
        self._elements[number].read(span, out)

    def _add(self, key: str, tensor: Scattered) -> str:
        if tensor.dtype not in files.DTYPE_NAMES:
            raise CheckpointError(f"{self.folder} holds {key} in {tensor.dtype}, which naught does not read.")
        pieces = [[number, key, box] for number, (box, _) in enumerate(tensor.pieces, len(self._elements))]
        self._elements += [elements for _, elements in tensor.pieces]
        self.tensors[key] = tensor_from(
            {"dtype": files.DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "pieces": pieces}
        )
        return key

    def _encoded(self, value: Any, key: str) -> Any:
        tensors: dict[str, torch.Tensor] = {}
        encoded = values.encode(unpickling.plain(value, _loaded), f"{self.folder}: {key}", key, tensors)
        for name, tensor in tensors.items():
            self._add(name, Scattered.whole(tensor.dtype, tensor.shape, _InMemory(tensor)))
        return encoded

    def _manifest(self, saved: Saved) -> manifest.Manifest:
        """Which tensors are buffers, and what the optimizer's class is, was not saved. `matching` fills that in."""
        keys: dict[int, str] = {}
        parameters, buffers, exported = {}, {}, {}
        trained = {id(saved.weights.get(str(name))) for each in saved.optimizers for name in each.members}
        for name, value in saved.weights.items():
            if name.endswith(EXTRA_STATE) or not isinstance(value, Scattered):
                buffers[name] = self._encoded(value, key_of(0, name))
                continue
            key = keys[id(value)] = keys.get(id(value)) or self._add(key_of(0, name), value)
            parameters[name] = {"tensor": key, "trainable": id(value) in trained or trained <= {id(None)}}
            dtype = files.DTYPE_NAMES[value.dtype]
            exported[name] = {"tensor": key, "start": 0, "shape": list(value.shape), "dtype": dtype}
        model = {
            "class": "model",
            "parameters": parameters,
            "buffers": buffers,
            "loss_scale": saved.loss_scale,
            "skipped": saved.skipped,
            "export": {"texts": {}, "weights": {"model.safetensors": exported}, "notes": []},
        }
        return {
            "data": repr((str(saved.extra.get("step")), self.files)),  # what the ranks compare
            "imported": {"unreadable": saved.unreadable},
            "writer": saved.writer,
            "layout": saved.layout,
            "models": [model],
            "optimizers": [
                self._optimizer(f"optimizer/{i}", each, parameters) for i, each in enumerate(saved.optimizers)
            ],
            "ranks": [{"random": self._encoded(each, f"rank/{i}/random")} for i, each in enumerate(saved.random)],
            "extra": self._encoded(saved.extra, "extra"),
        }

    def _optimizer(self, prefix: str, saved: SavedOptimizer, parameters: dict[str, Any]) -> dict[str, Any]:
        def key_for(parameter: str | int) -> str:
            return f"#{parameter}" if isinstance(parameter, int) else parameters[parameter]["tensor"]

        states = {}
        for parameter, state in saved.state.items():
            key, group = key_for(parameter), saved.groups[saved.members[parameter]]
            large = {name: each for name, each in state.items() if isinstance(each, Scattered) and each.shape}
            other = {name: each for name, each in state.items() if name not in large}
            if "step" in group:  # where apex's and older releases of DeepSpeed's optimizers count
                other.setdefault("step", group["step"])
            states[key] = {
                "elementwise": {name: self._add(f"{prefix}/{key}/{name}", each) for name, each in large.items()},
                "other": self._encoded(other, f"{prefix}/{key}"),
            }
        groups = [{name: each for name, each in group.items() if name not in UNSAVED_OPTIONS} for group in saved.groups]
        return {
            "class": "optimizer",
            "parameters": {key_for(parameter): group for parameter, group in saved.members.items()},
            "state": states,
            "groups": [self._encoded(group, f"{prefix}/groups/{index}") for index, group in enumerate(groups)],
            "ungrouped": saved.ungrouped,
            "attributes": self._encoded({}, prefix),
            "shared": self._encoded({}, prefix),
        }
