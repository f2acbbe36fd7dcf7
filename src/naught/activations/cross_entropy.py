"""The cross-entropy of a language model's head, a chunk of tokens at a time."""

from __future__ import annotations

import math
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from naught.errors import UsageError

IGNORED = -100


class Share(Protocol):
    """The classes from `start` on that this rank has of a head's `size`, which is split over `ranks`."""

    ranks: int
    size: int
    start: int

    def weights(self) -> tuple[Tensor, Tensor | None]: ...

    def combine(self, normalizers: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]: ...


def chunked_cross_entropy(hidden: Tensor, head: nn.Module, labels: Tensor, share: Share | None = None) -> Tensor:
    _check(hidden, head, labels)
    hidden, labels = hidden.reshape(-1, hidden.shape[-1]), labels.reshape(-1).to(hidden.device, torch.int64)
    kept = (labels != IGNORED).nonzero().squeeze(1)
    if len(kept) < len(labels):
        hidden, labels = hidden[kept], labels[kept]
    if not _is_plain_linear(head):
        return _through_forward(hidden, head, labels)
    assert isinstance(head, nn.Linear)
    _check_labels(labels, head.weight.shape[0] if share is None else share.size)
    device = hidden.device.type
    casts = torch.is_autocast_enabled(device) and head.weight.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if casts else head.weight.dtype
    # An autograd function would get a sharded parameter as it is; an operation on it gathers it.
    weights = (head.weight, head.bias) if share is None else share.weights()
    weight, bias = (None if each is None else each.view_as(each).to(dtype) for each in weights)
    return _LinearLoss.apply(hidden.to(dtype), weight, bias, labels, torch.is_grad_enabled(), share)


def _check(hidden: Tensor, head: nn.Module, labels: Tensor) -> None:
    if not isinstance(head, nn.Module):
        raise UsageError(
            f"chunked_cross_entropy's head must be the module that makes the logits, not a {type(head).__name__}. "
            "Pass model.lm_head, say."
        )
    if labels.is_floating_point() or hidden.dim() == 0 or labels.shape != hidden.shape[:-1]:
        raise UsageError(
            f"chunked_cross_entropy needs one integer label per token, but hidden is {tuple(hidden.shape)} and "
            f"labels is {tuple(labels.shape)} of {labels.dtype}. To predict the next token, pass "
            "hidden[:, :-1] and labels[:, 1:]."
        )
    if isinstance(head, nn.Linear) and hidden.shape[-1] != head.in_features:
        raise UsageError(
            f"chunked_cross_entropy's head takes {head.in_features} features, but hidden has {hidden.shape[-1]}. "
            "Pass the last hidden states, not the logits."
        )


def _check_labels(labels: Tensor, vocabulary: int) -> None:
    wrong = labels[(labels < 0) | (labels >= vocabulary)]
    if len(wrong):
        raise UsageError(
            f"chunked_cross_entropy got the label {int(wrong[0])}, but the head has {vocabulary} classes. "
            f"Use labels from 0 to {vocabulary - 1}, and {IGNORED} for a token to leave out."
        )


def _is_plain_linear(head: nn.Module) -> bool:
    """An adapter such as LoRA has a `weight` too, but its logits are not that weight's product."""
    return type(head).forward is nn.Linear.forward and isinstance(head.weight, nn.Parameter)


