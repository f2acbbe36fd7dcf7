"""Lets autograd add an embedding's gradient to that of the head it is tied to, in place.

Autograd adds in place only to a tensor that is no view, and a linear layer's weight gets a transposed one. So it
would put the sum in a third table, at the end of backward, where that is often the peak of a step.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn


def attach(roots: Sequence[nn.Module]) -> Iterator[Any]:
    """Hook each tied head, and yield the handles."""
    modules = dict.fromkeys(module for root in roots for module in root.modules())
    tables = {id(p) for module in modules if isinstance(module, nn.Embedding) for p in module.parameters(False)}
    for module in modules:
        if isinstance(module, nn.Linear) and not tables.isdisjoint(map(id, module.parameters(False))):
            yield module.register_forward_hook(_after_head)


@torch.compiler.disable
def _after_head(head: nn.Module, args: Any, output: Any) -> None:
    nodes = [getattr(output, "grad_fn", None)]
    for _ in range(2):  # past a view and the product, to the transposition of the weight
        nodes = [after for node in nodes if node is not None for after, _ in node.next_functions]
        for node in nodes:
            if node is not None and node.name() == "TBackward0":
                node.register_hook(_no_view)


def _no_view(gradients: tuple[torch.Tensor | None], _: Any) -> tuple[torch.Tensor] | None:
    return None if gradients[0] is None or torch.is_grad_enabled() else (gradients[0].detach(),)
