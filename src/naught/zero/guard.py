"""What a sharded parameter does when it is touched outside the forward of its unit.

Note [Guards]
While its unit runs, a parameter is a plain `nn.Parameter`. At all other times its class is `Sharded`, which answers
questions about shape, serves reads, and refuses by name what would go wrong in silence. Views that a read returns
are `ReadOnly`, and `parameter.grad` is `Withheld`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from naught import private
from naught.errors import UsageError
from naught.zero.flat import ParamInfo

if TYPE_CHECKING:
    from naught.engine.engine import Engine

# The engine owns its ParamInfos, and a parameter carries nothing of ours.
_infos: weakref.WeakValueDictionary[int, ParamInfo] = weakref.WeakValueDictionary()

_VALUE_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_NEED_NO_VALUE = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "get_device", "__len__", "__hash__", "__dir__"),
    *("is_floating_point", "is_complex", "is_signed", "is_inference", "is_conj", "is_neg", "is_pinned", "is_shared"),
    *("requires_grad_", "register_hook", "retain_grad", "_is_view", "has_names", "result_type"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
}
_TELL_SHAPE = {"shape", "size", "numel", "nelement", "__len__", *(n for n in _NEED_NO_VALUE if n.endswith("_like"))}
_LAYOUT = {"stride", "is_contiguous", "storage_offset", "dim_order"}
_ONLY_FIRST_VALUE = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_RAW_MEMORY = {"data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage", "__dlpack__"}
_ESCAPES = {"numpy", "__array__", "__reduce_ex__", "__deepcopy__"}
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_WRITING_DUNDERS = {"__setitem__", *(f"__i{operator}__" for operator in _OPERATORS)}

WRITE_FIX = "Write inside `with naught.gathered(module):`, on every rank, so that the master weights change too."
SAVE_FIX = "Use naught.full_state_dict(model) for the weights, or naught.save for a checkpoint."


def register(info: ParamInfo, engine: Engine) -> None:
    _infos[id(info.parameter)], info.engine = info, engine


def find_info(parameter: torch.Tensor) -> ParamInfo | None:
    return _infos.get(id(parameter))


def _info_of(tensor: torch.Tensor) -> ParamInfo:
    info = tensor.info if isinstance(tensor, ReadOnly | Withheld) else find_info(tensor)
    if info is None:
        raise UsageError("This parameter's sharded model was deleted, and its weights with it. Keep the model.")
    return info


def _describe(func: Callable[..., Any]) -> tuple[str, str | None]:
    """The function's name, and for a property's getter or setter the property's name."""
    name = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__", "__delete__"):
        return name.split(".")[0], None
    descriptor = getattr(func, "__self__", None)
    return name, getattr(getattr(descriptor, "fget", descriptor), "__name__", "")


