"""What the ways to update have in common: showing the optimizer other tensors than the user's parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from naught import private
from naught.layout import Span
from naught.memory.store import Stored
from naught.optim.kinds import can_fuse
from naught.zero.flat import FlatBuffer, ParamInfo
from naught.zero.guard import tensors_in

State = dict[str, Any]

_COUNTERS = {"step", "mu_product", "eta", "mu"}  # torch's own scalars, which a scalar parameter's shape does not tell


def is_elementwise(key: str, value: Any, shape: Sequence[int]) -> bool:
    """Whether an entry of a whole parameter's state has one value for each element."""
    if not isinstance(key, str) or not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return False
    return value.shape == tuple(shape) and (bool(shape) or key not in _COUNTERS)


def placed_scalar(key: str, value: Any, device: torch.device) -> Any:
    """Move a scalar of a parameter's state to the device that updates it. torch keeps two counters on the CPU."""
    moves = isinstance(value, torch.Tensor) and (device.type == "cpu" or key not in ("step", "mu_product"))
    return value.to(device) if moves else value


@contextlib.contextmanager
def options_on_cpu(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Show an update that is offloaded from a GPU its options, such as a learning rate, as CPU tensors."""
    replaced = [
        (group, key, value)
        for group in optimizer.param_groups
        for key, value in group.items()
        if key != "params" and (any(not each.is_cpu for each in tensors_in(value)) or (key == "capturable" and value))
    ]
    for group, key, value in replaced:
        on_cpu = private.tree_map(lambda leaf: leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf, value)
        group[key] = key != "capturable" and on_cpu
    try:
        yield
    finally:
        for group, key, value in replaced:
            group[key] = value


def restore(targets: Sequence[dict[Any, Any]], contents: Sequence[dict[Any, Any]]) -> None:
    for target, content in zip(targets, contents, strict=True):
        target.clear()
        target.update(content)


def first_state(optimizer: torch.optim.Optimizer, like: torch.Tensor) -> State:
    """The state before the first step. Adagrad makes it when it is built, and others in that step."""
    if type(optimizer) is not torch.optim.Adagrad:
        return {}
    return {
        "step": torch.tensor(0.0, device="cpu"),
        "sum": torch.full_like(like, optimizer.defaults["initial_accumulator_value"]),
    }


class Share(NamedTuple):
    """The row-major elements `span` of a tensor with a parameter's shape. They begin at `start` in `stored`."""

    stored: Stored
    start: int
    span: Span

    def position(self, part: Span) -> int:
        return self.start + part.start - self.span.start


class Update(Protocol):
    def adopt(self, states: Mapping[ParamInfo, State]) -> None:
        """Take on parameters, with the full state that the optimizer has for each so far."""

    def step(self, groups: Mapping[ParamInfo, int]) -> Iterator[FlatBuffer]:
        """Update these parameters, each in its group. Yield each flat buffer that changed, alike on all ranks."""

    def held(self, info: ParamInfo) -> State | None:
        """This rank's part of a parameter's state, if it keeps one. What has a value for each element is a `Share`."""

    def speaks_for(self, info: ParamInfo) -> bool:
        """True on one of the ranks that keep a parameter's state."""

    def owner(self, info: ParamInfo) -> int | None:
        """The rank of the shard group that keeps all of a parameter's state, unless that is cut like the weights."""

    def reset(self, info: ParamInfo, other: State, elementwise: Mapping[str, torch.dtype]) -> State:
        """Replace the state that this rank keeps, and return it as `held` does. The caller fills its shares."""

    @property
    def scratch(self) -> int:
        """The bytes of temporary buffers that it keeps."""

    def bytes_by_tier(self) -> dict[str, int]: ...

    def close(self) -> None: ...


class ShardParam(NamedTuple):
    """A tensor that takes a parameter's place in its group. `state` is replaced by what the step leaves."""

    tensor: torch.Tensor
    info: ParamInfo
    group: int
    state: State


class LazyDict(dict[Any, Any]):
    """A dict that calls `fill` before any use. One that a library builds, as a copy of its kind, has none."""

    fill: Callable[[], None] = staticmethod(lambda: None)

    @staticmethod
    def filled_by(fill: Callable[[], None]) -> LazyDict:
        lazy = LazyDict()
        lazy.fill = fill
        return lazy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self.items()),)


def _filling(name: str) -> Callable[..., Any]:
    def method(self: LazyDict, *args: Any, **kwargs: Any) -> Any:
        self.fill()
        return getattr(dict, name)(self, *args, **kwargs)

    return method


for _name in (
    *(
        "__getitem__",
        "__setitem__",
        "__delitem__",
        "__contains__",
        "__iter__",
        "__len__",
        "__eq__",
        "__or__",
        "__ior__",
    ),
    *("__repr__", "get", "setdefault", "pop", "popitem", "keys", "values", "items", "update", "clear", "copy"),
):
    setattr(LazyDict, _name, _filling(_name))


class LazyState(LazyDict):
    """`optimizer.state` between steps (optim/state_view.py). `own` is the dict that the optimizer's step gets."""

    own: Any

    def __missing__(self, key: Any) -> Any:
        return self.own[key] if isinstance(key, str) else self.setdefault(key, {})


def own_state(optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
    """The optimizer's dict of state, which can be read without asking other ranks."""
    return optimizer.state.own if isinstance(optimizer.state, LazyState) else optimizer.state


@contextlib.contextmanager
def with_own_state(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    if not isinstance(shown := optimizer.state, LazyState):
        yield
        return
    optimizer.state = shown.own
    try:
        yield
    finally:
        optimizer.state = shown


@contextlib.contextmanager
def swap_params(optimizer: torch.optim.Optimizer, shard_params: Sequence[ShardParam]) -> Iterator[None]:
    """Let the optimizer see only `shard_params`. Its own groups are changed in place, since wrappers share them."""
    groups = optimizer.param_groups
    keys = "params", "param_names", "fused"
    own: list[State] = [{key: group[key] for key in keys if key in group} for group in groups]
    names: dict[int, str] = {}
    for group in groups:
        if "param_names" in group:
            names.update(zip(map(id, group["params"]), group["param_names"], strict=True))
            group["param_names"] = []
        group["params"] = []
        if can_fuse(optimizer, group):
            group["fused"] = True
    by_tensor = own_state(optimizer)
    try:
        for tensor, info, index, state in shard_params:
            groups[index]["params"].append(tensor)
            if names:
                groups[index]["param_names"].append(names[id(info.parameter)])
            if "step" in state and (groups[index].get("fused") or groups[index].get("capturable")):
                state["step"] = torch.as_tensor(state["step"], dtype=torch.float32, device=tensor.device)
            if state:
                by_tensor[tensor] = state
        with with_own_state(optimizer):
            yield
    finally:
        for group, kept in zip(groups, own, strict=True):
            group.update(kept)
        for tensor, _, _, state in shard_params:
            if (left := by_tensor.pop(tensor, state)) is not state:
                state.clear()
                state.update(left)
