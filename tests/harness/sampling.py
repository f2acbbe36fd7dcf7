"""Thins the tests that take real processes, so that the default run stays short. `--every-case` runs them all.

A table is the cases of one test, and each of its `parametrize` marks is an axis. A table is dealt into samples, which
take turns. The seed is the number of the commit unless `--seed` gives one, so consecutive commits run every case.
"""

import itertools
import math
import random
import subprocess
from collections import defaultdict

SHARE = 1 / 8  # the least part of a table with several axes that runs, beside its pinned cases


def commit(folder):
    """The default seed: how many commits lead to this one. Outside a git checkout it is constant."""
    try:
        return int(subprocess.check_output(["git", "rev-list", "--count", "HEAD"], cwd=folder, stderr=subprocess.PIPE))
    except (OSError, subprocess.CalledProcessError):
        return 0


def sample(sizes, pinned, share, seed, name=""):
    """The numbers of the cases that run: the `pinned`, one for each value of an axis, and `share` of all others."""
    cases = [set(enumerate(case)) for case in itertools.product(*map(range, sizes))]
    others = [number for number in range(len(cases)) if number not in pinned]
    random.Random(name).shuffle(others)
    least, samples, done = share * len(others), [], set()
    while len(done) < len(others) or not samples:
        chosen = []
        missing = set().union(*cases).difference(*(cases[number] for number in pinned)) if len(sizes) > 1 else set()
        while len(chosen) < least or missing:
            free = [number for number in others if number not in chosen]
            # Every sample begins with a case that has not run, or some might never be reached.
            useful = [number for number in free if chosen and cases[number] & missing] or free
            chosen.append(max(useful, key=lambda number: (number not in done, len(cases[number] & missing))))
            missing -= cases[chosen[-1]]
        done.update(chosen)
        samples.append(chosen)
    return {*pinned, *samples[seed % len(samples)]}


def is_pinned(params):
    """Stage 3, which is also the default, always runs on the backend "cuda"."""
    if params.get("ranks_device") == "cuda":
        return params.get("stage") == 3
    return params.get("backend") == "cuda" and params.get("stage", 3) == 3


def left_out(items, seed):
    tables = defaultdict(list)
    for item in items:
        if {"ranks", "fresh_ranks"} & set(item.fixturenames):
            tables[item.function].append(item)
        if item.get_closest_marker("slow"):
            yield item
    for cases in tables.values():
        sizes = [len(mark.args[1]) for mark in cases[0].iter_markers("parametrize")]
        share = SHARE if len(sizes) > 1 else 1 / 2 if cases[0].get_closest_marker("halved") else None
        if share and len(cases) == math.prod(sizes):  # with fewer, these cases were asked for by name
            pinned = {number for number, case in enumerate(cases) if is_pinned(case.callspec.params)}
            kept = sample(sizes, pinned, share, seed, cases[0].originalname)
            yield from (case for number, case in enumerate(cases) if number not in kept)
