"""Tells which system wrote a folder, and reads the files that the trainers put beside its checkpoint."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from naught import textfile
from naught.checkpoint.foreign import dcp, deepspeed
from naught.checkpoint.foreign.archive import Archive, in_memory
from naught.checkpoint.foreign.saved import Saved
from naught.checkpoint.format import manifest
from naught.errors import CheckpointError, ConfigError

LATEST = "latest"  # the file in which DeepSpeed names the folder of the newest tag
# What accelerate writes for FSDP, with a sharded and with a full state dict.
_SHARDED = ("pytorch_model_fsdp_0", "optimizer_0")
_FULL = {"model": "pytorch_model_fsdp.bin", "optimizer": "optimizer.bin"}
# The names of the random states in the files of transformers and of accelerate.
_RANDOM = {
    "rng_state{}.pth": ("python", "numpy", "cpu", "cuda"),
    "random_states{}.pkl": ("random_state", "numpy_random_seed", "torch_manual_seed", "torch_cuda_manual_seed"),
}


def latest_tag(root: Path) -> str | None:
    try:
        return textfile.read_text(root / LATEST, 4096).strip() if (root / LATEST).is_file() else None
    except ConfigError as error:
        raise CheckpointError(str(error)) from None


def tag_folder(folder: Path) -> Path:
    """The folder that the file `latest` names, if there is one and `folder` is no checkpoint itself."""
    if (folder / manifest.NAME).exists() or not (tag := latest_tag(folder)):
        return folder
    if not (folder / tag).is_dir():
        raise CheckpointError(f"{folder / LATEST} names {tag[:200]!r}, which is no folder. Give the folder of a tag.")
    return folder / tag


def is_foreign(folder: Path) -> bool:
    inner = tag_folder(folder)
    marks = deepspeed.MODEL_FILES, dcp.METADATA, "*.distcp", _SHARDED[0], _FULL["model"]
    return not (inner / manifest.NAME).exists() and any(any(inner.glob(mark)) for mark in marks)


def parse(folder: Path) -> Saved:
    if any(tag_folder(folder).glob(deepspeed.MODEL_FILES)):
        saved = deepspeed.parse(tag_folder(folder))
    elif (folder / _FULL["model"]).exists() and not (folder / _SHARDED[0]).exists():
        archives = {key: Archive(folder / name) for key, name in _FULL.items() if (folder / name).exists()}
        saved = Saved({"FSDP": "full state dict"}, {}, list(archives.values()))
        dcp.with_tree(saved, {key: archive.contents for key, archive in archives.items()}, folder)
    else:
        parts = [folder / name for name in _SHARDED if (folder / name).exists()] or [folder]
        for part in (part for part in parts if not (part / dcp.METADATA).exists()):
            raise CheckpointError(
                f"{part} has no {dcp.METADATA}. Its save did not finish, or a copy left out the hidden file."
            )
        saved = dcp.parse(parts)
    _add_companions(folder, saved)
    return saved


def _add_companions(folder: Path, saved: Saved) -> None:
    def read(path: Path) -> Any:
        saved.archives.append(Archive(path))
        return in_memory(saved.archives[-1].contents)

    def numbered(pattern: str) -> list[Path]:
        """The files that have "_0", "_1", ... or nothing in the place of "{}"."""
        shape = re.compile(re.escape(pattern).replace(r"\{\}", r"(?:_(\d+))?"))
        found = {int(match[1] or 0): path for path in folder.iterdir() if (match := shape.fullmatch(path.name))}
        return [found[number] for number in range(len(found))] if set(found) == set(range(len(found))) else []

    if (folder / "meta.pt").is_file():  # Lightning's
        saved.extra |= read(folder / "meta.pt")
    if schedulers := [read(path) for path in numbered("scheduler{}.pt") or numbered("scheduler{}.bin")]:
        saved.extra |= {"scheduler": schedulers[0], "schedulers": schedulers}
    if registered := numbered("custom_checkpoint{}.pkl"):
        saved.extra["registered objects"] = [read(path) for path in registered]
    for pattern, keys in _RANDOM.items():
        for rank, path in enumerate(numbered(pattern)):
            saved.random.append(_random_states(read(path), keys, rank))


def _random_states(states: Mapping[str, Any], keys: tuple[str, ...], rank: int) -> dict[str, Any]:
    """In the form of `randomness.capture`."""
    (version, words, gauss), (kind, key, position, has_gauss, cached), cpu = (states[key] for key in keys[:3])
    found = {
        "torch": cpu,
        "python": (version, torch.tensor(words, dtype=torch.int64, device="cpu"), gauss),
        "numpy": {
            "bit_generator": kind,
            "state": {"key": key, "pos": position},
            "has_gauss": has_gauss,
            "gauss": cached,
        },
    }
    if (gpus := states.get(keys[3])) is not None:  # those of all the node's GPUs, or of the one
        found["cuda"] = gpus if isinstance(gpus, torch.Tensor) else gpus[rank % len(gpus)]
    return found
