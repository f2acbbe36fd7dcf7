"""`deepspeed.zero`: building a model without its memory, and reaching whole weights."""

from __future__ import annotations

import contextlib
import enum
import importlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from naught import api, private
from naught.engine.lookup import infos_of
from naught.errors import ConfigError
from naught.hardware import compute_device
from naught.integrations.deepspeed.comm import init_distributed
from naught.weights import made_real
from naught.weights.cell import cell_of
from naught.weights.interception import defer_pretrained
from naught.zero.guard import find_info

_GROUPS = ("mpu", "data_parallel_group", "sequence_data_parallel_group", "zero_param_parallel_group")
_ids = itertools.count()


@contextlib.contextmanager
def Init(module: nn.Module | None = None, *, enabled: bool = True, **options: Any) -> Iterator[None]:
    """`naught.deferred()`. The config of `initialize` decides the weights' place and precision, not `options`."""
    for name in (name for name in _GROUPS if options.get(name) is not None):
        raise ConfigError(f"zero.Init was given {name}, but naught makes its own groups of ranks. Leave it out.")
    with contextlib.ExitStack() as stack:
        if enabled:
            init_distributed()
            if "transformers" in sys.modules:
                modeling_utils = importlib.import_module("transformers.modeling_utils")
                stack.enter_context(defer_pretrained(modeling_utils, lambda: True))
            stack.enter_context(api.deferred())
        yield


MiCS_Init = Init


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def describe_parameters(model: nn.Module) -> None:
    """Give the parameters of a model at stage 3 the attributes by which scripts decide to gather them."""
    for parameter in model.parameters():
        sizes = {"ds_numel": parameter.numel(), "ds_shape": parameter.shape, "ds_persist": False}
        vars(parameter).update(
            sizes, ds_id=next(_ids), ds_status=ZeroParamStatus.NOT_AVAILABLE, ds_active_sub_modules=set()
        )


def is_zero_param(parameter: Any) -> bool:
    return isinstance(parameter, torch.Tensor) and hasattr(parameter, "ds_id")


@contextlib.contextmanager
def GatheredParameters(
    params: torch.Tensor | Iterable[torch.Tensor],
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """`naught.gathered` for parameters. Those that are not sharded yet can be read and written as they are."""
    given = [] if not enabled or params is None else [params] if isinstance(params, torch.Tensor) else list(params)
    sharded = [parameter for parameter in given if find_info(parameter) is not None]
    # `shard` takes rank 0's initial weights.
    deferred = [each for each in given if modifier_rank and find_info(each) is None and cell_of(each) is not None]
    with contextlib.ExitStack() as stack:
        for engine, infos in infos_of(nn.ParameterList(sharded)).items() if sharded else ():
            stack.enter_context(engine.weights.gathered(infos, modifier_rank))
        for attributes in (vars(parameter) for parameter in sharded if is_zero_param(parameter)):
            stack.callback(attributes.update, ds_status=attributes["ds_status"])
            attributes["ds_status"] = ZeroParamStatus.AVAILABLE
        yield
    for parameter in deferred:
        _take_from(modifier_rank, parameter)


@torch.no_grad()
def _take_from(rank: int | None, deferred: torch.Tensor) -> None:
    with private.without_dispatch_modes():
        value = made_real(deferred).to(compute_device(None, ())).contiguous()
        dist.broadcast(value, rank)
    if dist.get_rank() == 0:
        deferred.copy_(value)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """There is nothing to register: a weight is gathered wherever it is read."""


unregister_external_parameter = register_external_parameter
