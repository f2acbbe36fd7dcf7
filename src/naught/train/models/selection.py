"""Opens the model that a job's options name."""

from __future__ import annotations

import torch

from naught.train.models.builtin import BuiltIn
from naught.train.models.language import LanguageModel
from naught.train.options import Options


def open_model(options: Options) -> LanguageModel:
    """Return the model that `options` name. It holds no weights yet."""
    # The seed decides the initial weights; the engine makes them the same for any number of ranks.
    torch.manual_seed(options.seed % 2**64)
    if options.model is None:
        return BuiltIn(options)
    from naught.train.models.pretrained import Pretrained  # transformers is optional

    return Pretrained(options.model, options)
