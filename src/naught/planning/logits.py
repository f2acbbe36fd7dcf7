"""What a language model's head and loss cost. The chunked loss does not grow with the rows, so no trace could tell."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import nn

from naught.activations.cross_entropy import chunking


@dataclass(frozen=True)
class Logits:
    head: nn.Linear
    sequence: int
    chunked: bool

    def costs(self, rows: float, tensor: int, dtype: torch.dtype, device: torch.device) -> dict[str, float]:
        """The amounts of a `Segment`. Those of memory cover the head's own gradient."""
        tokens, (classes, width), size = math.ceil(rows * self.sequence), self.head.weight.shape, dtype.itemsize
        classes, learns = -(-classes // tensor), self.head.weight.requires_grad
        product, matrix = 2 * tokens * classes * width, classes * width
        costs: dict[str, float] = {"operators": 20, "sums": 1, "summed": 8 * tokens * tensor}
        if not self.chunked:
            # The log-probabilities in fp32, and in backward their gradient and that of the logits.
            working = max((8 if tensor == 1 else 12) * tokens * classes, matrix * size * learns)
            memory = {"kept": 4 * tokens * classes, "working": working, "moved": 12 * tokens * classes}
            products = {"matmul": product, "matmul_backward": product * (1 + learns), "wide": product * (size > 2)}
            return costs | memory | products
        widens = learns and size < 4
        chunk, group, tile = chunking(tokens, classes, width, widens, device)
        logits, in_fp32 = group * classes * size, (size < 4) * 4 * chunk * classes
        if group >= tokens:  # one product makes the head's gradient, once the fp32 buffer is freed
            gradient = matrix * size * learns
            working = logits + max(0, in_fp32 - gradient)
        else:  # it is summed in fp32, through a temporary in each dtype, and cast in backward
            gradient = max(4, size) * matrix * learns
            working = max(logits + in_fp32 + widens * 6 * min(matrix, tile * width), widens * matrix * size)
        return {
            **costs,
            "kept": tokens * width * size + gradient,
            "working": working,
            "moved": 12 * tokens * classes,
            "matmul": product * (2 + learns),
            "wide": product * (2 + learns) * (size > 2),
        }
