"""`deferred()`, and the tensors that it makes: they have a shape, a dtype and a device, but no memory."""

import copy
import inspect
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from naught import private
from naught.errors import ConfigError, UsageError
from naught.weights.cell import NO_VALUE, Cell, attach, cell_of, refuse_to_save, view_of
from naught.weights.recipe import materialize
from naught.weights.recording import Operation


class _Block(threading.local):
    """The open `deferred` block. Like torch's modes, it belongs to a thread."""

    made: "weakref.WeakValueDictionary[int, torch.Tensor] | None" = None


_block = _Block()


def in_block() -> bool:
    return _block.made is not None


class Deferred(torch.Tensor):
    """A tensor that records what is done to it. It claims a real device, because init functions skip meta tensors."""

    __torch_function__ = nn.Parameter.__torch_function__

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(operator, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if cell_of(value) is None:
            settle(self, value)
        else:
            vars(torch.Tensor.__base__)["data"].__set__(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        # Copies of views of one storage share a storage again, except for parameters, as with ordinary tensors.
        if isinstance(self, nn.Parameter):
            return nn.Parameter(self.detach().clone(), self.requires_grad)
        cell = cell_of(self)
        assert cell is not None
        twin = wrap(memo.setdefault(id(cell), Cell(cell.recipe)), self, self.device)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin.requires_grad_(self.requires_grad)

    __reduce_ex__ = data_ptr = refuse_to_save

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Deferred(shape={tuple(self.shape)}, dtype={self.dtype}, requires_grad={self.requires_grad})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else repr(self)

    def detach(self) -> torch.Tensor:
        # Parameter.__new__ would hand back this result in place of an instance of the subclass, silently.
        if (kind := _running("__new__", type, "cls")) is not None and nn.Parameter in kind.__mro__[1:]:
            raise ConfigError(
                f"{kind.__name__} is a subclass of nn.Parameter, which cannot be deferred. Use nn.Parameter and set "
                "attributes on it, or build the module that has it outside `with naught.deferred():`."
            )
        return super().detach()

    # These two derive a device from the dispatch keys, and fail on the spare one.
    def new(self, *args: Any, **kwargs: Any) -> Any:
        return torch.empty(0, dtype=self.dtype, device=self.device).new(*args, **kwargs)

    def new_tensor(self, *args: Any, **kwargs: Any) -> Any:
        return self.new().new_tensor(*args, **kwargs)

    def tolist(self) -> Any:
        with private.without_dispatch_modes():
            return _value(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with private.without_dispatch_modes():
            array = _value(self).numpy()
        array.flags.writeable = False  # It is a copy, so a write to it would be lost.
        return array


def wrap(cell: Cell, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A deferred tensor over `cell` with the layout of `like`."""
    tensor = private.tensor_without_memory(Deferred, like, device)
    attach(tensor, cell)
    if _block.made is not None and _running("__init__", torch.optim.Optimizer) is None:
        _block.made[id(tensor)] = tensor
    return tensor


def settle(tensor: torch.Tensor, placeholder: torch.Tensor) -> None:
    """Make this same object an ordinary tensor whose data is `placeholder`, and forget where its value came from.

    It keeps `requires_grad`, its attributes and its hooks, and stays a parameter if it was one.
    """
    if (cell := cell_of(tensor)) and (reader := cell.readers.pop(view_of(tensor), None)):
        reader.forget()
    if isinstance(tensor, Deferred) or tensor.is_meta != placeholder.is_meta:
        private.become_ordinary(tensor, placeholder, Deferred)
    else:
        tensor.data = placeholder


def made_real(tree: Any) -> Any:
    """`tree` with each deferred tensor replaced by its value, for state that an optimizer derived from parameters."""
    return private.tree_map(lambda leaf: _value(leaf).to(leaf.device) if isinstance(leaf, Deferred) else leaf, tree)


@contextmanager
def deferred() -> Iterator[None]:
    """Build a model without allocating its parameters: `naught.shard` creates them, each rank its own share.

    The model's own initialization is recorded, so with the same seed the weights, and the random state after the
    block, are those of the ordinary construction. Buffers and other tensors become ordinary when the block ends.
    """
    if in_block():
        yield
        return
    made: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
    _block.made = made
    try:
        with private.dispatch_mode(_dispatch):
            yield
    finally:
        _block.made = None
    _settle_all_but_parameters([tensor for tensor in made.values() if isinstance(tensor, Deferred)])


def _settle_all_but_parameters(tensors: list[Deferred]) -> None:
    """Every rank holds buffers whole anyway, and `shard` would not find a tensor that is a plain attribute."""
    of_parameters = {cell_of(tensor) for tensor in tensors if isinstance(tensor, nn.Parameter)}
    storages: dict[Cell, torch.Tensor] = {}
    for tensor in tensors:
        cell = cell_of(tensor)
        if cell is None or cell in of_parameters:
            continue
        if cell not in storages:
            (data,) = materialize([cell.recipe])
            if cell.recipe.suspect:
                data.masked_fill_(data.isnan(), 0)  # Scratch space from torch.empty, which may hold anything.
            storages[cell] = data.to(tensor.device)
        settle(tensor, view_of(tensor).of(storages[cell]))


def _dispatch(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not in_block() and (module := _running("forward", nn.Module)) is not None:
        raise UsageError(f"This {type(module).__name__} cannot run: {NO_VALUE}")
    return Operation(operator, args, kwargs, wrap, in_block()).result()


def _has_cell(tensor: torch.Tensor) -> bool:
    with private.unguarded():
        return "naught_cell" in vars(torch.Tensor.untyped_storage(tensor))


# An ordinary tensor that was given deferred `.data` has a cell but not the class, and its operators arrive by its key.
private.serve_spare_key(lambda tensor: private.has_spare_key(tensor) and _has_cell(tensor), _dispatch)


def _value(tensor: torch.Tensor) -> torch.Tensor:
    view = view_of(tensor)
    return view.of(materialize([view.recipe])[0])


def _running(method: str, kind: type, argument: str = "self") -> Any:
    """The innermost `kind` whose `method` is on the call stack. Unlike a hook, this leaves nothing on the model."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and isinstance(owner := frame.f_locals.get(argument), kind):
            return owner
        frame = frame.f_back
    return None
