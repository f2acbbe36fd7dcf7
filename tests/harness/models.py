"""Tiny models, their losses, and optimizers that show a wrong gradient."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 37


def device_of(model):
    return next(model.parameters()).device


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


def adamw(model):
    """A tiny eps would magnify rounding, and hide the gradient's scale."""
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-2, weight_decay=0.1)


def mlp():
    """Odd sizes, and a bias smaller than the number of ranks."""
    return nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 11), nn.LayerNorm(11), nn.Tanh(), nn.Linear(11, 1))


def regression(model, generator, *_):
    x, y = (torch.randn(5, width, generator=generator).to(device_of(model)) for width in (7, 1))
    return F.mse_loss(model(x).float(), y)


def convnet():
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.Tanh())

    return nn.Sequential(block(3, 5), block(5, 6), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 3))


def classification(model, generator, *_):
    images, labels = torch.randn(4, 3, 6, 6, generator=generator), torch.randint(3, (4,), generator=generator)
    return F.cross_entropy(model(images.to(device_of(model))).float(), labels.to(device_of(model)))


def llama(layers=3, **overrides):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 28, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**{"vocab_size": VOCABULARY, "num_hidden_layers": layers, **sizes} | overrides)
    return LlamaForCausalLM(config)


def gpt2(layers=3, **overrides):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 16, "n_head": 2, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return GPT2LMHeadModel(GPT2Config(**{"vocab_size": VOCABULARY, "n_layer": layers, **sizes, **dropout} | overrides))


def language(model, generator, *_):
    ids = torch.randint(VOCABULARY, (2, 9), generator=generator).to(device_of(model))
    return model(input_ids=ids, labels=ids, use_cache=False).loss


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width + 1), nn.Linear(2 * width + 1, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Stack(nn.Module):
    """A model of plain torch for `regression`, whose blocks run in the order given."""

    def __init__(self, depth=4, width=6):
        super().__init__()
        self.first = nn.Linear(7, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.last = nn.Linear(width, 1)

    def forward(self, x, order=None):
        x = self.first(x)
        for index in range(len(self.blocks)) if order is None else order:
            x = self.blocks[index](x)
        return self.last(x)


FAMILIES = {
    "mlp": (mlp, regression),
    "convnet": (convnet, classification),
    "llama": (llama, language),
    "gpt2": (gpt2, language),
}
