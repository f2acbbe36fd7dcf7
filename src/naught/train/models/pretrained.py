"""A Hugging Face causal language model and its tokenizer, as a `LanguageModel`."""

from __future__ import annotations

import copy
import hashlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import naught
from naught import textfile
from naught.errors import ConfigError, NaughtWarning, require
from naught.memory.pinned import to_device
from naught.quantized import count_parameters
from naught.train.data.batches import IGNORED, TokenBatch
from naught.train.data.records import Message
from naught.train.data.tokenizer import Example, Marked, Template, mark_by_offsets, mark_by_parts
from naught.train.models.head import find_head
from naught.train.models.language import TEMPERATURE, TOP_K, ModelShape
from naught.train.models.packed import check_packing, knowing_rows
from naught.train.options import Options
from naught.weights.prequantized import is_bitsandbytes
from naught.weights.quantizing import quantize_base

transformers = require("transformers", "transformers", "--model")

_LONGEST_TEMPLATE = 1_000_000


class PretrainedTokenizer:
    def __init__(self, inner: Any, chat_template: str | None = None) -> None:
        """`chat_template` is a file that replaces the tokenizer's own, or "none"."""
        self.inner = inner
        self.size = max(inner.get_vocab().values()) + 1
        bos, eos = inner.bos_token_id, inner.eos_token_id
        self.opening: Sequence[int] = [bos] if inner("a")["input_ids"][:1] == [bos] else []
        self.closing: Sequence[int] = [] if eos is None else [eos]
        self.end: str = inner.eos_token or "\n\n"
        added = [token.content for token in inner.added_tokens_decoder.values() if token.special]
        self.specials: Sequence[str] = sorted(
            {*inner.all_special_tokens, *added} - {inner.unk_token} | {*filter(None, [inner.eos_token])}
        )
        if chat_template == "none":
            inner.chat_template = None
        elif chat_template:
            inner.chat_template = textfile.read_text(chat_template, _LONGEST_TEMPLATE)
            self._try_template(chat_template)
        self.template: Template | None = self._render if inner.chat_template else None

    def _render(self, messages: Sequence[Message], tools: Sequence[Any] | None, asking: bool) -> str:
        return self.inner.apply_chat_template(list(messages), tools=tools, add_generation_prompt=asking, tokenize=False)

    def _try_template(self, path: str) -> None:
        messages = [{"role": "user", "content": "The question"}, {"role": "assistant", "content": "The answer"}]
        try:
            text = self._render(messages, None, False)
        except Exception as error:
            line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
            raise ConfigError(f"--chat-template {path}{line}: {str(error).rstrip('.')}. Fix the template.") from None
        if not all(message["content"] in text for message in messages):
            raise ConfigError(
                f"--chat-template {path} leaves the messages out. Give a Jinja template that writes them."
            )

    def fingerprint(self) -> str:
        inner = self.inner
        rules = inner.backend_tokenizer.to_str() if inner.is_fast else sorted(inner.get_vocab().items())
        return hashlib.sha256(ascii([rules, inner.chat_template, inner.special_tokens_map]).encode()).hexdigest()

    def _call(self, texts: Sequence[str], **settings: Any) -> Any:
        return self.inner(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False, **settings)

    def encode(self, texts: Sequence[str]) -> Sequence[Sequence[int]]:
        return self._call(texts).input_ids

    def mark(self, examples: Sequence[Example]) -> Sequence[Marked]:
        if not self.inner.is_fast:
            return [mark_by_parts(self, example) for example in examples]
        encoded = self._call([example.text for example in examples], return_offsets_mapping=True)
        return list(map(mark_by_offsets, encoded.input_ids, encoded.offset_mapping, examples))

    def decode(self, tokens: Sequence[int], specials: bool = False) -> str:
        return self.inner.decode(list(tokens), skip_special_tokens=not specials, clean_up_tokenization_spaces=False)


