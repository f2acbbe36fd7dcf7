"""naught under transformers' Trainer and the trainers that derive from it. docs/trainers.md describes it."""

from naught.errors import require
from naught.integrations.releases import check_release

check_release(require("transformers", "trainer", "naught.integrations.transformers"))
require("accelerate", "trainer", "naught.integrations.transformers")

from naught.integrations.transformers.arguments import ArgumentsMixin, TrainingArguments  # noqa: E402
from naught.integrations.transformers.trainer import Trainer, TrainerMixin  # noqa: E402

__all__ = ["ArgumentsMixin", "Trainer", "TrainerMixin", "TrainingArguments"]
