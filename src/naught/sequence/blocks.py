"""Finds the blocks of a model, and runs each on this rank's part of the sequences."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from naught import private
from naught.activations.arguments import copied
from naught.errors import UsageError
from naught.sequence import attention, huggingface, probe
from naught.sequence.attention import CutArgument, SplitCall
from naught.sequence.masks import TiledMask
from naught.sequence.operations import own_random_numbers
from naught.sequence.parts import Parts
from naught.sequence.tensor import SplitTensor
from naught.sequence.tokens import TokenMap

_LISTS = (nn.ModuleList, nn.ModuleDict)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def find_blocks(name: str, root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost stacks that have layers of their own. They need not be the units."""
    total = _size(root)

    def visit(name: str, module: nn.Module, parent: nn.Module | None) -> Iterator[tuple[str, nn.Module]]:
        if isinstance(module, torch.jit.ScriptModule) or next(module.children(), None) is None or not _size(module):
            return
        stacks = any(isinstance(each, (nn.Sequential, *_LISTS)) for each in module.modules())
        is_trunk = stacks and not isinstance(parent, nn.ModuleList) and _size(module) > total / 2
        if isinstance(parent, (nn.Sequential, *_LISTS)) and not isinstance(module, _LISTS) and not is_trunk:
            yield name, module
            return
        for part, child in module.named_children():
            yield from visit(f"{name}.{part}".lstrip("."), child, module)

    return visit(name, root, None)


def sequence_dim(tensor: Tensor, batch: int, length: int) -> int | None:
    """The first dimension of a block's argument that has the sequence's length, unless it is the batch or features."""
    dims = [dim for dim, size in enumerate(tensor.shape) if size == length]
    dims = [dim for dim in dims if dim < tensor.dim() - 1 or not tensor.is_floating_point()]
    dims = dims[1:] if len(dims) > 1 and dims[0] == 0 and batch == length else dims
    return dims[0] if dims and not isinstance(tensor, TiledMask | nn.Parameter) else None


