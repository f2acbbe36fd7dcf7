"""The routes of the control plane, simulated in one process for every size up to 70 and a few large ones."""

import math
from collections import defaultdict, deque

import numpy as np
import pytest

from naught.comm.doubling import Gathered, all_gather_hops, gather_hops

SIZES = [*range(1, 71), 511, 512, 513]


def simulate(hops_of, size):
    """Return the ranks that each rank has heard from, in order, and the longest chain of messages."""
    todo = [deque(hops_of(rank, size)) for rank in range(size)]
    known, depth, sent, mail = [[rank] for rank in range(size)], [0] * size, [False] * size, defaultdict(deque)
    while any(todo):
        before = sum(map(len, todo)), sum(sent)
        for rank in (rank for rank in range(size) if todo[rank]):
            peer, sends, receives = todo[rank][0]
            if sends and not sent[rank]:
                mail[rank, peer].append((known[rank], depth[rank] + 1))
                sent[rank] = True
            if receives and not mail[peer, rank]:
                continue
            if receives:
                theirs, hops = mail[peer, rank].popleft()
                merged = theirs + known[rank] if peer < rank else known[rank] + theirs
                known[rank], depth[rank] = theirs if len(theirs) == size else merged, max(depth[rank], hops)
            todo[rank].popleft()
            sent[rank] = False
        assert before != (sum(map(len, todo)), sum(sent)), "deadlock"
    assert not any(mail.values())
    return known, max(depth)


def test_every_rank_hears_from_all_in_logarithmic_depth():
    for size in SIZES:
        known, depth = simulate(all_gather_hops, size)
        assert known == [list(range(size))] * size
        assert depth <= math.ceil(math.log2(size)) + (size & size - 1 > 0)


def test_a_gather_reaches_rank_0_on_the_same_connections():
    for size in SIZES:
        known, depth = simulate(gather_hops, size)
        assert known[0] == list(range(size)) and depth <= math.ceil(math.log2(size))
        for rank in range(size):
            peers = {hop.peer for hop in all_gather_hops(rank, size)}
            assert {hop.peer for hop in gather_hops(rank, size)} <= peers and len(peers) <= math.ceil(math.log2(size))


@pytest.mark.parametrize("total", [None, np.zeros(0), np.array([1.5, -np.inf])])
def test_a_message_is_encoded_once_however_many_ranks_gave_it(total):
    long = b"x" * 10_000
    gathered = Gathered([(long, 3), (b"", 1), (long, 500)], total)
    decoded = Gathered.decode(memoryview(encoded := gathered.encode()))
    assert len(encoded) < 10_200 and decoded.messages() == [long] * 3 + [b""] + [long] * 500
    np.testing.assert_equal(decoded.total, total)
