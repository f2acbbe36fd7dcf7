"""TRL's trainers that generate their own data, on a mesh in which several ranks read the same batches.

They deal the completions of a prompt over the ranks, gather the rewards and divide the token count, all as though
every rank were a data rank. So while they do that, they are shown the data ranks alone.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from naught.errors import ConfigError
from naught.patching import Patches

_GENERATES = "_generate_and_score_completions"
_COUNT_RANKS = (_GENERATES, "compute_loss", "get_train_dataloader", "_get_train_sampler", "_get_eval_sampler")


def count_data_ranks(trainer: Any) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    copies = accelerator.naught_config.ranks_per_batch
    if copies == 1 or not hasattr(trainer, _GENERATES):
        return
    if getattr(args, "use_vllm", False):
        raise ConfigError(
            "With use_vllm every rank samples its own completions, but the ranks of a tensor or sequence group must "
            "train on the same. Set use_vllm=False, or leave tensor_parallel and sequence_parallel at 1."
        )
    if hasattr(args, "steps_per_generation"):
        data_ranks = accelerator.num_processes // copies
        args.generation_batch_size = args.per_device_train_batch_size * data_ranks * args.steps_per_generation
        _check_groups(args.generation_batch_size, args.num_generations, "train", data_ranks)
        if args.eval_strategy != "no":
            generations = getattr(args, "num_generations_eval", None) or args.num_generations
            _check_groups(args.per_device_eval_batch_size * data_ranks, generations, "eval", data_ranks)
    for name in _COUNT_RANKS:
        setattr(trainer, name, _among_data_ranks(trainer, getattr(trainer, name)))


def _check_groups(completions: int, generations: int, kind: str, data_ranks: int) -> None:
    if completions % generations:
        raise ConfigError(
            f"The job's {data_ranks} data rank{'s' * (data_ranks > 1)} would generate {completions} completions at a "
            f"time, which num_generations={generations} does not divide: the ranks of a tensor or sequence group count "
            f"as one. Raise per_device_{kind}_batch_size."
        )


def _among_data_ranks(trainer: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with trainer.accelerator.counting_data_ranks(), _gathering_once(trainer):
            return method(*args, **kwargs)

    return call


@contextlib.contextmanager
def _gathering_once(trainer: Any) -> Iterator[None]:
    """TRL also calls accelerate's own functions, which would return every copy."""
    accelerator = trainer.accelerator
    gather_object = sys.modules["accelerate.utils"].gather_object
    first = accelerator.state.process_index % accelerator.naught_config.ranks_per_batch == 0
    replacements = {"gather": accelerator.gather, "gather_object": lambda items: gather_object(items if first else [])}
    with Patches() as patches:
        for module in {inspect.getmodule(kind) for kind in type(trainer).__mro__ if _GENERATES in vars(kind)}:
            for name in (name for name in replacements if hasattr(module, name)):
                patches.replace(module, name, replacements[name])
        yield
