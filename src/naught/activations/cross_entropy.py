"""The cross-entropy of a language model's head, a chunk of tokens at a time.

On a GPU nothing here waits for the device: ignored tokens are masked and not removed, and labels are checked by a
kernel. Labels that are still on the CPU are checked and filtered there.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from naught import private
from naught.errors import UsageError
from naught.memory.pinned import to_device
from naught.quantized import packed_linear

IGNORED = -100


class VocabularyShard(Protocol):
    """This rank's classes, from `start` on, of a head whose `size` classes are split over `ranks`."""

    ranks: int
    size: int
    start: int

    def weights(self) -> tuple[Tensor, Tensor | None]: ...

    def combine(self, normalizers: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]: ...


class Chunking(NamedTuple):
    """How the loss cuts up its work."""

    chunk: int  # tokens whose logits exist in fp32 at once
    group: int  # tokens in one product for the head's gradient: all of them, or a multiple of `chunk`
    tile: int  # rows of a 16-bit head's gradient that are added to its fp32 sum at once


def chunking(tokens: int, classes: int, width: int, widens: bool, device: torch.device) -> Chunking:
    """Choose the sizes. `widens` says that the head has 16 bits and needs a gradient.

    Such a gradient loses a little with every addition in 16 bits, so a sum over groups takes an fp32 copy of the
    head, and a pass over it for each group. Up to `2 * width` tokens, their 16-bit logit gradients take no more
    memory than that copy, and one product replaces it. Beyond, the buffers get the memory that the sum's cast to
    16 bits takes later anyway.
    """
    gpu = device.type == "cuda"
    most = max(256, (2**26 if gpu else 2**24) // classes)  # each chunk is a pass over the weight
    chunk = max(1, math.ceil(tokens / max(2, math.ceil(tokens / most))))
    tile = max(1, (2**26 if gpu else 2**22) // max(1, width))
    if widens and tokens <= 2 * width:
        return Chunking(chunk, max(1, tokens), tile)
    return Chunking(chunk, chunk * max(1, width // chunk - 3) if widens else chunk, tile)


def chunked_cross_entropy(
    hidden: Tensor, head: nn.Module, labels: Tensor, shard: VocabularyShard | None = None
) -> Tensor:
    check_arguments(hidden, head, labels)
    hidden, labels = hidden.reshape(-1, hidden.shape[-1]), labels.reshape(-1).long()
    labels = labels.cpu() if hidden.is_cpu else labels
    kept = None
    if labels.is_cpu:
        indices = (labels != IGNORED).nonzero().squeeze(1)
        if len(indices) < len(labels):
            hidden, labels = hidden.index_select(0, to_device(indices, hidden.device)), labels[indices]
    else:
        kept = labels.to(hidden.device) != IGNORED
        hidden = hidden.where(kept[:, None], 0)  # padding may hold NaN
    if not _is_plain_linear(head):
        return _through_forward(hidden, head, labels) / (len(labels) if kept is None else kept.sum())
    assert isinstance(head, nn.Linear)
    _check_labels(labels, head.weight.shape[0] if shard is None else shard.size)
    device = hidden.device.type
    casts = torch.is_autocast_enabled(device) and head.weight.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if casts else head.weight.dtype
    # An autograd function would get a sharded parameter as it is; an operation on it gathers it.
    weights = (head.weight, head.bias) if shard is None else shard.weights()
    weight, bias = (None if each is None else each.view_as(each).to(dtype) for each in weights)
    labels = to_device(labels, hidden.device)
    return _LinearLoss.apply(hidden.to(dtype), weight, bias, labels, torch.is_grad_enabled(), shard)


def linear_cross_entropy(hidden: Tensor, labels: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same for a row of `hidden` for each label, and a plain weight of their dtype."""
    _check_labels(labels, len(weight))
    return _LinearLoss.apply(hidden, weight, bias, labels, torch.is_grad_enabled(), None)


def check_arguments(hidden: Tensor, head: nn.Module, labels: Tensor) -> None:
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
    wrong = (labels != IGNORED) & (labels != labels.clamp(0, vocabulary - 1))
    rest = (
        f"the head has {vocabulary} classes. Use labels from 0 to {vocabulary - 1}, "
        f"and {IGNORED} for a token to leave out."
    )
    if not labels.is_cpu:
        private.assert_on_device(~wrong.any(), f"chunked_cross_entropy got a label out of range: {rest}")
    elif wrong.any():
        raise UsageError(f"chunked_cross_entropy got the label {int(labels[wrong][0])}, but {rest}")


def _is_plain_linear(head: nn.Module) -> bool:
    """An adapter such as LoRA has a `weight` too, but its logits are not that weight's product."""
    return type(head).forward is nn.Linear.forward and isinstance(head.weight, nn.Parameter) and not packed_linear(head)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _through_forward(hidden: Tensor, head: nn.Module, labels: Tensor) -> Tensor:
    """Return the summed loss of any head, by calling it on each chunk, and again in backward."""
    unchecked = [labels]

    def summed(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = head(hidden)
        if unchecked:  # only the logits tell how many classes there are
            _check_labels(unchecked.pop(), logits.shape[-1])
        return nn.functional.cross_entropy(logits.to(_wide(logits.dtype)), targets, reduction="sum")

    rows = chunking(len(labels), getattr(head, "out_features", 2**16), hidden.shape[1], False, hidden.device).chunk
    chunks = zip(hidden.split(rows), to_device(labels, hidden.device).split(rows), strict=True)
    return torch.stack([checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks]).sum()


class _LinearLoss(torch.autograd.Function):
    """Computes the gradients in forward, from each chunk's logits, so it multiplies no more than the plain loss."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        train: bool,
        shard: VocabularyShard | None,
    ) -> Tensor:
        # fp16 would round small probabilities to zero without the loss scale, which only backward knows.
        ahead = train and weight.dtype != torch.float16
        needs = [ahead and need for need in ctx.needs_input_grad[:3]]
        loss, gradients = _loss_and_gradients(hidden, weight, bias, labels, needs, 1.0, shard)
        ctx.gradients, ctx.shard = gradients if ahead else None, shard
        ctx.save_for_backward(hidden, weight, bias, labels)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:  # fp16, or a second backward through a retained graph
            hidden, weight, bias, labels = ctx.saved_tensors
            needs = list(ctx.needs_input_grad[:3])
            _, gradients = _loss_and_gradients(hidden, weight, bias, labels, needs, scale, ctx.shard)
        else:
            gradients = [None if gradient is None else gradient.mul_(scale) for gradient in gradients]
        return *gradients, None, None, None


def _loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    needs: list[bool],
    scale: Tensor | float,
    shard: VocabularyShard | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Return the mean loss, and `scale` times its gradients for those of hidden, weight and bias that `needs` asks."""
    tokens, (classes, width), wide = len(labels), weight.shape, _wide(weight.dtype)
    ranks, first = (1, 0) if shard is None else (shard.ranks, shard.start)
    # Tensor ranks must cut the tokens alike, though their shards may differ in size.
    nominal = classes if shard is None else shard.size // ranks
    sizes = chunking(tokens, nominal, width, needs[1] and wide != weight.dtype, hidden.device)

    kept, shifted = labels[:, None] != IGNORED, labels[:, None] - first
    targets, count = shifted.clamp(0, classes - 1), kept.sum()
    own = targets == shifted
    minus_one_hot = own.to(wide).neg_()
    factors = (kept.to(wide) * scale * ranks / count).where(kept, 0)  # for `ranks`, see Note [Partial gradients]
    picked = hidden.new_empty(tokens, 1, dtype=wide)  # each label's log-probability

    narrow_buffer = hidden.new_empty(sizes.group, classes)
    wide_buffer = narrow_buffer if wide == weight.dtype else hidden.new_empty(sizes.chunk, classes, dtype=wide)
    d_hidden = hidden.new_empty(hidden.shape) if needs[0] else None
    d_bias = weight.new_zeros(classes, dtype=wide) if needs[2] else None
    d_weight = weight.new_zeros(weight.shape, dtype=wide) if needs[1] and sizes.group < tokens else None
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, tokens, sizes.group):
            group = slice(start, start + sizes.group)
            inputs = hidden[group]
            d_logits = narrow_buffer[: len(inputs)]  # first the logits, then their gradient
            if bias is None:
                torch.mm(inputs, weight.T, out=d_logits)
            else:
                torch.addmm(bias, inputs, weight.T, out=d_logits)
            for index, narrow in enumerate(d_logits.split(sizes.chunk)):
                rows = slice(start + index * sizes.chunk, start + index * sizes.chunk + len(narrow))
                logits = narrow if wide == weight.dtype else wide_buffer[: len(narrow)].copy_(narrow)
                _log_softmax_(logits, targets[rows], own[rows], picked[rows], shard)
                if any(needs):
                    logits.exp_().scatter_add_(1, targets[rows], minus_one_hot[rows])
                    if logits.is_cuda and d_bias is None:  # on a CPU, an `out` of another dtype takes a temporary
                        torch.mul(logits, factors[rows], out=narrow)
                    else:
                        narrow.copy_(logits.mul_(factors[rows]))
                    if d_bias is not None:
                        d_bias += logits.sum(0)
                del logits
            if d_hidden is not None:
                torch.mm(d_logits, weight, out=d_hidden[group])
            if d_weight is not None:
                _add_product(d_weight, d_logits.T, inputs, sizes.tile)
        del wide_buffer  # before the head's gradient takes its memory
        if needs[1] and d_weight is None:
            d_weight = narrow_buffer[:tokens].T @ hidden
    return -picked.where(kept, 0).sum() / count, [d_hidden, d_weight, d_bias]


def _log_softmax_(logits: Tensor, targets: Tensor, own: Tensor, picked: Tensor, shard: VocabularyShard | None) -> None:
    """Turn logits into log-probabilities over the whole vocabulary, and put those of the labels into `picked`."""
    if shard is None:
        torch.gather(torch.log_softmax(logits, 1, out=logits), 1, targets, out=picked)
        return
    top, at_label = logits.amax(1, keepdim=True), logits.gather(1, targets).where(own, 0)
    local = top - torch.log_softmax(logits, 1, out=logits).amax(1, keepdim=True)  # this rank's log-sum-exp
    normalizers, at_label = shard.combine(local, at_label)
    logits.add_(local - normalizers)
    torch.sub(at_label, normalizers, out=picked)


def _add_product(total: Tensor, left: Tensor, right: Tensor, tile: int) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    for part, factor in zip(total.split(tile), left.split(tile), strict=True):
        part += factor @ right
