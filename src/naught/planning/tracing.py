"""Runs a model's forward pass once on fake tensors, and records the memory and the operations of each segment.

Note [Amounts]
One trace serves every micro-batch and tensor degree. What derives from the sample grows with its rows, and what derives
from a split weight is divided among the tensor ranks until their all-reduce. So an amount is four numbers, indexed by
those two marks. Tensors that depend on no weight, such as masks and positions, are real as long as they are small,
so a model that branches on them takes its true path.
"""

from __future__ import annotations

import contextlib
import logging
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import flop_registry

from naught import private
from naught.errors import ConfigError, NaughtError
from naught.quantized import packed_linear
from naught.tensor.plan import TensorPlan
from naught.zero.precision import Casts, Dtypes
from naught.zero.scopes import Scope

ROWS, SPLIT = 1, 2  # the marks of Note [Amounts]
_LARGEST_REAL = 2**26  # bytes
_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_POWER_TEMPORARIES = 3  # that the backward of x ** 2 holds besides one gradient, each as large as x
_LOOKUPS = ("embedding", "index", "index_select", "gather")


_zeros = partial(np.zeros, 4)


@dataclass
class Segment:
    """One call of an innermost unit or, without a `module`, what runs between two."""

    module: nn.Module | None
    kept: np.ndarray = field(default_factory=_zeros)  # bytes saved for backward
    working: np.ndarray = field(default_factory=_zeros)  # bytes of temporaries, at the peak of either pass
    norming: np.ndarray = field(default_factory=_zeros)  # all its bytes in the backward of its last hand-written norm
    inputs: np.ndarray = field(default_factory=_zeros)  # bytes that recomputation would keep in their place
    matmul: np.ndarray = field(default_factory=_zeros)  # operations
    matmul_backward: np.ndarray = field(default_factory=_zeros)
    wide: np.ndarray = field(default_factory=_zeros)  # those of `matmul` that are not in 16 bits
    operands: np.ndarray = field(default_factory=_zeros)  # bytes that the matrix products read and write
    attention: np.ndarray = field(default_factory=_zeros)
    moved: np.ndarray = field(default_factory=_zeros)  # bytes that the other operators read and write
    fused: np.ndarray = field(default_factory=_zeros)  # what is left of those once a compiler has fused them
    operators: np.ndarray = field(default_factory=_zeros)
    summed: np.ndarray = field(default_factory=_zeros)  # bytes of tensor-parallel all-reduces
    sums: np.ndarray = field(default_factory=_zeros)  # their number


@dataclass
class _Storage:
    """One allocation of the traced pass."""

    nbytes: int
    marks: int
    producer: Segment | None  # None for what was there before the pass
    checkpointed: bool = False
    from_product: bool = False  # made by a matrix product or attention, which no compiler fuses with other operators
    crossed: bool = False  # counted in `fused`


def _tensors(values: Any) -> list[Tensor]:
    """The dense tensors among an operator's arguments or results."""
    if isinstance(values, tuple | list):
        return [tensor for each in values for tensor in _tensors(each)]
    return [values] if isinstance(values, Tensor) and values.layout is torch.strided else []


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


