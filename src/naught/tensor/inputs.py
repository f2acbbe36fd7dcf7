"""The inputs of a model whose ranks compute one pass together, as under tensor or sequence parallelism."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from naught import private

_SAMPLE = 64  # elements of each input that the ranks compare


def plain_tensors(arguments: Any) -> list[Tensor]:
    return [leaf for leaf in private.tree_leaves(arguments) if type(leaf) in (Tensor, nn.Parameter)]


def digest(inputs: Sequence[Tensor], may_wait: bool = True) -> bytes:
    """A checksum for the ranks to compare. Without `may_wait`, it has only the shapes of tensors on a GPU."""
    return hashlib.sha256(repr([_sample(each, may_wait or each.is_cpu) for each in inputs]).encode()).digest()


def _sample(tensor: Tensor, values: bool) -> tuple[Any, ...]:
    """Of integers, also the sum: padding could be all that a sample sees."""
    if tensor.is_nested:
        return (tensor.dtype,)
    if not values or tensor.is_meta or tensor.layout is not torch.strided:
        return (tensor.shape,)
    flat = tensor.detach().flatten()
    some = flat[:: len(flat) // _SAMPLE | 1]
    integers = not (flat.is_floating_point() or flat.is_complex())
    return tensor.shape, (torch.cat([some.long(), flat.sum()[None]]) if integers else some).tolist()


class _SharedInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, mean: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.mean = mean
        return values.clone()  # a view could not be written to

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.mean(gradient), None


def with_true_gradients(arguments: Any, mean: Callable[[Tensor], Tensor]) -> Any:
    """The arguments again, or None if none needs a gradient. Backward takes the `mean` over the ranks of each one's."""
    learning = [each for each in plain_tensors(arguments) if each.requires_grad] if torch.is_grad_enabled() else []
    new = {id(each): _SharedInput.apply(each, mean) for each in learning}
    return private.tree_map(lambda leaf: new.get(id(leaf), leaf), arguments) if new else None
