"""Tiny Hugging Face models with a tokenizer, and conversations for them, for the tests of `naught train`."""

import tokenizers
import torch
import transformers
from train_cases import TEXT, tiny

SIZES = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}

TURNS = "{% for m in messages %}<t>{{ m.role }}\n{{ CONTENT }}</t>\n{% endfor %}"
ASKING = "{% if add_generation_prompt %}<t>assistant\n{% endif %}"
TEMPLATE = TURNS.replace("CONTENT", "m.content") + ASKING


def saved(folder, kind="llama", tokenizer=True, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **settings})
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    if tokenizer:
        inner = tokenizers.ByteLevelBPETokenizer()
        inner.train_from_iterator(
            [TEXT + "\n\n"], vocab_size=272, special_tokens=["<|endoftext|>", "<t>", "</t>"], show_progress=False
        )
        inner = tokenizers.Tokenizer.from_str(inner.to_str())
        fast = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|endoftext|>")
        fast.chat_template = TEMPLATE
        fast.save_pretrained(folder)
    return model


def fine_tuning(tmp_path, **changes):
    defaults = {"model": str(tmp_path / "base"), "layers": None, "width": None, "sequence": 8}
    return tiny(tmp_path, **{**defaults, **changes})


def said(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


CHATS = [said(*[f"{i} squared" * (1 + i % 2), f"is {i * i}" + "." * i] * (1 + i % 3 // 2)) for i in range(7)]
