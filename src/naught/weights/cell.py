"""What makes a tensor deferred: its storage holds no memory, but a cell with the recipe of its contents."""

from dataclasses import dataclass, field
from typing import NoReturn

import torch

from naught.errors import UsageError
from naught.weights.recipe import Given, Reader, Recipe, View

NO_VALUE = (
    "its weights are deferred, and come into being in naught.shard. "
    "Call `model, optimizer = naught.shard(model, optimizer)` first."
)


@dataclass(eq=False)
class Cell:
    """The contents of one storage. All its views share the cell, and a write replaces the recipe."""

    recipe: Recipe
    readers: dict[View, Reader] = field(default_factory=dict)


def attach(tensor: torch.Tensor, cell: Cell) -> None:
    # On the storage, not the tensor, so that it follows `parameter.data = ...`, which no subclass gets to see.
    attributes = vars(tensor.untyped_storage())
    attributes["naught_cell"] = cell
    attributes.update(dict.fromkeys(("data_ptr", "clone", "share_memory_"), refuse_to_save))


def refuse_to_save(*_: object) -> NoReturn:
    raise UsageError(f"This model cannot be saved or sent to another process: {NO_VALUE}")


def cell_of(tensor: torch.Tensor) -> Cell | None:
    """The cell of a deferred tensor, or None for an ordinary one."""
    if tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor):
        return None
    return vars(tensor.untyped_storage()).get("naught_cell")


def view_of(tensor: torch.Tensor) -> View:
    """The value that a tensor has now. An ordinary one is copied."""
    cell = cell_of(tensor)
    if cell is None:
        return laid_out(Given(tensor), torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    return laid_out(cell.recipe, tensor)


def laid_out(recipe: Recipe, like: torch.Tensor) -> View:
    return View(recipe, like.dtype, tuple(like.shape), like.stride(), int(like.storage_offset()))
