"""Language models as workloads: a Hugging Face one from its config alone, or the plain decoder."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from naught.config import Config
from naught.errors import ConfigError, require
from naught.planning.logits import Logits
from naught.planning.transformer import MOST_LAYERS
from naught.planning.workload import Workload
from naught.textfile import read_text
from naught.weights.prequantized import take_saved_quantization
from naught.weights.pretrained import _config as read_config
from naught.weights.quantizing import quantize

_LONGEST_CONFIG = 10**7


def _config_of(name: str) -> Any:
    """transformers reads only plain UTF-8, but an editor may have saved config.json in another encoding."""
    file = Path(name, "config.json")
    if file.is_file() and (text := read_text(file, _LONGEST_CONFIG)).encode()[:2] != file.read_bytes()[:2]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, file.name).write_text(text, encoding="utf-8")
            return read_config(folder, {}, False, {})
    return read_config(name, {}, False, {})


def skeleton_of(name: str) -> Any:
    """The causal language model of a folder or a hub name, on the meta device. Only its config is read."""
    transformers = require("transformers", "transformers", "A model's name")
    try:
        config = _config_of(name)
        if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ConfigError(
                f"{name} is a {config.model_type} model, not a causal language model. "
                "Plan it from Python, with naught.plan(model, sample)."
            )
        if (layers := getattr(config.get_text_config(), "num_hidden_layers", 0)) > MOST_LAYERS:
            raise ConfigError(f"{name} has {layers:,} layers, and a plan takes up to {MOST_LAYERS}. Check its config.")
        saved = take_saved_quantization(config, None)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        if saved is not None:
            quantize(model, saved)
        return model
    except ConfigError:
        raise
    except Exception as error:
        # transformers raises a dozen classes for a config that is missing or wrong.
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        raise ConfigError(f"No model can be built from {name}: {reason}") from error


def with_lora(model: nn.Module, rank: int) -> nn.Module:
    """Freeze the model, and add adapters to the layers that `naught train` adapts, in place."""
    peft = require("peft", "lora", "LoRA")
    head = head_of(model)
    kinds = "Linear", "Conv1D", "Linear4bit", "Linear8bitLt"
    linear = {name: m for name, m in model.named_modules() if type(m).__name__ in kinds and m is not head}
    transposed = any(type(module).__name__ == "Conv1D" for module in linear.values())
    # For a model of transformers, peft's own choice includes the experts of a mixture.
    targets = "all-linear" if hasattr(model, "get_output_embeddings") else list(linear)
    settings = peft.LoraConfig(r=rank, target_modules=targets, fan_in_fan_out=transposed)
    return peft.inject_adapter_in_model(settings, model, low_cpu_mem_usage=True)


def head_of(model: Any) -> nn.Module:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else model.head


def _hidden(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    if not hasattr(model, "get_output_embeddings"):
        return model(tokens)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    trunk = model.get_decoder() if model.base_model is model else model.base_model
    return trunk(input_ids=tokens, use_cache=False)[0]


def language_workload(
    model: nn.Module,
    sequence: int,
    optimizer: Any,
    config: Config,
    gpu: bool,
    chunked: bool = True,
    hidden: Callable[[Any, torch.Tensor], torch.Tensor] = _hidden,
) -> Workload:
    """`hidden` runs the model up to its head. The loss is `chunked_cross_entropy`, or else takes the whole logits."""
    head = head_of(model)
    head = getattr(head, "base_layer", head)
    if not isinstance(head, nn.Linear):
        raise ConfigError(f"{type(model).__name__} has no linear head. Plan it with naught.plan(model, sample).")
    tokens = torch.ones(1, sequence, dtype=torch.long)
    return Workload(model, hidden, tokens, 1, optimizer, config, gpu, Logits(head, sequence, chunked))