def _written(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    in_place = (name.endswith("_") and not name.endswith("__")) or name in _WRITING_DUNDERS or kwargs.get("inplace")
    first = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
    return tensors_in([first if in_place else None, kwargs.get("out")])


def _needs_no_value(name: str, attribute: str | None, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if attribute is not None:
        return attribute not in _VALUE_ATTRIBUTES
    if name in _ONLY_FIRST_VALUE:
        return not isinstance(args[0], Sharded | ReadOnly | Withheld)
    return name in _NEED_NO_VALUE or (name == "type" and len(args) == 1 and not kwargs)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors among the leaves. The usual cases are spelled out, which is several times faster."""
    if isinstance(value, torch.Tensor):
        return [value]
    if type(value) in (tuple, list, dict):
        return [found for each in (value.values() if type(value) is dict else value) for found in tensors_in(each)]
    if value is None or type(value) in (int, float, bool, slice):
        return []
    return [leaf for leaf in private.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def effects(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[str, list[Any], list[Any]]:
    """The name of a torch function, the tensors whose values it reads, and those that it writes to."""
    name, attribute = _describe(func)
    if attribute is not None and (attribute not in _VALUE_ATTRIBUTES or name != "__get__"):
        return attribute, [], []
    if name in _ONLY_FIRST_VALUE:
        return name, [args[0]], []
    if name in _LAYOUT or _needs_no_value(name, attribute, args, kwargs):
        return name, tensors_in(args[1:]), []
    return attribute or name, tensors_in((args, kwargs)), _written(name, args, kwargs)


def _serve(func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run `func` on the real weights, and mark the views of them that it returns."""
    for target in _written(name, args, kwargs):
        if isinstance(target, Sharded | ReadOnly):
            raise UsageError(f"{name}() would write to the sharded parameter {_info_of(target).name}. {WRITE_FIX}")
    borrowed: list[tuple[ParamInfo, torch.Tensor, int]] = []

    def borrow(value: Any) -> Any:
        if isinstance(value, Withheld):
            raise value.refusal(name)
        if not isinstance(value, Sharded | ReadOnly):
            return value
        info = _info_of(value)
        if info.split:
            info.engine.states.check_open()
            raise UsageError(
                f"{name}() needs all of {info.name}, which is split over tensor ranks. Call its module, or read it "
                "inside `with naught.gathered(module):`, on every rank."
            )
        weight = value.plain() if isinstance(value, ReadOnly) else info.engine.weights.borrow(info)
        borrowed.append((info, weight, private.version(info.parameter)))
        return weight

    def mark(value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta:
            for info, weight, _ in borrowed:
                if value.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr():
                    return ReadOnly.of(value, info)
        return value

    with private.unguarded():
        args, kwargs = private.tree_map(borrow, (args, kwargs))
    if name in _ESCAPES:  # the result leaves torch, where no guard could follow it
        copy = args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return copy if name == "__deepcopy__" else func(copy, *args[1:], **kwargs)
    if not borrowed:
        raise UsageError(f"{name}() got a sharded parameter inside an object that naught cannot open. {WRITE_FIX}")
    with borrowed[0][0].engine.weights.saving():
        result = func(*args, **kwargs)
    with private.unguarded():
        for info, _, version in borrowed:
            if private.version(info.parameter) != version:
                raise UsageError(f"{name}() wrote to the sharded parameter {info.name}. {WRITE_FIX}")
        return private.tree_map(mark, result)


def _differentiate(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a backward pass with respect to guarded tensors. Guards must stay on in it, for what it recomputes."""
    returns = func is torch.autograd.grad
    inputs: Any = args[1] if returns else kwargs.get("inputs")

    def edge(value: Any) -> Any:
        return torch.autograd.graph.get_gradient_edge(value) if isinstance(value, Sharded | ReadOnly) else value

    def viewed(value: Any) -> Any:
        if isinstance(value, Sharded):
            return (info := _info_of(value)).engine.weights.borrow(info)
        return value.plain() if isinstance(value, ReadOnly) else value

    with private.unguarded():
        edges, outputs = private.tree_map(edge, inputs), private.tree_map(viewed, args[0])
    if not returns:
        return func(outputs, *args[1:], **kwargs | {"inputs": edges})
    found = func(outputs, edges, *args[2:], **kwargs | {"materialize_grads": False})  # edges do not allow it
    if not kwargs.get("materialize_grads"):
        return found
    return tuple(torch.zeros_like(like) if each is None else each for each, like in zip(found, inputs, strict=True))


class Sharded(nn.Parameter):
    """A parameter of a sharded model, outside the forward of its unit."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, attribute = _describe(func)
        if func in (torch.autograd.grad, torch.autograd.backward):
            return _differentiate(func, args, kwargs)
        if attribute in ("grad", "_grad"):
            return _access_grad(args[0], name, *args[1:])
        if _needs_no_value(name, attribute, args, kwargs):
            with private.unguarded():
                if (attribute or name) in _TELL_SHAPE and args and (info := find_info(args[0])) and info.split:
                    args = args[0].new_empty(()).expand(info.full_shape), *args[1:]
                return func(*args, **kwargs)
        if args and isinstance(args[0], Sharded):
            info = _info_of(args[0])
            if name in _LAYOUT:
                return func(torch.empty(info.full_shape, device="meta"), *args[1:], **kwargs)
            if name == "__set__":
                return _set_data(info, args[1])
            if name == "copy_" and not torch.is_grad_enabled():  # what load_state_dict does
                info.engine.weights.assign(info, args[1])
                return args[0]
            if name in _RAW_MEMORY:
                raise UsageError(f"{name}() of the sharded parameter {info.name} is not its memory. {SAVE_FIX}")
            if name == "register_post_accumulate_grad_hook":
                raise UsageError(
                    f"The hook would never run, because naught takes the gradient of {info.name} before it reaches "
                    "`.grad`. Use register_hook, or naught.full_grad after backward."
                )
        return _serve(func, name, args, kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        info = find_info(self)
        return (
            f"Sharded parameter {info.name if info else 'of a deleted model'}: shape {tuple(self.shape)}, "
            f"{self.dtype}, on {self.device}. Its values are there inside `with naught.gathered(module):`."
        )

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UsageError(f"The sharded parameter {_info_of(self).name} cannot be pickled or copied. {SAVE_FIX}")

    __deepcopy__ = __reduce_ex__


def _set_data(info: ParamInfo, value: torch.Tensor) -> None:
    """Allow `parameter.data = parameter.data`, which is what a `.to()` that changes nothing comes to."""
    if not (isinstance(value, ReadOnly) and value.info is info and value.shape == info.shape and value.is_contiguous()):
        raise UsageError(
            f"The data of the sharded parameter {info.name} cannot be replaced or converted. Choose device and "
            f"precision in naught.shard. {WRITE_FIX}"
        )


def _access_grad(parameter: Sharded, access: str, value: torch.Tensor | None = None) -> torch.Tensor | None:
    info = _info_of(parameter)
    if access == "__get__":
        return Withheld.of(info) if info.engine.states.grad_sync.state(info).used else None
    if value is not None:
        raise UsageError(f"The gradient of the sharded parameter {info.name} can only be set to None. Use backward.")
    _zero_grad(info, to_none=True)
    return None


def _zero_grad(info: ParamInfo, to_none: bool) -> None:
    if not info.engine.closed:
        info.engine.states.zero_grad([info], to_none, one_of_many=True)


class ReadOnly(torch.Tensor):
    """A view of a sharded parameter's weights. A write to it would miss the master copy and the other ranks."""

    info: ParamInfo
    taken_at: int

    @staticmethod
    def of(view: torch.Tensor, info: ParamInfo) -> ReadOnly:
        marked = view.as_subclass(ReadOnly)
        marked.info, marked.taken_at = info, private.version(info.parameter)
        return marked

    def plain(self) -> torch.Tensor:
        info = self.info
        info.flat.wait_update()
        if not info.flat.policy.resident and private.version(info.parameter) != self.taken_at:
            raise UsageError(
                f"This view of the sharded parameter {info.name} was taken before the weights last changed, and is "
                "stale. Take it again, or keep a `.clone()` if you want the old values."
            )
        return self.as_subclass(torch.Tensor)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, attribute = _describe(func)
        if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            return _differentiate(func, args, kwargs)
        if _needs_no_value(name, attribute, args, kwargs) or name in _LAYOUT or name in _RAW_MEMORY:
            with private.unguarded():
                return func(*args, **kwargs)
        if name == "__set__":
            raise UsageError(f"This is a view of the sharded parameter {_info_of(args[0]).name}. {WRITE_FIX}")
        return _serve(func, name, args, kwargs)


class Withheld(torch.Tensor):
    """Stands for a gradient that exists, in pieces on all ranks. It can be zeroed, but not read."""

    info: ParamInfo

    @staticmethod
    def of(info: ParamInfo) -> Withheld:
        marked = info.flat.placeholder(info).as_subclass(Withheld)
        marked.info = info
        return marked

    def refusal(self, name: str) -> UsageError:
        return UsageError(
            f"{name}() needs the gradient of {self.info.name}, which is sharded. Read it with "
            "naught.full_grad(parameter), clip with naught.clip_grad_norm_(model, max_norm), scale fp16 losses with "
            "naught.backward(model, loss), and pass every optimizer to naught.shard."
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, attribute = _describe(func)
        if name == "zero_":
            _zero_grad(args[0].info, to_none=False)
        if name in ("zero_", "detach_", "detach") or (name, attribute) == ("__get__", "data"):
            return args[0]
        if _needs_no_value(name, attribute, args, kwargs):
            with private.unguarded():
                return func(*args, **kwargs)
        raise next(leaf for leaf in private.tree_leaves((args, kwargs)) if isinstance(leaf, Withheld)).refusal(name)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Sharded gradient of {self.info.name}: read it with naught.full_grad(parameter)."

    def __format__(self, format_spec: str) -> str:
        return repr(self)
