"""Boxes, which are n-dimensional slices of tensors, and their local and global coordinates. Pure arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from naught.layout import Span

Box = tuple[Span, ...]  # one span for each dimension
Shape = Sequence[int]


def full(shape: Shape) -> Box:
    return tuple(Span(0, size) for size in shape)


def sizes(box: Box) -> tuple[int, ...]:
    return tuple(span.size for span in box)


def volume(box: Box) -> int:
    return math.prod(sizes(box))


def overlap(first: Box, second: Box) -> Box:
    return tuple(one & other for one, other in zip(first, second, strict=True))


def moved(box: Box, source: Box, target: Box) -> Box:
    """Translate `box` by the offset from `source` to `target`."""
    return tuple(span.shifted(to.start - of.start) for span, of, to in zip(box, source, target, strict=True))


def within(box: Box, outer: Box) -> tuple[slice, ...]:
    """The index of `box` in a tensor that holds `outer`."""
    return tuple(span.within(around) for span, around in zip(box, outer, strict=True))


def strides(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))


def hull(box: Box, shape: Shape) -> Span:
    """The row-major range from the first element of a non-empty box to its last."""
    steps = list(zip(box, strides(shape), strict=True))
    return Span(sum(span.start * step for span, step in steps), 1 + sum((span.stop - 1) * step for span, step in steps))


def boxes_of(span: Span, shape: Shape) -> Iterator[Box]:
    """Cover a row-major range, in order, with at most 2 * dimensions - 1 boxes. Each is a range itself."""
    if span.size <= 0:
        return
    if not shape:
        yield ()
        return
    row, start = math.prod(shape[1:]), span.start
    while start < span.stop:
        index, column = divmod(start, row)
        if column == 0 and (rows := (span.stop - start) // row):
            yield (Span(index, index + rows), *full(shape[1:]))
            start += rows * row
        else:
            part = Span(column, min(row, span.stop - index * row))
            yield from ((Span(index, index + 1), *rest) for rest in boxes_of(part, shape[1:]))
            start += part.size


def slabs(box: Box, shape: Shape, most: int) -> Iterator[Box]:
    """Cut a box, in row-major order, into boxes whose hulls in `shape` have at most `most` elements."""
    if not volume(box):
        return
    if hull(box, shape).size <= most:
        yield box
    elif rows := most // math.prod(shape[1:]):
        yield from ((span, *box[1:]) for span in box[0].tiles(rows))
    else:
        yield from ((span, *rest) for span in box[0].tiles(1) for rest in slabs(box[1:], shape[1:], most))


def runs(box: Box, shape: Shape) -> Iterator[Span]:
    """The row-major ranges that a box consists of, in order."""
    if (span := hull(box, shape)).size == volume(box):
        yield span
    else:
        row, inner = math.prod(shape[1:]), list(runs(box[1:], shape[1:]))
        yield from (run.shifted(index * row) for index in range(*box[0]) for run in inner)


class GlobalPlacement(NamedTuple):
    """Where a rank's tensor lies in the global one."""

    shape: tuple[int, ...]  # of the global tensor
    local_shape: tuple[int, ...]
    blocks: tuple[tuple[Box, Box], ...]  # boxes that tile the local tensor, each with its box in the global one
    spare: bool = False  # whether ranks outside this shard group hold the same blocks, and write them

    @staticmethod
    def of_full(shape: Shape) -> GlobalPlacement:
        return GlobalPlacement(tuple(shape), tuple(shape), ((full(shape), full(shape)),))

    def cover(self, span: Span) -> Iterator[tuple[Box, Box]]:
        """The local boxes that a row-major range of the local tensor consists of, each with its global box."""
        for box in boxes_of(span, self.local_shape):
            for local, block in self.blocks:
                if volume(part := overlap(box, local)):
                    yield part, moved(part, local, block)
