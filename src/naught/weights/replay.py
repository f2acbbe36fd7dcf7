"""Recipes that run a recorded torch operator again."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from naught.weights.recipe import CPU, Memo, Recipe, View, as_bytes


def leaves(tree: Any, kind: type) -> list[Any]:
    """The `kind`s among an operator's arguments or results, in order."""
    found: list[Any] = []
    mapped(tree, kind, found.append)
    return found


def mapped(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """An operator's arguments or results, with each `kind` changed."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        return {key: mapped(item, kind, change) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [mapped(item, kind, change) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return tree


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    return module.default_generators[index]


@dataclass(frozen=True, eq=False)
class Call:
    """An operator, its arguments with a View for each tensor, and whatever else decides its result."""

    operator: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device
    default_dtype: torch.dtype
    random_state: torch.Tensor | None = None

    @property
    def views(self) -> list[View]:
        return leaves((self.args, self.kwargs), View)

    @property
    def identity(self) -> object:
        state = None if self.random_state is None else hashlib.sha256(as_bytes(self.random_state)).digest()
        arguments = mapped((self.args, self.kwargs), torch.device, lambda device: device.type)
        return str(self.operator), arguments, self.device.type, self.default_dtype, state

    def run(self, tensors: Sequence[torch.Tensor], **changes: Any) -> Any:
        """Call the operator with `tensors` in the places of the views."""
        remaining = iter(tensors)
        args, kwargs = mapped((self.args, self.kwargs), View, lambda _: next(remaining))
        with self._as_recorded():
            return self.operator(*args, **kwargs | changes)

    @contextmanager
    def _as_recorded(self) -> Iterator[None]:
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(self.default_dtype)
        if self.random_state is not None:
            generator = default_generator(self.device)
            state = generator.get_state()
            generator.set_state(self.random_state)
        try:
            with torch.autocast(self.device.type, enabled=False):
                yield
        finally:
            torch.set_default_dtype(dtype)
            if self.random_state is not None:
                generator.set_state(state)


class Replayed(Recipe):
    """What a call gives: its result number `index`, or, if it writes to some views, the storage of `written[index]`.

    `like` is a meta tensor with that result's layout.
    """

    def __init__(
        self, call: Call, index: int, like: torch.Tensor, written: Sequence[Recipe] = (), in_place: bool = False
    ) -> None:
        self._call, self._index, self._like, self._written, self._in_place = call, index, like, written, in_place
        if in_place:
            numel, dtype = written[index].numel, written[index].dtype
        else:
            numel, dtype = like.untyped_storage().nbytes() // like.itemsize, like.dtype
        super().__init__(numel, dtype, (call.identity, index, in_place), call.views, streams=False)

    def overwrites(self) -> Sequence[Recipe]:
        return self._written

    def make(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        recipes = [view.recipe for view in self.inputs]
        storages = {recipe: data.to(self._call.device) for recipe, data in zip(recipes, inputs, strict=True)}
        results = self._call.run([view.of(storages[view.recipe]) for view in self.inputs])
        if self._in_place:
            return storages[self._written[self._index]].to(CPU)
        result, like = leaves(results, torch.Tensor)[self._index].to(CPU), self._like
        layouts = [(t.stride(), t.storage_offset(), t.dtype, t.untyped_storage().nbytes()) for t in (result, like)]
        if layouts[0] == layouts[1]:
            return result.as_strided((self.numel,), (1,), 0)
        # A meta kernel may promise other strides than the real one gives, and later views rely on the promise.
        storage = torch.zeros(self.numel, dtype=self.dtype, device=CPU)
        storage.as_strided(like.shape, like.stride(), like.storage_offset()).copy_(result)
        return storage


class Elementwise(Recipe):
    """A call whose every element depends on the same element of each input alone, and on single numbers.

    If the operator works in place, this is the new value of the view that it writes to, not of that view's storage.
    """

    def __init__(self, call: Call, like: torch.Tensor, in_place: bool) -> None:
        super().__init__(like.numel(), like.dtype, call.identity, call.views)
        self._call, self._in_place = call, in_place

    def read(self, start: int, stop: int, memo: Memo) -> torch.Tensor:
        def make() -> torch.Tensor:
            return self._run(
                [view.read(start, stop, memo) if view.shape else view.read(0, 1, memo)[0] for view in self.inputs]
            )

        return memo.get((self, start, stop), make)

    def make(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        return self._run([view.of(storage) for view, storage in zip(self.inputs, inputs, strict=True)])

    def _run(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        if self._in_place:
            tensors[0] = tensors[0].clone(memory_format=torch.contiguous_format)
        # The format is the whole tensor's, which is contiguous, and a flat tile may not have it.
        changes = {"memory_format": torch.contiguous_format} if "memory_format" in self._call.kwargs else {}
        return self._call.run(tensors, **changes).contiguous().view(-1)