def _replaced(replace: Callable[[Any], Any], value: Any) -> Any:
    """Like `tree_map`, but a list or dict in which nothing changes stays the same object."""
    if isinstance(value, tuple | list):
        items = [_replaced(replace, each) for each in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        named = {key: _replaced(replace, each) for key, each in value.items()}
        return value if all(named[key] is each for key, each in value.items()) else type(value)(**named)
    return replace(value)


class SplitBlock:
    """A block's own forward, between the cut of its arguments and the wrapping of its results."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name, self.module, self.forward = name, module, module.forward
        self._probed: set[tuple[Any, ...]] = set()

    @torch.compiler.disable
    def cut(self, call: SplitCall, tokens: TokenMap, hidden: Tensor, args: Any, kwargs: Any) -> tuple[Tensor, Any, Any]:
        """Return this rank's part of the hidden states, and the arguments with such parts."""
        batch, length, dims = call.batch, sum(call.lengths), {}

        def part_of(value: Any) -> Any:
            if huggingface.is_cache(value) and call.group.size > 1:
                return None  # the model made it by default, and nobody has asked for it
            if isinstance(value, SplitTensor):
                content = value.content()
                if isinstance(content, Parts) and content.tokens.equals(tokens):
                    part = content.rows().unflatten(0, (batch, call.length))
                    dims[id(part)] = 1
                    return part
            if not isinstance(value, Tensor) or isinstance(value, TiledMask):
                return value
            dim = 1 if value is hidden else sequence_dim(value, batch, length)
            whole = value.whole() if isinstance(value, SplitTensor) else value
            if dim is None or call.group.size == 1:
                return whole
            part = call.cut(whole, dim)
            # A view would keep the whole alive, which for the hidden states is what the split is to avoid.
            part = part.clone(memory_format=torch.contiguous_format) if value is hidden else part.contiguous()
            call.arguments += [] if value is hidden else [CutArgument(part, whole, dim)]
            dims[id(part)] = dim
            return part

        parts: dict[int, Any] = {}
        args, kwargs = _replaced(
            lambda each: parts[id(each)] if id(each) in parts else parts.setdefault(id(each), part_of(each)),
            (args, kwargs),
        )
        if call.group.size > 1:
            self._check(call, parts[id(hidden)], dims, args, kwargs)
        return parts[id(hidden)], args, kwargs

    def _check(self, call: SplitCall, hidden: Tensor, dims: dict[int, int], args: Any, kwargs: Any) -> None:
        """Refuse the block unless it treats each token by itself. See Note [Probe]."""
        leaves = private.tree_leaves((args, kwargs))
        key = (self.module.training, *(dims.get(id(each)) for each in leaves if isinstance(each, Tensor)))
        if key in self._probed or private.backward_id() is not None:
            return

        def run(tokens: Tensor) -> tuple[Any, Any]:
            def like_tokens(value: Tensor) -> Tensor:
                if value is hidden:
                    return tokens
                dim = dims.get(id(value))
                if dim != 0 and type(value) is Tensor and value.dim() > 1 and len(value) == call.batch:
                    value = value[:1]
                if dim is not None:  # its entry for one token, for each of them
                    value = value.narrow(dim, value.shape[dim] - 1, 1).repeat_interleave(tokens.shape[1], dim)
                return value

            positional, named = copied((args, kwargs), like_tokens, (Tensor,))
            result = self.forward(*positional, **named)
            return result, [each for each in (*positional, *named.values()) if isinstance(each, list | dict)]

        if (obstacle := probe.probe(self.name, self.module, run, hidden).obstacle) is not None:
            layer = next(name for name, each in self.module.named_modules(prefix=self.name) if each is obstacle.layer)
            raise UsageError(
                f"sequence_parallel cannot split {layer}, a {type(obstacle.layer).__name__}: it {obstacle.reason}, but "
                "each rank has only a part of the sequence. If this is attention, call it through "
                "naught.sequence_attention, with all that depends on positions inside that call or among the block's "
                "arguments. Otherwise leave sequence_parallel at 1; sequence_tile works with any model."
            )
        self._probed.add(key)

    def run(self, call: SplitCall, args: Any, kwargs: Any) -> Any:
        group = call.group
        with _Inside(call if group.size > 1 else None, own_random_numbers(group.device, group.rank, group.size)):
            return self.forward(*args, **kwargs)

    @torch.compiler.disable
    def wrap(self, call: SplitCall, tokens: TokenMap, hidden: Tensor, result: Any) -> Any:
        """Give the block's results their whole shapes."""
        results = [each for each in private.tree_leaves(result) if isinstance(each, Tensor)]
        attention.follow_in_backward(call if call.group.size > 1 else None, hidden, results)
        wholes = {id(each.part): each.whole for each in call.arguments}
        return _replaced(lambda each: wholes[id(each)] if id(each) in wholes else as_split(call, tokens, each), result)


class _Inside:
    """The context of a block's forward. torch.compile traces the forward, but not this."""

    def __init__(self, call: SplitCall | None, random: Any) -> None:
        self._contexts = [attention.attending(call), random]

    @torch.compiler.disable
    def __enter__(self) -> None:
        for each in self._contexts:
            each.__enter__()

    @torch.compiler.disable
    def __exit__(self, *_: object) -> None:
        for each in reversed(self._contexts):
            each.__exit__(None, None, None)


def as_split(call: SplitCall, tokens: TokenMap, value: Any) -> Any:
    """Wrap a tensor that was made in a block, if it has this rank's tokens in one or two leading dimensions."""
    if type(value) is not Tensor:
        return value
    if value.shape[:2] == (call.batch, call.length):
        return SplitTensor.of(Parts(call.group, tokens, value.flatten(0, 1)))
    if value.shape[:1] == (call.batch * call.length,):
        return SplitTensor.of(Parts(call.group, tokens.reshaped([tokens.shape.numel()]), value))
    return value
