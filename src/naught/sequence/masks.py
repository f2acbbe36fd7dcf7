"""Attention masks that are never made whole.

Note [Tiled masks]
A mask for padding, packed examples or a sliding window has an entry for each pair of tokens. A `TiledMask` keeps the
function that makes it instead. Once for each forward pass it finds the keys that each query sees. A run of queries
that is plainly causal, such as one packed example, then goes to the kernel without a mask. The others go in tiles,
each with the keys that it sees and its part of the mask, and are computed again in backward.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from naught import private
from naught.layout import Span
from naught.sequence.tensor import LazyTensor, on_whole
from naught.zero import guard

# The mask of some sequences of the batch, for some queries and keys. It is boolean, or 0 where a query attends.
MakeMask = Callable[[Span, Span, Span], Tensor]
# Attention of (batch, heads, length, features) tensors. Without a mask it is causal.
MaskedKernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def most_pairs(device: torch.device) -> int:
    """The entries of the largest mask that is made."""
    return 2**27 if device.type == "cuda" else 2**22


class Tile(NamedTuple):
    queries: Span
    keys: Span
    causal: bool  # the keys are the queries, and each sees those up to itself


def tiles_of(first: Tensor, last: Tensor, count: Tensor, pairs: int, squares: bool) -> list[Tile]:
    """Cover one sequence's queries, given the first and last key that each sees, and how many. Pure.

    `squares` allows causal tiles, which may be of any size.
    """
    places = torch.arange(len(first), device="cpu")
    origins = first.where((last == places) & (count == last - first + 1) & squares, -1)
    values, sizes = origins.unique_consecutive(return_counts=True)
    square = (values == sizes.cumsum(0) - sizes) & (sizes > 1)
    values, sizes = values.where(square, -1).repeat_interleave(sizes).unique_consecutive(return_counts=True)
    tiles, start = [], 0
    for origin, size in zip(values.tolist(), sizes.tolist(), strict=True):
        run, start = Span(start, start + size), start + size
        if origin >= 0:
            tiles.append(Tile(run, run, True))
            continue
        widest = int((last - first)[slice(*run)].max()) + 1
        for queries in run.tiles(max(1, min(pairs // (2 * widest), math.isqrt(pairs // 2)))):
            keys = Span(int(first[slice(*queries)].min()), int(last[slice(*queries)].max()) + 1)
            tiles.append(Tile(queries, keys, False))
    return tiles


class TiledMask(LazyTensor):
    """A mask of shape (batch, 1, length, length). Any operation on it makes it whole. See Note [Tiled masks]."""

    _make: MakeMask

    @staticmethod
    def of(make: MakeMask, batch: int, length: int, dtype: torch.dtype, device: torch.device) -> TiledMask:
        mask = private.tensor_without_values(TiledMask, (batch, 1, length, length), dtype, device)
        mask._make = make
        return mask

    def whole(self) -> Tensor:
        return self._whole

    @functools.cached_property
    def _whole(self) -> Tensor:
        return self._make(Span(0, self.shape[0]), Span(0, self.shape[2]), Span(0, self.shape[3]))

    @functools.cached_property
    def _tiles(self) -> list[list[Tile]]:
        """Those of each sequence. This makes the host wait for a GPU."""
        length, pairs, boolean = self.shape[2], most_pairs(self.device), self.dtype is torch.bool
        everything, found = Span(0, length), []
        for row in range(self.shape[0]):
            extents = []
            for queries in everything.tiles(max(1, pairs // length)):
                mask = self._make(Span(row, row + 1), queries, everything)[0, 0]
                seen = (mask if boolean else mask == 0).to(torch.uint8)
                extents.append(torch.stack([seen.argmax(1), length - 1 - seen.flip(1).argmax(1), seen.sum(1)]))
            first, last, count = torch.cat(extents, 1).cpu()
            if boolean:  # a query that sees no key gets zeros. Under an additive mask it averages over all keys
                first, last = (each.where(count > 0, torch.arange(length, device="cpu")) for each in (first, last))
            found.append(tiles_of(first, last, count, pairs, squares=boolean))
        return found

    def attend(self, kernel: MaskedKernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.numel() <= most_pairs(self.device):
            return kernel(query, key, value, self.whole())

        def masked(row: int, tile: Tile, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return kernel(query, key, value, self._make(Span(row, row + 1), tile.queries, tile.keys))

        run = functools.partial(checkpoint, masked, use_reentrant=False) if torch.is_grad_enabled() else masked
        outputs = []
        sequences = zip(self._tiles, query.split(1), key.split(1), value.split(1), strict=True)
        for row, (tiles, *tensors) in enumerate(sequences):
            # The gradient of a slice is as large as the sequence, so a tile takes its own piece where that will do.
            pieces = zip(*(each.split([tile.queries.size for tile in tiles], 2) for each in tensors), strict=True)
            results = [
                kernel(own[0], own[1], own[2], None)
                if tile.causal
                else run(row, tile, own[0], *(each[:, :, slice(*tile.keys)] for each in tensors[1:]))
                for tile, own in zip(tiles, pieces, strict=True)
            ]
            outputs.append(torch.cat(results, 2))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        _, read, written = guard.effects(func, args, kwargs)
        if not any(isinstance(each, TiledMask) for each in read):
            with private.unguarded():
                return func(*args, **kwargs)
        result = on_whole(func, args, kwargs)
        for mask in (each for each in written if isinstance(each, TiledMask)):
            mask._make = functools.partial(_part_of, mask.whole())
            vars(mask).pop("_tiles", None)
        return result


def _part_of(mask: Tensor, rows: Span, queries: Span, keys: Span) -> Tensor:
    return mask[slice(*rows), :, slice(*queries), slice(*keys)]
