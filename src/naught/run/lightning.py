"""Gives Lightning's Trainer and Fabric naught's strategy in the place of DeepSpeed's, FSDP's or DDP's."""

from __future__ import annotations

import functools
import inspect
import os
from typing import Any

from naught import deepspeed_config
from naught.config import Config
from naught.errors import ConfigError
from naught.integrations import choice
from naught.run.imports import after_import

_FP16 = ("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale")
_FSDP_STAGES = {"FULL_SHARD": 3, "HYBRID_SHARD": 3, "SHARD_GRAD_OP": 2, "_HYBRID_SHARD_ZERO2": 2, "NO_SHARD": 0}


def substitute() -> None:
    after_import(
        "lightning.pytorch.trainer.connectors.accelerator_connector",
        lambda module: _intercept(module._AcceleratorConnector, module.StrategyRegistry, fabric=False),
    )
    after_import(
        "lightning.fabric.connector",
        lambda module: _intercept(module._Connector, module.STRATEGY_REGISTRY, fabric=True),
    )
    after_import("pytorch_lightning.strategies.deepspeed", _refuse_old_package)


def _refuse_old_package(module: Any) -> None:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise ConfigError(
            "naught's strategy is for the package `lightning`, whose classes do not mix with pytorch_lightning's. "
            "Change the program's import to `import lightning.pytorch as pl`."
        )

    module.DeepSpeedStrategy.__init__ = refuse


def _intercept(connector: Any, registry: Any, fabric: bool) -> None:
    stock = connector.__init__

    @functools.wraps(stock)
    def __init__(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(stock).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        if (strategy := _replacement(given["strategy"], registry, given["precision"], fabric)) is not None:
            given["strategy"] = strategy
            local = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
            if given["devices"] in ("auto", -1, "-1"):
                given["devices"] = local
            if given["num_nodes"] == 1:
                given["num_nodes"] = int(os.environ["WORLD_SIZE"]) // local
        stock(*call.args, **call.kwargs)

    connector.__init__ = __init__


def _replacement(asked: Any, registry: Any, precision: Any, fabric: bool) -> Any:
    """naught's strategy for the one that was asked for, or None to leave that."""
    from naught.integrations.lightning import NaughtStrategy

    if isinstance(asked, str):
        if asked == "auto" or asked.startswith("ddp"):
            return NaughtStrategy()
        if not asked.startswith(("deepspeed", "fsdp")) or asked not in registry:
            return None
        asked = registry.get(asked)
    if isinstance(asked, NaughtStrategy):
        return asked
    kind, backend = type(asked).__name__, getattr(asked, "_process_group_backend", None)
    if kind == "DDPStrategy":
        return NaughtStrategy(process_group_backend=backend)
    if kind == "FSDPStrategy":
        return NaughtStrategy(_from_fsdp(asked), process_group_backend=backend)
    if not any(base.__name__ == "DeepSpeedStrategy" for base in type(asked).__mro__):
        return None
    if kind != "DeepSpeedStrategy":
        raise ConfigError(
            f"naught's strategy takes the place of DeepSpeedStrategy, so the methods of its subclass {kind} would not "
            "run. Pass DeepSpeedStrategy itself, or derive from naught.integrations.lightning.NaughtStrategy."
        )
    # Lightning fills these with its defaults, which the user need not hear about.
    source = {key: value for key, value in asked.config.items() if key not in ("aio", "activation_checkpointing")}
    if str(precision) in ("16", "16-mixed", "16-true") and "fp16" not in source:
        source["fp16"] = {"enabled": True} | {name: getattr(asked, name) for name in _FP16}
    if fabric:  # the program's own loop clips, steps and counts
        return NaughtStrategy(source, process_group_backend=backend)
    settings = deepspeed_config.read(source, deepspeed_config.Auto(clip=0))
    if settings.notes:
        settings.warn()
    return _deepspeed_strategy()(settings, backend)


def _from_fsdp(strategy: Any) -> Config:
    name, offload = strategy.sharding_strategy.name, strategy.cpu_offload.offload_params
    stage, ranks = _FSDP_STAGES[name], int(os.environ["WORLD_SIZE"])
    return Config(
        stage=stage,
        replicas=ranks // int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) if "HYBRID" in name else 1,
        offload_optimizer="cpu" if offload else None,
        offload_parameters="cpu" if offload and stage == 3 else None,
        recompute=bool(strategy._activation_checkpointing_kwargs),
    )


@functools.cache
def _deepspeed_strategy() -> Any:
    from lightning.pytorch.utilities.types import LRSchedulerConfig

    from naught.integrations.lightning import NaughtStrategy

    class ConfiguredStrategy(NaughtStrategy):
        """As under Lightning's DeepSpeedStrategy, the config's clipping, optimizer and scheduler win."""

        def __init__(self, settings: deepspeed_config.Settings, backend: str | None) -> None:
            super().__init__(choice.config_of(settings), process_group_backend=backend)
            self._settings = settings

        def setup_optimizers(self, trainer: Any) -> None:
            settings, model = self._settings, self.lightning_module
            if "gradient_clipping" in settings.training_keys:
                trainer.gradient_clip_val = settings.clip
            if settings.optimizer is None:
                super().setup_optimizers(trainer)
            else:
                trained = (each for each in model.parameters() if each.requires_grad)
                self.optimizers, self.lr_scheduler_configs = [settings.optimizer.build(trained, model)], []
            if settings.scheduler is not None:
                scheduler = settings.scheduler.build(self.optimizers[0])
                self.lr_scheduler_configs = [LRSchedulerConfig(scheduler, interval="step")]

    return ConfiguredStrategy
