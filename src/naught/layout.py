"""Which slice of which tensor lies on which rank. Pure arithmetic."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

ALIGNMENT = 8  # elements: at least the 16 bytes that vectorized kernels want


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Span(NamedTuple):
    """The elements from `start` up to, and without, `stop`."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def __and__(self, other: Span) -> Span:
        start = max(self.start, other.start)
        return Span(start, max(start, min(self.stop, other.stop)))

    def within(self, outer: Span) -> slice:
        """Where this span lies in a tensor that holds `outer`."""
        return slice(self.start - outer.start, self.stop - outer.start)

    def shifted(self, by: int) -> Span:
        return Span(self.start + by, self.stop + by)

    def without(self, other: Span) -> list[Span]:
        sides = Span(self.start, min(self.stop, other.start)), Span(max(self.start, other.stop), self.stop)
        return [side for side in sides if side.size > 0]

    def tiles(self, most: int) -> Iterator[Span]:
        return (Span(start, min(start + most, self.stop)) for start in range(self.start, self.stop, most))

    def gaps(self, covered: Iterable[Span]) -> Iterator[Span]:
        """The parts that no span of `covered`, which ascends, lies on."""
        at = self.start
        for span in covered:
            if (inside := span & self).size:
                if inside.start > at:
                    yield Span(at, inside.start)
                at = inside.stop
        if at < self.stop:
            yield Span(at, self.stop)


class Rectangle(NamedTuple):
    """A rectangle of a flat buffer that is seen as a matrix with one row for each rank's shard."""

    rows: Span
    columns: Span


@dataclass(frozen=True)
class Layout:
    """Tensors of the given sizes laid end to end in one flat buffer, which is cut evenly among `ranks`."""

    sizes: tuple[int, ...]
    ranks: int

    @cached_property
    def spans(self) -> tuple[Span, ...]:
        spans, at = [], 0
        for size in self.sizes:
            spans.append(Span(at, at + size))
            at = _round_up(at + size, ALIGNMENT)
        return tuple(spans)

    @cached_property
    def width(self) -> int:
        """The elements in each rank's shard, padding included."""
        return _round_up(max(1, -(-self.spans[-1].stop // self.ranks)), ALIGNMENT)

    @property
    def full(self) -> Span:
        return Span(0, self.width * self.ranks)

    def shard(self, rank: int) -> Span:
        return Span(rank * self.width, (rank + 1) * self.width)

    def holders(self, span: Span) -> Iterator[tuple[int, Span]]:
        """Each rank that holds a part of `span`, with that part."""
        if span.size:
            for rank in range(span.start // self.width, (span.stop - 1) // self.width + 1):
                yield rank, span & self.shard(rank)

    def rectangles(self, span: Span, columns: Span) -> Iterator[Rectangle]:
        """Cover what `span` has in `columns` of every shard with at most three rectangles."""
        (first, head), (last, tail) = divmod(span.start, self.width), divmod(span.stop, self.width)
        if first == last:
            tiles = [Rectangle(Span(first, first + 1), Span(head, tail))]
        else:
            tiles = [
                Rectangle(Span(first, first + 1), Span(head, self.width)),
                Rectangle(Span(first + 1, last), Span(0, self.width)),
                Rectangle(Span(last, last + 1), Span(0, tail)),
            ]
        for rows, covered in tiles:
            if rows.size and (covered := covered & columns).size:
                yield Rectangle(rows, covered)


class Copy(NamedTuple):
    """A rectangle to fill in a send buffer: from an element of the span with that number onwards, or with zeros."""

    span: int | None
    shape: tuple[int, ...]  # one dimension if it is contiguous on both sides
    source: int
    target: int


@lru_cache(4096)  # a model's blocks are alike, and so are its steps
def copies(layout: Layout, spans: tuple[Span, ...], columns: Span, ranks: Span) -> list[Copy]:
    """How ascending spans fill a send buffer that has a row for each of `ranks`, with `columns` of its shard."""
    found, shards = [], Span(ranks.start * layout.width, ranks.stop * layout.width)
    for index, span in [*((None, gap) for gap in shards.gaps(spans)), *enumerate(spans)]:
        inside = span & shards
        if columns.size == layout.width:
            found += [Copy(index, (inside.size,), inside.start - span.start, inside.start - shards.start)]
            continue
        for rows, covered in layout.rectangles(inside, columns):
            source = rows.start * layout.width + covered.start - span.start
            target = (rows.start - ranks.start) * columns.size + covered.start - columns.start
            found.append(Copy(index, (rows.size, covered.size)[rows.size == 1 :], source, target))
    return [copy for copy in found if copy.shape[-1]]


def balance(sizes: Sequence[int], loads: Sequence[int]) -> list[int]:
    """Give each whole tensor an owner: the largest first, each to the rank that holds least, starting from `loads`."""
    heap = [(load, rank) for rank, load in enumerate(loads)]
    heapq.heapify(heap)
    owners = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, owners[index] = heapq.heappop(heap)
        heapq.heappush(heap, (load + sizes[index], owners[index]))
    return owners
