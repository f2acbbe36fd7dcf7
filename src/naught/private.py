"""Every private torch API that naught uses, each with its reason. tests/unit/test_private.py checks them."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch
from torch.utils import _foreach_utils, _python_dispatch, _pytree

F = TypeVar("F", bound=Callable[..., Any])

# Arguments nest in lists, dicts and transformers' outputs, and torch has no public way to walk them.
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only: Any = _pytree.tree_map_only

# A guarded parameter has to be used as a plain one without calling its guard again.
unguarded: Any = torch._C.DisableTorchFunctionSubclass


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many objects refer to a storage: a buffer may be reused only when no view of it is left."""
    return torch._C._storage_Use_Count(storage._cdata)


def is_only_tensor_of_storage(tensor: torch.Tensor) -> bool:
    """Whether nothing views a tensor's memory, and autograd does not hold it."""
    held = tensor._use_count() > 1  # type: ignore[attr-defined]
    return not held and tensor.layout is torch.strided and storage_users(tensor.untyped_storage()) == 2


def has_storage(tensor: torch.Tensor) -> bool:
    """Sparse tensors and those inside `vmap` have none, and raise when they are asked for it."""
    return torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that autograd knows this one to be a view of."""
    return tensor._base


def has_history(tensor: torch.Tensor) -> bool:
    """Whether a tensor has a `grad_fn`. torch refuses to say for some views once their base has been written."""
    try:
        return tensor.grad_fn is not None
    except RuntimeError:
        return False


def may_be_under_array(tensor: torch.Tensor) -> bool:
    """Whether this can be the tensor that `.numpy()` makes for its array to hold: a detached one, of fixed memory."""
    alone = tensor._use_count() == 1 and tensor._base is None  # type: ignore[attr-defined]
    return alone and tensor.is_cpu and not tensor.untyped_storage().resizable()


def running_frames() -> list[FrameType]:
    """The innermost frame of each thread."""
    return list(sys._current_frames().values())


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give this very object the class and the contents of `other`, which is used up. Its attributes stay."""
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    torch._C._swap_tensor_impl(tensor, other)


def version(tensor: torch.Tensor) -> int:
    """A count of in-place writes. Autograd stops checking it for tensors that a hook saved, so the hook must."""
    return tensor._version


def uncompiled(hook: F) -> F:
    """`torch.compiler.disable` for a hook that autograd calls for every tensor, without the cost of its wrapper.

    The mark is on the code, so it holds for all closures of it, and for whatever they call.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(skip, skip))
    hook._torchdynamo_disable = True  # type: ignore[attr-defined]  # so that compiled autograd does not inline it
    return hook


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fail with `message` unless a one-element tensor is true. Reading it would make the host wait for a GPU."""
    torch._assert_async(condition, message)


def saved_tensor_hooks() -> tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]] | None:
    """The innermost pack and unpack hooks. Autograd calls only those, so new ones must pass work on to them."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def backward_id() -> int | None:
    """Which backward pass this thread is running, if any. Reentrant checkpoints nest one in another."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def will_run(node: torch.autograd.graph.Node) -> bool:
    """Whether this backward pass reaches `node`: a unit is reduced without waiting for its unused parameters."""
    return torch._C._will_engine_execute_node(node)


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when this backward pass ends, as DDP does."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def foreach(name: str) -> Any:
    """A multi-tensor operator, which is one launch on a GPU. torch's own optimizers use them."""
    return getattr(torch, f"_foreach_{name}")


_libraries: list[torch.library.Library] = []  # a registration ends with its library


