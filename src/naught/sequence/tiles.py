"""Runs the layers of a block that treat each token by itself, such as its MLP and norms, a tile of tokens at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from naught import private
from naught.errors import UsageError
from naught.sequence import probe


def may_tile(layer: nn.Module) -> bool:
    """One of torch's own layers keeps no more than its input anyway."""
    single = type(layer).__module__.startswith("torch.nn.") and next(layer.children(), None) is None
    return not single and not isinstance(layer, torch.jit.ScriptModule) and next(layer.parameters(), None) is not None


class TiledLayer:
    """Replaces a layer's forward. Only a tile's input is kept, and backward computes the tile again.

    `scope()` makes the layer's weights readable.
    """

    def __init__(self, layer: nn.Module, tokens: int, scope: Callable[[], AbstractContextManager[Any]]) -> None:
        self._layer, self._tokens, self._scope, self._forward = layer, tokens, scope, layer.forward
        self._tileable: dict[bool, bool] = {}  # in training and in evaluation

    def wrapped(self) -> Callable[..., Any]:
        @functools.wraps(self._forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            single = len(args) == 1 and not kwargs and type(hidden := args[0]) is Tensor and hidden.dim() >= 3
            if single and hidden.shape[0] * hidden.shape[1] > self._tokens and hidden.is_floating_point():
                return self._run(hidden)
            return self._forward(*args, **kwargs)

        return forward

    @torch.compiler.disable
    def _run(self, hidden: Tensor) -> Any:
        if probe.is_running() or self._is_watched() or not self._suits(hidden):
            return self._forward(hidden)
        run = functools.partial(checkpoint, self._tile, use_reentrant=False) if torch.is_grad_enabled() else self._tile
        return torch.cat([run(tile) for tile in hidden.split(max(1, self._tokens // len(hidden)), 1)], 1)

    def _tile(self, hidden: Tensor) -> Tensor:
        with self._scope():
            return self._forward(hidden.contiguous())

    def _is_watched(self) -> bool:
        """A hook on an inner layer, such as the one that collects a router's logits, must see all tokens at once."""
        inner = (each for each in self._layer.modules() if each is not self._layer)
        return any(probe.is_foreign(hook) for each in inner for hook, _ in private.forward_hooks(each))

    def _suits(self, hidden: Tensor) -> bool:
        layer = self._layer
        if layer.training not in self._tileable:
            try:
                verdict = probe.probe("", layer, lambda each: (self._forward(each), None), hidden)
            except UsageError:  # its attention is of a kind that cannot be split
                verdict = probe.Verdict(None)
            self._tileable[layer.training] = verdict.tileable
        return self._tileable[layer.training]
