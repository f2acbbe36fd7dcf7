"""Makes transformers' Trainer and accelerate's Accelerator, and all their subclasses, run on naught.

Note [Substitution]
The classes keep their names and bases. Their `__new__` returns an instance of a subclass that has naught's integration
in front, exactly the class that a user would write by hand, so it does not matter who imported or subclassed what
first. The libraries' own code for DeepSpeed stays off: to them a sharded model is an ordinary one.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from naught import config, deepspeed_config
from naught.config import Config
from naught.errors import ConfigError
from naught.run.imports import after_import
from naught.weights.interception import defer_pretrained


@dataclass
class _Asked:
    """What the program has asked for so far."""

    stage: Callable[[], int | None] = lambda: None
    plugin: Any = None  # the DeepSpeedPlugin of the program's own Accelerator
    in_trainer: bool = False  # while a Trainer builds the stock Accelerator, which it then replaces


_asked = _Asked()


def substitute() -> None:
    after_import("accelerate", _accelerate)
    after_import("transformers.training_args", _arguments)
    after_import("transformers.trainer", _trainer)
    after_import("transformers.integrations.deepspeed", _deepspeed_config)
    after_import("transformers.modeling_utils", lambda module: defer_pretrained(module, _at_stage_3))


def _at_stage_3() -> bool:
    return config.command_line.get("stage", _asked.stage()) == 3


def _remember(chosen: Config | deepspeed_config.Source) -> None:
    if isinstance(chosen, Config):
        stage = chosen.stage
    else:
        stage = deepspeed_config.read(chosen, without=("optimizer", "scheduler")).fields["stage"]
    _asked.stage = lambda: stage


def _instantiate_as(stock: Any, subclass_for: Callable[[type], type]) -> None:
    """See Note [Substitution]."""
    stock.__new__ = staticmethod(lambda cls, *args, **kwargs: object.__new__(subclass_for(cls)))


@functools.cache
def _with_mixin(mixin: Any, cls: Any) -> type:
    return type(cls.__name__, (mixin, cls), {"__module__": cls.__module__, "__qualname__": cls.__qualname__})


def _arguments(module: Any) -> None:
    stock = module.TrainingArguments.__post_init__

    @functools.wraps(stock)
    def __post_init__(self: Any) -> None:
        from naught.integrations.accelerate import launch

        launch.take_over()
        self.use_cpu = self.use_cpu or not torch.cuda.is_available()  # or transformers would refuse bf16
        file, self.deepspeed = self.deepspeed, None
        try:
            stock(self)
        finally:
            self.deepspeed = file
        _remember(file or launch.choose(None))

    module.TrainingArguments.__post_init__ = __post_init__


def _trainer(module: Any) -> None:
    def subclass_for(cls: Any) -> type:
        return cls if (mixin := _trainer_mixin()) in cls.__mro__ else _with_mixin(mixin, cls)

    _instantiate_as(module.Trainer, subclass_for)


@functools.cache
def _trainer_mixin() -> Any:
    from naught.integrations.accelerate import launch
    from naught.integrations.transformers import TrainerMixin

    class SubstitutedTrainer(TrainerMixin):
        def create_accelerator_and_postprocess(self) -> None:
            if self.args.deepspeed:  # of arguments that a subclass has made itself
                self._choice = launch.choose(self.args.deepspeed)
            _asked.plugin, _asked.in_trainer = None, True
            try:
                super().create_accelerator_and_postprocess()
            finally:
                _asked.in_trainer = False

    return SubstitutedTrainer


def _deepspeed_config(module: Any) -> None:
    """`HfDeepSpeedConfig` announces stage 3 for as long as it lives. naught acts on that, in transformers' place."""

    def announce(given: Any) -> None:
        reference = weakref.ref(given)
        _asked.stage = lambda: 3 if (alive := reference()) is not None and alive.is_zero3() else None

    module.set_hf_deepspeed_config = announce


def _accelerate(module: Any) -> None:
    from naught.integrations.accelerate import launch

    launch.take_over()

    def subclass_for(cls: Any) -> type:
        from naught.integrations.accelerate import Accelerator

        if _asked.in_trainer or Accelerator in cls.__mro__:
            return cls
        return _accelerator_for(cls)

    _instantiate_as(module.Accelerator, subclass_for)
    # Programs read the DeepSpeed config from here. accelerate itself goes by `distributed_type`.
    module.state.AcceleratorState.deepspeed_plugin = property(lambda state: _asked.plugin)


@functools.cache
def _accelerator_for(cls: type) -> type:
    import accelerate

    from naught.integrations.accelerate import Accelerator, launch

    class SubstitutedAccelerator(Accelerator):
        def __init__(self, *args: Any, deepspeed_plugin: Any = None, deepspeed_plugins: Any = None, **kwargs: Any):
            plugin = deepspeed_plugin or deepspeed_plugins
            if isinstance(plugin, dict):
                if len(plugin) > 1:
                    raise ConfigError("naught shards all of an Accelerator's models alike. Give one DeepSpeedPlugin.")
                (plugin,) = plugin.values()
            given, _asked.plugin = plugin and plugin.deepspeed_config, None
            super().__init__(*args, naught=given, **kwargs)
            _remember(chosen := given or launch.choose(None))
            if not isinstance(chosen, Config):
                _asked.plugin = plugin or accelerate.DeepSpeedPlugin()

    if cls is accelerate.Accelerator:
        return SubstitutedAccelerator
    return type(cls.__name__, (cls, SubstitutedAccelerator), {"__module__": cls.__module__})