def before_collectives(callback: Callable[[str, torch.distributed.ProcessGroup], None]) -> None:
    """Call `callback` with the operator and group of every collective, send and receive, from Python or C++.

    Process groups have hooks only from torch 2.14. Every call passes the dispatch key BackendSelect, which these
    operators do not use.
    """
    below = torch._C._dispatch_keyset_full_after(torch._C._dispatch_key_parse("BackendSelect"))

    def kernel(operator: Any, at: int, keys: Any, *args: Any, **kwargs: Any) -> Any:
        callback(operator.__name__.partition(".")[0], torch.distributed.ProcessGroup.unbox(args[at]))
        return operator.redispatch(keys & below, *args, **kwargs)

    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for name in (name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")):
        operator = getattr(torch.ops.c10d, name).default
        if "process_group" in (names := [argument.name for argument in operator._schema.arguments]):
            at = names.index("process_group")
            library.impl(name, functools.partial(kernel, operator, at), "BackendSelect", with_keyset=True)


def before_threads_end(callback: Callable[[], None]) -> None:
    """Call `callback` when the program ends. By the time of `atexit`, thread pools take no more work."""
    threading._register_atexit(callback)  # type: ignore[attr-defined]


def group_ranks(group: torch.distributed.ProcessGroup) -> Collection[int]:
    """A process group's ranks in the job, without a copy. One that was built by hand is not known to have any."""
    return torch.distributed.distributed_c10d._world.pg_group_ranks.get(group, {}).keys()


def group_timeout(group: Any) -> float:
    """The seconds that a process group waits. Only its backends know, and not every kind of them says."""
    options = [getattr(group._get_backend(device), "options", None) for device in group._device_types]
    return max((each._timeout.total_seconds() for each in options if each is not None), default=0.0)


def cpu_backend(group: Any) -> Any:
    """A process group's own backend, whose many small sends then do not pay for `before_collectives`."""
    return group._get_backend(torch.device("cpu"))


def has_accumulation_hooks(parameter: torch.Tensor) -> bool:
    """Whether hooks wait for `parameter.grad`, which naught never fills: they are refused, not dropped."""
    return bool(parameter._post_accumulate_grad_hooks)


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    """Whether a buffer is in `state_dict()`. Calling that would run the module's hooks."""
    return buffer not in module._non_persistent_buffers_set


def has_gradient_hooks(parameter: torch.Tensor) -> bool:
    """Whether hooks wait for a parameter's gradient, summed over all its uses."""
    return bool(parameter._backward_hooks)


def leaf_of(node: Any) -> Any:
    """The tensor whose gradient a node of autograd's graph accumulates, or None for any other node."""
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None  # type: ignore[attr-defined]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """A wrapper around another optimizer may not have called torch's constructor."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def step_without_hooks(optimizer: torch.optim.Optimizer, step: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    """Run the optimizer's own update, or `step`. It runs once for each tile, but the user's step hooks once in all."""
    if step is None:
        step = type(optimizer).step
        step = functools.partial(step.__wrapped__ if getattr(step, "hooked", False) else step, optimizer)
    attributes = vars(optimizer)
    hooks = {name: attributes[name] for name in _STEP_HOOKS if name in attributes}
    attributes.update({name: type(each)() for name, each in hooks.items()})
    try:
        return step(*args, **kwargs)
    finally:
        attributes.update(hooks)


_STEP_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"

# With this attribute a fused optimizer asks GradScaler to leave the unscaling, and the skipping, to its kernel.
UNSCALES_ITSELF = "_step_supports_amp_scaling"


def wrapped_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any] | None:
    """What the user has put in the place of `optimizer.step`. A scheduler's wrapper, which only counts, is none."""
    step = vars(optimizer).get("step")
    of_scheduler = hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is type(optimizer).step
    return None if of_scheduler else step


def mark_for_schedulers(step: Any) -> None:
    """Mark a replacement for `optimizer.step` as a scheduler marks its own, or it warns of the replacement."""
    step._wrapped_by_lr_sched = True


def tell_schedulers(optimizer: torch.optim.Optimizer) -> None:
    """Record a step as a scheduler's own wrapper would, or it warns that it was stepped first."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


@contextlib.contextmanager
def around_calls(module: torch.nn.Module, call: Callable[..., Any]) -> Iterator[None]:
    """Send the module's calls to `call(run, *args, **kwargs)`. No hook can skip a module together with its hooks."""
    before = module._compiled_call_impl
    vars(module)["_compiled_call_impl"] = functools.partial(call, before or module._call_impl)
    try:
        yield
    finally:
        vars(module)["_compiled_call_impl"] = before


_REGISTRIES = frozenset(vars(torch.nn.Module())) - {"training"}


def own_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """A module's attributes without torch's registries of parameters, submodules and hooks, which are most of them."""
    return {name: value for name, value in vars(module).items() if name not in _REGISTRIES}


def forward_hooks(module: torch.nn.Module) -> list[tuple[Callable[..., Any], bool]]:
    """Each hook, and whether it takes keywords: those of a module that a pipeline skips are shown a stand-in."""
    return [(hook, key in module._forward_hooks_with_kwargs) for key, hook in module._forward_hooks.items()]


