"""The checkpoints of Lightning's Trainer and of Fabric as naught's: folders that any number of ranks loads."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from naught import api
from naught.checkpoint.foreign import folders
from naught.checkpoint.format import values
from naught.errors import CheckpointError, ConfigError
from naught.integrations import stepwise

Folder = str | os.PathLike[str]
Optimizers = Sequence[torch.optim.Optimizer]


def _local(path: Folder, **options: Any) -> Folder:
    for name in (name for name, value in options.items() if value):
        raise ConfigError(f"naught cannot honour {name}: it writes its own format, and all of it. Leave {name} out.")
    if "://" in str(path):
        raise ConfigError(
            f"{path} is a URL, but every rank reads and writes its part of a folder that all hosts share."
        )
    return path


def _load(path: Folder, models: Sequence[nn.Module], optimizers: Optimizers, mark: str, writer: str) -> dict[str, Any]:
    if Path(_local(path)).is_file():
        raise CheckpointError(
            f"{path} is a file, so another strategy wrote it, and it is a pickle, which naught does not read. Load its "
            "weights into the model before it is sharded, and start a new run."
        )
    extra = api.load(path, models, optimizers)
    if folders.is_foreign(Path(path).expanduser()):
        extra = extra.get("client_state", extra)  # DeepSpeed keeps Lightning's dict there
        extra = {"fabric": extra} if mark == "fabric" else {"state_dict": {}, "optimizer_states": []} | extra
    if not isinstance(extra, dict) or mark not in extra:
        raise CheckpointError(f"{writer} did not write {path}. Read it with naught.load.")
    return extra


def _plain(value: Any) -> Any:
    try:
        values.encode(value, "", "", {})
    except CheckpointError:
        return repr(value)
    return value


@contextlib.contextmanager
def _named_as_in(state: Mapping[str, Any], model: nn.Module) -> Iterator[None]:
    """`ModelPruning` saves a state without its masks, for a model that is not pruned. So the shards get its names."""
    suffix = "_orig"

    def rename(module: nn.Module, saved: dict[str, Any], prefix: str, _: Any) -> None:
        for name in [name.removesuffix(suffix) for name in saved if name.endswith(suffix) and name not in state]:
            if name in state and saved.pop(f"{name}_mask", None) is not None:
                saved[name] = saved.pop(name + suffix)

    with model.register_state_dict_post_hook(rename):
        yield


def save_trainer(
    path: Folder, checkpoint: dict[str, Any], model: nn.Module, optimizers: Optimizers, storage_options: Any
) -> None:
    # Hyperparameters may be any objects. Resuming does not need them, so they must not keep a run from being saved.
    notes = {
        key: {name: _plain(value) for name, value in part.items()} if isinstance(part, dict) else _plain(part)
        for key, part in checkpoint.items()
        if key.endswith(("hyper_parameters", "hparams_type"))
    }
    extra = {"step": checkpoint["global_step"]} | checkpoint | notes
    kept = optimizers if "optimizer_states" in checkpoint else []
    with _named_as_in(checkpoint["state_dict"], model):
        api.save(_local(path, storage_options=storage_options), model, kept, extra)


def load_trainer(path: Folder, model: nn.Module, optimizers: Optimizers) -> dict[str, Any]:
    return _load(path, [model], optimizers, "pytorch-lightning_version", "Lightning's Trainer")


def _split_state(state: Any) -> tuple[list[nn.Module], list[torch.optim.Optimizer], dict[str, Any]]:
    """The models and the optimizers of Fabric's state, by the order of their keys, and the rest."""
    entries = sorted(state.items(), key=lambda entry: str(entry[0])) if isinstance(state, Mapping) else []
    if not (models := [value for _, value in entries if isinstance(value, nn.Module)]):
        raise ConfigError(
            'With naught, fabric.save and fabric.load need a state with the model in it: {"model": model, ...}. For '
            "load_raw, load the file into the model before fabric.setup."
        )
    optimizers = [value for _, value in entries if isinstance(value, torch.optim.Optimizer)]
    rest = {key: value for key, value in entries if not isinstance(value, nn.Module | torch.optim.Optimizer)}
    return models, optimizers, rest


def save_fabric(path: Folder, state: Any, first_rank: bool, **options: Any) -> None:
    models, optimizers, rest = _split_state(state)
    plain = {key: value.state_dict() if hasattr(value, "state_dict") else value for key, value in rest.items()}
    if first_rank or any(map(stepwise.is_sharded, models)):
        api.save(_local(path, **options), models, optimizers, {"fabric": plain})


def load_fabric(path: Folder, state: Any, strict: bool) -> dict[str, Any]:
    """Restore `state` in place, and return the entries of the checkpoint that it does not ask for."""
    models, optimizers, rest = _split_state(state)
    saved = _load(path, models, optimizers, "fabric", "Fabric")["fabric"]
    for key, value in rest.items():
        if key not in saved:
            if strict:
                raise CheckpointError(f"{path} has no entry {key!r}. Leave it out of the state, or pass strict=False.")
        elif hasattr(value, "load_state_dict"):
            value.load_state_dict(saved.pop(key))
        else:
            state[key] = saved.pop(key)
    return saved
