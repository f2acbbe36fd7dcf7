"""Thins the largest tables of cases, so that the default run stays short. `--every-case` runs them whole."""

import itertools
import math
from collections import defaultdict


def kept(sizes):
    """For each case of a product, whether it runs. Of n axes, any values of n - 1 meet in a case that does."""
    return [sum(case) % min(sizes) == 0 for case in itertools.product(*map(range, sizes))]


def left_out(items):
    tables = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled"):
            tables[item.function].append(item)
    for cases in tables.values():
        sizes = [len(mark.args[1]) for mark in cases[0].iter_markers("parametrize")]
        if len(cases) == math.prod(sizes):  # otherwise these cases were asked for by name
            yield from (case for case, runs in zip(cases, kept(sizes), strict=True) if not runs)