@contextlib.contextmanager
def hiding_forward_hooks(module: torch.nn.Module, hide: Callable[[Callable[..., Any]], bool]) -> Iterator[None]:
    """Run a module without some of its hooks. Only the owner of a hook's handle could remove it."""
    hooks = module._forward_hooks
    vars(module)["_forward_hooks"] = type(hooks)((key, hook) for key, hook in hooks.items() if not hide(hook))
    try:
        yield
    finally:
        vars(module)["_forward_hooks"] = hooks


def outside_of(mode: torch.overrides.TorchFunctionMode) -> Any:
    """A context without `mode`, if it is the innermost: a pipeline's blocks should not pay for it."""
    innermost = torch.overrides._get_current_function_mode() is mode
    return torch.overrides._pop_mode_temporarily() if innermost else contextlib.nullcontext()


# A stand-in has to become a received tensor for all who hold it, and `swap_tensors` refuses one that has views.
exchange = torch._C._swap_tensor_impl

# The method of nn.Module that `to`, `cuda`, `float` and their like all go through.
MODULE_CONVERSION = "_apply"

# The method that puts a module's own tensors into a state dict. A hook would follow the user's, which may rename them.
MODULE_SAVING = "_save_to_state_dict"


def storage_id(tensor: torch.Tensor) -> int:
    """The same for all views of a tensor. An address would not do for a tensor without memory."""
    return torch.Tensor.untyped_storage(tensor)._cdata


