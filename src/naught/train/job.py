"""A run with every option resolved, which every rank receives. Plain data, and the arithmetic of its steps."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass

from naught.deepspeed_config import Optimizer, Scheduler
from naught.train.data.tokens import Tokens
from naught.train.models.language import ModelShape
from naught.train.options import FINAL_LR, Options


@dataclass(frozen=True, kw_only=True)
class Job:
    """What `prepare` has resolved from the options, the model, the data and the hardware."""

    options: Options
    shape: ModelShape
    tokens: Tokens
    output: str
    ranks: int
    data_ranks: int
    gpu: bool
    batch_size: int
    sequence: int
    held_out: int
    rows: int  # Those to train on in an epoch,
    padding: float | None = None  # and under --pack the fraction of them that is empty.
    eval_tokens: Tokens | None = None
    steps: int
    lr: float
    warmup: int
    optimizer: Optimizer | None = None  # Those of a DeepSpeed file, in place of AdamW and `learning_rate`.
    scheduler: Scheduler | None = None
    resumed: int = 0  # The step of the checkpoint to go on from.

    @property
    def micro_batch(self) -> int:
        """A pipeline's ranks would idle without several micro-batches each."""
        ranks = self.options.config().pipeline_parallel
        count = 1 if ranks == 1 else 4 * ranks
        return self.options.micro_batch or math.ceil(self.batch_size / (self.data_ranks * count))

    @property
    def measured(self) -> int:
        """The sequences in the held-out loss."""
        return self.eval_tokens.sequences(self.sequence) if self.eval_tokens else self.held_out

    def learning_rate(self, step: int) -> float:
        """Return the rate of a step, counted from 1."""
        if step <= self.warmup:
            return self.lr * step / self.warmup
        done = (step - self.warmup - 1) / max(1, self.steps - self.warmup - 1)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return self.lr * (FINAL_LR + (1 - FINAL_LR) * left[self.options.lr_schedule])

    def dumps(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def loads(cls, text: str | bytes) -> Job:
        fields = json.loads(text)
        for name, kind in (("options", Options), ("shape", ModelShape), ("tokens", Tokens), ("eval_tokens", Tokens)):
            fields[name] = fields[name] and kind(**fields[name])
        for name, part in (("optimizer", Optimizer), ("scheduler", Scheduler)):
            if found := fields[name]:
                params = {key: tuple(each) if isinstance(each, list) else each for key, each in found["params"].items()}
                fields[name] = part(found["name"], params)
        return cls(**fields)
