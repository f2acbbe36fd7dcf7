"""Changes to the user's modules and optimizers, with one way to undo them."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch.utils.hooks import RemovableHandle

_ABSENT = object()
_order = itertools.count()
_all: weakref.WeakSet[Patches] = weakref.WeakSet()


class Patches(contextlib.ExitStack):
    """`close` undoes all of them, the last first."""

    def __init__(self) -> None:
        super().__init__()
        self.replaced: dict[int, list[tuple[int, str, Any]]] = {}  # by the target's id: when, what, and the old value
        self.hooks: set[int] = set()
        _all.add(self)

    def replace(self, target: object, name: str, value: object) -> None:
        """Set an attribute on this one object. Its class stays as it is."""
        has = name in vars(target) or isinstance(getattr(type(target), name, None), property)
        before = getattr(target, name) if has else _ABSENT
        self.callback(_restore, target, name, before)
        self.replaced.setdefault(id(target), []).append((next(_order), name, before))
        setattr(target, name, value)

    def add_hooks(self, *handles: RemovableHandle) -> None:
        for handle in handles:
            self.callback(handle.remove)
            self.hooks.add(handle.id)

    def close(self) -> None:
        super().close()
        self.replaced.clear()
        self.hooks.clear()


def _restore(target: object, name: str, before: Any) -> None:
    if before is _ABSENT:
        vars(target).pop(name, None)
    else:
        setattr(target, name, before)


@contextlib.contextmanager
def unpatched(target: object) -> Iterator[None]:
    """Show one object without any of naught's changes, so that it can be copied. What is set meanwhile is dropped."""
    everyone, patched = list(_all), vars(target)
    target.__dict__ = shown = dict(patched)
    try:
        for name, hooks in patched.items():
            if "_hooks" in name and type(hooks) is OrderedDict:  # as torch names and keeps them
                ours = {key for key in hooks for each in everyone if key in each.hooks}
                shown[name] = OrderedDict((key, hook) for key, hook in hooks.items() if key not in ours)
        for _, name, before in sorted(
            (one for each in everyone for one in each.replaced.get(id(target), ())), reverse=True
        ):
            _restore(target, name, before)
        yield
    finally:
        target.__dict__ = patched
