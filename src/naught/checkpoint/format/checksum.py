"""The checksum of data files: a CRC-32 of row and column sums.

Note [Checksums]
zlib's CRC-32 takes 3 GB/s, which is slower than a fast disk. So the bytes are seen as matrices of 64-bit words, and
only the sums of their rows and columns, a hundredth as much, go through it. Those sums change whenever up to three
words do, or two words or sectors trade places: to cancel, changes must offset each other in every row and column.
"""

from __future__ import annotations

import zlib

import numpy as np

_COLUMNS = 509  # a prime, so that neither sectors nor the rows of a tensor line up
_ROW = 8 * _COLUMNS
MATRIX = 128 * _ROW  # bytes, which fit the cache


def folded(matrix: memoryview | bytearray, checksum: int) -> int:
    """Continue a checksum with `MATRIX` bytes, or with fewer at the end of a file."""
    if short := -len(matrix) % _ROW:
        matrix = bytearray(matrix) + bytes(short)
    words = np.frombuffer(matrix, "<u8").reshape(-1, _COLUMNS)
    for axis in 1, 0:
        checksum = zlib.crc32(np.add.reduce(words, axis).astype("<u8", copy=False).data, checksum)
    return checksum


class Checksums:
    """One for each `block` bytes of a stream. A block is a whole number of matrices."""

    def __init__(self, block: int) -> None:
        self._block, self._folded, self._rest = block, 0, bytearray()
        self._sums: list[int] = []

    def add(self, data: memoryview) -> None:
        while data:
            count = MATRIX - len(self._rest)
            if not self._rest and len(data) >= MATRIX:
                self._fold(data[:count])
            else:
                self._rest += data[:count]
                if len(self._rest) == MATRIX:
                    self._fold(self._rest)
            data = data[count:]

    def _fold(self, matrix: memoryview | bytearray) -> None:
        self._sums.append(folded(matrix, self._sums.pop() if self._folded % self._block else 0))
        self._folded, self._rest = self._folded + len(matrix), bytearray()

    def finish(self) -> list[int]:
        if self._rest:
            self._fold(self._rest)
        return self._sums
