"""Values as int8, in blocks that have a scale each: the lossy form that `quantize` sends.

A row of bytes is the fp32 scales and then the values. A block with a NaN or an infinity arrives as NaN, so an
overflow still skips the step.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

BLOCK = 256
_LARGEST = 127


def quantized_bytes(numel: int) -> int:
    return 4 * -(-numel // BLOCK) + numel


def _blocks(values: torch.Tensor, packed: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """The values, their scales and their integers, with the elements of a block in the last dimension."""
    numel = values.shape[-1]
    whole, tail = divmod(numel, BLOCK)
    scales, integers = packed[..., :-numel].view(torch.float32), packed[..., -numel:].view(torch.int8)
    for first, count, size in (0, whole, BLOCK), (whole, 1, tail):
        if count and size:
            at = slice(first * BLOCK, first * BLOCK + count * size)
            yield (
                values[..., at].unflatten(-1, (count, size)),
                scales[..., first : first + count, None],
                integers[..., at].unflatten(-1, (count, size)),
            )


def encode(values: torch.Tensor, packed: torch.Tensor) -> None:
    """Fill each row of `packed` from that of `values`, whose length is a multiple of 4."""
    for blocks, scales, integers in _blocks(values, packed):
        scales.copy_(blocks.abs().amax(-1, keepdim=True)).div_(_LARGEST)
        integers.copy_((blocks / scales).nan_to_num_(0).round_().clamp_(-_LARGEST, _LARGEST))


def decode(packed: torch.Tensor, values: torch.Tensor) -> None:
    for blocks, scales, integers in _blocks(values, packed):
        blocks.copy_(integers * scales)


def add_decoded(packed: torch.Tensor, total: torch.Tensor) -> None:
    """Add the sum of the rows of `packed` to `total`."""
    for blocks, scales, integers in _blocks(total, packed):
        blocks.add_((integers * scales).sum(0))
