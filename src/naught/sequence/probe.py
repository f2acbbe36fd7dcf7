"""Finds out whether a module treats each token by itself, apart from its attention.

Note [Probe]
The module runs twice on a few copies of one token, with a stand-in for attention that mixes nothing:
- All copies must give the same result, at either length. Positions that are counted inside the module, convolutions,
  recurrences and a capacity for each expert fail here.
- In the second run one token is NaN, and no other result may be. That shows any mixing, however weak, and even through
  weights that are still zero.
Random draws are made constant meanwhile, and the runs leave no trace in the module.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from naught import private
from naught.activations.snapshot import Snapshot
from naught.activations.store import version
from naught.errors import NaughtError
from naught.sequence import attention
from naught.sequence.attention import Kernel
from naught.sequence.tensor import without_values

LONG, SHORT, POISONED = 257, 13, 6  # primes, so that no other dimension is mistaken for the tokens
_TRIES = 3  # a router may tip over by rounding alone, for an unlucky token
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 3e-2

# Given the hidden states, calls the module. Returns its result, and the arguments that it may have written to.
Call = Callable[[Tensor], tuple[Any, Any]]


class Obstacle(NamedTuple):
    layer: nn.Module
    reason: str
    certain: bool = True


class Verdict(NamedTuple):
    obstacle: Obstacle | None
    tileable: bool = False  # whether it has no attention, leaves its input alone and returns one tensor for it


class _Found(Exception):
    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


def is_foreign(hook: Callable[..., Any]) -> bool:
    return not getattr(getattr(hook, "func", hook), "__module__", "").startswith("naught.")


def is_running() -> bool:
    return isinstance(attention.current(), _Trial)


def probe(name: str, module: nn.Module, call: Call, like: Tensor) -> Verdict:
    """`like` is an input of shape (batch, length, ...). This makes the host wait for a GPU."""
    for seed in range(_TRIES):
        random = torch.Generator().manual_seed(seed)
        token = torch.randn(1, 1, *like.shape[2:], generator=random, device="cpu", dtype=torch.float32)
        token = token.to(like.device, like.dtype)
        try:
            first = _Trial(name, module, LONG).play(call, token)
            second = _Trial(name, module, SHORT, first).play(call, token)
        except _Found as found:
            if found.obstacle.certain or seed == _TRIES - 1:
                return Verdict(found.obstacle)
        else:
            break
    return Verdict(None, first.tileable and second.tileable)


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in private.tree_leaves(value) if type(each) is Tensor and each.layout is torch.strided]


def _differs(values: Tensor, expected: Tensor, tolerance: float) -> bool:
    values, expected = (each.flatten(1).float().nan_to_num(0, 0, 0) for each in (values, expected))
    return bool(((values - expected).norm(dim=1) > tolerance * expected.norm(dim=1)).any())


class _Trial:
    """One of the two runs. See Note [Probe]."""

    def __init__(self, name: str, module: nn.Module, length: int, first: _Trial | None = None) -> None:
        self._name, self._module, self._length, self._first = name, module, length, first
        self._open = [module]  # the layers that are running
        self._positions = WeakIdKeyDictionary()  # the integer tensors that only count the tokens
        self._tolerance = _TOLERANCE
        self.rows: list[Tensor] = []  # the first token of each tensor that was checked
        self.buffers: list[tuple[nn.Module, Tensor]] = []
        self.tileable = True

    def play(self, call: Call, token: Tensor) -> _Trial:
        hidden = token.expand(1, self._length, *token.shape[2:]).clone()
        if self._first is not None:
            hidden[:, POISONED] = torch.nan
        written = version(hidden)
        with self._without_trace(token.device):
            before = {id(each) for _, each in self._attributes()}
            try:
                with attention.attending(self), private.dispatch_mode(self._on_operator):
                    result, arguments = call(hidden)
            except (_Found, NaughtError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                raise self._found(f"fails on a part of the sequence ({type(error).__name__}: {error})") from error
            self._check(result)
            self._check_the_rest(result, arguments, before)
        self.tileable &= type(result) is Tensor and result.shape[:2] == hidden.shape[:2] and version(hidden) == written
        return self

    def _found(self, reason: str, certain: bool = True, layer: nn.Module | None = None) -> _Found:
        return _Found(Obstacle(layer or self._open[-1], reason, certain))

    def _attributes(self) -> list[tuple[nn.Module, Tensor]]:
        return [(layer, each) for layer in self._module.modules() for each in _tensors(vars(layer))]

    @contextlib.contextmanager
    def _without_trace(self, device: torch.device) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.random.fork_rng([device] * (device.type == "cuda")))
            stack.enter_context(Snapshot(self._module, []).restored())
            for layer in self._module.modules():
                stack.enter_context(private.hiding_forward_hooks(layer, is_foreign))
                for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
                    stack.callback(setattr, layer, name, buffer)
                    setattr(layer, name, buffer.detach().clone())
                if layer is not self._module:
                    stack.callback(nn.Module.register_forward_pre_hook(layer, self._enter).remove)
                    stack.callback(nn.Module.register_forward_hook(layer, self._leave).remove)
            yield

    def _enter(self, layer: nn.Module, args: Any) -> None:
        self._check(args)
        self._open.append(layer)

    def _leave(self, layer: nn.Module, args: Any, result: Any) -> None:
        self._check(result)
        self._open.pop()

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, args: Any, kwargs: Any) -> Tensor:
        self.tileable = False
        attention.check_layout(self._name, 1, self._length, query, key, value)
        self._check([each.transpose(1, 2) for each in (query, key, value)])
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
        return value + (query.mean(-1, keepdim=True) + key.mean(-1, keepdim=True)).to(value.dtype)

    def _check(self, value: Any) -> None:
        """Look at the tensors that have the tokens as their second dimension."""
        for tensor in _tensors(value):
            if tensor.shape[:2] != (1, self._length) or not tensor.is_floating_point() or not tensor.numel():
                continue
            rows = tensor.reshape(self._length, -1)
            self._tolerance = _HALF_TOLERANCE if tensor.itemsize < 4 else self._tolerance
            if self._first is not None:
                rows = torch.cat([rows[:POISONED], rows[POISONED + 1 :]])
                earlier = self._first.rows[len(self.rows) : len(self.rows) + 1]
                if rows.isnan().any() and not any(each.isnan().any() for each in earlier):
                    raise self._found("mixes positions outside attention")
                if any(each.shape == rows[:1].shape and _differs(rows[:1], each, self._tolerance) for each in earlier):
                    raise self._found("depends on the length of the sequence", certain=False)
            if _differs(rows, rows[:1], self._tolerance):
                raise self._found("mixes positions outside attention, or depends on them", certain=False)
            self.rows.append(rows[:1].clone())

    def _check_the_rest(self, result: Any, arguments: Any, before: set[int]) -> None:
        """What depends on the tokens must be returned for each of them: anything else would cover only a part."""
        layers = self._module.modules()
        self.buffers = [(layer, each) for layer in layers for each in _tensors(list(layer.buffers(recurse=False)))]
        if self._first is None:
            return
        reason = "keeps or returns a value that depends on several tokens, such as a statistic or an auxiliary loss"
        per_token = (1, self._length), (self._length,)
        returned = [
            each for each in _tensors(result) if each.shape[:2] not in per_token and each.shape[:1] not in per_token
        ]
        kept = [(layer, each) for layer, each in self._attributes() if id(each) not in before]
        for layer, tensor in [*kept, *((self._module, each) for each in [*returned, *_tensors(arguments)])]:
            if tensor.isnan().any():
                raise self._found(reason, layer=layer)
        for (layer, now), (_, then) in zip(self.buffers, self._first.buffers, strict=False):
            if now.shape != then.shape or not ((now == then) | (now.isnan() & then.isnan())).all():
                raise self._found(reason, layer=layer)

    def _on_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, result = private.operator_name(operator), operator(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in operator.tags:
            if name == "native_dropout":
                result = args[0].clone(), result[1].fill_(True)
            drawn = result[0] if name == "native_dropout" else result
            if isinstance(drawn, Tensor) and drawn.numel() == 1 and drawn.dtype is not torch.int64:  # that is a seed
                raise self._found("draws one random number for a whole sequence, as stochastic depth does")
            if isinstance(result, Tensor):
                result.fill_(0.5 if result.is_floating_point() else result.dtype is torch.bool)
        if name == "cumsum" and self._length == LONG and args[0].dim() and args[0].shape[args[1]] % LONG == 0:
            # A capacity that so few tokens do not exceed would not show in the result.
            raise self._found("mixes positions outside attention, in a running count or sum over the tokens")
        # A function of the position may be constant at these lengths, so counted positions must stay indices.
        inputs = [each for each in _tensors((args, kwargs)) if each.dim()]
        counted = name == "arange" and result.numel() == self._length
        if isinstance(result, Tensor) and (counted or (inputs and all(each in self._positions for each in inputs))):
            if not result.is_floating_point():
                self._positions[result] = True
            elif not without_values(operator):
                raise self._found("computes with positions that it counts itself")
        return result
