"""Converts between the values that a store holds and those that are computed with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch

from naught.memory.store import Store, Stored, read_into, write_from


class Codec(Protocol):
    """How a flat tensor is represented in a store. `start` counts its decoded elements."""

    def allocate(self, store: Store, numel: int) -> Stored: ...

    def decode(self, stored: Stored, out: torch.Tensor, start: int = 0) -> None: ...

    def encode(self, values: torch.Tensor, stored: Stored, start: int = 0) -> None: ...


@dataclass(frozen=True)
class Cast:
    """Stores each element as `dtype`. The conversion is a part of the copy, so it costs no launch of its own."""

    dtype: torch.dtype

    def allocate(self, store: Store, numel: int) -> Stored:
        return store.allocate(numel, self.dtype)

    def decode(self, stored: Stored, out: torch.Tensor, start: int = 0) -> None:
        read_into(out, stored, start)

    def encode(self, values: torch.Tensor, stored: Stored, start: int = 0) -> None:
        write_from(values, stored, start)
