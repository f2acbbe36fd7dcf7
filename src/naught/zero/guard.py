"""What a sharded parameter does when it is touched outside the forward of its unit.

Note [Guards]
While its unit runs, a parameter is a plain `nn.Parameter`. At all other times its class is `Sharded`, which answers
questions about shape, and passes a use of its values on in one of two ways. A read that is a part of the model's
computation gathers the unit and borrows the weight, so that autograd sees a plain tensor; views that it returns are
`Borrowed`. Everything else, and every write, runs on a proxy. See Note [Proxies].
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from naught import private
from naught.errors import UsageError
from naught.zero import forward_writes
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
_TELL_DTYPE = {"dtype", "element_size", "itemsize", "nbytes", "type", "result_type", *_ONLY_FIRST_VALUE}

SAVE_FIX = "Use naught.full_state_dict(model) for the weights, or naught.save for a checkpoint."


def register(info: ParamInfo, engine: Engine) -> None:
    _infos[id(info.parameter)], info.engine = info, engine
    forward_writes.install(info.flat.policy.one_copy and info.flat.policy.ranks > 1)


def find_info(parameter: torch.Tensor) -> ParamInfo | None:
    return _infos.get(id(parameter))


def _info_of(tensor: torch.Tensor) -> ParamInfo:
    info = tensor.info if isinstance(tensor, Borrowed) else find_info(tensor)
    if info is None:
        raise deleted()
    return info


def deleted() -> UsageError:
    return UsageError("This parameter's sharded model was deleted, and its weights with it. Keep the model.")


def needs_all_tensor_ranks(reader: str, info: ParamInfo) -> UsageError:
    info.engine.states.check_open()
    return UsageError(
        f"{reader} needs all of {info.name}, which is split over tensor ranks. Call its module, or read it inside "
        "`with naught.gathered(module):`, on every rank."
    )


def _describe(func: Callable[..., Any]) -> tuple[str, str | None]:
    """The function's name, and for a property's getter or setter the property's name."""
    name = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__", "__delete__"):
        return name.split(".")[0], None
    descriptor = getattr(func, "__self__", None)
    return name, getattr(getattr(descriptor, "fget", descriptor), "__name__", "")


