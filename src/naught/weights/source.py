"""What the engine sees of a tensor whose value does not exist yet."""

from typing import Protocol

import torch

from naught.errors import ConfigError


class Source(Protocol):
    """The initial value of one tensor."""

    def read(self, start: int, stop: int) -> torch.Tensor:
        """Return the row-major elements [start, stop), flat and on the CPU. Copy them before the next read."""
        ...


def source_of(tensor: torch.Tensor) -> Source | None:
    """Return where the value of `tensor` comes from, or None if its own data is the value."""
    if tensor.is_meta:
        raise ConfigError(
            "it is on the meta device, so it has no value. Build the model inside `with naught.deferred():` "
            "or with naught.from_pretrained instead."
        )
    return None


def settle(tensor: torch.Tensor, placeholder: torch.Tensor) -> None:
    """Make this same object an ordinary tensor whose data is `placeholder`."""
    tensor.data = placeholder