class Pretrained:
    def __init__(self, name: str, options: Options | None = None) -> None:
        options = options or Options()
        config = _fetch(transformers.AutoConfig, name, "configuration")
        if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ConfigError(f"--model {name} is a {config.model_type} model, not a causal language model.")
        if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
            raise ConfigError(
                f"--model {name} is a masked language model: it would see the tokens that it is to predict. "
                "Choose a causal one."
            )
        if options.merge and getattr(config, "quantization_config", None):
            raise ConfigError(
                f"--merge would round the adapter into the quantized weights of {name}. Give the unquantized model "
                "with --base-precision, or leave --merge out."
            )
        tokenizer = _fetch(transformers.AutoTokenizer, name, "tokenizer")
        # Without its files, transformers builds a tokenizer that knows nothing but its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ConfigError(f"--model {name} has no tokenizer files. Save the tokenizer into the same folder.")
        self.tokenizer = PretrainedTokenizer(tokenizer, options.chat_template)
        self._model: Any = _deferred_model(name, options.attn_implementation)
        if is_bitsandbytes(config) and not options.lora:
            raise ConfigError(f"--model {name} is quantized, so its own weights cannot be trained. Add --lora 16.")
        if options.dora and (options.base_precision or is_bitsandbytes(config)):
            raise ConfigError("--dora reads the base weights, which QLoRA keeps packed. Leave --dora out.")
        if options.base_precision:
            quantize_base(self._model, options.base_precision)
        # peft puts its layers into the model itself, and wraps that.
        self.module: Any = _with_adapters(self._model, name, options) if options.lora else self._model
        text = config.get_text_config()
        embedding = self._model.get_input_embeddings().weight
        self.shape = ModelShape(
            parameters=count_parameters(self.module),
            trained=sum(p.numel() for p in self.module.parameters() if p.requires_grad) if options.lora else None,
            layers=getattr(text, "num_hidden_layers", 1),
            width=getattr(text, "hidden_size", embedding.shape[1]),
            vocabulary=embedding.shape[0],
            context=limit if (limit := getattr(text, "max_position_embeddings", None) or 0) > 0 else None,
        )
        # A mixture of experts that asks for its balancing loss gets it from the model's own forward.
        self._balance = getattr(text, "router_aux_loss_coef", 0) if getattr(text, "output_router_logits", False) else 0
        with torch.device("meta"):
            skeleton = type(self._model)(copy.deepcopy(self._model.config))
        if options.pack:
            check_packing(skeleton, name)
        self.head = None if self._balance else find_head(skeleton)
        if self.head is None:
            message = f"The loss of {name} needs all the logits of a micro-batch at once, which takes more memory."
            warnings.warn(message, NaughtWarning, stacklevel=1)

    def loss(self, batch: TokenBatch) -> torch.Tensor:
        if batch.positions is not None and "flash" in self._model.config._attn_implementation:
            batch = batch.map(lambda rows: rows.reshape(1, -1))  # transformers looks for examples in a single row only
        inputs = {"input_ids": batch.inputs} | ({} if batch.positions is None else {"position_ids": batch.positions})
        with knowing_rows(packed=batch.positions is not None):
            return self._loss(inputs, batch)

    def _loss(self, inputs: dict[str, torch.Tensor], batch: TokenBatch) -> torch.Tensor:
        if self.head is None:
            output = self.module(**inputs, use_cache=False)
            logits, labels = output.logits.flatten(0, 1).float(), to_device(batch.labels.flatten(), batch.inputs.device)
            loss = functional.cross_entropy(logits, labels, ignore_index=IGNORED)
            return loss + self._balance * output.aux_loss if self._balance and self.module.training else loss
        hidden = self._model.get_submodule(self.head.trunk)(**inputs, use_cache=False)[0]
        return naught.chunked_cross_entropy(hidden, self.head.around(self._model.get_output_embeddings()), batch.labels)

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


def _deferred_model(name: str, attention: str | None) -> Any:
    chosen: dict[str, Any] = {"attn_implementation": attention} if attention else {}
    try:
        return naught.from_pretrained(name, transformers.AutoModelForCausalLM, **chosen)
    except (ImportError, ValueError) as error:
        if not attention or isinstance(error, ConfigError):
            raise
        raise ConfigError(f"--attn-implementation {attention} cannot be used: {error}") from error


def write_merged(options: Options, adapter: Path, folder: Path) -> None:
    """Save the base model with an exported adapter merged in. This process holds all of it, on the CPU."""
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="auto", use_safetensors=True)
    adapted = require("peft", "lora", "--merge").PeftModel.from_pretrained(base, adapter, torch_device="cpu")
    adapted.merge_and_unload(safe_merge=True).save_pretrained(folder)


def _with_adapters(model: Any, name: str, options: Options) -> Any:
    peft = require("peft", "lora", "--lora")
    assert options.lora is not None
    names = [each for each, _ in model.named_modules()]
    for target in (*options.lora_targets, *options.train_whole):
        if not any(f".{each}".endswith(f".{target}") for each in names):
            weighted = (each for each, module in model.named_modules() if getattr(module, "weight", None) is not None)
            layers = sorted(
                {each.rpartition(".")[2] for each in weighted if model.get_submodule(each).weight.ndim == 2}
            )
            option = "--lora-targets" if target in options.lora_targets else "--train-whole"
            raise ConfigError(f"{option} names {target}, but the model's layers are {', '.join(layers)}.")
    config = peft.LoraConfig(
        r=options.lora,
        lora_alpha=options.lora_alpha or 2 * options.lora,
        target_modules=list(options.lora_targets) or "all-linear",
        lora_dropout=options.lora_dropout,
        use_dora=options.dora,
        modules_to_save=list(options.train_whole) or None,
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    try:
        adapted = peft.get_peft_model(model, config)
    except ValueError as error:
        raise ConfigError(f"--lora cannot adapt {name}: {str(error).splitlines()[0]} Set --lora-targets.") from error
    if os.path.isdir(name):  # The adapter must find its base from any working directory.
        adapted.peft_config["default"].base_model_name_or_path = os.path.abspath(name)
    return adapted


def _fetch(loader: Any, name: str, what: str) -> Any:
    if not os.path.isdir(name) and (os.path.exists(name) or os.path.isabs(name) or name.startswith((".", "~"))):
        raise ConfigError(f"--model {name} is not a folder. Give the folder that holds config.json, or a hub name.")
    try:
        return loader.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        # transformers raises a dozen classes here, with advice for its own API after the first line.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ConfigError(f"The {what} of --model {name} cannot be loaded: {reason}") from error