def _written(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    in_place = (
        (name.endswith("_") and not name.endswith("__"))
        or name in forward_writes.WRITING_DUNDERS
        or kwargs.get("inplace")
    )
    first = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
    return tensors_in([first if in_place else None, kwargs.get("out")])


def _needs_no_value(name: str, attribute: str | None, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if attribute is not None:
        return attribute not in _VALUE_ATTRIBUTES
    if name in _ONLY_FIRST_VALUE:
        return not isinstance(args[0], Sharded | Borrowed)
    return name in _NEED_NO_VALUE or (name == "type" and len(args) == 1 and not kwargs)


_NO_TENSORS = {type(None), type(...), int, float, bool, str, slice, torch.dtype, torch.device, torch.Size}


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors among the leaves. The usual cases are spelled out, which is several times faster."""
    if isinstance(value, torch.Tensor):
        return [value]
    if type(value) in (tuple, list, dict):
        items = value.values() if type(value) is dict else value
        return [found for each in items if type(each) not in _NO_TENSORS for found in tensors_in(each)]
    if type(value) in _NO_TENSORS:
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


def _use_values(func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = tensors_in((args, kwargs))
    guarded = [each for each in tensors if isinstance(each, Sharded | Borrowed)]
    if not guarded:
        raise UsageError(
            f"{name}() got a sharded parameter inside an object that naught cannot open. Pass it directly."
        )
    access = _info_of(guarded[0]).engine.tensors
    with private.unguarded():
        writes = any(isinstance(t, Sharded | Borrowed) or access.is_proxy(t) for t in _written(name, args, kwargs))
        recorded = torch.is_grad_enabled() and name != "detach" and any(each.requires_grad for each in tensors)
    collective = str(getattr(func, "__module__", "")).startswith("torch.distributed")
    computing = access.computing
    if writes or collective or access.lockstep or name == "data" or not (recorded or computing):
        return _on_proxies(func, args, kwargs, wide=name in ("data", "detach", "clone"))
    result = _on_borrowed(func, name, args, kwargs)
    if name == "clone" and not computing and (info := _info_of(args[0])).wide_dtype != info.flat.dtype:
        result = result.to(info.wide_dtype)  # a copy, such as a moving average begins with, keeps the masters' values
        result.data.copy_(_on_proxies(torch.Tensor.detach, args[:1], {}, wide=True))
    return result


def _on_proxies(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], wide: bool = False) -> Any:
    originals: dict[int, torch.Tensor] = {}

    def proxy(value: Any) -> Any:
        if not isinstance(value, Sharded | Borrowed):
            return value
        info = _info_of(value)
        with private.unguarded():
            made = info.engine.tensors.weight(info, wide, value.geometry() if isinstance(value, Borrowed) else None)
        originals[id(made)] = value
        return made

    args, kwargs = private.tree_map(proxy, (args, kwargs))
    result = func(*args, **kwargs)
    return originals.get(id(result), result)


def _on_borrowed(func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run `func` on the gathered weights, and mark the views of them that it returns."""
    borrowed: list[tuple[ParamInfo, torch.Tensor, int, int]] = []

    def borrow(value: Any) -> Any:
        if not isinstance(value, Sharded | Borrowed):
            return value
        info = _info_of(value)
        if info.placement.tensor_split:
            raise needs_all_tensor_ranks(f"{name}()", info)
        weight = value.plain() if isinstance(value, Borrowed) else info.engine.weights.borrow(info)
        origin = value.origin if isinstance(value, Borrowed) else int(weight.storage_offset())
        borrowed.append((info, weight, private.version(info.parameter), origin))
        return weight

    def mark(value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta:
            for info, weight, _, origin in borrowed:
                if value.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr():
                    return Borrowed.of(value, info, origin)
        return value

    with private.unguarded():
        args, kwargs = private.tree_map(borrow, (args, kwargs))
    if name in _ESCAPES:  # the result leaves torch, where no guard could follow it
        copy = args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return copy if name == "__deepcopy__" else func(copy, *args[1:], **kwargs)
    with borrowed[0][0].engine.weights.saving():
        result = func(*args, **kwargs)
    with private.unguarded():
        for info, _, version, _ in borrowed:
            if private.version(info.parameter) != version:
                raise UsageError(
                    f"{name}() wrote to the sharded parameter {info.name} while it read it for autograd. Call the "
                    "parameter's own module instead."
                )
        return private.tree_map(mark, result)


def _differentiate(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a backward pass with respect to guarded tensors. Guards must stay on in it, for what it recomputes."""
    returns = func is torch.autograd.grad
    inputs: Any = args[1] if returns else kwargs.get("inputs")

    def edge(value: Any) -> Any:
        return torch.autograd.graph.get_gradient_edge(value) if isinstance(value, Sharded | Borrowed) else value

    def viewed(value: Any) -> Any:
        if isinstance(value, Sharded):
            return (info := _info_of(value)).engine.weights.borrow(info)
        return value.plain() if isinstance(value, Borrowed) else value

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
        if _needs_no_value(name, attribute, args, kwargs):
            if name in ("new", "new_tensor") and isinstance(args[0], Sharded):  # the placeholder's key names no device
                return func(args[0].new_empty(0), *args[1:], **kwargs)
            if _looks_like_master(attribute or name, args):
                return _on_proxies(func, args, kwargs)
            with private.unguarded():
                if (attribute or name) in _TELL_SHAPE and args and (info := find_info(args[0])) and info.split:
                    args = args[0].new_empty(()).expand(info.full_shape), *args[1:]
                return func(*args, **kwargs)
        if args and isinstance(args[0], Sharded):
            info = _info_of(args[0])
            if name in _LAYOUT:
                return func(torch.empty(info.full_shape, device="meta"), *args[1:], **kwargs)
            if name == "__set__":
                value = (
                    _on_proxies(torch.Tensor.detach, args[1:], {})
                    if isinstance(args[1], Sharded | Borrowed)
                    else args[1]
                )
                return info.engine.tensors.set_weight(info, value)
            if name in _RAW_MEMORY and not info.engine.tensors.lockstep:
                raise UsageError(f"{name}() of the sharded parameter {info.name} is not its memory. {SAVE_FIX}")
            if name == "_has_compatible_shallow_copy_type":  # how `module.to()` asks whether it may set `.data`
                return _check_conversion(info, args[1])
            if name == "register_post_accumulate_grad_hook":
                raise UsageError(
                    f"The hook would never run, because naught takes the gradient of {info.name} before it reaches "
                    "`.grad`. Use register_hook, or read `.grad` after backward."
                )
        return _use_values(_by_name(func, name, attribute), attribute or name, args, kwargs)

    @property
    def grad(self) -> torch.Tensor | None:
        info = _info_of(self)
        return info.engine.tensors.gradient(info)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        info = _info_of(self)
        info.engine.tensors.set_gradient(info, value.data if isinstance(value, Sharded | Borrowed) else value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad

    def set_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """A parametrization gives a parameter its values this way, and torch tells no guard of it."""
        if len(args) != 1 or kwargs or not isinstance(args[0], torch.Tensor):
            return super().set_(*args, **kwargs)
        if args[0] is not self:
            self.data = args[0]
        return self

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        info = find_info(self)
        return (
            f"Sharded parameter {info.name if info else 'of a deleted model'}: shape {tuple(self.shape)}, "
            f"{self.dtype}, on {self.device}. Its values are there inside `with naught.gathered(module):`."
        )

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def _plain_copy(self) -> nn.Parameter:
        """The master weights, in the dtype that the user gave. One rank may ask for them alone."""
        info = _info_of(self)
        with torch.inference_mode(False):
            values = info.engine.tensors.read_weight(info, info.flat.device).to(info.given_dtype)
            return nn.Parameter(values, self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        vars(copy := self._plain_copy()).update(vars(self))
        return copy.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> nn.Parameter:
        return self._plain_copy()


def _by_name(func: Callable[..., Any], name: str, attribute: str | None) -> Callable[..., Any]:
    """A proxy has its own forms of the methods that are no operators."""
    if attribute is not None:
        return operator.attrgetter(attribute)
    if name in _RAW_MEMORY or name in _ESCAPES or name == "tolist":
        return lambda tensor, *args, **kwargs: getattr(tensor, name)(*args, **kwargs)
    return func


def _looks_like_master(name: str, args: Sequence[Any]) -> bool:
    """Whether an optimizer asks for a parameter's dtype, or makes its state, in lockstep."""
    if name not in _TELL_DTYPE and not name.endswith("_like") and not name.startswith("new"):
        return False
    return any((info := find_info(each)) is not None and info.engine.tensors.lockstep for each in args[:2])


def _check_conversion(info: ParamInfo, converted: torch.Tensor) -> bool:
    if (converted.dtype, converted.device) != (info.flat.dtype, info.flat.device):
        raise UsageError(
            f"The sharded parameter {info.name} cannot be converted to {converted.dtype} on {converted.device}. "
            "Choose device and precision in naught.shard."
        )
    return True


class Borrowed(torch.Tensor):
    """A view of gathered weights, with a graph. A write to it goes through a proxy, to reach the masters."""

    info: ParamInfo
    taken_at: int
    origin: int  # where the weight begins in the storage

    @staticmethod
    def of(view: torch.Tensor, info: ParamInfo, origin: int) -> Borrowed:
        marked = view.as_subclass(Borrowed)
        marked.info, marked.taken_at, marked.origin = info, private.version(info.parameter), origin
        return marked

    def geometry(self) -> torch.Tensor:
        """A tensor without values that lies in the weight as this one does."""
        if self.dtype != self.info.flat.dtype:
            raise UsageError(f"This view of {self.info.name} has another dtype. Take it from a `.clone()`.")
        elements = torch.empty(self.info.span.size, device="meta")
        return elements.as_strided(self.shape, self.stride(), self.storage_offset() - self.origin)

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
            raise UsageError(f"This is a view of the sharded parameter {_info_of(args[0]).name}. Write it with copy_.")
        return _use_values(_by_name(func, name, attribute), attribute or name, args, kwargs)
