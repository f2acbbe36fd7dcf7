"""What a language model's head and loss cost. The chunked loss does not grow with the rows, so no trace could tell."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from naught.activations.cross_entropy import _rows as chunk_rows


@dataclass(frozen=True)
class Logits:
    head: nn.Linear
    sequence: int
    chunked: bool

    def costs(self, rows: int, tensor: int, dtype: torch.dtype, device: torch.device) -> dict[str, float]:
        """The amounts of a `Segment`. Those of memory cover the head's own gradient."""
        tokens, (classes, width), size = rows * self.sequence, self.head.weight.shape, dtype.itemsize
        classes, learns = -(-classes // tensor), self.head.weight.requires_grad
        product, matrix = 2 * tokens * classes * width, classes * width
        costs = {"operators": 20, "sums": 1, "summed": 8 * tokens * tensor}
        if not self.chunked:
            # The log-probabilities in fp32, and in backward their gradient and that of the logits.
            working = max((8 if tensor == 1 else 12) * tokens * classes, matrix * size * learns)
            memory = {"kept": 4 * tokens * classes, "working": working, "moved": 12 * tokens * classes}
            return {**costs, **memory, "matmul": product, "matmul_backward": product * (1 + learns)}
        chunk = chunk_rows(tokens, classes, device)
        # In 16 bits there is a copy in fp32, and the head's gradient is added up through a temporary in each dtype.
        buffers = chunk * classes * size + (size < 4) * (4 * chunk * classes + learns * 6 * min(matrix, 2**22))
        return {
            **costs,
            "kept": tokens * width * size + 4 * matrix * learns,
            "working": max(buffers, matrix * size * learns * (size < 4)),
            "moved": 12 * tokens * classes,
            "matmul": product * (2 + learns),
        }
