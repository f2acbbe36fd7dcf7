"""DeepSpeed's engine, as a thin layer over a sharded model: it counts micro-batches, clips, and steps the scheduler."""

from __future__ import annotations

import contextlib
import functools
import math
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from naught import api
from naught.checkpoint import loading
from naught.checkpoint.format.folder import Folder
from naught.checkpoint.state.validation import Required
from naught.deepspeed_config import Batch, Settings
from naught.engine.lookup import engine_of
from naught.errors import UsageError
from naught.integrations.deepspeed import saving
from naught.integrations.deepspeed.backward import BareBackward
from naught.integrations.deepspeed.comm import get_local_rank
from naught.integrations.deepspeed.dataloader import loader_for
from naught.integrations.deepspeed.reporting import ThroughputTimer
from naught.integrations.stepwise import restore_scheduler
from naught.patching import Patches

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_STATE_KINDS = {
    **dict.fromkeys(("optim_states", "hp_params"), "optimizer"),
    **dict.fromkeys(("lp_grads", "contiguous_grad_buffer"), "gradients"),
    "lp_params": "parameters",
}


class DeepSpeedEngine(nn.Module):
    """What `initialize` returns. `module` is the model itself, which all of naught's own calls take."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        lr_scheduler: Any,
        settings: Settings,
        sizes: tuple[int, int, int],
        collate_fn: Callable[[Any], Any] | None,
        autocast: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.module, self.optimizer, self.lr_scheduler, self.collate_fn = module, optimizer, lr_scheduler, collate_fn
        self.config, self.training = settings.document, module.training
        self.training_dataloader: DataLoader[Any] | None = None
        self._settings, self._core = settings, engine_of(module)
        self._size, self._micro_batch, self._accumulation = sizes
        self.device = self._core.device
        self.global_rank, self.local_rank, self.world_size = dist.get_rank(), get_local_rank(), dist.get_world_size()
        self.dp_world_size, self.mp_world_size = api.data_size(module), self._core.config.tensor_parallel
        self.micro_steps = self.global_steps = self.global_samples = self.skipped_steps = 0
        self._boundary: bool | None = None
        self._norm: float | None = None
        self._applied, self._autocast, self.tput_timer = False, autocast, ThroughputTimer()
        self._bare = BareBackward(self._core.states.scaler, self.gradient_accumulation_steps)
        self._trained: list[nn.Module] = []  # each group's parameters, in the form that naught's calls take
        self._describe_step(overflow=False)
        self._drop_gradients, self._patches = module.zero_grad, Patches()
        if optimizer is not None:
            self._step_optimizer = optimizer.step
            self._adopt_deepspeeds_methods(optimizer)

    def _adopt_deepspeeds_methods(self, optimizer: torch.optim.Optimizer) -> None:
        """Scripts call these on every batch, and depend on what they do under DeepSpeed."""
        stage = self._core.config.stage

        def keep(*args: Any, **kwargs: Any) -> None:
            """DeepSpeed has moved the accumulated gradient to where `zero_grad` does not reach it."""

        @functools.wraps(optimizer.step)
        def step(_: torch.optim.Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            self._update(optimizer)
            return loss

        for module in self.module.modules() if stage >= 2 else ():
            self._patches.replace(module, "zero_grad", keep)
        if stage == 2:
            self._patches.replace(optimizer, "zero_grad", keep)
        if stage or self.fp16_enabled() or self.bfloat16_enabled():  # otherwise DeepSpeed returns the bare optimizer
            self._patches.replace(optimizer, "step", types.MethodType(step, optimizer))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or not hasattr(self.module, name):
                raise AttributeError(
                    f"Neither naught's stand-in for DeepSpeed's engine nor its model has {name!r}. "
                    "docs/from-deepspeed.md lists what the engine has, and naught's own calls for the rest."
                ) from None
            return getattr(self.module, name)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if self._autocast is None else torch.autocast(self.device.type, self._autocast):
            outputs = self.module(*inputs, **kwargs)
        self._bare.watch(outputs)
        return outputs

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """For `engine.scale(loss).backward()`, which is `engine.backward(loss)`."""
        self._optimizer_for("scale")
        return self._bare.scaled(loss)

    def backward(self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> torch.Tensor:
        """Add the gradient of the loss over the number of micro-batches in a step, and return that quotient."""
        self._optimizer_for("backward")
        loss = loss / self._accumulation if scale_wrt_gas and self._accumulation > 1 else loss
        api.backward(self.module, loss, retain_graph=retain_graph)
        return loss

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """End a micro-batch. After the last one of a step: clip, update, step the scheduler and drop the gradients."""
        optimizer = self._optimizer_for("step")
        self._applied = False
        if self.is_gradient_accumulation_boundary():
            self._update(optimizer)
            if self._applied and self.lr_scheduler is not None:
                self.lr_scheduler.step(**lr_kwargs or {})
            self.skipped_steps += not self._applied
            self.global_steps += 1
            self.global_samples += self._size
            self.tput_timer.count_step(self._size)
        self.micro_steps += 1

    def _update(self, optimizer: torch.optim.Optimizer) -> None:
        # The norm is that of the optimizer's parameters, which may not be all that have a gradient.
        self._trained += [nn.ParameterList(group["params"]) for group in optimizer.param_groups[len(self._trained) :]]
        self._norm = api.clip_gradients(self._trained, self.gradient_clipping() or math.inf)
        skipped = self._core.optimizers.skipped
        self._step_optimizer()
        self._drop_gradients()
        self._applied = self._core.optimizers.skipped == skipped
        self._describe_step(overflow=not self._applied)

    def _describe_step(self, overflow: bool) -> None:
        """Scripts read these from the wrapper that DeepSpeed puts around the optimizer."""
        if self.optimizer is not None:
            scale = self._core.states.scaler.value
            vars(self.optimizer).update(overflow=overflow, cur_scale=scale, loss_scale=scale)

    def _optimizer_for(self, call: str) -> torch.optim.Optimizer:
        if self.optimizer is None:
            raise UsageError(f"engine.{call}() needs an optimizer. Pass one to initialize, or add one to the config.")
        return self.optimizer

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module.zero_grad(set_to_none)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Stages 0 and 1 reduce once in a step anyway."""
        return contextlib.nullcontext()

    def destroy(self) -> None:
        self._patches.close()
        api.close(self.module)

    def compile(self, backend: Any = "inductor", compile_kwargs: Mapping[str, Any] | None = None) -> None:
        self.module.compile(**{**(compile_kwargs or {}), "backend": backend})

    def empty_partition_cache(self) -> None:
        """Release the weights that `keep_gathered` or a prefetch holds. All ranks call it."""
        self._core.barrier("engine.empty_partition_cache()")
        torch.cuda.empty_cache()

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[[Any], Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader[Any]:
        """Return a loader of this rank's share of `dataset`."""
        gpu = self.device.type == "cuda"
        return loader_for(
            self.module,
            dataset,
            data_sampler,
            shuffle=route not in ("eval", "predict"),
            batch_size=batch_size or self._micro_batch,
            collate_fn=collate_fn or self.collate_fn,
            drop_last=self._settings.drop_last,
            pin_memory=pin_memory and gpu,
            num_workers=2 * gpu if num_local_io_workers is None else num_local_io_workers,
        )

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """`naught.save` to the folder `tag` in `save_dir`. Frozen weights are saved too, since a load wants all."""
        extra = {
            "step": self.global_steps,
            "counters": {name: getattr(self, name) for name in _COUNTERS},
            "scheduler": None if self.lr_scheduler is None else self.lr_scheduler.state_dict(),
            "client_state": dict(client_state or {}),
        }
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        saving.save(save_dir, tag, self.module, self.optimizer, extra, save_latest)
        return True

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: None = None,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Return the checkpoint's folder and its `client_state`, or two Nones if there is neither `tag` nor a latest.

        Without `load_module_strict`, it loads the names that both have. The random states come with the optimizer's.
        """
        if custom_load_fn is not None:
            raise UsageError(
                "load_checkpoint takes no custom_load_fn, since no rank reads whole weights. Leave it out."
            )
        if (folder := saving.find(load_dir, tag, self.module)) is None:
            return None, None
        optimizer = self.optimizer if load_optimizer_states and not load_module_only else None
        required: Required = "all" if load_module_strict else "none"
        extra = loading.load(folder, self.module, optimizer, required, random=optimizer is not None)
        extra = extra if isinstance(extra, dict) and "counters" in extra else {}
        if extra and not load_module_only:
            for name in _COUNTERS:
                setattr(self, name, extra["counters"][name])
            if load_lr_scheduler_states and self.lr_scheduler is not None and extra["scheduler"] is not None:
                restore_scheduler(self.lr_scheduler, extra["scheduler"])
        self.micro_steps = self.global_steps * self._accumulation  # A load drops the gradients, so a step begins.
        self._describe_step(overflow=False)
        return str(folder), extra.get("client_state", {})

    def save_16bit_model(
        self, save_dir: Folder, save_filename: str = "pytorch_model.bin", exclude_frozen_parameters: bool = False
    ) -> bool:
        """Write the whole weights, in the precision of the compute, for `torch.load`. Rank 0 gathers them first."""
        saving.save_whole(save_dir, save_filename, self.module, exclude_frozen_parameters)
        return True

    save_fp16_model = save_16bit_model

    def _consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        """What `save_16bit_model` writes, on rank 0, and None on the others."""
        state = saving.whole_state(self.module, exclude_frozen_parameters)
        return state if self.global_rank == 0 else None

    _zero3_consolidated_16bit_state_dict = _consolidated_16bit_state_dict

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return True

    def offload_states(
        self, include: Any = None, device: Any = "cpu", pin_memory: bool = True, non_blocking: bool = False
    ) -> None:
        """`naught.offload_states`, with DeepSpeed's names for the kinds. It returns when the GPU's memory is free."""
        if getattr(device, "value", device) != "cpu":
            raise UsageError(f'offload_states moves states to CPU memory alone, not to {device!r}. Pass device="cpu".')
        names = None if include is None else [getattr(each, "name", each) for each in include]
        api.offload_states(self.module, names and [_STATE_KINDS.get(name, name) for name in names], pin_memory)

    def reload_states(self, non_blocking: bool = False) -> None:
        api.reload_states(self.module)

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        return (self.micro_steps + 1) % self._accumulation == 0 if self._boundary is None else self._boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """Decide that in place of the count, from now on."""
        self._boundary = is_boundary

    def set_train_batch_size(self, train_batch_size: int) -> None:
        self._resize(Batch(size=train_batch_size, micro_batch=self._micro_batch))

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._resize(Batch(micro_batch=micro_batch_size, accumulation=self._accumulation))

    def _resize(self, batch: Batch) -> None:
        self._size, self._micro_batch, self._accumulation = batch.over(self.dp_world_size)

    def get_batch_info(self) -> tuple[int, int, int]:
        return self._size, self._micro_batch, self._accumulation

    def train_batch_size(self) -> int:
        return self._size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._micro_batch

    def gradient_accumulation_steps(self) -> int:
        return self._accumulation

    def gradient_clipping(self) -> float:
        return self._settings.clip or 0.0

    def steps_per_print(self) -> Any:
        return self.config.get("steps_per_print")

    def zero_optimization_stage(self) -> int:
        return self._core.config.stage

    def zero_optimization(self) -> bool:
        return self._core.config.stage > 0

    def zero_optimization_partition_weights(self) -> bool:
        return self._core.config.stage == 3

    def zero_optimization_partition_gradients(self) -> bool:
        return self._core.config.stage >= 2

    def torch_autocast_enabled(self) -> bool:
        return self._autocast is not None

    def torch_autocast_dtype(self) -> torch.dtype | None:
        return self._autocast

    @property
    def basic_optimizer(self) -> torch.optim.Optimizer | None:
        return self.optimizer

    def fp16_enabled(self) -> bool:
        return self._core.config.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self._core.config.precision == "bf16"

    def get_global_grad_norm(self) -> float | None:
        """The last step's, before clipping."""
        return self._norm

    def was_step_applied(self) -> bool:
        return self._applied

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self._optimizer_for("get_lr").param_groups]

    def get_mom(self) -> list[Any]:
        return [group.get("betas", group.get("momentum")) for group in self._optimizer_for("get_mom").param_groups]
