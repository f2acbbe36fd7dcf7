"""The engine's interface to a deferred tensor's initial value."""

import hashlib
from typing import Protocol

import torch

from naught.errors import ConfigError, UsageError
from naught.weights.cell import cell_of, view_of
from naught.weights.deferral import in_block
from naught.weights.recipe import Reader


class Source(Protocol):
    """The initial value of one tensor."""

    def read(self, start: int, stop: int) -> torch.Tensor:
        """Return the row-major elements [start, stop), flat and on the CPU. Copy them, and do not write to them."""
        ...


def source_of(tensor: torch.Tensor) -> Source | None:
    """Return where the value of `tensor` comes from, or None if its own data is the value."""
    if in_block():
        raise UsageError("naught.shard was called inside `with naught.deferred():`. End the block first.")
    if tensor.is_meta:
        raise ConfigError(
            "it is on the meta device, so it has no value. Build the model inside `with naught.deferred():` "
            "or with naught.from_pretrained instead."
        )
    cell = cell_of(tensor)
    if cell is None:
        return None
    view = view_of(tensor)
    if view in cell.readers:
        return cell.readers[view]
    reader = Reader(view)
    count = sum(int(tile.isnan().sum()) for tile in reader.tiles()) if view.recipe.suspect else 0
    if count:
        raise ConfigError(
            f"{count} of its {view.numel} elements are uninitialized memory: they come from torch.empty, and "
            "nothing wrote to them. Initialize them, for example with torch.nn.init."
        )
    cell.readers[view] = reader
    return reader


def fingerprint(source: Source) -> str:
    """A digest of how `source` makes its value: where the ranks' agree, each can make its own share of rank 0's.

    They differ if the seeds or the files do. Then rank 0 must read the value and send it, as it sends an ordinary
    tensor. Its random states would not do: what an initializer such as `trunc_normal_` calls depends on its draws.
    """
    assert isinstance(source, Reader)
    return hashlib.sha256(repr(source.view).encode()).hexdigest()[:16]


def address_of(tensor: torch.Tensor) -> tuple[str, int]:
    """An address space, and the byte in it where `tensor` starts. Each deferred storage is a space of its own."""
    if (cell := cell_of(tensor)) is None:
        return str(tensor.device), tensor.data_ptr()
    return f"deferred {id(cell)}", int(tensor.storage_offset()) * tensor.itemsize
