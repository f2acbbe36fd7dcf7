"""The Trainer's checkpoints as naught's: any number of ranks resumes them, and nothing is unpickled."""

from __future__ import annotations

import os
import re
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from naught import api
from naught.checkpoint import loading
from naught.checkpoint.foreign import folders
from naught.checkpoint.format import manifest
from naught.checkpoint.state import randomness
from naught.errors import CheckpointError, NaughtWarning
from naught.integrations import releases, stepwise
from naught.integrations.transformers import own_save

_ALL_RANKS_SAVE = releases.release_of(transformers) >= (5, 23)  # before, save_model calls _save on rank 0 alone
_BEST = "best-weights"  # where a checkpoint without an optimizer keeps the weights for load_best_model_at_end


def last_finished(output_dir: str) -> str | None:
    """The newest checkpoint that has the Trainer's state, which is written last."""
    found = [path.parent for path in Path(output_dir).glob(f"checkpoint-*/{TRAINER_STATE_NAME}")]
    steps = {int(match[1]): path for path in found if (match := re.fullmatch(r"checkpoint-(\d+)", path.name))}
    return str(steps[max(steps)]) if steps else None


def _has_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def _load(folder: str | Path, model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Any:
    """DeepSpeed's checkpoints of a peft model, and those of naught 0.1, have only what trains."""
    return loading.load(folder, model, optimizer, "trainable" if _has_adapters(model) else "all")


class CheckpointMixin:
    """The Trainer's methods that write or read weights and states."""

    args: Any
    state: Any
    model: Any
    optimizer: Any
    lr_scheduler: Any
    accelerator: Any
    processing_class: Any
    data_collator: Any
    train_dataset: Any
    _train_batch_size: int
    _random_states: dict[str, Any]

    def _shard_model(self) -> None:
        """Shard for a call that comes before `train`, such as `evaluate`. The optimizer is added later."""
        prepared = self.accelerator.prepare_model(self.model, evaluation_mode=self.train_dataset is None)
        if prepared is not self.model:
            self.model_wrapped = prepared

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        trainer: Any = super()
        if not _ALL_RANKS_SAVE and not self.args.should_save:
            self._save(output_dir)
        trainer.save_model(output_dir, *args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        trainer: Any = super()
        folder = self.args.output_dir if output_dir is None else output_dir
        self._shard_model()
        if state_dict is not None or trainer._save.__module__ != "transformers.trainer":
            own_save.run(self.model, partial(trainer._save, folder, state_dict), self.args.should_save)
            return
        api.export(folder, self.model)
        if self.args.should_save:
            processor = self.processing_class
            if processor is not None or (processor := getattr(self.data_collator, "tokenizer", None)) is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))
        self.accelerator.wait_for_everyone()

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        trainer: Any = super()
        if self.args.save_only_model and self.args.load_best_model_at_end:
            folder = Path(trainer._get_output_dir(trial), f"checkpoint-{self.state.global_step}", _BEST)
            api.save(folder, self.model, frozen=not _has_adapters(self.model))
        trainer._save_checkpoint(model, trial)
        self.accelerator.wait_for_everyone()  # rank 0 alone finishes the folder, and deletes older ones

    def _batch(self) -> int:
        return self._train_batch_size * self.args.gradient_accumulation_steps * api.data_size(self.model)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {"step": self.state.global_step, "scheduler": self.lr_scheduler.state_dict(), "batch": self._batch()}
        api.save(output_dir, self.model, self.optimizer.optimizer, extra, frozen=not _has_adapters(self.model))

    def _save_rng_state(self, output_dir: str) -> None:
        """The random states are in naught's checkpoint."""

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Only validate the folder: the Trainer calls this before the model is sharded."""
        folder = Path(resume_from_checkpoint)
        if not folder.is_dir():
            raise CheckpointError(
                f"resume_from_checkpoint is {folder}, which is no folder. Give a checkpoint-N folder."
            )
        if not (folder / TRAINER_STATE_NAME).is_file():
            inner = last_finished(str(folder))
            advice = f"Did you mean {inner}?" if inner else "If the job died while saving it, resume from an older one."
            raise CheckpointError(f"{folder} is no finished checkpoint: {TRAINER_STATE_NAME} is missing. {advice}")
        if not (folders.tag_folder(folder) / manifest.NAME).is_file() and not folders.is_foreign(folder):
            raise CheckpointError(
                f"{folder} has no optimizer state that naught reads: it was saved with save_only_model, or by another "
                "trainer that used neither DeepSpeed nor FSDP. Load its weights with from_pretrained, and start a new "
                "run."
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        extra = _load(checkpoint, self.model, self.optimizer.optimizer)
        if extra.get("scheduler") is None:
            raise CheckpointError(f"{checkpoint} has no state of the scheduler. Copy scheduler.pt with it.")
        stepwise.restore_scheduler(self.lr_scheduler, extra["scheduler"])
        self._random_states = randomness.capture(self.accelerator.device)
        if (counters := extra.get("counters")) and counters["global_steps"]:  # DeepSpeed's
            extra["batch"] = counters["global_samples"] // counters["global_steps"]
        if extra.get("batch", self._batch()) != self._batch():
            warnings.warn(
                f"{checkpoint} was trained on {extra['batch']} examples a step, and this run takes {self._batch()}, so "
                "it does not go on at the same place in the data. To keep the batch, change "
                "per_device_train_batch_size or gradient_accumulation_steps.",
                NaughtWarning,
                stacklevel=1,
            )

    def _load_scaler(self, checkpoint: str) -> None:
        """The loss scale is in naught's checkpoint."""

    def _load_rng_state(self, checkpoint: str) -> None:
        """The Trainer has drawn random numbers since the load, to find its place in the data."""
        randomness.restore(self._random_states, self.accelerator.device)

    def _load_best_model(self) -> None:
        folder = Path(self.state.best_model_checkpoint)
        _load(folder / _BEST if (folder / _BEST).is_dir() else folder, self.model)
