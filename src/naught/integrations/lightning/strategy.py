"""One strategy for Lightning's Trainer and for Fabric, which each have a base class of their own."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from lightning import fabric, pytorch
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from naught import api
from naught.config import Config, configured
from naught.errors import ConfigError, NaughtWarning, UsageError, require
from naught.integrations import choice, stepwise
from naught.integrations.lightning import checkpoints
from naught.integrations.lightning.precision import NaughtPrecision
from naught.zero.policy import DTYPES

Optimizer = torch.optim.Optimizer


def _catch_up_before_metrics(model: nn.Module) -> None:
    """torchmetrics starts collectives of its own, while a rank may still be generating."""
    metrics = require("torchmetrics", "lightning", "NaughtStrategy")

    def after_catching_up(gather: Any) -> Any:
        def gather_later(*args: Any, **kwargs: Any) -> Any:
            stepwise.catch_up([model])
            return gather(*args, **kwargs)

        return gather_later

    for metric in model.modules():
        if isinstance(metric, metrics.Metric) and metric.process_group is None:
            metric.dist_sync_fn = after_catching_up(metric.dist_sync_fn or metrics.metric.gather_all_tensors)


class _NoSyncControl:
    """`no_backward_sync` does nothing: naught chooses when to reduce, and the result is the same."""

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class NaughtStrategy(pytorch.strategies.DDPStrategy, fabric.strategies.DDPStrategy):
    """Shards the model, under `lightning.Trainer` or `lightning.Fabric`. Ranks start and connect as for DDP.

    `config` is a `Config`, or a DeepSpeed configuration as a path or a dict. The other keywords are the fields of
    `Config`, and replace those of `config`.
    """

    def __init__(
        self, config: choice.Choice | None = None, *, process_group_backend: str | None = None, **fields: Any
    ) -> None:
        chosen = Config() if config is None else choice.normalized(config)
        self.config = (
            configured(chosen, fields) if isinstance(chosen, Config) else Config.from_deepspeed(chosen, **fields)
        )
        super().__init__(process_group_backend=process_group_backend, timeout=timedelta(seconds=self.config.timeout))
        self._backward_sync_control = _NoSyncControl()
        self._precision, self._for_fabric = None, False
        self._sharded: list[nn.Module] = []
        self._trained: list[nn.Module] = []  # one handle for each optimizer

    # The Trainer sets `precision_plugin`, and Fabric `precision`.

    @property
    def precision_plugin(self) -> NaughtPrecision:
        return self._precision_plugin or NaughtPrecision(pytorch.plugins.Precision())

    @precision_plugin.setter
    def precision_plugin(self, chosen: Any) -> None:
        self._precision_plugin: NaughtPrecision | None = (
            chosen if chosen is None or isinstance(chosen, NaughtPrecision) else NaughtPrecision(chosen)
        )

    @property
    def precision(self) -> NaughtPrecision:
        return self.precision_plugin

    @precision.setter
    def precision(self, chosen: Any) -> None:
        self.precision_plugin, self._for_fabric = chosen, True

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        """The ranks of a tensor or sequence group read the same batches."""
        copies = self.config.ranks_per_batch
        return {"num_replicas": self.world_size // copies, "rank": self.global_rank // copies}

    def setup_environment(self) -> None:
        own = self.checkpoint_io
        if type(own) is not fabric.plugins.TorchCheckpointIO:
            raise ConfigError(f"naught cannot honour the plugin {type(own).__name__}: it writes its own checkpoints.")
        self._fitted()
        if self._for_fabric:
            fabric.strategies.DDPStrategy.setup_environment(self)
            return
        super().setup_environment()

    def _fitted(self) -> Config:
        plugin = self.precision_plugin
        return stepwise.fitted(self.config, self.root_device, plugin.half, f'precision="{plugin.precision}"')

    def _shard(self, models: list[nn.Module], optimizers: list[Optimizer]) -> None:
        config = self._fitted()
        new = [model for model in models if not stepwise.is_sharded(model)]
        stepwise.shard(models, optimizers, config)
        self._sharded += [model for model in models if stepwise.is_sharded(model) and model not in self._sharded]
        self._trained += map(stepwise.handle, optimizers)
        for model in new:
            _catch_up_before_metrics(model)
            _update_properties(model, self.root_device, config.precision and DTYPES[config.precision])

    # Building a model. It stays off the device, where it may not fit, until sharding moves it unit by unit.

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        if self._for_fabric:  # fabric.init_tensor
            return fabric.strategies.DDPStrategy.tensor_init_context(self)
        return self.precision_plugin.tensor_init_context()

    def model_sharded_context(self) -> Any:
        return api.deferred()

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with api.deferred(), self.precision_plugin.module_init_context():
            yield

    def model_to_device(self) -> None:
        pass

    def module_to_device(self, module: nn.Module) -> None:
        if next(module.parameters(), None) is None:
            module.to(self.root_device)

    # The Trainer's setup.

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        model, fitting = self.lightning_module, trainer.state.fn == TrainerFn.FITTING
        if not stepwise.is_sharded(model):
            if self._layer_sync:
                self._layer_sync.apply(model)
            self.precision_plugin.convert_module(model)
        elif fitting:
            stepwise.retire_optimizers(model)
        if fitting:
            self.setup_optimizers(trainer)
        self._sharded, self._trained = [], []
        self._compared_epoch, self._same_lengths = -1, False
        self._shard([model], self._real_optimizers() if fitting else [])

    def _real_optimizers(self) -> list[Optimizer]:
        """Where `configure_optimizers` gives none, Lightning makes one up without groups."""
        return [optimizer for optimizer in self.optimizers if optimizer.param_groups]

    def on_exception(self, exception: BaseException) -> None:
        self._sharded = []  # a rank that has failed must not wait for the others

    def teardown(self) -> None:
        """The model stays sharded, on its device."""
        stepwise.catch_up(self._sharded)
        for part in self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io:
            part.teardown()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """End the epoch on all ranks when the first runs out of batches, since all must make the same steps."""
        model = self.lightning_module
        trainer, epoch_loop = model.trainer, model.trainer.fit_loop.epoch_loop
        if self.world_size == 1 or not self._sharded:
            return
        if self._compared_epoch != trainer.current_epoch:
            self._compared_epoch, mine = trainer.current_epoch, (trainer.num_training_batches, trainer.val_check_batch)
            lengths, intervals = zip(*stepwise.from_all(model, "the start of an epoch", mine), strict=True)
            self._same_lengths = len(set(lengths)) == 1 and math.isfinite(lengths[0])
            trainer.val_check_batch = intervals[lengths.index(min(lengths))]
        if not self._same_lengths:
            last = stepwise.from_all(model, "the start of a batch", epoch_loop.batch_progress.is_last_batch)
            epoch_loop.batch_progress.is_last_batch = any(last)
            if any(last) and not all(last) and self.is_global_zero:
                warnings.warn(
                    f"The training data of rank {last.index(True)} ends before the others', so the epoch ends there on "
                    "all ranks. To use all the data, give every rank the same number of batches.",
                    NaughtWarning,
                    stacklevel=1,
                )

    # Fabric's setup.

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None) -> Any:
        self._shard([module], optimizers)
        return module, optimizers, scheduler

    def setup_module(self, module: nn.Module) -> nn.Module:
        self._shard([module], [])
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._shard([], [optimizer])
        return optimizer

    # The step. After the loss, the Trainer passes an optimizer, and Fabric a module.

    def backward(self, loss: torch.Tensor, subject: Any, *args: Any, **options: Any) -> torch.Tensor | None:
        options |= dict(zip(("gradient", "retain_graph", "create_graph", "inputs"), args, strict=False))
        if self._for_fabric:
            api.backward(self._trained or self._sharded, loss, **options)
            return None
        model = self.lightning_module
        loss = self.precision_plugin.pre_backward(loss, model)
        if is_overridden("backward", model):
            model.backward(loss, **options)
        else:
            api.backward(self._trained or self._sharded, loss, **options)
        return self.precision_plugin.post_backward(loss, model)

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return optimizer.step(**kwargs) if self._for_fabric else super().optimizer_step(optimizer, *args, **kwargs)

    def clip_gradients_norm(
        self, module: nn.Module, optimizer: Optimizer, max_norm: float, norm_type: float = 2, **options: bool
    ) -> torch.Tensor:
        norm = stepwise.clip(stepwise.parameters_of(optimizer), max_norm, norm_type)
        # With a loss scale, an overflow now and then is how the scale is found.
        if options.get("error_if_nonfinite") and self._fitted().precision != "fp16" and not norm.isfinite():
            raise UsageError(f"The gradient's norm is {norm}. Pass error_if_nonfinite=False to skip such a step.")
        return norm

    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        stepwise.clip_by_value(stepwise.parameters_of(optimizer), clip_val)

    # Collectives. Before each, a rank serves its shard to those that are still generating.

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        stepwise.catch_up(self._sharded)
        super().barrier(*args, **kwargs)

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        stepwise.catch_up(self._sharded)
        return super().broadcast(*args, **kwargs)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        self._before_collective(tensor, group)
        return super().reduce(tensor, group, reduce_op)

    all_reduce = reduce

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        self._before_collective(tensor, group)
        return super().all_gather(tensor, group, sync_grads)

    def _before_collective(self, tensor: Any, group: Any) -> None:
        if isinstance(tensor, torch.Tensor) and group in (None, torch.distributed.group.WORLD):
            stepwise.catch_up(self._sharded)

    # Checkpoints. The weights and the optimizers' state go from the shards to the files, past Lightning's dict.

    restore_checkpoint_after_setup = True
    lightning_restore_optimizer = False

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return {}

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        """A callback may have put averaged weights into Lightning's dict."""
        model = self.lightning_module
        if model.trainer.state.fn == TrainerFn.FITTING and "current_model_state" in checkpoint:
            checkpoint["current_model_state"] = model.state_dict(keep_vars=True)  # they have come from the shards
        elif checkpoint["state_dict"]:
            model.load_state_dict(checkpoint["state_dict"], strict)

    def save_checkpoint(self, *args: Any, storage_options: Any = None, **named: Any) -> None:
        if self._for_fabric:
            path, state = named.pop("path"), named.pop("state")
            checkpoints.save_fabric(path, state, self.is_global_zero, storage_options=storage_options, **named)
        else:
            checkpoint, path = args
            checkpoints.save_trainer(path, checkpoint, self.lightning_module, self._real_optimizers(), storage_options)

    def load_checkpoint(
        self, path: checkpoints.Folder, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if self._for_fabric:
            return checkpoints.load_fabric(path, state, strict)
        fitting = self.lightning_module.trainer.state.fn == TrainerFn.FITTING
        return checkpoints.load_trainer(path, self.lightning_module, self._real_optimizers() if fitting else [])