class _Tracer:
    """Sees every operator, and adds its memory and its operations to the current segment."""

    def __init__(self) -> None:
        self.fake = private.fake_mode()
        self.segments = [Segment(None)]
        self.storages: dict[int, _Storage] = {}
        self._live, self._most, self._largest = np.zeros(4), np.zeros(4), np.zeros(4)
        self._peaks: list[tuple[np.ndarray, np.ndarray]] = []
        self._depth = 0

    def register(self, tensor: Tensor, marks: int, producer: Segment | None = None) -> Tensor:
        storage = tensor.untyped_storage()
        if (known := self.storages.get(id(storage))) is not None:
            return tensor
        known = self.storages[id(storage)] = _Storage(storage.nbytes(), marks, producer)
        weakref.finalize(storage, self._free, id(storage))
        if producer is not None:
            self._live[marks] += known.nbytes
            if self._live.sum() > self._most.sum():
                self._most = self._live.copy()
            if marks & ROWS and known.nbytes > self._largest.sum():
                self._largest = np.eye(4)[marks] * known.nbytes
        return tensor

    def _free(self, key: int) -> None:
        if (gone := self.storages.pop(key)).producer is self.segments[-1]:
            self._live[gone.marks] -= gone.nbytes

    def _of(self, tensor: Tensor) -> _Storage:
        return self.storages[id(self.register(tensor, 0).untyped_storage())]

    def blank(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        with self.fake:
            return torch.empty(like.shape, dtype=dtype, device="cpu")

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.namespace == "prim":
            return func(*args, **kwargs)
        inputs = _tensors([*args, *kwargs.values()])
        result = self._run(func, args, kwargs, inputs)
        segment, marks, outputs = self.segments[-1], 0, _tensors(result)
        for tensor in inputs:
            marks |= self._of(tensor).marks
        for tensor in outputs:
            self.register(tensor, marks, segment)
        segment.operators[0] += 1
        name = private.operator_name(func)
        if name == "pow" and marks & ROWS and inputs[0].requires_grad:
            segment.norming = self._live + _POWER_TEMPORARIES * outputs[0].nbytes * np.eye(4)[marks]
        product = "scaled_dot_product" in name or "grouped_mm" in name or func.overloadpacket in flop_registry
        if not func.is_view and "empty" not in name and name != "_unsafe_view":
            self._count_bytes([] if name in _LOOKUPS else inputs, outputs, product, "scaled_dot_product" in name)
        if "scaled_dot_product" in name:
            causal = kwargs.get("is_causal") or any(each is True for each in args)
            segment.attention[marks] += args[0].numel() * args[1].shape[-2] * (2 if causal else 4)
        elif product:
            if "grouped_mm" in name:
                operations = 2 * outputs[0].numel() * args[0].shape[-1]
            else:
                operations = flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
            differentiable = sum(each.requires_grad and each.ndim > 1 for each in inputs) * torch.is_grad_enabled()
            segment.matmul[marks] += operations
            segment.matmul_backward[marks] += operations * min(2, differentiable)
            segment.wide[marks] += operations * (outputs[0].itemsize > 2)
        return result

    def _count_bytes(self, inputs: list[Tensor], outputs: list[Tensor], product: bool, attention: bool) -> None:
        """Fused operators touch memory only for what they take from a product or another segment, or give to one."""
        segment = self.segments[-1]
        for tensor in outputs:
            self._of(tensor).from_product = product
        for tensor in inputs + outputs:
            storage = self._of(tensor)
            nbytes = min(tensor.nbytes, storage.nbytes)
            if not attention:
                (segment.operands if product else segment.moved)[storage.marks] += nbytes
            if not storage.marks & ROWS:  # a weight that is dequantized, say
                segment.fused[storage.marks] += nbytes * (not product)
            elif not storage.crossed and (storage.from_product != product or storage.producer is not segment):
                segment.fused[storage.marks] += storage.nbytes
                storage.crossed = True

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        if private.operator_name(func) == "_grouped_mm" and (args[0].ndim, args[1].ndim) == (2, 3):
            return args[0].new_empty(len(args[0]), args[1].shape[-1])  # torch's fake one takes bf16 alone
        if all(type(tensor) is Tensor for tensor in inputs):
            try:
                with self.fake:
                    result = func(*args, **kwargs)
                if sum(tensor.nbytes for tensor in _tensors(result)) > _LARGEST_REAL and not func.is_view:
                    return result
            except (RuntimeError, AssertionError):
                pass  # its result depends on values, which the real one has
        return func(*args, **kwargs)

    def begin(self, module: nn.Module | None) -> None:
        self._peaks.append((self._most, self._largest))
        self._live, self._most, self._largest = np.zeros(4), np.zeros(4), np.zeros(4)
        self.segments.append(Segment(module))

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            self.begin(module)
            for storage in map(self._of, _tensors(private.tree_leaves((args, kwargs)))):
                self.segments[-1].inputs[storage.marks] += storage.nbytes * (not storage.checkpointed)
                storage.checkpointed = True

    def leave(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self.begin(None)

    def all_reduce(self, module: nn.Module, args: Any, output: Tensor) -> None:
        storage = self._of(output)
        storage.marks &= ~SPLIT
        self.segments[-1].summed[storage.marks] += output.nbytes
        self.segments[-1].sums[0] += 1

    def finish(self) -> list[Segment]:
        """Call it while the graph is alive. An operator's backward holds the gradients of its output and its input."""
        self.begin(None)
        for storage in self.storages.values():
            if storage.producer is not None:
                storage.producer.kept[storage.marks] += storage.nbytes
        for segment, (most, largest) in zip(self.segments, self._peaks, strict=False):
            segment.working = max(np.maximum(most - segment.kept, 0), 2 * largest, key=np.sum)
        return [segment for segment in self.segments if segment.module is not None or segment.operators.any()]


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
    tracer: _Tracer,
    model: nn.Module,
    leaf_modules: Sequence[Scope],
    dtypes: Dtypes,
    plan: TensorPlan | None,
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
    gpu: bool,
) -> list[Segment]:
    """Trace `run(model, sample)`, with the engine's dtypes and casts. The model is left as it was."""
    tracer, caller = _Tracer(), _Caller(model, run)

    def traced(tensor: Any, marks: int) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        real = type(tensor) is Tensor and not tensor.is_meta and tensor.nbytes <= _LARGEST_REAL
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
                _hooked(tracer, model, leaf_modules, dtypes, plan),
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
    return segments
