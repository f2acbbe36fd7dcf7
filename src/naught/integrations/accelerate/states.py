"""`save_state` and `load_state` as naught's checkpoints, in the folders where accelerate would put its own."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from naught import api
from naught.checkpoint.foreign import folders
from naught.checkpoint.format import manifest
from naught.errors import CheckpointError, ConfigError
from naught.integrations import stepwise

Folder = str | os.PathLike[str]


def _numbered(accelerator: Any) -> list[Path]:
    """The finished checkpoints that have automatic names, oldest first."""
    found = Path(accelerator.project_dir, "checkpoints").glob("checkpoint_*")
    named = [path for path in found if re.fullmatch(r"checkpoint_\d+", path.name)]
    finished = [path for path in named if (path / manifest.NAME).exists() or folders.is_foreign(path)]
    return sorted(finished, key=lambda folder: int(folder.name.partition("_")[2]))


def _parts(accelerator: Any) -> tuple[list[Any], list[Any], dict[str, list[Any]]]:
    """The models, the optimizers, and by kind all else that has a `state_dict`."""
    others = {
        "schedulers": accelerator._schedulers,
        "registered objects": accelerator._custom_objects,
        "stateful data loaders": [each for each in accelerator._dataloaders if each.use_stateful_dataloader],
    }
    return accelerator._models, [each.optimizer for each in accelerator._optimizers], others


def save(accelerator: Any, folder: Folder | None) -> Path:
    project = accelerator.project_configuration
    if project.automatic_checkpoint_naming:
        folder = Path(accelerator.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
        taken = (folder / manifest.NAME).exists()
        accelerator.wait_for_everyone()  # every rank lists the folder before any rank writes
        if taken:
            raise CheckpointError(f"{folder} exists already. Call load_state first, or choose another project_dir.")
    elif folder is None:
        raise ConfigError("save_state needs output_dir, or ProjectConfiguration(automatic_checkpoint_naming=True).")
    models, optimizers, others = _parts(accelerator)
    if hooks := accelerator._save_model_state_pre_hook.values():
        # The tensors stay sharded until a hook reads them. Whatever it takes out of the list is saved all the same.
        weights = [model.state_dict(keep_vars=True) for model in models]
        os.makedirs(folder, exist_ok=True)
        for hook in hooks:
            hook(list(models), weights, os.fspath(folder))
    extra = {kind: [each.state_dict() for each in objects] for kind, objects in others.items()}
    api.save(folder, models, optimizers, extra | {"micro_step": accelerator.step, "iteration": project.iteration})
    project.iteration += 1
    if project.automatic_checkpoint_naming and project.total_limit:
        for old in _numbered(accelerator)[: -project.total_limit] if accelerator.is_main_process else ():
            shutil.rmtree(old)
        accelerator.wait_for_everyone()
    return Path(folder)


def _in_own_form(extra: dict[str, Any], folder: Path, kinds: Iterable[str]) -> dict[str, Any]:
    """What the stock `save_state` wrote under DeepSpeed or FSDP. DeepSpeed keeps its own scheduler's state itself."""
    if extra.get("scheduler") is not None:
        extra.setdefault("schedulers", [extra["scheduler"]])
    number = re.fullmatch(r"checkpoint_(\d+)", folder.name)
    return {kind: extra.get(kind, []) for kind in kinds} | {
        "micro_step": 0,
        "iteration": int(number[1]) if number else -1,
    }


def load(accelerator: Any, folder: Folder | None) -> None:
    project = accelerator.project_configuration
    if folder is None:
        if not project.automatic_checkpoint_naming:
            raise ConfigError("load_state needs input_dir, or ProjectConfiguration(automatic_checkpoint_naming=True).")
        if not (found := _numbered(accelerator)):
            raise CheckpointError(f"{Path(accelerator.project_dir, 'checkpoints')} holds no finished checkpoint.")
        folder = found[-1]
    models, optimizers, others = _parts(accelerator)
    unloaded = list(models)  # a hook takes out what it has loaded. The checkpoint's master weights then replace that
    for hook in accelerator._load_model_state_pre_hook.values():
        hook(unloaded, os.fspath(folder))
    extra = api.load(folder, models, optimizers)
    if folders.is_foreign(Path(folder).expanduser()):
        extra = _in_own_form(extra, Path(folder), others)
    if not isinstance(extra, dict) or "micro_step" not in extra:
        raise CheckpointError(f"save_state did not write {folder}, so it has no schedulers. Read it with naught.load.")
    for kind, objects in others.items():
        if len(extra[kind]) != len(objects):
            raise CheckpointError(
                f"{folder} has the states of {len(extra[kind])} {kind}, but this run has {len(objects)}. Prepare and "
                "register the same objects as when it was saved."
            )
        for each, state in zip(objects, extra[kind], strict=True):
            if kind == "schedulers":
                stepwise.restore_scheduler(each.scheduler, state)
            else:
                each.load_state_dict(state)
    accelerator.step, project.iteration = extra["micro_step"], extra["iteration"] + 1
