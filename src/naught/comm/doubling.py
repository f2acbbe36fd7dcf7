"""The route and the wire format of a control-plane exchange. Nothing here sends anything.

Note [Recursive doubling]
In hop k a rank swaps all that it knows with the rank whose number differs in bit k, so after log2(N) hops every rank
knows everything, and has talked to log2(N) peers. If N is no power of two, the first ranks pair up: the odd one hands
its part to the even one before the first hop, and gets the result back after the last. What a rank knows always
covers consecutive ranks, so equal messages form one run, and all ranks add the summands in the same order.
"""

from __future__ import annotations

import itertools
import struct
from typing import NamedTuple

import numpy as np

_COUNTS = struct.Struct("<3q")  # of distinct messages, of runs, and of the sum's elements (-1 without a sum)


class Hop(NamedTuple):
    peer: int
    sends: bool = True
    receives: bool = True


def all_gather_hops(rank: int, size: int) -> list[Hop]:
    """The hops after which every rank has the result."""
    bits = size.bit_length() - 1
    pairs = size - 2**bits
    paired = rank < 2 * pairs
    if paired and rank % 2:
        return [Hop(rank - 1, receives=False), Hop(rank - 1, sends=False)]
    index = rank // 2 if paired else rank - pairs
    swaps = [Hop(other + min(other, pairs)) for other in (index ^ 1 << bit for bit in range(bits))]
    return [Hop(rank + 1, sends=False), *swaps, Hop(rank + 1, receives=False)] if paired else swaps


def gather_hops(rank: int, size: int) -> list[Hop]:
    """The hops after which rank 0 has the result: a binomial tree on the same connections."""
    peers = dict.fromkeys(hop.peer for hop in all_gather_hops(rank, size))
    children = [Hop(peer, sends=False) for peer in itertools.takewhile(lambda peer: peer > rank, peers)]
    return children + [Hop(peer, receives=False) for peer in peers if peer < rank][:1]


class Gathered(NamedTuple):
    """The messages of consecutive ranks, and the sum of their summands."""

    runs: list[tuple[bytes, int]]  # a message, and how many ranks in a row gave it
    total: np.ndarray | None

    @property
    def ranks(self) -> int:
        return sum(count for _, count in self.runs)

    def messages(self) -> list[bytes]:
        return list(itertools.chain.from_iterable([message] * count for message, count in self.runs))

    def followed_by(self, later: Gathered) -> Gathered:
        (last, before), (first, after) = self.runs[-1], later.runs[0]
        seam = [(last, before + after)] if last == first else [(last, before), (first, after)]
        total = None
        if self.total is not None and later.total is not None and len(self.total) == len(later.total):
            with np.errstate(all="ignore"):  # an overflowed gradient norm is an ordinary summand
                total = self.total + later.total
        return Gathered([*self.runs[:-1], *seam, *later.runs[1:]], total)

    def encode(self) -> bytes:
        """Each distinct message appears once."""
        distinct: dict[bytes, int] = {}
        runs = [each for message, count in self.runs for each in (distinct.setdefault(message, len(distinct)), count)]
        counts = _COUNTS.pack(len(distinct), len(self.runs), -1 if self.total is None else len(self.total))
        table = struct.pack(f"<{len(distinct)}q{len(runs)}i", *map(len, distinct), *runs)
        return b"".join([counts, table, *distinct, b"" if self.total is None else self.total.tobytes()])

    @staticmethod
    def decode(data: memoryview) -> Gathered:
        messages, runs, elements = _COUNTS.unpack_from(data)
        table = struct.Struct(f"<{messages}q{2 * runs}i")
        numbers = table.unpack_from(data, _COUNTS.size)
        offsets = list(itertools.accumulate(numbers[:messages], initial=_COUNTS.size + table.size))
        distinct = [bytes(data[start:stop]) for start, stop in itertools.pairwise(offsets)]
        pairs = zip(numbers[messages::2], numbers[messages + 1 :: 2], strict=True)
        total = None if elements < 0 else np.frombuffer(data, np.float64, elements, offsets[-1])
        return Gathered([(distinct[index], count) for index, count in pairs], total)
