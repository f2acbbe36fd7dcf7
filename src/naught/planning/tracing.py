"""Runs a model's forward pass once on fake tensors, and records the memory and the operations of each segment.

Tensors that depend on no weight, such as masks and positions, are real as long as they are small, so a model that
branches on them takes its true path.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from naught import private
from naught.errors import ConfigError, NaughtError
from naught.planning.segment import ROWS, SPLIT, Segment
from naught.planning.tracer import LARGEST_REAL, Tracer
from naught.quantized import packed_linear
from naught.sequence.tiles import may_tile
from naught.tensor.plan import TensorPlan
from naught.zero.precision import Casts, Dtypes
from naught.zero.scopes import Scope

_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class Traced(NamedTuple):
    segments: list[Segment]
    heads: tuple[int, int]  # of the queries and of the keys, or zeros without fused attention


class _OnGpu(torch.overrides.TorchFunctionMode):
    """A GPU's attention needs no matrix of scores even with dropout, and its dropout keeps one byte an element."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            given = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs
            return func(**given | {"dropout_p": 0.0})
        if func is functional.dropout and kwargs.get("training") and kwargs.get("p"):
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)


class _Caller(nn.Module):
    """Makes `run(model, sample)` a module's forward, for `functional_call`."""

    def __init__(self, model: nn.Module, run: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, sample: Any) -> Any:
        return self.run(self.model, sample)


def attention_of(model: nn.Module) -> str:
    """The name of a transformers model's attention kernel, and "sdpa" for any other model."""
    return getattr(getattr(model, "config", None), "_attn_implementation", None) or "sdpa"


@contextlib.contextmanager
def _hooked(
    tracer: Tracer,
    model: nn.Module,
    leaf_modules: Sequence[Scope],
    dtypes: Dtypes,
    plan: TensorPlan | None,
    experts: Collection[nn.Module],
) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        log = logging.getLogger(type(tracer.fake).__module__)  # it would print each error that it raises
        undo.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)
        if (attention := attention_of(model)) not in ("sdpa", "eager"):  # it needs a GPU, and keeps what SDPA keeps
            undo.callback(setattr, model.config, "_attn_implementation", attention)
            setattr(model.config, "_attn_implementation", "sdpa")  # noqa: B010
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            if packed := packed_linear(module):
                undo.callback(setattr, module, "forward", packed)
                vars(module)["forward"] = packed.traced
            if plan is not None and module in plan.styles and not plan.styles[module].opens:
                undo.enter_context(module.register_forward_hook(tracer.all_reduce))
        for scope in leaf_modules:
            undo.enter_context(scope.module.register_forward_pre_hook(tracer.enter, with_kwargs=True))
            undo.enter_context(scope.module.register_forward_hook(tracer.leave))
            for layer in filter(may_tile, scope.module.children()) if scope.is_block else ():
                undo.enter_context(layer.register_forward_pre_hook(tracer.enter_layer, with_kwargs=True))
                undo.enter_context(layer.register_forward_hook(tracer.leave_layer))
        for module in experts:
            undo.enter_context(module.register_forward_pre_hook(tracer.dispatch, with_kwargs=True))
        undo.enter_context(contextlib.closing(Casts(torch.device("cpu")))).attach([model], leaf_modules, dtypes)
        model.train()
        yield


def trace(
    model: nn.Module,
    run: Callable[[Any, Any], Any],
    sample: Any,
    leaf_modules: Sequence[Scope],
    dtypes: Dtypes,
    plan: TensorPlan | None,
    experts: Collection[nn.Module],
    gpu: bool,
) -> Traced:
    """Trace `run(model, sample)`, with the engine's dtypes and casts. The model is left as it was."""
    tracer, caller = Tracer(), _Caller(model, run)

    def traced(tensor: Any, marks: int) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        real = type(tensor) is Tensor and not tensor.is_meta and tensor.nbytes <= LARGEST_REAL
        real &= not (marks and tensor.is_floating_point() and math.prod(tensor.shape[1:]) > 1)
        return tracer.register(
            tensor.detach().to("cpu", copy=True) if real else tracer.blank(tensor, tensor.dtype), marks
        )

    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([]):
        tensors = {name: traced(buffer, 0) for name, buffer in caller.named_buffers()}
        for name, parameter in caller.named_parameters():
            blank = nn.Parameter(tracer.blank(parameter, dtypes.of[id(parameter)]), parameter.requires_grad)
            tensors[name] = tracer.register(blank, SPLIT * (plan is not None and id(parameter) in plan.splits))
        sample = private.tree_map(partial(traced, marks=ROWS), sample)
        try:
            with (
                _hooked(tracer, model, leaf_modules, dtypes, plan, experts),
                _OnGpu() if gpu else contextlib.nullcontext(),
                private.dispatch_mode(tracer.operate),
            ):
                result = torch.func.functional_call(caller, tensors, (sample,))
        except NaughtError:
            raise
        except Exception as error:
            reason = next(iter(str(error).strip().splitlines()), "").rstrip(".")
            raise ConfigError(
                f"{type(model).__name__} cannot be traced without its weights: {type(error).__name__}: {reason}. Check "
                "that it takes this sample. If its shapes or its path depend on its weights, plan by its size, with "
                "naught plan --parameters."
            ) from error
        segments = tracer.finish()
    del result
    return Traced(segments, tracer.heads)
