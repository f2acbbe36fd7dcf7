"""Thins the tests that take real processes, so that the default run stays short. `--every-case` runs them all."""

import itertools
import math
from collections import defaultdict


def kept(sizes):
    """For each case of a table, whether it runs. Of n axes, any values of n - 1 meet in a case that does.

    So does the last case, which is the hardest: stage 3 on the late backend. Of one axis, every second runs.
    """
    cases, stride = itertools.product(*(reversed(range(size)) for size in sizes)), min(sizes) if sizes[1:] else 2
    return [sum(case) % stride == 0 for case in cases]


def left_out(items):
    tables = defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow"):
            yield item
        elif {"ranks", "fresh_ranks"} & set(item.fixturenames):
            tables[item.function].append(item)
    for cases in tables.values():
        sizes = [len(mark.args[1]) for mark in cases[0].iter_markers("parametrize")]
        sampled = len(sizes) > 1 or cases[0].get_closest_marker("halved")
        if sampled and len(cases) == math.prod(sizes):  # with fewer, these cases were asked for by name
            yield from (case for case, runs in zip(cases, kept(sizes), strict=True) if not runs)
