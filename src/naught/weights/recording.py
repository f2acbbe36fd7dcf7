"""Turn one torch operator on deferred tensors into recipes."""

import math
from collections.abc import Callable
from typing import Any

import torch

from naught import private
from naught.errors import UsageError
from naught.weights.cell import Cell, cell_of, laid_out, view_of
from naught.weights.recipe import (
    CPU,
    Drawn,
    Filled,
    Given,
    Joined,
    Reader,
    Recipe,
    Uninitialized,
    View,
    materialize,
)
from naught.weights.replay import Call, Elementwise, Replayed, default_generator, leaves, mapped

META = torch.device("meta")

# Operators that take no more than a shape from their tensor argument, if they have one.
_EMPTY = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
_ZEROS = {"zeros", "zeros_like", "new_zeros"}
_ONES = {"ones", "ones_like", "new_ones"}
_FULL = {"full", "full_like", "new_full"}
_DRAWS = {"randn": "normal_", "randn_like": "normal_", "rand": "uniform_", "rand_like": "uniform_"}
_FACTORIES = _EMPTY | _ZEROS | _ONES | _FULL | _DRAWS.keys()

# Operators that round alike in vector and scalar code, so that where the tiles are cut cannot change a bit.
_EXACT = {
    *("add", "sub", "mul", "div", "neg", "abs", "clamp", "where", "masked_fill"),
    *("lt", "le", "gt", "ge", "eq", "ne", "bitwise_or", "bitwise_and", "bitwise_not"),
}
# In-place operators that do not read what they write to.
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_"}

Wrap = Callable[[Cell, torch.Tensor, torch.device], torch.Tensor]


