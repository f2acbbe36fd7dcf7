"""The loss scale of fp16 training. Every rank sees the same overflows, so all keep the same scale."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch

from naught.config import Config, LossScale
from naught.errors import UsageError

_LARGEST = 2.0**60  # far above any use, and far below fp32's limit


class LossScaler:
    """`value` is the scale at which a model's gradients are kept. In any other precision it stays 1."""

    # One backward pass may reach several models, and on a GPU it runs on another thread than the call that began it.
    _applied: ClassVar[float | None] = None

    def __init__(self, config: Config) -> None:
        self.enabled = config.precision == "fp16"
        rule = config.loss_scale if self.enabled else 1.0
        if isinstance(rule, str):
            rule = LossScale()
        elif not isinstance(rule, LossScale):
            rule = LossScale(initial=rule, minimum=rule, factor=1)
        self._rule, self.value = rule, float(rule.initial)
        self._good_steps = 0  # since the last overflow or growth
        self._overflows = 0  # since the last growth

    @classmethod
    @contextlib.contextmanager
    def applied(cls, scale: float) -> Iterator[None]:
        """Say that backward passes in this block start from `scale` times their loss."""
        outer, cls._applied = cls._applied, scale
        try:
            yield
        finally:
            cls._applied = outer

    @classmethod
    def is_applied(cls) -> bool:
        return cls._applied is not None

    @staticmethod
    def common(scalers: Sequence[LossScaler]) -> float:
        """The scale of a loss that reaches several models. Each brings its gradients to its own."""
        return max(scaler.value for scaler in scalers)

    @classmethod
    def backward(cls, scalers: Sequence[LossScaler], loss: torch.Tensor, **options: Any) -> None:
        with cls.applied(scale := cls.common(scalers)):
            (loss if scale == 1 else loss.float() * scale).backward(**options)

    def scale_of_backward(self) -> float:
        """The scale of the gradients that autograd is computing now."""
        if self._applied is None and self.enabled:
            raise UsageError(
                'With precision="fp16" the loss must be scaled, or small gradients round to zero. '
                "Call naught.backward(model, loss) in place of loss.backward()."
            )
        return self._applied or 1.0

    def update(self, overflow: bool) -> None:
        rule = self._rule
        if overflow:
            self._good_steps, self._overflows = 0, self._overflows + 1
            if self._overflows >= rule.hysteresis:
                self.value = max(rule.minimum, self.value / rule.factor)
        elif self._good_steps + 1 >= rule.window:
            self.value, self._good_steps, self._overflows = min(self.value * rule.factor, _LARGEST), 0, 0
        else:
            self._good_steps += 1

    def state_dict(self) -> dict[str, Any] | None:
        """Its keys are a part of the checkpoint format."""
        return {"value": self.value, "calm": self._good_steps, "overflows": self._overflows} if self.enabled else None

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        if state and self._rule.factor > 1:  # a fixed scale is the user's choice
            self.value = max(state["value"], self._rule.minimum)
            self._good_steps, self._overflows = state["calm"], state["overflows"]
