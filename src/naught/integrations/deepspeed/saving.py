"""DeepSpeed's folder of checkpoints: a folder for each tag, and a file that names the latest."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from naught import api
from naught.checkpoint.foreign.folders import LATEST, latest_tag
from naught.checkpoint.format.folder import Folder, path_of, sync
from naught.engine.lookup import engine_of
from naught.errors import CheckpointError, NaughtWarning


def save(
    root: Folder, tag: str, model: nn.Module, optimizer: torch.optim.Optimizer | None, extra: Any, latest: bool
) -> None:
    root = path_of(root)
    if len(tags := set(_on_all(model, "save_checkpoint", lambda: tag))) > 1:
        raise CheckpointError(f"The ranks gave save_checkpoint different tags: {sorted(tags)}. Give all the same.")
    if tag.strip() in ("", LATEST):
        raise CheckpointError(f"{tag!r} cannot be a tag: the file {LATEST} names the newest tag's folder. Use another.")
    api.save(root / tag, model, optimizer, extra)
    if latest:
        _on_first(model, "save_checkpoint", lambda: _replace(root / LATEST, lambda to: to.write(tag.encode())))


def find(root: Folder, tag: object, model: nn.Module) -> Path | None:
    """Return the folder of `tag`, or else of the latest one, as rank 0 sees it."""
    root = path_of(root)
    tag = _on_first(model, "load_checkpoint", lambda: latest_tag(root) if tag is None else str(tag))
    if tag is None:
        warnings.warn(f"There is no file {root / LATEST}, so no checkpoint was loaded.", NaughtWarning, stacklevel=3)
    return None if tag is None else root / tag


def save_whole(folder: Folder, name: str, model: nn.Module, without_frozen: bool) -> None:
    path, state = path_of(folder) / name, whole_state(model, without_frozen)
    _on_first(model, "save_16bit_model", lambda: _replace(path, lambda to: torch.save(state, to)))


def whole_state(model: nn.Module, without_frozen: bool) -> dict[str, Any]:
    """The weights in the precision of the compute, on rank 0."""
    state = api.full_state_dict(model, rank=0)
    cast: dict[int, torch.Tensor] = {}  # so that tied weights are stored once
    for key, parameter in model.named_parameters(remove_duplicate=False):
        if without_frozen and not parameter.requires_grad:
            state.pop(key, None)
        elif key in state:
            state[key] = cast.setdefault(id(parameter), state[key].to(parameter.dtype))
    return state


def _on_all(model: nn.Module, call: str, work: Callable[[], Any]) -> list[Any]:
    """Return each rank's `work()`, or raise on all."""
    engine = engine_of(model)
    engine.barrier(f"engine.{call}()")
    return engine.groups.world.control.run_on_all_ranks(work, f"{call} failed")


def _on_first(model: nn.Module, call: str, work: Callable[[], Any]) -> Any:
    """Return rank 0's `work()` on all ranks, or raise on all."""
    return _on_all(model, call, work if dist.get_rank() == 0 else lambda: None)[0]


def _replace(path: Path, write: Callable[[Any], object]) -> None:
    """A crash leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.unfinished")
    try:
        with unfinished.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    sync(path.parent)
