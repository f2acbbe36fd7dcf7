"""Which sequences are held out, and which of the others share a row under --pack. Pure arithmetic."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence

import numpy as np


def held_out_of(sequences: int, count: int) -> list[int]:
    """Spread evenly, so that every file is represented and runs with different seeds can be compared."""
    return [(2 * i + 1) * sequences // (2 * count) for i in range(count)]


class Packs:
    """Rows of whole sequences, by best-fit decreasing: longest first, each joins the fullest row that has room.

    The sequences are `windows` of text, which fill a row each, and then examples of the given `lengths`.
    """

    def __init__(self, windows: int, lengths: np.ndarray, width: int, held_out: int) -> None:
        sizes = np.concatenate([np.full(windows, width), lengths])
        training = np.delete(np.arange(len(sizes)), held_out_of(len(sizes), held_out))
        order = training[np.argsort(-sizes[training], kind="stable")]
        rows, count = np.empty(len(order), dtype=np.int64), 0
        by_room: defaultdict[int, list[int]] = defaultdict(list)
        rooms: list[int] = []  # The keys of `by_room` that have rows, sorted.
        for index, size in enumerate(sizes[order].tolist()):
            if (at := bisect.bisect_left(rooms, size)) == len(rooms):
                row, room, count = count, width, count + 1
            else:
                row = by_room[room := rooms[at]].pop()
                if not by_room[room]:
                    del rooms[at]
            rows[index] = row
            if room > size:
                if not by_room[room - size]:
                    bisect.insort(rooms, room - size)
                by_room[room - size].append(row)
        self._members = order[np.argsort(rows, kind="stable")]
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(rows))])
        self.padding = 1 - int(sizes[order].sum()) / (count * width)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> Sequence[int]:
        return self._members[self._starts[row] : self._starts[row + 1]].tolist()
