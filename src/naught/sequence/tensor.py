"""The tensors that stand for split activations outside the blocks.

Note [Split tensors]
Between the blocks, and in what the model returns, an activation is a `SplitTensor`. It has the whole shape, so the
model makes positions and masks as it always does, but holds only this rank's tokens. An operation that treats each
token by itself, or only picks tokens, runs on those (sequence/operations.py). Any other gathers the tensor first,
which is always right. A block takes the rank's part out, and computes on plain tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from naught import private
from naught.errors import UsageError
from naught.sequence import operations
from naught.sequence.parts import Parts
from naught.zero import guard

_SEE_THE_GRADIENT = {"register_hook", "retain_grad"}
_VIEWS = {"__getitem__", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "detach"}


class _Aliases:
    """A tensor and its views. They share no memory, so a write to one leaves the others out of date."""

    writes = 0


def without_values(func: Any) -> bool:
    """Whether an operator takes no more than the shape, dtype and device of its first argument."""
    name = private.operator_name(func)
    return name.startswith("new_") or name.endswith("_like")


class LazyTensor(Tensor):
    """A tensor that has a shape but no memory, and can make its values."""

    def whole(self) -> Tensor:
        raise NotImplementedError

    def _values(self) -> Tensor:
        return self.whole()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For code that bypasses `__torch_function__`. Autograd has recorded the operation on the wrapper."""
        kwargs = kwargs or {}
        if without_values(func):
            like = args[0]
            return func(torch.empty((), dtype=like.dtype, device=like.device).expand(like.shape), *args[1:], **kwargs)
        if any(isinstance(each, LazyTensor) for each in private.written_arguments(func, args, kwargs)):
            raise UsageError(f"{func} cannot write to a tensor that naught has split or tiled. Write to a copy.")
        args, kwargs = private.tree_map_only(LazyTensor, lambda each: each._values(), (args, kwargs))
        return func(*args, **kwargs)


def made_whole(value: Any) -> Any:
    return value.whole() if isinstance(value, LazyTensor) else value


