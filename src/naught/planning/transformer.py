"""A plain decoder of any size: what a plan assumes of a model that is given by its number of parameters."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import nn
from torch.nn import functional

from naught.errors import ConfigError

VOCABULARY = 50_257
MOST_LAYERS = 1024
_ASPECT = 128  # of width to layers, about as in GPT-3 and Llama
_DEEPEST = 128  # layers, unless more are asked for


class Layer(nn.Module):
    def __init__(self, width: int, inner: int, heads: int | None) -> None:
        super().__init__()
        if heads is not None:  # unless they are given, there are as many as any tensor degree needs
            self.head_dim = width // heads
        self.step = width // heads if heads else math.gcd(width, 64)
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, inner, bias=False), nn.Linear(inner, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, -1, self.step)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second(x))))


class Transformer(nn.Module):
    """Its forward ends before the head, which is tied to the embedding."""

    tp_plan: ClassVar[Mapping[str, str]] = {
        **{"layers.*.qkv": "qkv_colwise", "layers.*.mix": "rowwise", "layers.*.up": "colwise"},
        **{"layers.*.down": "rowwise", "embedding": "embedding_rowwise", "head": "colwise_gather_output"},
    }

    def __init__(self, layers: int, width: int, vocabulary: int, inner: int, heads: int | None = None) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Layer(width, inner, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embedding.weight
        self.title = f"{layers} layers of width {width}"

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)


def transformer_of(
    parameters: int | None = None,
    layers: int | None = None,
    width: int | None = None,
    heads: int | None = None,
    vocabulary: int | None = None,
) -> Transformer:
    """Return one on the meta device. What is not given gets a usual value, and the MLP's size makes the count exact."""
    if parameters is not None and width is None:
        width = round(math.sqrt(parameters / 12 / layers) if layers else (parameters * _ASPECT / 12) ** (1 / 3))
        if layers is None:
            width = max(math.isqrt(parameters // 12 // _DEEPEST), min(width, math.isqrt(parameters // 24)))
        if vocabulary:
            width = min(width, parameters // vocabulary // 2)
        step = heads or min(128, 2 ** max(0, width.bit_length() - 3))
        width = max(step, width // step * step)
    if width is None or (parameters is None and layers is None):
        raise ConfigError("Give the number of parameters, or both the layers and the width.")
    if heads and width % heads:
        raise ConfigError(f"{heads} heads do not divide a width of {width}. Change one of the two.")
    words = vocabulary or min(VOCABULARY, (parameters or 10**18) // width // 3 + 1)
    inner = 4 * width
    if parameters is not None:
        layers = layers or max(1, round((parameters / width - words) / (12 * width)))
        inner = ((parameters // width - words - 2) // layers - 4 * width - 4) // 2
        if inner < width // 2:
            raise ConfigError(
                f"{layers} layers of width {width} with a vocabulary of {words} have about "
                f"{(12 * layers * width + words) * width:,} parameters, far more than {parameters:,}. Leave one out."
            )
    assert layers is not None
    if layers > MOST_LAYERS:
        raise ConfigError(f"That makes {layers:,} layers, and a plan takes up to {MOST_LAYERS}. Give fewer layers.")
    with torch.device("meta"):
        if parameters is None:
            return Transformer(layers, width, words, inner, heads)
        rest = parameters - width * (words + 2 + layers * (4 * width + 4 + 2 * inner))
        model = Transformer(layers, width, words + rest // width, inner, heads)
        if rest % width:
            model.norm.register_parameter("rest", nn.Parameter(torch.empty(rest % width)))
    return model
