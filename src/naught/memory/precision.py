"""Optimizer state in fewer bytes: the formats of `state_precision`, and a stored tensor that keeps one.

Note [State precision]
Both formats are fp32 with a shorter mantissa, so their error is relative, and a small second moment never becomes zero.
A block is as long as the flat buffers' alignment. It thus never spans two parameters, shards or tiles, a value is
rounded alike under any number of ranks, and encoding what was decoded changes nothing.

A second moment changes by a thousandth in a step, which rounding to the nearest would undo. So an update rounds up or
down by a threshold that moves with the step, and is right on average. No random generator is involved.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from naught import foreach
from naught.layout import ALIGNMENT, Span
from naught.memory.store import Stored

BLOCK = ALIGNMENT
_MANTISSA = 23  # bits of fp32
_GOLDEN = (5**0.5 - 1) / 2  # its multiples fill the unit interval more evenly than any other number's


class StateFormat(ABC):
    """Blocks of fp32 values as rows of `width` bytes. Zero bytes are zeros."""

    width: int
    mantissa: int  # bits

    @abstractmethod
    def decode(self, packed: Tensor) -> Tensor:
        """Return the values of whole blocks as a new flat fp32 tensor."""

    @abstractmethod
    def _truncate(self, values: Tensor, packed: Tensor) -> None:
        """Fill `packed` with fp32 values, rounded towards zero. It overwrites them."""

    def encode(self, values: Tensor, packed: Tensor, step: int | None = None) -> None:
        """Fill `packed` from `values`, which it overwrites. Without a `step` it rounds to the nearest."""
        values, unit = values.float(), 1 << (_MANTISSA - self.mantissa)
        bits = values.view(torch.int32)
        if step is None:
            bits.add_(unit // 2)
        else:  # each place in a block has a threshold of its own
            first = int(step * _GOLDEN % 1 * unit)
            thresholds = torch.arange(first, first + unit, unit // BLOCK, dtype=torch.int32, device=values.device)
            bits.view(-1, BLOCK).add_(thresholds.bitwise_and_(unit - 1))
        self._truncate(values, packed)

    def bytes_of(self, span: Span) -> Span:
        """The bytes of the blocks that a span of elements touches."""
        return Span(span.start // BLOCK * self.width, -(-span.stop // BLOCK) * self.width)

    def decode_together(self, tiles: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, Sequence[Tensor]]:
        """Decode any number of tiles with the launches of one. Return all their values, and each one's view of them."""
        values = self.decode(tiles[0] if len(tiles) == 1 else torch.cat(list(tiles))).to(dtype)
        return values, values.split([len(tile) // self.width * BLOCK for tile in tiles])

    def encode_together(self, values: Tensor, tiles: Sequence[Tensor], step: int) -> None:
        """The inverse of `decode_together`."""
        sizes = [len(tile) for tile in tiles]
        packed = tiles[0] if len(tiles) == 1 else tiles[0].new_empty(sum(sizes))
        self.encode(values, packed, step)
        if len(tiles) > 1:
            foreach.copy(list(zip(tiles, packed.split(sizes), strict=True)))


class _Bfloat16(StateFormat):
    width, mantissa = 2 * BLOCK, 7

    def decode(self, packed: Tensor) -> Tensor:
        return packed.view(torch.bfloat16).float()

    def _truncate(self, values: Tensor, packed: Tensor) -> None:
        packed.view(torch.int16).copy_(values.view(torch.int32).bitwise_right_shift_(16))


class _LogInt8(StateFormat):
    """A signed integer for each value, and a byte with the block's exponent.

    A value's *level* is its exponent and three bits of mantissa, so eight levels double it. The integer counts levels
    from 15 octaves below the block's largest value. What is smaller still is raised to 1, and only zero is 0.
    """

    width, mantissa = BLOCK + 1, 3
    _OCTAVES = 15

    def decode(self, packed: Tensor) -> Tensor:
        rows = packed.view(-1, self.width)
        codes = rows[:, :BLOCK].view(torch.int8).contiguous()
        levels = codes.abs().short().add_(rows[:, BLOCK:].short(), alpha=1 << self.mantissa)
        magnitudes = levels.bitwise_left_shift_(_Bfloat16.mantissa - self.mantissa).view(torch.bfloat16)
        return magnitudes.float().mul_(codes.sign()).view(-1)

    def _truncate(self, values: Tensor, packed: Tensor) -> None:
        rows, bits = packed.view(-1, self.width), values.view(torch.int32).view(-1, BLOCK)
        levels = bits.bitwise_right_shift_(_MANTISSA - self.mantissa).short()
        signs = levels.sign()
        signs.mul_(levels.bitwise_and_(2 ** (8 + self.mantissa) - 1).sign())
        exponents = levels.amax(1, keepdim=True).bitwise_right_shift_(self.mantissa).sub_(self._OCTAVES).clamp_(min=0)
        rows[:, BLOCK:].copy_(exponents)
        levels.sub_(exponents, alpha=1 << self.mantissa).clamp_(min=1).mul_(signs)
        rows[:, :BLOCK].view(torch.int8).copy_(levels)


_FORMATS = {"bf16": _Bfloat16(), "int8": _LogInt8()}


def state_format(precision: str, dtype: torch.dtype) -> StateFormat | None:
    """The format for state of `dtype`, or None if it is kept as it is."""
    found = _FORMATS.get(precision)
    return found if found and dtype.is_floating_point and found.width < BLOCK * dtype.itemsize else None


def state_bytes(kept: StateFormat | None, numel: int, dtype: torch.dtype) -> int:
    return numel * dtype.itemsize if kept is None else kept.bytes_of(Span(0, numel)).size


@dataclass(frozen=True, eq=False)
class Encoded:
    """A stored tensor of `dtype` whose bytes lie in `packed`. Its windows decode and encode."""

    packed: Stored
    format: StateFormat
    numel: int
    dtype: torch.dtype

    def view(self, device: torch.device) -> None:
        return None

    def open(self, start: int, stop: int, device: torch.device, read: bool = True) -> _DecodedWindow:
        return _DecodedWindow(self, Span(start, stop), device, read)

    def read_ahead(self, start: int, stop: int, device: torch.device) -> None:
        self.packed.read_ahead(*self.format.bytes_of(Span(start, stop)), device)


class _DecodedWindow:
    def __init__(self, stored: Encoded, span: Span, device: torch.device, read: bool) -> None:
        self._stored, self._inside = stored, span.shifted(span.start % BLOCK - span.start)
        self._read = read or bool(span.start % BLOCK or span.stop % BLOCK)  # the rest of a block must stay
        self._packed = stored.packed.open(*stored.format.bytes_of(span), device, self._read)
        self._values: Tensor | None = None

    def get(self) -> Tensor:
        if self._values is None:
            stored, packed = self._stored, self._packed.get()
            if self._read:
                self._values = stored.format.decode(packed).to(stored.dtype)
            else:
                self._values = packed.new_empty(self._inside.size, dtype=stored.dtype)
        return self._values[self._inside.start : self._inside.stop]

    def close(self, write: bool) -> None:
        values, self._values = self._values, None
        if write and values is not None:
            self._stored.format.encode(values, self._packed.get())
        self._packed.close(write and values is not None)
