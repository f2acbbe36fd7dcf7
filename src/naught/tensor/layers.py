"""The forward passes of split layers. The modules and their parameters stay the user's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from naught.comm.transport import Transport
from naught.errors import UsageError
from naught.tensor.operations import features, joined, summed
from naught.tensor.plan import SplitKind, Style, is_transposed
from naught.zero.flat import ParamInfo, tp_shard_of
from naught.zero.guard import Sharded


def local_weight(info: ParamInfo) -> Tensor:
    """This tensor rank's shard of a parameter, whether or not its unit is running."""
    if type(info.parameter) is Sharded:
        return torch.compiler.disable(info.engine.weights.borrow)(info)
    if not info.lent or info.split is None:
        return info.parameter
    if torch.is_grad_enabled() and info.parameter.requires_grad:
        raise UsageError(
            f"{info.name} is split over tensor ranks, so it cannot get a gradient inside naught.gathered. "
            "Run the model under torch.no_grad(), or after the block."
        )
    return tp_shard_of(info.parameter, info.split)


class Linear:
    """The forward of a column-parallel or row-parallel linear layer."""

    def __init__(
        self, layer: nn.Module, style: Style, weight: ParamInfo, bias: ParamInfo | None, transport: Transport
    ) -> None:
        assert weight.split is not None
        self.style, self.weight, self.bias, self.split, self.transport = style, weight, bias, weight.split, transport
        self.transposed = is_transposed(layer)
        # Off while a vocabulary-parallel loss takes the sharded logits.
        self.gathers = style.kind is SplitKind.COLUMN and style.whole

    def tp_shards(self) -> tuple[Tensor, Tensor | None]:
        return local_weight(self.weight), None if self.bias is None else local_weight(self.bias)

    def __call__(self, input: Tensor) -> Tensor:
        outside_unit = type(self.weight.parameter) is Sharded
        with self.weight.engine.weights.saving() if outside_unit else contextlib.nullcontext():
            weight, bias = self.tp_shards()
            weight = weight.T if self.transposed else weight
            if self.style.kind is SplitKind.COLUMN:
                output = functional.linear(input, weight, bias)
                return joined(output, self.split, self.transport) if self.gathers else output
            self._check(input)
            own = features(input, self.split.ranges[0]) if self.style.whole else input
            output = summed(functional.linear(own, weight), self.transport)
            return output if bias is None else output + bias.to(output.dtype)

    def _check(self, input: Tensor) -> None:
        wanted = (self.split.shape if self.style.whole else self.split.tp_shard_shape)[self.split.dim]
        if input.shape[-1] != wanted:
            raise UsageError(
                f"The layer of {self.weight.name} takes {wanted} features on this tensor rank, but got "
                f'{input.shape[-1]}. In tensor_plan, "rowwise" follows a "colwise" layer, and "rowwise_split_input" '
                "follows anything else."
            )


class Table:
    """The forward of a vocabulary-parallel embedding. It calls the layer's own, since a subclass may scale its rows."""

    def __init__(self, layer: nn.Embedding, weight: ParamInfo, transport: Transport) -> None:
        assert weight.split is not None
        self._layer, self._weight, self._transport = layer, weight, transport
        self._rows, self._size = weight.split.ranges[0], weight.split.shape[0]
        self._forward: Callable[..., Tensor] = layer.forward

    @torch.compiler.disable
    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layer, (start, stop) = self._layer, self._rows
        # An index outside the whole table is left so, for torch to refuse.
        foreign = ((input >= 0) & (input < start)) | ((input >= stop) & (input < self._size))
        padding, weight = layer.padding_idx, local_weight(self._weight)
        layer.padding_idx = padding - start if padding is not None and start <= padding < stop else None
        vars(layer)["weight"] = weight  # found before the parameter of that name
        try:
            rows = self._forward((input - start).masked_fill_(foreign, 0), *args, **kwargs)
        finally:
            layer.padding_idx = padding
            del vars(layer)["weight"]
        return summed(rows.masked_fill(foreign.unsqueeze(-1), 0), self._transport)
