"""Finds out what a Hugging Face model does between its last hidden state and its logits.

Gemma caps its logits, Cohere and Granite scale them, BERT's head is a small network, and each names its settings
differently. So the model is probed: its own `forward` runs with stubs for the trunk and the head.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_SMALL, _HUGE = 2.0**-20, 2.0**60  # Logits that no soft cap changes, and that saturate any.


@dataclass(frozen=True)
class Head:
    """The logits are `cap * tanh(scale * head(hidden) / cap)`, where `hidden` is the output of the module `trunk`."""

    trunk: str
    scale: float = 1.0
    cap: float | None = None

    def around(self, linear: nn.Module) -> nn.Module:
        """Return a module that makes the logits from the hidden state, as the model does with `linear`."""
        return linear if (self.scale, self.cap) == (1, None) else _Adjusted(linear, self)

    def adjust(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)


class _Adjusted(nn.Module):
    def __init__(self, linear: nn.Module, head: Head) -> None:
        super().__init__()
        self.linear, self.head, self.out_features = linear, head, linear.out_features

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.head.adjust(self.linear(hidden))


class _TrunkOutput:
    def __init__(self, hidden: torch.Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> torch.Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


def find_head(skeleton: Any) -> Head | None:
    """Return the head of a model on the meta device, or None if it takes the model's own code to get its logits."""
    linear = skeleton.get_output_embeddings()
    if not isinstance(linear, nn.Linear):
        return None
    names = {module: name for name, module in skeleton.named_modules()}
    for trunk in dict.fromkeys([skeleton.base_model, skeleton.get_decoder(), getattr(skeleton, "model", skeleton)]):
        if trunk is not skeleton and trunk in names and (head := _probe(skeleton, trunk, names[trunk], linear)):
            return head
    return None


def _probe(model: Any, trunk: Any, name: str, linear: Any) -> Head | None:
    hidden = torch.linspace(-3, 3, 3 * linear.in_features).view(1, 3, -1)
    ramp = torch.linspace(-200, 200, linear.out_features)
    raw = torch.stack([torch.full_like(ramp, _SMALL), torch.full_like(ramp, _HUGE), ramp])[None]
    seen: list[torch.Tensor] = []

    def head_forward(x: torch.Tensor) -> torch.Tensor:
        seen.append(x)
        return raw.clone()

    trunk.forward, linear.forward = lambda *args, **kwargs: _TrunkOutput(hidden.clone()), head_forward
    try:
        logits = model(input_ids=torch.zeros(1, 3, dtype=torch.long), use_cache=False).logits
        if len(seen) != 1 or not torch.equal(seen[0], hidden) or logits.shape != raw.shape:
            return None
        scale, top = logits[0, 0, 0].item() / _SMALL, logits[0, 1, 0].item()
    except Exception:
        # The model touched a weight, or wants more of its trunk than a hidden state.
        return None
    finally:
        del trunk.forward, linear.forward
    head = Head(name, scale, top if abs(top) < _HUGE**0.5 else None)
    return head if torch.allclose(logits.float(), head.adjust(raw), rtol=1e-5, atol=0) else None
