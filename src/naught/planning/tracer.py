"""Counts the memory and the operations of each operator that a traced forward pass runs."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from naught import private
from naught.planning.segment import ROWS, SPLIT, Segment

LARGEST_REAL = 2**26  # bytes
_POWER_TEMPORARIES = 3  # that the backward of x ** 2 holds besides one gradient, each as large as x
_LOOKUPS = ("embedding", "index", "index_select", "gather")


@dataclass(eq=False)
class _Storage:
    """One allocation of the traced pass."""

    nbytes: int
    marks: int
    producer: Segment | None  # None for what was there before the pass
    checkpointed: bool = False
    from_product: bool = False  # made by a matrix product or attention, which no compiler fuses with other operators
    crossed: bool = False  # counted in `fused`


@dataclass
class _Layer:
    """A call of a block's layer that may run in tiles."""

    segment: Segment
    input: _Storage
    matmul: np.ndarray  # the segment's when the call began
    made: list[_Storage] = field(default_factory=list)


def _tensors(values: Any) -> list[Tensor]:
    """The dense tensors among an operator's arguments or results."""
    if isinstance(values, tuple | list):
        return [tensor for each in values for tensor in _tensors(each)]
    return [values] if isinstance(values, Tensor) and values.layout is torch.strided else []


class Tracer:
    """Sees every operator, and adds its memory and its operations to the current segment."""

    def __init__(self) -> None:
        self.fake = private.fake_mode()
        self.segments = [Segment(None)]
        self.storages: dict[int, _Storage] = {}
        self._live, self._most, self._largest = np.zeros(4), np.zeros(4), np.zeros(4)
        self._peaks: list[tuple[np.ndarray, np.ndarray]] = []
        self._depth = 0
        self._layer: _Layer | None = None
        self._layers: list[_Layer] = []
        self.heads = 0, 0

    def register(self, tensor: Tensor, marks: int, producer: Segment | None = None) -> Tensor:
        storage = tensor.untyped_storage()
        if (known := self.storages.get(id(storage))) is not None:
            return tensor
        known = self.storages[id(storage)] = _Storage(storage.nbytes(), marks, producer)
        weakref.finalize(storage, self._free, id(storage))
        if producer is not None:
            if self._layer is not None:
                self._layer.made.append(known)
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
            segment.exchanged[marks] += sum(tensor.nbytes for tensor in (*args[:3], outputs[0]))
            segment.keys[marks] += args[1].nbytes + args[2].nbytes
            self.heads, self._layer = (args[0].shape[-3], args[1].shape[-3]), None  # this layer mixes its tokens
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
                if sum(tensor.nbytes for tensor in _tensors(result)) > LARGEST_REAL and not func.is_view:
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
                nbytes = storage.nbytes * (not storage.checkpointed)
                self.segments[-1].inputs[storage.marks] += nbytes
                self.segments[-1].hidden[storage.marks] += nbytes * (storage.marks & ROWS)
                storage.checkpointed = True

    def leave(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self.begin(None)

    def enter_layer(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].dim() >= 3:
            self._layer = _Layer(self.segments[-1], self._of(args[0]), self.segments[-1].matmul.copy())

    def leave_layer(self, module: nn.Module, args: Any, output: Any) -> None:
        layer, self._layer = self._layer, None
        if layer is not None and isinstance(output, Tensor):
            layer.made = [each for each in layer.made if each is not self._of(output)]
            layer.segment.tiled_matmul += layer.segment.matmul - layer.matmul
            self._layers.append(layer)

    def all_reduce(self, module: nn.Module, args: Any, output: Tensor) -> None:
        storage = self._of(output)
        storage.marks &= ~SPLIT
        self.segments[-1].summed[storage.marks] += output.nbytes
        self.segments[-1].sums[0] += 1

    def dispatch(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Packed experts are called with all tokens and their choices, and one of a list with its own tokens."""
        hidden, *routing = _tensors([*args, *kwargs.values()])
        choices = routing[0].shape[-1] if routing else 1
        self.segments[-1].dispatched[self._of(hidden).marks] += 2 * choices * hidden.nbytes
        self.segments[-1].experts[0] += sum(each.nbytes for each in module.parameters())

    def finish(self) -> list[Segment]:
        """Call it while the graph is alive. An operator's backward holds the gradients of its output and its input."""
        self.begin(None)
        for storage in self.storages.values():
            if storage.producer is not None:
                storage.producer.kept[storage.marks] += storage.nbytes
        alive = set(self.storages.values())
        for layer in self._layers:  # a tile keeps its input alone
            inside = np.zeros(4)
            for storage in alive.intersection(layer.made):
                inside[storage.marks] += storage.nbytes
            layer.segment.tiled_working = max(layer.segment.tiled_working, inside, key=np.sum)
            layer.segment.tiled_kept += inside
            layer.segment.tiled_kept[layer.input.marks] -= layer.input.nbytes * (
                layer.input not in alive and inside.any()
            )
        for segment, (most, largest) in zip(self.segments, self._peaks, strict=False):
            segment.working = max(np.maximum(most - segment.kept, 0), 2 * largest, key=np.sum)
        return [segment for segment in self.segments if segment.module is not None or segment.operators.any()]
