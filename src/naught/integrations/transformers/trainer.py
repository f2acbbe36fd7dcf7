"""transformers' Trainer on a sharded model. Most of the work is the Accelerator's, which the Trainer calls anyway."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any

import torch
import transformers
from accelerate.utils.memory import should_reduce_batch_size
from torch import nn

from naught import api
from naught.config import Config, Precision
from naught.errors import ConfigError
from naught.integrations import choice, releases, stepwise
from naught.integrations.accelerate import Accelerator, launch
from naught.integrations.transformers import arguments, checkpoints, online, rounds

releases.check_overrides(
    transformers,
    transformers.Trainer,
    """_build_accelerator_args create_accelerator_and_postprocess _move_model_to_device _clip_grad_norm _get_grad_norm
    get_tp_size _get_num_items_in_batch get_batch_samples _maybe_log_save_evaluate store_flos _save _save_checkpoint
    _get_output_dir _save_optimizer_and_scheduler _save_rng_state _load_from_checkpoint _load_optimizer_and_scheduler
    _load_scaler _load_rng_state _load_best_model""",
)


class _Accelerator(Accelerator):
    def _configure(self, given: choice.Choice | None, precision: Precision | None) -> Config:
        assert isinstance(given, Config)
        return given


class TrainerMixin(checkpoints.CheckpointMixin):
    """Shards the model of any subclass of transformers' Trainer: `class Mine(TrainerMixin, trl.SFTTrainer): pass`.

    `naught` is a `Config`, or a DeepSpeed configuration as a path or a dict. Without it, the arguments' `deepspeed`
    decides, or else the FSDP or DeepSpeed section of accelerate's launch configuration.
    """

    control: Any
    is_in_train: bool
    optimizer_cls_and_kwargs: Any
    ref_model: Any
    _operations_per_token: int | None = None

    def __init_subclass__(cls) -> None:
        order = cls.__mro__
        if transformers.Trainer in order and order.index(transformers.Trainer) < order.index(TrainerMixin):
            raise ConfigError(f"TrainerMixin would have no effect in {cls.__name__}. Name it before the trainer.")
        super().__init_subclass__()

    def __init__(self, *args: Any, naught: choice.Choice | None = None, **kwargs: Any) -> None:
        values = [*args, *kwargs.values()]
        for model in (each for each in values if isinstance(each, nn.Module)):
            if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
                raise ConfigError(
                    "DeepSpeed has partitioned this model while it was loaded, because transformers' TrainingArguments "
                    "told it to. Import TrainingArguments from naught.integrations.transformers."
                )
        given = next((each for each in values if isinstance(each, transformers.TrainingArguments)), None)
        file = given and given.deepspeed
        if file and naught is not None and file != naught:
            raise ConfigError("Both naught= and the arguments' deepspeed= are given. Keep one.")
        if given is None:
            launch.take_over()
        with contextlib.nullcontext() if given is None else arguments.taken_over(given):
            self._choice = launch.choose(file or naught)
            super().__init__(*args, **kwargs)
        settings = self._settings()
        for part, own in (
            ("optimizer", self.optimizer or self.optimizer_cls_and_kwargs),
            ("scheduler", self.lr_scheduler),
        ):
            if own is not None and settings is not None and getattr(settings, part) is not None:
                raise ConfigError(f"{settings.origin} has its own {part}, and the Trainer was given another. Keep one.")

    @property
    def _stock(self) -> Any:
        """The trainer that this is mixed into."""
        return super()

    def _settings(self, steps: int | None = None) -> Any:
        return None if isinstance(self._choice, Config) else arguments.settings_of(self._choice, self.args, steps)

    # Setting up.

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        self._accelerator_args: dict[str, Any] = self._stock._build_accelerator_args(**kwargs)
        return self._accelerator_args

    def create_accelerator_and_postprocess(self) -> None:
        arguments.check(self.args)
        config = arguments.config_of(self._choice, self.args)
        self._stock.create_accelerator_and_postprocess()
        self.accelerator = _Accelerator(naught=config, **self._accelerator_args)
        online.count_data_ranks(self)
        objects = self.args.eval_use_gather_object
        self.gather_function = functools.partial(self.accelerator.gather_for_metrics, use_gather_object=objects)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The whole model may not fit there. Sharding moves it unit by unit."""

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if self.optimizer is None and (settings := self._settings()) and settings.optimizer is not None:
            trained = (each for each in self.model.parameters() if each.requires_grad)
            self.optimizer = settings.optimizer.build(trained, self.model)
        return self._stock.create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        if self.lr_scheduler is None and (settings := self._settings(num_training_steps)) and settings.scheduler:
            self.lr_scheduler = settings.scheduler.build(optimizer or self.optimizer)
            self._created_lr_scheduler = True
        return self._stock.create_scheduler(num_training_steps, optimizer)

    # Training.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = checkpoints.last_finished(self.args.output_dir) or True
        self._operations_per_token = None
        with rounds.in_rounds(self, self.accelerator.naught_config):
            result = self._stock.train(resume_from_checkpoint, *args, **kwargs)
        self.accelerator.catch_up()
        return result

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """With `auto_find_batch_size`, all ranks start again with a smaller batch if one runs out of memory."""
        if not self.args.auto_find_batch_size:
            return self._stock.training_step(model, *args, **kwargs)
        loss = problem = None
        try:
            loss = self._stock.training_step(model, *args, **kwargs)
        except RuntimeError as error:
            if not should_reduce_batch_size(error):
                raise
            problem = str(error)  # the error itself would keep the activations alive
        for found in filter(None, stepwise.from_all(model, "the end of a micro-batch", problem)):
            model.zero_grad()
            raise torch.OutOfMemoryError(found)
        return loss

    def _clip_grad_norm(self, model: nn.Module) -> torch.Tensor:
        return api.clip_grad_norm_(model, self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: torch.Tensor | None = None) -> torch.Tensor:
        return api.clip_grad_norm_(model, math.inf) if grad_norm is None else grad_norm

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """The Trainer would count the parameters again for every micro-batch, and sharded ones answer slowly."""
        name, count = getattr(self.model, "main_input_name", "input_ids"), self._stock.floating_point_ops
        if name not in inputs or count.__func__ is not transformers.Trainer.floating_point_ops:
            return count(inputs)
        if self._operations_per_token is None:
            self._operations_per_token = count({name: torch.empty(1)})
        return self._operations_per_token and self._operations_per_token * inputs[name].numel()

    def get_tp_size(self) -> int:
        """To the Trainer, the ranks of a sequence group are like those of a tensor group: they have one loss."""
        return self.accelerator.naught_config.ranks_per_batch

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """The Trainer divides by the tensor ranks, whose copies the Accelerator has left out already.

        Before transformers 5.19 it does not, but multiplies the loss by them, which takes the same correction.
        """
        count = self._stock._get_num_items_in_batch(batch_samples, device)
        return count * self.get_tp_size() if isinstance(count, torch.Tensor) else count

    # The Trainer starts collectives of its own in these, while a rank may still be generating.

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator.catch_up()
        return self._stock.get_batch_samples(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self.control.should_log:
            self.accelerator.catch_up()
        self._stock._maybe_log_save_evaluate(*args, **kwargs)

    def store_flos(self) -> None:
        self.accelerator.catch_up()
        self._stock.store_flos()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_in_train:
            self._shard_model()
        self.accelerator.catch_up()
        return self._stock.evaluation_loop(*args, **kwargs)

    def prediction_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = self._stock.prediction_step(model, *args, **kwargs)
        self.accelerator.catch_up()
        return result

    # TRL's reference models. It has the Accelerator prepare them, which shards them.

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        if self.ref_model is None:
            self._shard_model()
        return self._stock._precompute_ref_logps(*args, **kwargs)

    def add_callback(self, callback: Any) -> None:
        if hasattr(callback, "sync_target_model"):
            callback.sync_target_model = _sync_reference
        self._stock.add_callback(callback)


@torch.no_grad()
def _sync_reference(model: nn.Module, reference: nn.Module, share: float) -> None:
    """TRL's `sync_ref_model`, one tensor at a time and with the one write that a sharded parameter takes."""
    for source, target in zip(model.parameters(), reference.parameters(), strict=True):
        target.copy_(torch.add(target * (1 - share), source, alpha=share))


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers' Trainer on a sharded model. `naught` is a `Config`, or a DeepSpeed config as a path or a dict."""
