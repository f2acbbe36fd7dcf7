"""Runs an operator on proxies, in the cheapest of the three ways of Note [Proxies]."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from naught import private
from naught.errors import UsageError
from naught.proxy.reductions import Reduction
from naught.proxy.sources import GradSource, SliceSource, TensorSource, WeightSource
from naught.proxy.tensor import Target, is_proxy, is_whole, make_proxy, target_of, view_like, whole_proxy
from naught.zero.guard import tensors_in

if TYPE_CHECKING:
    from naught.proxy.access import TensorAccess

_LIKE = {"empty_like", "zeros_like", "ones_like", "full_like"}
_NEED_NO_VALUES = _LIKE | {"rand_like", "randn_like", "randint_like", "is_same_size", "is_pinned", "record_stream"}
_UNTAGGED = _LIKE | {"copy", "fill", "zero", "masked_fill", "clone", "_to_copy", "floor_divide"}
_FUSED = {"_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"}
_RESHAPE_IN_PLACE = {"t_", "transpose_", "squeeze_", "unsqueeze_", "detach_"}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


class _Traits(NamedTuple):
    name: str
    elementwise: bool
    on_lists: bool


@functools.cache
def _traits(operator: Any) -> _Traits:
    name = private.operator_name(operator)
    base = name.removeprefix("_foreach_").removesuffix("_")
    tagged = torch.Tag.pointwise in operator.tags
    if base != name and base not in ("max", "min") and hasattr(torch.ops.aten, base):  # these forms often lack the tag
        packet = getattr(torch.ops.aten, base)
        tagged = any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())
    elementwise = (
        tagged or base in _UNTAGGED or base in _FUSED
    ) and torch.Tag.nondeterministic_seeded not in operator.tags
    return _Traits(name, elementwise, name.startswith("_foreach_") or base in _FUSED)


class _Operation:
    """One call of an operator. `together` says that all ranks are known to make it."""

    def __init__(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], together: bool = False) -> None:
        self.operator, self.args, self.kwargs = operator, tuple(args), kwargs
        self.name, self.elementwise, self.on_lists = _traits(operator)
        self.tensors = tensors_in((self.args, kwargs))
        self.sources = {id(each): target.source for each in self.tensors if (target := target_of(each)) is not None}
        self.proxies = [each for each in self.tensors if id(each) in self.sources]
        self.outputs = tensors_in(private.written_arguments(operator, self.args, kwargs))
        self.written = [each for each in self.outputs if id(each) in self.sources]
        self.lockstep = any(source.access.lockstep for source in self.sources.values())
        self.together = together or self.lockstep

    def source(self, proxy: Tensor) -> TensorSource:
        return self.sources[id(proxy)]

    def with_tensors(self, change: Callable[[Tensor], Any]) -> tuple[Any, dict[str, Any]]:
        return _changed(self.args, change), {name: _changed(value, change) for name, value in self.kwargs.items()}

    def run(self, change: Callable[[Tensor], Any]) -> Any:
        """Call the operator on other tensors. Where it returns one that it has written, return the original."""
        changed: dict[int, Any] = {}
        args, kwargs = self.with_tensors(
            lambda t: changed[id(t)] if id(t) in changed else changed.setdefault(id(t), change(t))
        )
        result = self.operator(*args, **kwargs)
        if self.operator.namespace == "c10d":
            private.wait_for_work(result)
        originals = {id(changed[id(each)]): each for each in self.outputs}
        return private.tree_map(lambda each: originals.get(id(each), each), result) if originals else result

    def rows(self) -> Iterator[_Operation]:
        """A call on lists, as one call for each place in them."""

        def row(index: int, name: str, value: Any) -> Any:
            return value[index : index + 1] if isinstance(value, list | tuple) or name == "scalars" else value

        names = private.argument_names(self.operator)
        for index in range(len(self.args[0])):
            args = [row(index, name, value) for name, value in zip(names, self.args, strict=False)]
            kwargs = {name: row(index, name, value) for name, value in self.kwargs.items()}
            yield _Operation(self.operator, args, kwargs, self.together)


def _changed(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """Not a closure: one that calls itself is a cycle, which would keep the gathered tensors until a collection."""
    if isinstance(value, list | tuple):
        return [_changed(each, change) for each in value]
    return change(value) if isinstance(value, Tensor) else value


@torch.compiler.disable
def dispatch(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with private.unguarded():
        if (composite := private.composite_kernel(operator)) is not None:  # autograd has not taken it apart
            return composite(*args, **kwargs)
        if operator.is_view and is_proxy(args[0]) and operator is not torch.ops.aten.view.dtype:
            return _view(operator, args, kwargs)
        call = _Operation(operator, args, kwargs)
        if torch.Tag.inplace_view in operator.tags:
            return _change_geometry(call)
        if not call.lockstep and (call.name in _NEED_NO_VALUES or call.name.startswith("new_")):
            return call.run(_blank)
        for source in call.sources.values():
            source.check()
        if call.lockstep and operator.namespace == "c10d":
            raise UsageError(
                f"The optimizer calls torch.distributed's {call.name} on {call.source(call.proxies[0]).name}. naught "
                "already spreads the update over the ranks: use the optimizer's single-device form."
            )
        with _writing(call):
            for shortcut in _scale_gradients, _reduce, _dot:
                if (result := shortcut(call)) is not NotImplemented:
                    return result
            if not call.on_lists:
                return _compute(call)
            results = [_compute(row) for row in call.rows()]
            return None if results[0] is None else [each for result in results for each in result]


def _blank(tensor: Tensor) -> Tensor:
    return (
        torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape) if is_proxy(tensor) else tensor
    )


def _view(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    proxy, target = args[0], target_of(args[0])
    assert target is not None
    with torch.inference_mode(proxy.is_inference()):
        elements = torch.empty(2**40, dtype=proxy.dtype, device="meta")
        views = operator(view_like(elements, proxy), *args[1:], **kwargs)
    if isinstance(views, Tensor):
        return make_proxy(target, views, proxy.device)
    return [make_proxy(target, view, proxy.device) for view in views]


def _change_geometry(call: _Operation) -> Any:
    if call.name not in _RESHAPE_IN_PLACE and not (call.name == "as_strided_" and call.written):
        raise UsageError(
            f"{call.name}() would change or share the memory of {call.source(call.proxies[0]).name}, which is "
            "sharded. Use copy_, or work on a `.clone()`."
        )
    return private.below_spare_key(call.operator, *call.args, **call.kwargs)


@contextlib.contextmanager
def _writing(call: _Operation) -> Iterator[None]:
    """Make a write a barrier of all ranks, and bring the copies of the weights up to date after it."""
    written = [source for source in map(call.source, call.written) if source.whole() is None]
    if call.lockstep or not written:
        yield
        return
    more = f" and {len(written) - 1} more" * (len(written) > 1)
    with contextlib.ExitStack() as stack:
        for access in dict.fromkeys(source.access for source in call.sources.values()):
            gradients = any(isinstance(each, GradSource) and each.access is access for each in call.sources.values())
            stack.enter_context(access.writing(f"{call.name}() on {written[0].name}{more}", gradients))
        call.together = True
        yield


def _scale_gradients(call: _Operation) -> Any:
    """Clipping and unscaling touch no element: they change the factor that the update applies."""
    if call.name not in ("mul_", "div_", "_foreach_mul_", "_foreach_div_", _UNSCALE) or call.kwargs:
        return NotImplemented
    gradients, factor = tensors_in(call.args[0]), call.args[-1]
    if isinstance(factor, Tensor) and (factor.numel() != 1 or is_proxy(factor)):
        return NotImplemented
    sources = [call.sources.get(id(each)) for each in gradients]
    pairs = list(zip(gradients, sources, strict=True))
    whole = [source for each, source in pairs if isinstance(source, GradSource) and is_whole(each, source)]
    if call.name == _UNSCALE and len(whole) < len(gradients):
        if rest := [each for each, source in pairs if source not in whole]:
            _on_whole_tensors(_Operation(call.operator, [rest, *call.args[1:]], {}, call.together))
    elif len(whole) < len(gradients) or isinstance(factor, list | tuple):
        return NotImplemented
    value = float(factor)
    if "div" in call.name:
        if not value:
            return NotImplemented
        value = 1 / value
    if call.name == _UNSCALE and not all(map(math.isfinite, _reduced(Reduction("norm"), whole, True))):
        call.args[1].fill_(1)
    for source in whole:
        source.info.engine.states.grad_sync.scale([source.info], value)
    return call.args[0] if isinstance(call.args[0], Tensor) else None


def _reduced(reduction: Reduction, sources: Sequence[TensorSource], together: bool) -> list[float]:
    by_model: dict[TensorAccess, list[TensorSource]] = {}
    for source in sources:
        by_model.setdefault(source.access, []).append(source)
    results: dict[TensorSource, float] = {}
    for access, own in by_model.items():
        results.update(zip(own, access.reduce(reduction, own, together), strict=True))
    return [results[source] for source in sources]


def _reduce(call: _Operation) -> Any:
    given = dict(zip(private.argument_names(call.operator), call.args, strict=False)) | call.kwargs
    if (reduction := Reduction.of(call.name, given)) is None:
        return NotImplemented
    tensors = tensors_in(call.args[0])
    sources = [call.sources.get(id(each)) for each in tensors]
    for each, source in zip(tensors, sources, strict=True):
        if source is None or not (each.numel() and is_whole(each, source) and reduction.takes(each.dtype)):
            return NotImplemented
        if not call.together and not source.access.reduces_on_slices(source):
            return NotImplemented
    values = _reduced(reduction, [call.source(each) for each in tensors], call.together)
    dtypes = [given.get("dtype") or reduction.result_dtype(each.dtype) for each in tensors]
    results = torch.tensor(values, dtype=torch.float64, device="cpu")
    if len(set(dtypes)) == 1:
        numbers = list(results.to(dtypes[0]).to(tensors[0].device).unbind())
    else:
        numbers = [each.to(dtype) for each, dtype in zip(results.to(tensors[0].device), dtypes, strict=True)]
    return numbers if call.on_lists else numbers[0]


def _dot(call: _Operation) -> Any:
    return (call.args[0] * call.args[1]).sum() if call.lockstep and call.name == "dot" else NotImplemented


def _compute(call: _Operation) -> Any:
    if not call.proxies:
        return call.operator(*call.args, **call.kwargs)
    if call.name.startswith("new_") or (call.name in _NEED_NO_VALUES and not call.elementwise):
        return call.run(_blank)
    lead = _lead(call) if call.elementwise and call.together else None
    if lead is None:
        return call.run(_blank) if call.name in _LIKE else _on_whole_tensors(call)
    source = call.source(lead)
    if call.name == "copy_" and isinstance(source, WeightSource) and len(call.proxies) == 1 and not call.lockstep:
        source.access.scatter(source.info, call.args[1].expand(lead.shape))  # as load_state_dict wants: rank 0's
        return lead
    return _on_slices(call, lead)


def _is_sliced(proxy: Tensor, source: TensorSource, shape: Sequence[int]) -> bool:
    return proxy.shape == shape and is_whole(proxy, source) and source.whole() is None


def _lead(call: _Operation) -> Tensor | None:
    """The proxy whose slices an elementwise call can run on, if there is one."""
    if call.outputs:
        if len(call.written) < sum(each.dim() > 0 or is_proxy(each) for each in call.outputs) or not call.written:
            return None
        lead = call.written[0]
        layout = call.source(lead).layout
        fits = all(_is_sliced(t, call.source(t), lead.shape) and call.source(t).layout == layout for t in call.written)
        return lead if fits else None
    if not call.lockstep or call.kwargs.get("device") not in (None, call.proxies[0].device):
        return None
    shapes = {each.shape for each in call.tensors if each.dim()}
    shape = torch.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), torch.Size())
    if not shape:  # a number, which is worth nothing to shard
        return None
    fitting = (t for t in call.proxies if _is_sliced(t, call.source(t), shape) and call.source(t).owner is None)
    return next((each for each in fitting if call.source(each).access.lockstep), None)


def _on_slices(call: _Operation, lead: Tensor) -> Any:
    home = call.source(lead)
    device, layout = home.info.flat.policy.update_device, home.layout
    loaded: dict[Any, Tensor] = {}

    def sliced(tensor: Tensor) -> Tensor:
        if (source := call.sources.get(id(tensor))) is not None:
            if _is_sliced(tensor, source, lead.shape) and (source is home or source.layout == layout):
                if source not in loaded:
                    loaded[source] = source.load()
                return loaded[source]
            tensor = view_like(source.access.read(source, together=True), tensor)
        if tensor.dim():
            return home.slice_of(tensor.expand(lead.shape))
        return tensor if tensor.is_cpu else tensor.to(device)

    call.kwargs = {name: value for name, value in call.kwargs.items() if name not in ("device", "memory_format")}
    result = call.run(sliced)
    for source in dict.fromkeys(map(call.source, call.written)):
        source.store(loaded[source])
    if call.outputs:
        return result

    def sharded(values: Tensor) -> Tensor:
        return whole_proxy(Target(SliceSource(home.info, values)), values.dtype, lead.shape)

    return sharded(result) if isinstance(result, Tensor) else type(result)(map(sharded, result))


def _dtype_to_show(call: _Operation, proxy: Tensor) -> torch.dtype:
    """Half-precision weights meet other tensors in those tensors' dtype, and arithmetic on them keeps the masters'."""
    source = call.source(proxy)
    if not isinstance(source, WeightSource) or call.lockstep:
        return proxy.dtype
    narrow, wide = source.info.flat.dtype, source.info.wide_dtype
    if call.name == "_to_copy":
        return narrow if call.kwargs["dtype"] is narrow else wide
    others = {
        each.dtype for each in call.tensors if each.dim() and not isinstance(call.sources.get(id(each)), WeightSource)
    }
    if narrow in others and wide not in others:
        return narrow
    if wide in others or (call.elementwise and not source.access.computing):
        return wide
    return narrow if any(each.dtype is narrow for each in call.proxies) else proxy.dtype


def _on_whole_tensors(call: _Operation) -> Any:
    wholes: dict[TensorSource, Tensor] = {}
    written = dict.fromkeys(map(call.source, call.written))

    def whole(tensor: Tensor) -> Tensor:
        if (source := call.sources.get(id(tensor))) is None:
            return tensor
        if source in written and source not in wholes:
            wholes[source] = source.access.read(source, call.together)
        if source in written:
            return view_like(wholes[source], tensor)
        dtype = _dtype_to_show(call, tensor)
        if source not in wholes:
            wholes[source] = source.access.read(source, call.together, dtype)
        return view_like(wholes[source], tensor).to(dtype)

    if call.name == "_to_copy" and call.kwargs.get("dtype") is None:
        call.kwargs = call.kwargs | {"dtype": call.args[0].dtype}
    result = call.run(whole)
    for source in (source for source in written if source.whole() is None):
        if isinstance(source, WeightSource) and not call.lockstep:
            source.access.scatter(source.info, wholes[source])
        else:
            source.store(source.slice_of(wholes[source]))
    return result


private.serve_spare_key(is_proxy, dispatch)
