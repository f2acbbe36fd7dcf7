"""The built-in GPT as a `LanguageModel`."""

from __future__ import annotations

import json
from pathlib import Path

import torch

import naught
from naught.train.data.batches import TokenBatch
from naught.train.data.tokenizer import Bytes
from naught.train.models.gpt import GPT, VOCABULARY
from naught.train.models.language import ModelShape, sampled
from naught.train.options import Options


class BuiltIn:
    def __init__(self, options: Options) -> None:
        self._arguments = {"layers": options.layers, "width": options.width}
        self._window = options.sequence or 0
        with naught.deferred():
            self.module = GPT(options.layers, options.width, options.dropout)
        self.tokenizer = Bytes()
        parameters = sum(parameter.numel() for parameter in self.module.parameters())
        self.shape = ModelShape(parameters, options.layers, options.width, VOCABULARY)

    def loss(self, batch: TokenBatch) -> torch.Tensor:
        hidden = self.module(batch.inputs, logits=False, positions=batch.positions)
        return naught.chunked_cross_entropy(hidden, self.module.head, batch.labels)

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