@contextlib.contextmanager
def converting_loaded_state(convert: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Let `convert(parameter, value)` replace the cast of `load_state_dict` to the parameter's dtype and device."""
    name, kind = "_process_value_according_to_param_policy", torch.optim.Optimizer
    own = vars(kind)[name]

    def process(parameter: torch.Tensor, value: torch.Tensor, number: int, groups: Any, key: Any = None) -> Any:
        return own(parameter, value.clone(), number, groups, key) if key == "step" else convert(parameter, value)

    setattr(kind, name, staticmethod(process))
    try:
        yield
    finally:
        setattr(kind, name, own)


def dispatch_mode(handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """A context that sends every operator to `handle`: the only way to see `torch.empty` and its like, below Python."""

    class Mode(_python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handle(func, args, kwargs or {})

    return Mode()


def active_modes() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A context that puts this thread's function and dispatch modes, such as a default device, on another thread."""
    functions = torch.overrides._get_current_function_mode_stack()
    dispatches = _python_dispatch._get_current_dispatch_mode_stack()

    @contextlib.contextmanager
    def pushed() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for mode in functions:
                torch.overrides._push_mode(mode)
                stack.callback(torch.overrides._pop_mode)
            for mode in dispatches:
                _python_dispatch._push_mode(mode)
                stack.callback(_python_dispatch._pop_mode)
            yield

    return pushed


def fake_mode() -> Any:
    """A context whose tensors have no memory. Unlike meta tensors they have a device, so they pick its kernels."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def without_dispatch_modes() -> Any:
    """A context in which tensors are real again: `tolist` and `numpy` are no operators, so no mode steps aside."""
    return _python_dispatch._disable_current_modes()


def operator_name(operator: Any) -> str:
    """An aten operator's name without its overload. Any other keeps its namespace, so that none is mistaken."""
    return operator._schema.name.removeprefix("aten::")


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator writes to, which only its schema tells."""
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    names = [argument.name for argument in declared if argument.alias_info and argument.alias_info.is_write]
    if operator.namespace == "c10d" and operator_name(operator) != "c10d::send":
        names = [declared[0].name]  # The schemas mark nothing.
    if operator_name(operator).endswith("batch_norm") and given.get("training"):
        names += ["running_mean", "running_var"]  # The schemas leave these out.
    return [given.get(name) for name in names]


# A dispatch key that no tensor of torch's own has, and that comes after a subclass's turn.
SPARE_DISPATCH_KEY = "CustomRNGKeyId"


_SPARE_KEY = torch._C._dispatch_key_parse(SPARE_DISPATCH_KEY)
_SPARE_KEYS = torch._C.DispatchKeySet(_SPARE_KEY)
_spare_key_users: list[tuple[Callable[[Any], Any], Callable[..., Any]]] = []


def has_spare_key(tensor: torch.Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(_SPARE_KEY)


def spare_key_kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
    first = args[0][0] if args and isinstance(args[0], list) and args[0] else args[0] if args else None
    for leaves in (lambda: [first]), (lambda: tree_leaves((args, kwargs))):
        for owns, handle in _spare_key_users:
            if any(isinstance(leaf, torch.Tensor) and owns(leaf) for leaf in leaves()):
                return handle(operator, args, kwargs)
    raise RuntimeError(f"{operator} got a tensor that has no memory.")


def serve_spare_key(owns: Callable[[Any], Any], handle: Callable[..., Any]) -> None:
    """Send operators on the tensors without memory that `owns` accepts to `handle(operator, args, kwargs)`.

    The named ones would miss the fallback: most have one kernel for all backends, which would read the null pointer,
    and `torch.tensor([tensor, ...])` calls the last in a way that fallbacks written in Python do not support.
    """
    if not _spare_key_users:
        _libraries.extend([torch.library.Library("_", "IMPL"), aten := torch.library.Library("aten", "IMPL")])
        _libraries[-2].fallback(spare_key_kernel, SPARE_DISPATCH_KEY)
        for name in ("copy_", "clone", "_to_copy", "empty_like", "zeros_like", "full_like", "_local_scalar_dense"):
            kernel = functools.partial(spare_key_kernel, getattr(torch.ops.aten, name).default)
            aten.impl(name, kernel, SPARE_DISPATCH_KEY)
    _spare_key_users.append((owns, handle))


def below_spare_key(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operator that changes only a tensor's geometry, on a tensor without memory."""
    with torch._C._DisableTorchDispatch(), torch._C._ExcludeDispatchKeyGuard(_SPARE_KEYS):
        return operator(*args, **kwargs)


@functools.cache
def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """The kernel that spells an operator out in others. In inference mode nothing above a subclass has called it."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
        return None
    return functools.partial(operator._op_dk, key)


@functools.cache
def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def wait_for_work(result: Any) -> None:
    """Wait for a collective, given what its operator has returned."""
    for each in tree_leaves(result):
        if isinstance(each, torch.ScriptObject):
            torch.distributed.Work.unbox(each).wait()


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Let torch's clipping use one multi-tensor operator on a subclass, as it does on DTensor."""
    _foreach_utils._foreach_supported_types.append(kind)


def in_custom_function() -> bool:
    """Whether the forward of an `autograd.Function` is running, which a plain `no_grad` is not. Or inference mode."""
    return not torch._C._is_fwd_grad_enabled()


# torch's own `.data`, below the properties that naught puts in its place.
get_data = vars(torch._C.TensorBase)["data"].__get__
set_data = vars(torch._C.TensorBase)["data"].__set__


def tensor_without_values(kind: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """A `kind` that has no memory, so that every operator on it reaches its `__torch_dispatch__`."""
    tensor = torch.Tensor._make_wrapper_subclass(kind, tuple(shape), dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def tensor_without_memory(kind: Any, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A `kind` with the layout of `like` that claims to be on `device`.

    `ordinary.data = tensor` copies its null pointer but not its class. The spare key does get copied, and keeps the
    real kernels, which would crash the process, away from that tensor.
    """
    layout = like.shape, like.stride(), like.storage_offset()
    tensor = torch.Tensor._make_wrapper_subclass(
        kind, *layout, dtype=like.dtype, device=device, _extra_dispatch_keys=_SPARE_KEYS
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def become_ordinary(tensor: torch.Tensor, data: torch.Tensor, subclass: type) -> None:
    """Give this very object the data of `data`, and take `subclass` off it.

    Assigning `.data` leaves a subclass's dispatch on, and `swap_tensors` refuses an RNN's weakly referenced weights.
    """
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    other = data.data.requires_grad_(tensor.requires_grad)  # Unlike detach(), it has its own count of writes.
    if type(tensor) is subclass:
        vars(tensor).pop("_is_param", None)
        tensor.__class__, other.__class__ = torch.nn.Parameter if is_parameter else torch.Tensor, subclass
    torch._C._swap_tensor_impl(tensor, other)
    if hooks[0]:
        tensor._backward_hooks = hooks[0]
    if hooks[1]:
        tensor._post_accumulate_grad_hooks = hooks[1]
