"""The loss scale of fp16 training. Pure: every rank sees the same overflows, so all keep the same scale."""

from __future__ import annotations

from dataclasses import dataclass, replace

from naught.config import Config, LossScale

_LARGEST = 2.0**60  # far above any use, and far below fp32's limit


@dataclass(frozen=True)
class Scale:
    rule: LossScale
    value: float
    calm: int = 0  # steps since the last overflow or growth
    overflows: int = 0  # since the last growth

    @staticmethod
    def of(config: Config) -> Scale:
        rule = config.loss_scale if config.precision == "fp16" else 1.0
        if isinstance(rule, str):
            rule = LossScale()
        elif not isinstance(rule, LossScale):
            rule = LossScale(initial=rule, minimum=rule, factor=1)
        return Scale(rule, float(rule.initial))

    def after(self, overflow: bool) -> Scale:
        rule = self.rule
        if overflow:
            lower = self.overflows + 1 >= rule.hysteresis
            value = max(rule.minimum, self.value / rule.factor) if lower else self.value
            return replace(self, value=value, calm=0, overflows=self.overflows + 1)
        if self.calm + 1 >= rule.window:
            return replace(self, value=min(self.value * rule.factor, _LARGEST), calm=0, overflows=0)
        return replace(self, calm=self.calm + 1)
