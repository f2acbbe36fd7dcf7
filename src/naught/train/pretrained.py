"""A Hugging Face causal language model and its tokenizer, in the trainer's terms."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import naught
from naught.errors import ConfigError, NaughtWarning, require
from naught.train.data import IGNORED, Batch
from naught.train.head import find_head
from naught.train.models import TEMPERATURE, TOP_K, Shape

transformers = require("transformers", "transformers", "--model")


class PretrainedTokenizer:
    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.size = max(inner.get_vocab().values()) + 1
        bos, eos = inner.bos_token_id, inner.eos_token_id
        self.opening: Sequence[int] = [bos] if inner("a")["input_ids"][:1] == [bos] else []
        self.closing: Sequence[int] = [] if eos is None else [eos]

    def encode(self, pieces: Sequence[str]) -> Sequence[Sequence[int]]:
        return self.inner(list(pieces), add_special_tokens=False, return_attention_mask=False, verbose=False).input_ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self.inner.decode(list(tokens), skip_special_tokens=True)


class Pretrained:
    def __init__(self, name: str) -> None:
        config = _fetch(transformers.AutoConfig, name, "configuration")
        if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ConfigError(f"--model {name} is a {config.model_type} model, not a causal language model.")
        if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
            raise ConfigError(
                f"--model {name} is a masked language model: it would see the tokens that it is to predict. "
                "Choose a causal one."
            )
        tokenizer = _fetch(transformers.AutoTokenizer, name, "tokenizer")
        # Without its files, transformers builds a tokenizer that knows nothing but its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ConfigError(f"--model {name} has no tokenizer files. Save the tokenizer into the same folder.")
        self.tokenizer = PretrainedTokenizer(tokenizer)
        self.module: Any = naught.from_pretrained(name, transformers.AutoModelForCausalLM)
        text = config.get_text_config()
        embedding = self.module.get_input_embeddings().weight
        self.shape = Shape(
            parameters=sum(parameter.numel() for parameter in self.module.parameters()),
            layers=getattr(text, "num_hidden_layers", 1),
            width=getattr(text, "hidden_size", embedding.shape[1]),
            vocabulary=embedding.shape[0],
            context=limit if (limit := getattr(text, "max_position_embeddings", None) or 0) > 0 else None,
        )
        # A mixture of experts that asks for its balancing loss gets it from the model's own forward.
        self._balance = getattr(text, "router_aux_loss_coef", 0) if getattr(text, "output_router_logits", False) else 0
        with torch.device("meta"):
            skeleton = type(self.module)(copy.deepcopy(self.module.config))
        self.head = None if self._balance else find_head(skeleton)
        if self.head is None:
            message = f"The loss of {name} needs all the logits of a micro-batch at once, which takes more memory."
            warnings.warn(message, NaughtWarning, stacklevel=1)

    def loss(self, batch: Batch) -> torch.Tensor:
        if self.head is None:
            output = self.module(input_ids=batch.inputs, use_cache=False)
            logits = output.logits.flatten(0, 1).float()
            loss = functional.cross_entropy(logits, batch.labels.flatten(), ignore_index=IGNORED)
            return loss + self._balance * output.aux_loss if self._balance and self.module.training else loss
        hidden = self.module.get_submodule(self.head.trunk)(input_ids=batch.inputs, use_cache=False)[0]
        return naught.chunked_cross_entropy(hidden, self.head.around(self.module.get_output_embeddings()), batch.labels)

    def next_logits(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.module(input_ids=tokens, use_cache=False).logits[:, -1]

    def generate(self, prompt: torch.Tensor, count: int) -> torch.Tensor:
        return self.module.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=count,
            do_sample=True,
            temperature=TEMPERATURE,
            top_k=TOP_K,
            pad_token_id=next(iter(self.tokenizer.closing), 0),
        )

    def save_companions(self, folder: Path) -> None:
        self.tokenizer.inner.save_pretrained(folder)


def _fetch(loader: Any, name: str, what: str) -> Any:
    if not os.path.isdir(name) and (os.path.exists(name) or os.path.isabs(name) or name.startswith((".", "~"))):
        raise ConfigError(f"--model {name} is not a folder. Give the folder that holds config.json, or a hub name.")
    try:
        return loader.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        # transformers raises a dozen classes here, with advice for its own API after the first line.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ConfigError(f"The {what} of --model {name} cannot be loaded: {reason}") from error
