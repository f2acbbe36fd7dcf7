"""What the trainer needs of a language model."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import nn

from naught.train.data.batches import TokenBatch
from naught.train.data.tokenizer import Tokenizer

TEMPERATURE = 0.7
TOP_K = 40


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    layers: int
    width: int
    vocabulary: int
    context: int | None = None  # The longest sequence, if there is a limit.
    trained: int | None = None  # The parameters that are trained, if some are frozen.


class LanguageModel(Protocol):
    """A model whose weights are materialized when `module` is sharded."""

    @property
    def module(self) -> nn.Module: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def shape(self) -> ModelShape: ...

    def loss(self, batch: TokenBatch) -> torch.Tensor:
        """Return the mean cross entropy over the batch's tokens. Its labels may be on the CPU."""

    def next_logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return each row's logits for the token after its last."""

    def generate(self, prompt: torch.Tensor, count: int) -> torch.Tensor:
        """Return a prompt of one row, followed by up to `count` sampled tokens."""

    def save_companions(self, folder: Path) -> None:
        """Write the files that exported weights need beside them, such as the tokenizer."""


def sampled(logits: torch.Tensor) -> torch.Tensor:
    """Return a column with one token for each row of logits."""
    best = logits.float().topk(min(TOP_K, logits.shape[1]))
    return best.indices.gather(1, torch.multinomial((best.values / TEMPERATURE).softmax(-1), 1))
