"""What one part of a model's forward pass keeps and computes, and how a mesh or tiles change that.

Note [Amounts]
One trace serves every micro-batch and tensor degree. What derives from the sample grows with its rows, and what derives
from a split weight is divided among the tensor ranks until their all-reduce. So an amount is four numbers, indexed by
those two marks.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from torch import nn

from naught.config import Config

ROWS, SPLIT = 1, 2  # the marks of Note [Amounts]
_TILE_WORKING = 1.5  # times what a tile keeps, with its gradients
_zeros = partial(np.zeros, 4)


@dataclass
class Segment:
    """One call of an innermost unit or, without a `module`, what runs between two."""

    module: nn.Module | None
    kept: np.ndarray = field(default_factory=_zeros)  # bytes saved for backward
    working: np.ndarray = field(default_factory=_zeros)  # bytes of temporaries, at the peak of either pass
    norming: np.ndarray = field(default_factory=_zeros)  # all its bytes in the backward of its last hand-written norm
    inputs: np.ndarray = field(default_factory=_zeros)  # bytes that recomputation would keep in their place
    hidden: np.ndarray = field(default_factory=_zeros)  # those of them that grow with the rows, unlike positions
    matmul: np.ndarray = field(default_factory=_zeros)  # operations
    matmul_backward: np.ndarray = field(default_factory=_zeros)
    wide: np.ndarray = field(default_factory=_zeros)  # those of `matmul` that are not in 16 bits
    operands: np.ndarray = field(default_factory=_zeros)  # bytes that the matrix products read and write
    attention: np.ndarray = field(default_factory=_zeros)
    moved: np.ndarray = field(default_factory=_zeros)  # bytes that the other operators read and write
    fused: np.ndarray = field(default_factory=_zeros)  # what is left of those once a compiler has fused them
    operators: np.ndarray = field(default_factory=_zeros)
    summed: np.ndarray = field(default_factory=_zeros)  # bytes of tensor-parallel all-reduces
    sums: np.ndarray = field(default_factory=_zeros)  # their number
    exchanged: np.ndarray = field(default_factory=_zeros)  # bytes of attention's queries, keys, values and output
    dispatched: np.ndarray = field(default_factory=_zeros)  # bytes of the rows that go to experts and come back
    experts: np.ndarray = field(default_factory=_zeros)  # bytes of those experts' weights
    keys: np.ndarray = field(default_factory=_zeros)  # those of `exchanged` that are keys and values
    tiled_kept: np.ndarray = field(default_factory=_zeros)  # those of `kept` that tiles would spare
    tiled_working: np.ndarray = field(default_factory=_zeros)  # what the largest layer that can be tiled keeps
    tiled_matmul: np.ndarray = field(default_factory=_zeros)  # the operations of those layers


_AMOUNTS = [each.name for each in dataclasses.fields(Segment)][1:]


def runs_in_tiles(tokens: float, config: Config) -> bool:
    """Whether a rank's part of a micro-batch of so many tokens is more than one tile."""
    return config.tile_tokens is not None and tokens / config.sequence_parallel > config.tile_tokens


def scaled(segments: Sequence[Segment], rows: float, tokens: float, key_heads: int, config: Config) -> Segment:
    """A trace as one `Segment`, whose amounts have an entry for each segment, on one rank of the mesh.

    A micro-batch has `rows` times the sample's rows, and `tokens` in all.
    """
    tensor, sequence, experts = config.tensor_parallel, config.sequence_parallel, config.expert_parallel
    scales = np.array([1, rows / sequence, 1 / tensor, rows / sequence / tensor])
    costs = Segment(None, *(np.array([getattr(each, name) for each in segments]) @ scales for name in _AMOUNTS))
    costs.working = np.maximum(costs.working, costs.norming - costs.kept)
    if config.tile_tokens and runs_in_tiles(tokens, config):
        # One tile of one layer is computed again at a time. What is left is the backward of attention.
        tile = costs.tiled_working * config.tile_tokens * sequence / tokens
        working = np.maximum(tile * _TILE_WORKING + 2 * costs.hidden, costs.exchanged + costs.hidden)
        costs.working = np.where(costs.tiled_working > 0, working, costs.working)
        costs.kept, costs.matmul_backward = costs.kept - costs.tiled_kept, costs.matmul_backward + costs.tiled_matmul
    if sequence > 1:
        # Ranks that share a key-value head each get a copy of it. The output is kept both by head and by token.
        copies = costs.keys * max(0, sequence * tensor / max(tensor, key_heads) - 1)
        costs.kept = costs.kept + copies + (costs.exchanged - costs.keys) / 2
        costs.exchanged = costs.exchanged + copies
    if experts > 1:  # the results are kept by the experts' rank and by the tokens', and copied on their way
        costs.kept, costs.working = costs.kept + costs.dispatched / 2, costs.working + costs.dispatched
        costs.operands = np.maximum(0, costs.operands - costs.experts * (1 - 1 / experts))
    return costs