class Operation:
    """One call of an operator. `wrap(cell, like, device)` makes a deferred tensor with the layout of `like`.

    Inside a `deferred` block every result is deferred. After it, only those that take no whole tensor to make are.
    """

    def __init__(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], wrap: Wrap, in_block: bool
    ) -> None:
        self.operator, self.args, self.kwargs, self.wrap, self.in_block = operator, args, kwargs, wrap, in_block
        self.name = private.operator_name(operator)
        self.tensors: list[torch.Tensor] = leaves((args, kwargs), torch.Tensor)
        self.written: list[torch.Tensor] = leaves(private.written_arguments(operator, args, kwargs), torch.Tensor)
        devices = leaves((args, kwargs), torch.device) or [tensor.device for tensor in self.tensors]
        self.device = next((device for device in devices if device != CPU), CPU)
        if self.device.index is None and self.device not in (CPU, META):
            self.device = torch.empty(0, device=self.device).device
        self.random = torch.Tag.nondeterministic_seeded in operator.tags

    def result(self) -> Any:
        creates = not self.tensors or (self.name in _FACTORIES and not self.written)
        if not any(map(cell_of, self.tensors)) and not (creates and self.device != META):
            return self.operator(*self.args, **self.kwargs)
        if self.name == "set_" and len(self.tensors) == 1:
            raise UsageError("A deferred tensor cannot be set_() to a storage. Assign to its .data instead.")
        if not all(map(cell_of, self.written)) or any(tensor.layout != torch.strided for tensor in self.tensors):
            return self._run_now()

        twins = {id(tensor): _meta_twin(tensor) for tensor in self.tensors}
        owners = {id(twins[id(tensor)].untyped_storage()): tensor for tensor in self.tensors}
        arguments = mapped((self.args, self.kwargs), torch.Tensor, lambda tensor: twins[id(tensor)])
        args, kwargs = mapped(mapped(arguments, torch.device, lambda _: META), torch.Generator, lambda _: None)
        try:
            promised = self.operator(*args, **kwargs | ({} if self.tensors else {"device": META}))
        except (RuntimeError, TypeError):
            # Its result depends on data, it has no meta kernel, or the call is wrong and fails again the usual way.
            return self._run_now()
        if self.device == META:
            return promised
        likes = leaves(promised, torch.Tensor)
        if not (likes or self.written) or any(t.layout != torch.strided or t.is_conj() or t.is_neg() for t in likes):
            return self._run_now()
        # Lazy modules and `out=` arguments start from an ordinary tensor without elements.
        if creates and not any(like.numel() for like in likes):
            return self._run_now()
        for tensor in self.written:
            self._follow_layout(tensor, twins[id(tensor)], owners.get(id(twins[id(tensor)].untyped_storage())))

        fresh = [(index, like) for index, like in enumerate(likes) if id(like.untyped_storage()) not in owners]
        only_layout = torch.Tag.inplace_view in self.operator.tags or self.name.startswith("resize")
        cells = self._record(fresh) if fresh or (self.written and not only_layout) else {}
        if cells is None:
            return self._run_now()

        def outcome(like: torch.Tensor) -> torch.Tensor:
            for tensor in self.written:
                if twins[id(tensor)] is like:
                    return tensor
            owner = owners.get(id(like.untyped_storage()))
            if owner is None:
                return self.wrap(cells[id(like)], like, self.device)
            with torch.inference_mode(owner.is_inference()):
                return self.wrap(_cell(owner), like, owner.device)

        return mapped(promised, torch.Tensor, outcome)

    def _follow_layout(self, tensor: torch.Tensor, twin: torch.Tensor, owner: torch.Tensor | None) -> None:
        """Repeat on `tensor` what an operator such as `t_`, `set_` or `resize_` did to its meta twin."""
        cell = _cell(tensor if owner is None else owner)
        recipe = cell.recipe
        growth = twin.untyped_storage().nbytes() // recipe.dtype.itemsize - recipe.numel
        if growth > 0:
            cell.recipe = Joined([recipe.view(), Uninitialized(growth, recipe.dtype).view()])
        if laid_out(cell.recipe, twin) != view_of(tensor):
            tensor.data = self.wrap(cell, twin, tensor.device)

    def _record(self, fresh: list[tuple[int, torch.Tensor]]) -> dict[int, Cell] | None:
        """Update the cells that are written to, and return one for each new result; or None to run at once."""
        if not self.written and len(fresh) == 1 and (recipe := self._streaming_result(fresh[0][1])):
            return {id(fresh[0][1]): Cell(recipe)}
        if not self.written and not self.in_block and self.name not in ("clone", "_to_copy", "cat", "stack"):
            return None
        if not fresh and len(self.written) == 1 and self._streaming_write(self.written[0]):
            return {}

        cells = list(dict.fromkeys(map(_cell, self.written)))
        for cell in cells:
            # Two storages with one recipe are still two, and a write to one must not reach the other.
            if any(other and other is not cell and other.recipe is cell.recipe for other in map(cell_of, self.tensors)):
                cell.recipe = Joined([cell.recipe.view()]) if cell.recipe.numel else cell.recipe
        call, before = self._call(), [cell.recipe for cell in cells]
        if self.random:
            self._run_now(keep=False)  # Nothing else moves the generator as this call does.
        for index, cell in enumerate(cells):
            cell.recipe = Replayed(call, index, torch.empty(0, device=META), before, in_place=True)
        return {id(like): Cell(Replayed(call, index, like, before)) for index, like in fresh}

    def _streaming_result(self, like: torch.Tensor) -> Recipe | None:
        numel = like.untyped_storage().nbytes() // like.itemsize
        if self.name in _EMPTY:
            return Uninitialized(numel, like.dtype)
        if self.name in _ZEROS | _ONES | _FULL:
            return Filled(numel, like.dtype, self.args[-1] if self.name in _FULL else int(self.name in _ONES))
        if not like.is_contiguous() or not numel or numel != like.numel():
            return None
        if self.name in _DRAWS:
            return self._drawn(like, _DRAWS[self.name], ())
        if not self.in_block and any(tensor.dim() and not cell_of(tensor) for tensor in self.tensors):
            return None
        if self.name in ("cat", "stack") and all(tensor.dtype == like.dtype for tensor in self.tensors):
            dim = self.args[1] if len(self.args) > 1 else 0
            return Joined([view_of(tensor) for tensor in self.tensors], math.prod(like.shape[:dim]))
        if self.name in ("clone", "_to_copy") or self._elementwise(self.name, like):
            return Elementwise(self._call(on_cpu=True), like, in_place=False)
        return None

    def _streaming_write(self, target: torch.Tensor) -> bool:
        """Record a write to a contiguous range as a new recipe for that range, between what lies around it."""
        cell, view = _cell(target), view_of(target)
        old, end = cell.recipe, view.offset + view.numel
        if not view.numel or not view.contiguous or view.dtype != old.dtype or target is not self.tensors[0]:
            return False
        partial = view.numel < old.numel
        if partial and not (old.streams and old.depth < 8):
            return False
        like = torch.empty(view.shape, dtype=view.dtype, device=META)
        new: Recipe | None = None
        if self.name in ("normal_", "uniform_"):
            new = self._drawn(like, self.name, self.args[1:])
        elif self.name in _OVERWRITES and self._same_shapes(like):
            blank = laid_out(Filled(view.numel, view.dtype, 0), like)
            new = Elementwise(self._call(first=blank, on_cpu=True), like, in_place=True)
        elif self.name.endswith("_") and self._elementwise(self.name[:-1], like):
            new = Elementwise(self._call(), like, in_place=True)
        if new is not None:
            cell.recipe = Joined([old.view(0, view.offset), new.view(), old.view(end)]) if partial else new
        return new is not None

    def _same_shapes(self, like: torch.Tensor) -> bool:
        return all(tensor.shape in (like.shape, ()) for tensor in self.tensors)

    def _elementwise(self, name: str, like: torch.Tensor) -> bool:
        on_cpu = self.device == CPU and all(tensor.device == CPU for tensor in self.tensors)
        # An alpha, which is a keyword or a number's follower, brings in a fused multiply-add.
        scaled = name in ("add", "sub", "div") and (len(self.args) > 2 or bool(self.kwargs))
        return name in _EXACT and on_cpu and not scaled and not like.is_complex() and self._same_shapes(like)

    def _drawn(self, like: torch.Tensor, method: str, args: tuple[Any, ...]) -> Recipe | None:
        if self.device != CPU or not like.is_floating_point():
            return None
        return Drawn(like.numel(), like.dtype, method, args, self._generator())

    def _generator(self) -> torch.Generator:
        given = leaves((self.args, self.kwargs), torch.Generator)
        return given[0] if given else default_generator(self.device)

    def _call(self, first: View | None = None, on_cpu: bool = False) -> Call:
        """`on_cpu` is for operators that give the same bits on every device."""
        arguments = mapped((self.args, self.kwargs), torch.Generator, lambda _: None)
        if on_cpu:
            arguments = mapped(arguments, torch.device, lambda _: CPU)
        args, kwargs = mapped(arguments, torch.Tensor, view_of)
        args = args if first is None else (first, *args[1:])
        state = self._generator().get_state() if self.random else None
        return Call(self.operator, args, kwargs, CPU if on_cpu else self.device, torch.get_default_dtype(), state)

    def _run_now(self, keep: bool = True) -> Any:
        """Run the operator on the real values. With `keep`, what it writes to a deferred tensor stays."""
        if self.name == "equal" and (equal := _streamed_equal(*self.args)) is not None:
            return equal
        cells = {cell: tensor.device for tensor in self.tensors if (cell := cell_of(tensor))}
        written = [cell for tensor in self.written if (cell := cell_of(tensor))]
        storages = {
            cell: (data.clone() if cell in written and len(cells) > 1 else data).to(device)
            for (cell, device), data in zip(cells.items(), materialize([cell.recipe for cell in cells]), strict=True)
        }

        def real(tensor: torch.Tensor) -> torch.Tensor:
            cell = cell_of(tensor)
            return tensor if cell is None else view_of(tensor).of(storages[cell])

        args, kwargs = mapped((self.args, self.kwargs), torch.Tensor, real)
        result = self.operator(*args, **kwargs)
        if keep:
            for cell in written:
                cell.recipe = Given(storages[cell])
        originals = dict(zip(map(id, leaves((args, kwargs), torch.Tensor)), self.tensors, strict=True))
        if not self.written:
            return result
        return mapped(result, torch.Tensor, lambda tensor: originals.get(id(tensor), tensor))


def _cell(tensor: torch.Tensor) -> Cell:
    return cell_of(tensor) or Cell(Given(tensor))


def _meta_twin(tensor: torch.Tensor) -> torch.Tensor:
    cell = cell_of(tensor)
    if cell is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=META)
    storage = torch.UntypedStorage(cell.recipe.numel * cell.recipe.dtype.itemsize, device=META)
    twin = torch.empty(0, dtype=tensor.dtype, device=META)
    return twin.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _streamed_equal(left: torch.Tensor, right: torch.Tensor) -> bool | None:
    """Compare by tiles, if both stream: transformers compares tied embeddings that a checkpoint holds twice."""
    if left.shape != right.shape or not (cell_of(left) and cell_of(right)):
        return None
    readers = [Reader(view_of(left)), Reader(view_of(right))]
    if not all(reader.view.streams for reader in readers):
        return None
    return all(torch.equal(*pair) for pair in zip(*(reader.tiles() for reader in readers), strict=True))
