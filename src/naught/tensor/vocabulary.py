"""The cross-entropy of logits that stay split by vocabulary: ranks exchange two numbers for each token."""

from __future__ import annotations

import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from naught.errors import UsageError
from naught.memory.pinned import to_device
from naught.tensor.layers import Linear
from naught.tensor.operations import summed


class Vocabulary:
    """This rank's shard of a head's classes."""

    def __init__(self, head: Linear) -> None:
        self._head = head
        self.ranks, self.size, self.start = head.split.ranks, head.split.shape[0], head.split.ranges[0].start

    def weights(self) -> tuple[Tensor, Tensor | None]:
        return self._head.tp_shards()

    def combine(self, normalizers: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
        """From each rank's log-sum-exp and label's logit (zero for another rank's label), those of all classes."""
        rank = self._head.split.rank
        own = functional.pad(torch.stack([normalizers, picked], -1)[..., None], (rank, self.ranks - 1 - rank))
        everyones = summed(own, self._head.transport)
        return everyones[..., 0, :].logsumexp(-1), everyones[..., 1, :].sum(-1)

    def losses(self, logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
        """Each token's cross-entropy, from this rank's logits."""
        own = labels - self.start
        # A label outside the whole vocabulary is left so, for torch to refuse.
        foreign = (labels == ignored) | (((own < 0) | (own >= logits.shape[-1])) & (labels >= 0) & (labels < self.size))
        picked = logits.gather(-1, own.masked_fill(foreign, 0)[..., None])[..., 0].masked_fill(foreign, 0)
        normalizers, picked = self.combine(logits.logsumexp(-1), picked)
        return (normalizers - picked).masked_fill(labels == ignored, 0)


class NoAttribute(UsageError, AttributeError):
    """Keeps `hasattr` working."""


class _NoLogits:
    """Replaces, in a model's output, logits that were never all-gathered."""

    def _refuse(*_: Any, **__: Any) -> NoReturn:
        raise NoAttribute(
            "With tensor_parallel, a model in training that is given labels keeps its logits split, and returns only "
            "the loss. For the logits, call it without labels, or in eval mode."
        )

    __getattr__ = __getitem__ = __torch_function__ = __add__ = __sub__ = __mul__ = __truediv__ = _refuse


class CausalLoss:
    """Makes a transformers language model compute its loss from vocabulary-parallel logits in training."""

    def __init__(self, model: Any, head: Linear) -> None:
        self._model, self._head, self._vocabulary = model, head, Vocabulary(head)
        self._forward, self._original = model.forward, model.loss_function

    @staticmethod
    def suits(model: nn.Module) -> bool:
        """Only transformers' own code is known to do nothing with the logits but scale them and take this loss."""
        forward = inspect.unwrap(type(model).forward)
        return (
            forward.__module__.startswith("transformers.models.")
            and "loss_function" in forward.__code__.co_names
            and (type(model).__name__.endswith("ForCausalLM") or type(model).__name__ == "GPT2LMHeadModel")
            and getattr(model.loss_function, "__name__", "") == "ForCausalLMLoss"
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Replaces the model's forward. Hooks would not do, since peft calls it without them."""
        model = self._model
        named = model.config.return_dict if kwargs.get("return_dict") is None else kwargs["return_dict"]
        if not (model.training and kwargs.get("labels") is not None and named and model.loss_function is self):
            return self._forward(*args, **kwargs)
        self._head.gathers = False
        try:
            output = self._forward(*args, **kwargs)
        finally:
            self._head.gathers = True
        output["logits"] = _NoLogits()
        return output

    def __call__(self, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._head.gathers:
            return self._original(logits, labels, *args, **kwargs)
        ignored, count = kwargs.get("ignore_index", -100), kwargs.get("num_items_in_batch")
        if (shifted := kwargs.get("shift_labels")) is None:
            shifted = functional.pad(labels, (0, 1), value=ignored)[..., 1:]
        shifted = to_device(shifted, logits.device).reshape(logits.shape[:-1])
        total = self._vocabulary.losses(logits.float(), shifted, ignored).sum()
        count = (shifted != ignored).sum() if count is None else count
        return total / (to_device(count, total.device) if isinstance(count, Tensor) else count)
