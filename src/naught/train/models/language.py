"""What the trainer needs of a language model, and the built-in GPT in those terms."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import nn

import naught
from naught.train.data.batches import TokenBatch
from naught.train.data.tokenizer import Bytes, Tokenizer
from naught.train.models.gpt import GPT, VOCABULARY
from naught.train.options import Options

TEMPERATURE = 0.7
TOP_K = 40


@dataclass(frozen=True)
class Shape:
    parameters: int
    layers: int
    width: int
    vocabulary: int
    context: int | None = None  # The longest sequence, if there is a limit.
    trained: int | None = None  # The parameters that are trained, if some are frozen.


class LanguageModel(Protocol):
    """A model whose weights come into being when `module` is sharded."""

    @property
    def module(self) -> nn.Module: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def shape(self) -> Shape: ...

    def loss(self, batch: TokenBatch) -> torch.Tensor:
        """Return the mean cross entropy over the batch's tokens."""

    def next_logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return each row's logits for the token after its last."""

    def generate(self, prompt: torch.Tensor, count: int) -> torch.Tensor:
        """Return a prompt of one row, followed by up to `count` sampled tokens."""

    def save_companions(self, folder: Path) -> None:
        """Write the files that it takes, beside exported weights, to use them."""


def sampled(logits: torch.Tensor) -> torch.Tensor:
    """Return a column with one token for each row of logits."""
    best = logits.float().topk(min(TOP_K, logits.shape[1]))
    return best.indices.gather(1, torch.multinomial((best.values / TEMPERATURE).softmax(-1), 1))


class BuiltIn:
    def __init__(self, options: Options) -> None:
        self._arguments = {"layers": options.layers, "width": options.width}
        self._window = options.sequence or 0
        with naught.deferred():
            self.module = GPT(options.layers, options.width, options.dropout)
        self.tokenizer = Bytes()
        parameters = sum(parameter.numel() for parameter in self.module.parameters())
        self.shape = Shape(parameters, options.layers, options.width, VOCABULARY)

    def loss(self, batch: TokenBatch) -> torch.Tensor:
        return naught.chunked_cross_entropy(self.module(batch.inputs, logits=False), self.module.head, batch.labels)

    def next_logits(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.module(tokens[:, -self._window :])[:, -1]

    def generate(self, prompt: torch.Tensor, count: int) -> torch.Tensor:
        tokens = prompt
        for _ in range(count):
            tokens = torch.cat([tokens, sampled(self.next_logits(tokens))], 1)
        return tokens

    def save_companions(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self._arguments) + "\n")


def open_model(options: Options) -> LanguageModel:
    """Return the model that `options` name. It holds no weights yet."""
    # The seed decides the initial weights; the engine makes them the same for any number of ranks.
    torch.manual_seed(options.seed % 2**64)
    if options.model is None:
        return BuiltIn(options)
    from naught.train.models.pretrained import Pretrained

    return Pretrained(options.model, options)