def on_whole(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = private.tree_map(made_whole, (args, kwargs))
    return func(*args, **kwargs)


class SplitTensor(LazyTensor):
    """See Note [Split tensors]."""

    _content: Parts | Tensor  # the latter once it has been gathered
    _aliases: _Aliases
    _writes: int
    _node: Any  # its `grad_fn` for as long as only naught has attached it to a graph

    @staticmethod
    def of(parts: Parts, aliases: _Aliases | None = None) -> SplitTensor:
        tensor = private.tensor_without_values(SplitTensor, parts.shape, parts.dtype, parts.source.device)
        tensor._aliases = aliases or _Aliases()
        tensor._hold(parts)
        return tensor

    def _hold(self, content: Parts | Tensor) -> None:
        inputs = content.inputs if isinstance(content, Parts) else (content,)
        with private.unguarded():
            if torch.is_grad_enabled() and any(each.requires_grad for each in inputs):
                _Attach.apply(self, content, *inputs)
            elif not self.requires_grad:
                content = content.detached() if isinstance(content, Parts) else content.detach()
            self._content, self._writes, self._node = content, self._aliases.writes, self.grad_fn

    def content(self) -> Parts | Tensor:
        """What to compute with."""
        if self._writes != self._aliases.writes:
            raise UsageError(
                f"This tensor of shape {tuple(self.shape)} is split over a sequence group, and was changed in place "
                "through a view, which naught cannot follow. Use the operation's out-of-place form."
            )
        content = self._content
        with private.unguarded():
            if not self.requires_grad or (self.grad_fn is not None and self.grad_fn is self._node):
                return content
            # A reentrant checkpoint, say, has made it a leaf or an output of its own.
            values = content.rows() if isinstance(content, Parts) else content
            values = _ThroughWrapper.apply(self, content, values.detach())
            return content.with_rows(values) if isinstance(content, Parts) else values

    def whole(self) -> Tensor:
        """Gather it, once. Every rank of the group must do so."""
        if isinstance(parts := self._content, Parts):
            with torch.enable_grad():
                whole = parts.gathered()
            if whole.requires_grad != any(each.requires_grad for each in parts.inputs):
                return whole  # below autograd, or in inference mode: later uses need a graph
            self._content = whole
        content = self.content()
        assert isinstance(content, Tensor)
        return content

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, read, written = guard.effects(func, args, kwargs)
        if name not in _SEE_THE_GRADIENT and not any(isinstance(each, SplitTensor) for each in read):
            with private.unguarded():
                return func(*args, **kwargs)
        targets = [each for each in written if isinstance(each, SplitTensor)]
        contents = private.tree_map(lambda each: each.content() if isinstance(each, cls) else each, (args, kwargs))
        result: Any = NotImplemented
        # A write to a part makes a new tensor, which would have no graph while autograd is off.
        recorded = torch.is_grad_enabled() or not any(each.requires_grad for each in targets)
        if not written or (len(targets) == len(written) == 1 and args and targets[0] is args[0] and recorded):
            result = operations.on_parts(name, func, contents[0], contents[1], in_place=bool(written))
        if name in _VIEWS - {"__getitem__"} and isinstance(result, Parts) and not result.features:
            result = NotImplemented  # it has one number for each token, and the result must be a true view
        if result is NotImplemented:
            result = on_whole(func, args, kwargs)
            for target in targets:
                target._write(target.whole())
            return result
        if targets:
            return targets[0]._write(result)
        if args and result is contents[0][0]:
            return args[0]
        aliases = args[0]._aliases if name in _VIEWS else None
        return private.tree_map(lambda each: _shown(each, aliases), result)

    def _write(self, content: Parts | Tensor) -> SplitTensor:
        self._aliases.writes += 1
        self._hold(content)
        return self

    def _values(self) -> Tensor:
        content = self._content
        return content.detached().gathered() if isinstance(content, Parts) else content.detach()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"SplitTensor of shape {tuple(self.shape)} and {self.dtype}, of which this rank has a part"

    def __format__(self, format_spec: str) -> str:
        return repr(self)


def _shown(value: Any, aliases: _Aliases | None) -> Any:
    """A result with one number for each token is small, and comes back whole."""
    if not isinstance(value, Parts):
        return value
    stays = value.tokens.shape and (value.features or aliases is not None)
    return SplitTensor.of(value, aliases) if stays else value.gathered()


class _Attach(torch.autograd.Function):
    """Puts the wrapper into the graph, for an autograd function that is given it and returns a whole gradient."""

    @staticmethod
    def forward(ctx: Any, wrapper: SplitTensor, content: Parts | Tensor, *inputs: Tensor) -> Tensor:
        ctx.parts = content.detached() if isinstance(content, Parts) else None
        ctx.mark_dirty(wrapper)
        ctx.set_materialize_grads(False)
        return wrapper

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        parts, needs = ctx.parts, ctx.needs_input_grad[2:]
        if gradient is None:
            return (None,) * (2 + len(needs))
        if parts is None:
            return None, None, gradient
        gradient = parts.gradient_of_rows(gradient)
        if not parts.head:
            return None, None, gradient
        inputs = [each.detach().requires_grad_(needed) for each, needed in zip(parts.inputs, needs, strict=True)]
        with torch.enable_grad():
            found = iter(
                torch.autograd.grad(parts.with_inputs(inputs).rows(), [e for e in inputs if e.requires_grad], gradient)
            )
        return None, None, *(next(found) if needed else None for needed in needs)


class _ThroughWrapper(torch.autograd.Function):
    """Gives the gradient of a wrapper's values to the wrapper, with zeros for the other ranks' tokens."""

    @staticmethod
    def forward(ctx: Any, wrapper: SplitTensor, content: Parts | Tensor, values: Tensor) -> Tensor:
        ctx.tokens = content.tokens if isinstance(content, Parts) else None
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if (tokens := ctx.tokens) is not None:
            whole = gradient.new_zeros(tokens.shape.numel(), *gradient.shape[1:])
            gradient = whole.index_copy_(0, tokens.mine.to(gradient.device), gradient).unflatten(0, tokens.shape)
        return gradient, None, None
