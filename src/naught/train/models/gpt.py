"""The built-in GPT: a small decoder over bytes, with rotary positions and a tied head."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import nn
from torch.nn import functional

from naught.errors import ConfigError
from naught.sequence.attention import sequence_attention

HEAD_SIZE = 32
VOCABULARY = 256


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    return torch.addcmul(x * cos, x.roll(HEAD_SIZE // 2, -1), sin)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_dim = HEAD_SIZE
        self.q = nn.Linear(width, width, bias=False)
        self.k = nn.Linear(width, width, bias=False)
        self.v = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        # The number of heads follows from the shapes, so that a tensor-parallel rank can hold some of them.
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = _rotated(q, cos, sin), _rotated(k, cos, sin)
        mixed = sequence_attention(functional.scaled_dot_product_attention, q, k, v, mask, is_causal=mask is None)
        return self.out(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(functional.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = MLP(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), cos, sin, mask))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    tp_plan: ClassVar[Mapping[str, str]] = {
        **{f"blocks.*.{layer}": "colwise" for layer in ("attention.q", "attention.k", "attention.v", "mlp.up")},
        **{f"blocks.*.{layer}": "rowwise" for layer in ("attention.out", "mlp.down")},
        "embedding": "embedding_rowwise",
        "head": "colwise_gather_output",
    }

    def __init__(self, layers: int, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        if width % HEAD_SIZE:
            raise ConfigError(f"--width must be a multiple of {HEAD_SIZE}, the size of an attention head, not {width}.")
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                # Layers that add to the residual stream start smaller, so that depth does not inflate it.
                adds = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(parameter, std=0.4 / math.sqrt(width * (2 * layers if adds else 1)))

    def forward(self, tokens: torch.Tensor, logits: bool = True, positions: torch.Tensor | None = None) -> torch.Tensor:
        """Return the logits for the token after each one, or without `logits` the input of the head.

        In packed rows, `positions` start again at 0 with each example, and no example attends to another.
        """
        x, mask = self.embedding(tokens), None
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=x.device)
        else:
            positions = positions[:, None]  # The same for every head.
            examples = (positions == 0).cumsum(-1)
            mask = (examples[..., None] == examples[..., None, :]).tril()
        frequencies = 10_000 ** -(torch.arange(0, HEAD_SIZE, 2, device=x.device) / HEAD_SIZE)
        angles = positions[..., None] * frequencies
        cos, sin = angles.cos().tile(2).to(x.dtype), torch.cat([-angles.sin(), angles.sin()], -1).to(x.dtype)
        for block in self.blocks:
            x = block(x, cos, sin, mask)
        x = self.norm(x)
        return self.head(x) if logits else x
