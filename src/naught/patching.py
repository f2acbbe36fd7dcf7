"""Changes to the user's modules and optimizers, with one way to undo them."""

from __future__ import annotations

import contextlib

from torch.utils.hooks import RemovableHandle


class Patches(contextlib.ExitStack):
    """`close` undoes all of them, the last first."""

    def replace(self, target: object, name: str, value: object) -> None:
        """Set an attribute on this one object. Its class stays as it is."""
        if name in vars(target) or isinstance(getattr(type(target), name, None), property):
            self.callback(setattr, target, name, getattr(target, name))
        else:
            self.callback(vars(target).pop, name, None)
        setattr(target, name, value)

    def add_hooks(self, *handles: RemovableHandle) -> None:
        for handle in handles:
            self.callback(handle.remove)
