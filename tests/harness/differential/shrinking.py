"""Makes a failing case as small as it can be.

A try may cost a restart of the ranks or a timeout, so this takes tens of tries on the case itself, where a
property-testing library takes hundreds on the random choices behind it.
"""

import dataclasses
import re
import time

from harness.differential.operations import Loop
from harness.differential.specs import Layout, Spec


def simpler(value):
    """Yield values that are one change simpler, the boldest first."""
    if isinstance(value, Spec):
        for field in reversed(value.changed()):
            now = getattr(value, field.name)
            if not isinstance(now, tuple) or len(field.default) <= len(now):
                yield dataclasses.replace(value, **{field.name: field.default})
            if isinstance(now, int) and isinstance(field.default, int) and now - 1 > field.default:
                yield dataclasses.replace(value, **{field.name: now - 1})
            for other in simpler(now) if not isinstance(value, Layout) else _shorter(now):
                if other != () or not field.default:
                    yield dataclasses.replace(value, **{field.name: other})
    elif isinstance(value, tuple):
        yield from _shorter(value)
        for index, item in enumerate(value):
            if isinstance(item, Loop):
                for once in item.body, *(surprise.within(item.body) for surprise in item.surprise):
                    yield (*value[:index], *once, *value[index + 1 :])
            yield from ((*value[:index], other, *value[index + 1 :]) for other in simpler(item))


def _shorter(items):
    length = (len(items) + 1) // 2
    while length:
        yield from (items[:start] + items[start + length :] for start in range(0, len(items), length))
        length //= 2


def _layouts(value):
    if isinstance(value, Layout):
        yield value
    elif isinstance(value, Spec | tuple):
        for each in vars(value).values() if isinstance(value, Spec) else value:
            yield from _layouts(each)


def _kind(error):
    """The class of the first error that a rank raised, or else of this one."""
    raised = re.search(r"^[\w.]+(?:Error|Exception)\b", str(error), re.MULTILINE)
    return raised[0] if raised else type(error).__name__


def shrink(case, error, check, seconds):
    """Return the smallest case found in the time for which `check` raises an error of the same kind, and that error."""
    deadline, tried, position, kind = time.monotonic() + seconds, {case}, 0, _kind(error)
    while True:
        # Go on from where the last success was: what came before it has just failed to help.
        candidates = list(enumerate(simpler(case)))
        for index, candidate in candidates[position:] + candidates[:position]:
            if time.monotonic() > deadline:
                return case, error
            if candidate in tried or not all(layout.fits(candidate.size) for layout in _layouts(candidate)):
                continue
            tried.add(candidate)
            try:
                check(candidate)
            except AssertionError as found:
                if _kind(found) == kind:
                    case, error, position = candidate, found, index
                    break
        else:
            return case, error