def _rows(tokens: int, vocabulary: int, device: torch.device) -> int:
    """Return the tokens in a chunk. Each chunk is a pass over the weight, so few tokens would be slow."""
    most = max(256, (2**26 if device.type == "cuda" else 2**24) // vocabulary)
    return max(1, math.ceil(tokens / max(2, math.ceil(tokens / most))))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _through_forward(hidden: Tensor, head: nn.Module, labels: Tensor) -> Tensor:
    """Serve any head by calling it on each chunk, and again in backward."""

    def summed(hidden: Tensor, labels: Tensor) -> Tensor:
        logits = head(hidden)
        _check_labels(labels, logits.shape[-1])
        return nn.functional.cross_entropy(logits.to(_wide(logits.dtype)), labels, reduction="sum")

    rows = _rows(len(labels), getattr(head, "out_features", 2**16), hidden.device)
    chunks = zip(hidden.split(rows), labels.split(rows), strict=True)
    return torch.stack([checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks]).sum() / len(labels)


class _LinearLoss(torch.autograd.Function):
    """Takes the gradients while each chunk's logits are at hand, so it multiplies no more than the plain loss."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, train: bool, share: Share | None
    ) -> Tensor:
        # fp16 would round small probabilities to zero without the loss scale, which only backward knows.
        ahead = train and weight.dtype != torch.float16
        needs = [ahead and need for need in ctx.needs_input_grad[:3]]
        loss, gradients = _sweep(hidden, weight, bias, labels, needs, 1.0, share)
        ctx.gradients, ctx.share = gradients if ahead else None, share
        ctx.save_for_backward(hidden, weight, bias, labels)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:  # fp16, or a second backward through a retained graph
            hidden, weight, bias, labels = ctx.saved_tensors
            _, gradients = _sweep(hidden, weight, bias, labels, list(ctx.needs_input_grad[:3]), scale, ctx.share)
        else:
            gradients = [None if gradient is None else gradient.mul_(scale) for gradient in gradients]
        return *gradients, None, None, None


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    needs: list[bool],
    scale: Tensor | float,
    share: Share | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Return the mean loss, and `scale` times its gradients for those of hidden, weight and bias that `needs` asks."""
    tokens, vocabulary, wide = len(labels), len(weight), _wide(weight.dtype)
    rows = _rows(tokens, vocabulary if share is None else share.size // share.ranks, hidden.device)
    narrow_buffer = hidden.new_empty(rows, vocabulary)
    wide_buffer = narrow_buffer if wide == weight.dtype else torch.empty_like(narrow_buffer, dtype=wide)
    d_hidden = hidden.new_empty(hidden.shape) if needs[0] else None
    d_weight = weight.new_zeros(weight.shape, dtype=wide) if needs[1] else None
    d_bias = weight.new_zeros(vocabulary, dtype=wide) if needs[2] else None
    total = hidden.new_zeros((), dtype=wide)
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, tokens, rows):
            inputs, targets = hidden[start : start + rows], labels[start : start + rows, None]
            narrow, logits = narrow_buffer[: len(inputs)], wide_buffer[: len(inputs)]
            if bias is None:
                torch.mm(inputs, weight.T, out=narrow)
            else:
                torch.addmm(bias, inputs, weight.T, out=narrow)
            logits.copy_(narrow)
            if share is not None:
                own = targets - share.start
                targets = own.clamp(0, vocabulary - 1)
            top = logits.amax(1, keepdim=True)
            picked = logits.sub_(top).gather(1, targets)
            sums = logits.exp_().sum(1, keepdim=True)
            if share is None:
                total += (sums.log() - picked).sum()
                hits, factor = sums, scale / tokens / sums
            else:
                hits = (own == targets).to(wide)
                normalizers, picked = share.combine(sums.log() + top, torch.where(own == targets, picked + top, 0))
                total += (normalizers - picked).sum()
                logits.mul_((top - normalizers).exp_())
                factor = total.new_ones(()) * scale * share.ranks / tokens  # see Note [Partial gradients]
            if not any(needs):
                continue
            d_logits = narrow.copy_(logits.scatter_add_(1, targets, -hits).mul_(factor))
            if d_hidden is not None:
                torch.mm(d_logits, weight, out=d_hidden[start : start + rows])
            if d_weight is not None:
                _add_product(d_weight, d_logits.T, inputs)
            if d_bias is not None:
                d_bias += logits.sum(0)
    return total / tokens, [d_hidden, d_weight, d_bias]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    # A sum kept in 16 bits would lose a little with every chunk.
    rows = max(1, 2**22 // total.shape[1])
    for part, factor in zip(total.split(rows), left.split(rows), strict=True):
        part += factor @ right
