"""A rank's tokens of a tensor, and the logits that are computed from them a tile at a time.

Note [Deferred logits]
A linear layer that widens the tokens outside the blocks, as a head does, is not computed at once. `Parts` keeps its
input, a copy of its weight and the operations that follow, such as a soft cap. Once an operation reduces each token's
logits, all of them run on one tile after the other, and again in backward.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from naught import private
from naught.activations.cross_entropy import chunking
from naught.sequence.group import SequenceGroup
from naught.sequence.tokens import TokenMap, take_rows

Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Parts:
    group: SequenceGroup
    tokens: TokenMap
    source: Tensor  # a row for each of this rank's tokens
    head: tuple[Tensor, ...] = ()  # the weight, and perhaps the bias, of a deferred linear layer
    steps: tuple[Step, ...] = ()  # what follows that layer

    @functools.cached_property
    def empty(self) -> Tensor:
        """No rows, but their features and dtype."""
        with torch.no_grad():
            return self._values(self.source[:0], *self.head)

    @property
    def features(self) -> torch.Size:
        return self.empty.shape[1:] if self.head else self.source.shape[1:]

    @property
    def shape(self) -> torch.Size:
        return self.tokens.shape + self.features

    @property
    def dtype(self) -> torch.dtype:
        return self.empty.dtype if self.head else self.source.dtype

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """All that the values depend on."""
        return self.source, *self.head

    def with_inputs(self, inputs: Sequence[Tensor]) -> Parts:
        return dataclasses.replace(self, source=inputs[0], head=tuple(inputs[1:]))

    def with_rows(self, rows: Tensor) -> Parts:
        return Parts(self.group, self.tokens, rows)

    def detached(self) -> Parts:
        return self.with_inputs([each.detach() for each in self.inputs])

    def selected(self, select: Callable[[Tensor], Tensor]) -> Parts:
        tokens, index = self.tokens.selected(select)
        return dataclasses.replace(self, tokens=tokens, source=take_rows(self.source, index))

    def reshaped(self, tokens: Sequence[int]) -> Parts:
        return dataclasses.replace(self, tokens=self.tokens.reshaped(tokens))

    def then(self, step: Step) -> Parts:
        """Defer an operation on the logits."""
        return dataclasses.replace(self, steps=(*self.steps, step))

    def _values(self, rows: Tensor, *head: Tensor) -> Tensor:
        if head:
            with torch.autocast(rows.device.type, enabled=False):  # the cast was made when the layer was called
                rows = functional.linear(rows, *head)
        return functools.reduce(lambda values, step: step(values), self.steps, rows)

    def rows(self) -> Tensor:
        return self._values(*self.inputs)

    def map(self, function: Callable[..., Any], *others: Tensor) -> Any:
        """Return `function(self.rows(), *others)`, where it treats each row by itself. See Note [Deferred logits]."""
        if not self.head:
            return function(self.source, *others)

        def on_tile(rows: Tensor, *others: Tensor) -> Any:
            return function(self._values(rows, *self.head), *others)

        classes, width = self.head[0].shape
        size = chunking(len(self.source), classes, width, False, self.source.device).chunk
        tiles = zip(*(each.split(size) for each in (self.source, *others)), strict=True)
        run = functools.partial(checkpoint, on_tile, use_reentrant=False) if torch.is_grad_enabled() else on_tile
        return private.tree_map(lambda *pieces: torch.cat(pieces), *(run(*tile) for tile in tiles))

    @property
    def _name(self) -> str:
        return f"a {self.dtype} tensor of shape {tuple(self.shape)}"

    def gathered(self) -> Tensor:
        """The whole tensor. Every rank of the group must ask for it."""
        by_rank = self.group.all_gather(f"the read of {self._name}", self.rows(), self.tokens.counts)
        return take_rows(by_rank, self.tokens.by_rank.argsort()).reshape(self.shape)

    def gradient_of_rows(self, gradient: Tensor) -> Tensor:
        """From each rank's gradient of the whole tensor."""
        by_rank = take_rows(gradient.reshape(self.tokens.shape.numel(), *self.features), self.tokens.by_rank)
        return self.group.reduce_scatter(f"the gradient of {self._name}", by_rank, self.tokens.counts)
