"""An Accelerator that shards the models and optimizers which it prepares."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import accelerate
import torch
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DynamoBackend
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from naught import api, deepspeed_config
from naught.config import Config, Precision
from naught.errors import ConfigError, UsageError
from naught.integrations import choice, releases, stepwise
from naught.integrations.accelerate import dummies, launch, states
from naught.mesh import Mesh
from naught.patching import Patches
from naught.zero.scopes import find_scopes

releases.check_overrides(accelerate, accelerate.Accelerator, "_prepare_device_mesh")
_PLUGINS = ("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin", "torch_tp_plugin")
_NAMES = {"precision": "mixed_precision", "accumulation": "gradient_accumulation_steps"}


def precision_of(mixed_precision: str) -> Precision | None:
    if mixed_precision not in ("no", "bf16", "fp16"):
        raise ConfigError(f'mixed_precision is "{mixed_precision}", but naught has "bf16" and "fp16" alone. Use one.')
    return None if mixed_precision == "no" else "bf16" if mixed_precision == "bf16" else "fp16"


class _Optimizer(AcceleratedOptimizer):
    """Reports a skipped step, so that the schedulers wait, and clips where a DeepSpeed configuration says so."""

    def __init__(self, optimizer: torch.optim.Optimizer, clip: float) -> None:
        super().__init__(optimizer, device_placement=False)
        self._clip = clip

    def step(self, closure: Any = None) -> None:
        if self.gradient_state.sync_gradients:
            before = stepwise.skipped(self.optimizer)
            if closure is not None:
                with torch.enable_grad():
                    closure()
            if self._clip:
                stepwise.clip(stepwise.parameters_of(self.optimizer), self._clip)
            self.optimizer.step()
            self._is_overflow = stepwise.skipped(self.optimizer) > before


class Accelerator(accelerate.Accelerator):
    """accelerate's Accelerator, with naught in the place of DDP, FSDP or DeepSpeed.

    `naught` is a `Config`, or a DeepSpeed configuration as a path or a dict. Without it, the FSDP or DeepSpeed section
    of the launch configuration decides.
    """

    _counts_data_ranks = False

    def __init__(self, *args: Any, naught: choice.Choice | None = None, **kwargs: Any) -> None:
        for name in (name for name in (*_PLUGINS, "parallelism_config") if kwargs.get(name) is not None):
            raise ConfigError(
                f"{name} sets up another sharding library. Leave it out, and pass naught=naught.Config(...), or a "
                "DeepSpeed config as a path or a dict."
            )
        launch.take_over()
        super().__init__(*args, **kwargs)
        if self.scaler_handler is not None:
            raise ConfigError("GradScalerKwargs has no effect, as naught scales the loss. Set Config's loss_scale.")
        self.scaler = None
        self._source: deepspeed_config.Source | None = None
        self._clip = 0.0
        precision = precision_of(self.mixed_precision)
        config = self._configure(naught, precision)
        self.naught_config = stepwise.fitted(config, self.device, precision, f'mixed_precision="{precision}"')

    def _configure(self, given: choice.Choice | None, precision: Precision | None) -> Config:
        if isinstance(chosen := launch.choose(given), Config):
            return chosen
        steps: int = self.gradient_accumulation_steps  # type: ignore[has-type]
        auto = deepspeed_config.Auto(precision=precision, accumulation=steps if steps > 1 else None)
        settings = choice.read_matching(chosen, auto, _NAMES)
        settings.warn()
        self._source, self._clip = chosen, 1.0 if settings.clip is None else settings.clip
        config, batch = choice.config_of(settings), settings.batch
        ranks = self.num_processes // config.ranks_per_batch
        self.gradient_accumulation_steps = batch.over(ranks)[2] if batch.size else batch.accumulation or 1
        return config

    # Preparing.

    def prepare(self, *args: Any, device_placement: list[bool] | None = None) -> Any:
        objects = dummies.replace(args, self._source, self)
        models = [each for each in objects if isinstance(each, nn.Module)]
        self._shard(models, [each for each in objects if isinstance(each, torch.optim.Optimizer)])
        return super().prepare(*objects, device_placement=device_placement)

    def _shard(self, models: list[nn.Module], optimizers: list[torch.optim.Optimizer]) -> None:
        if dist.is_initialized() and dist.get_world_size() != (counted := self.state.num_processes):
            raise ConfigError(
                f"The job has {dist.get_world_size()} ranks, but accelerate counts {counted}, so it would "
                "not divide the data among them. Start the program with torchrun or accelerate launch."
            )
        bare = [each.optimizer if isinstance(each, AcceleratedOptimizer) else each for each in optimizers]
        for model in (model for model in models if not hasattr(model, "_orig_mod") and not stepwise.is_sharded(model)):
            self._compile_blocks(model)
        stepwise.shard([getattr(model, "_orig_mod", model) for model in models], bare, self.naught_config)

    def _compile_blocks(self, model: nn.Module) -> None:
        """The code between the blocks stays eager. It may read a sharded weight, as TRL's loss does the head's."""
        if (dynamo := self.state.dynamo_plugin).backend != DynamoBackend.NO:
            scopes = find_scopes([("", model)], self.naught_config.units)
            for scope in [scope for scope in scopes if scope.is_block] or scopes:
                scope.module.compile(**dynamo.to_kwargs())

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        # Frozen for a moment, a model that only evaluates gets no master weights.
        frozen = [each for each in model.parameters() if evaluation_mode and each.requires_grad]
        stepwise.as_module(frozen).requires_grad_(False)
        try:
            self._shard([model], [])
        finally:
            stepwise.as_module(frozen).requires_grad_(True)
        # To accelerate, evaluation_mode only means that it wraps nothing in DDP.
        if not stepwise.is_sharded(model):
            return super().prepare_model(model, device_placement, True)
        with Patches() as patches:
            patches.replace(self.state.dynamo_plugin, "backend", DynamoBackend.NO)  # its blocks are compiled already
            return super().prepare_model(model, False, True)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: Any = None) -> Any:
        self._shard([], [optimizer])
        prepared = optimizer if isinstance(optimizer, _Optimizer) else _Optimizer(optimizer, self._clip)
        if prepared not in self._optimizers:
            self._optimizers.append(prepared)
        return prepared

    @functools.cached_property
    def _mesh(self) -> DeviceMesh:
        shape = Mesh.configured(self.state.num_processes, self.naught_config).readers, self._copies
        return init_device_mesh(self.device.type, shape, mesh_dim_names=("dp_shard", "tp"))

    def _prepare_device_mesh(self) -> DeviceMesh | None:
        """The mesh that the data loaders shard by: the ranks of a tensor or sequence group read the same batches."""
        return self._mesh if self._copies > 1 else None

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        with self.counting_data_ranks(False):
            return super().prepare_data_loader(*args, **kwargs)

    # Ranks that read the same batches.

    @property
    def _copies(self) -> int:
        return self.naught_config.ranks_per_batch

    @property
    def num_processes(self) -> int:
        return self.state.num_processes // (self._copies if self._counts_data_ranks else 1)

    @property
    def process_index(self) -> int:
        return self.state.process_index // (self._copies if self._counts_data_ranks else 1)

    @contextlib.contextmanager
    def counting_data_ranks(self, counting: bool = True) -> Iterator[None]:
        """Show the ranks that read the same batches as one process, to code that takes every rank for a data rank."""
        before, self._counts_data_ranks = self._counts_data_ranks, counting
        try:
            yield
        finally:
            self._counts_data_ranks = before

    # The step.

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        trained = [stepwise.handle(each) for each in self._optimizers]
        models = trained or [model for model in self._models if stepwise.is_sharded(model)]
        api.backward(models, loss / self.gradient_accumulation_steps, **kwargs)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        return stepwise.clip([parameters] if isinstance(parameters, torch.Tensor) else parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        stepwise.clip_by_value([parameters] if isinstance(parameters, torch.Tensor) else parameters, clip_value)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """No gradient that naught shows or clips is scaled."""

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> NoReturn:
        raise UsageError(
            "join_uneven_inputs is DDP's. With naught, all ranks make the same number of optimizer steps, and "
            "evaluation may be uneven without it."
        )

    # Collectives. Before each, a rank serves its shard to those that are still generating.

    def catch_up(self) -> None:
        stepwise.catch_up(self._models)

    def gather(self, tensor: Any) -> Any:
        """One part from each data rank: the ranks of a tensor or sequence group have the same."""
        self.catch_up()
        everything, copies = super().gather(tensor), self._copies
        if copies == 1:
            return everything
        shape = self.state.num_processes // copies, copies, -1
        return accelerate.utils.recursively_apply(lambda each: each.unflatten(0, shape)[:, 0].flatten(0, 1), everything)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        try:
            accelerate.utils.recursively_apply(lambda each: each, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if use_gather_object:
            self.catch_up()
            input_data = [] if self.state.process_index % self._copies else input_data
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        self.catch_up()
        return super().reduce(*args, **kwargs)

    def pad_across_processes(self, *args: Any, **kwargs: Any) -> Any:
        self.catch_up()
        return super().pad_across_processes(*args, **kwargs)

    def wait_for_everyone(self) -> None:
        self.catch_up()
        super().wait_for_everyone()

    def end_training(self) -> None:
        self.catch_up()
        super().end_training()

    # Saving. Every rank makes these calls.

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Whole weights on the main process, and `{}` on the others."""
        if not stepwise.is_sharded(model):
            return super().get_state_dict(model, unwrap)
        return api.full_state_dict(self.unwrap_model(model, keep_torch_compile=False), rank=0)

    def save_model(self, model: nn.Module, save_directory: states.Folder, **options: Any) -> None:
        _refuse("save_model", options)
        if stepwise.is_sharded(model) or self.is_main_process:
            api.export(save_directory, model)

    def save_state(self, output_dir: states.Folder | None = None, **options: Any) -> Path:
        _refuse("save_state", options)
        return states.save(self, output_dir)

    def load_state(self, input_dir: states.Folder | None = None, **options: Any) -> None:
        _refuse("load_state", options)
        states.load(self, input_dir)


def _refuse(call: str, options: dict[str, Any]) -> None:
    for name in (name for name, value in options.items() if (name, value) != ("safe_serialization", True)):
        raise ConfigError(f"{call} has no {name} under naught, which lays out its safetensors itself. Leave it out.")
