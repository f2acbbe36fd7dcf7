"""`deepspeed.zero`: building a model without its memory, and reaching whole weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from naught import api
from naught.errors import ConfigError
from naught.integrations.deepspeed.comm import init_distributed
from naught.zero.guard import find_info

_GROUPS = ("mpu", "data_parallel_group", "sequence_data_parallel_group", "zero_param_parallel_group")


@contextlib.contextmanager
def Init(module: nn.Module | None = None, *, enabled: bool = True, **options: Any) -> Iterator[None]:
    """`naught.deferred()`. The config of `initialize` decides the weights' place and precision, not `options`."""
    for name in (name for name in _GROUPS if options.get(name) is not None):
        raise ConfigError(f"zero.Init was given {name}, but naught makes its own groups of ranks. Leave it out.")
    if enabled:
        init_distributed()
    with api.deferred() if enabled else contextlib.nullcontext():
        yield


MiCS_Init = Init


@contextlib.contextmanager
def GatheredParameters(
    params: torch.Tensor | Iterable[torch.Tensor],
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """`naught.gathered` for parameters. Those that are not sharded yet can be read and written as they are."""
    given = [] if not enabled or params is None else [params] if isinstance(params, torch.Tensor) else params
    sharded = [parameter for parameter in given if find_info(parameter) is not None]
    with api.gathered(nn.ParameterList(sharded)):
        # The lowest rank that writes would win, so those below `modifier_rank` undo their writes.
        outranked = bool(sharded and modifier_rank and dist.get_rank() < modifier_rank)
        before = [(parameter, parameter.detach().clone()) for parameter in sharded if outranked]
        yield
        for parameter, value in before:
            parameter.data = value


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Does nothing: a weight is gathered wherever it is read."""
