import pytest
import tokenizers
import torch
import transformers
from train_cases import TEXT, metrics, prepare, tiny, train

import naught
from naught.train.data import IGNORED, Batch, Sequences
from naught.train.pretrained import Pretrained

pytestmark = pytest.mark.filterwarnings("ignore:The loss of .* needs all the logits")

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


def saved(folder, kind="llama", tokenizer=True, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **settings})
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    if tokenizer:
        inner = tokenizers.ByteLevelBPETokenizer()
        inner.train_from_iterator(
            [TEXT + "\n\n"], vocab_size=270, special_tokens=["<|endoftext|>"], show_progress=False
        )
        inner = tokenizers.Tokenizer.from_str(inner.to_str())
        transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|endoftext|>").save_pretrained(folder)
    return model


def fine_tuning(tmp_path, **changes):
    defaults = {"model": str(tmp_path / "base"), "layers": None, "width": None, "sequence": 8}
    return tiny(tmp_path, **{**defaults, **changes})


@pytest.mark.parametrize(
    ("kind", "settings", "chunked"),
    [
        ("llama", {}, True),
        ("gpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, True),
        ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 16}, True),
        ("cohere", {"logit_scale": 0.3}, True),
        ("granite", {"logits_scaling": 6.0}, True),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_local_experts": 3}, False),
        ("bert", {"is_decoder": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}, False),
    ],
)
def test_loss_and_gradients_are_the_models_own(tmp_path, kind, settings, chunked):
    plain = saved(tmp_path, kind, **settings)
    tokens = torch.randint(1, 300, (3, 9))
    labels = tokens[:, 1:].clone()
    labels[0, 5:] = IGNORED
    expected = plain(input_ids=tokens[:, :-1], labels=labels, shift_labels=labels).loss
    expected.backward()

    language = Pretrained(str(tmp_path))
    model = language.module.train()
    naught.shard(model, torch.optim.SGD(model.parameters(), lr=0.1), device="cpu")
    loss = language.loss(Batch(tokens[:, :-1], labels))
    loss.backward()
    assert (language.head is not None) == chunked
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=1e-5)
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(naught.full_grad(model.get_parameter(name)), parameter.grad, rtol=1e-5, atol=1e-5)
    naught.close(model)


def test_transformers_loads_the_exported_model_and_gets_the_held_out_loss(tmp_path):
    saved(tmp_path / "base")
    given = fine_tuning(tmp_path, lr=0.01, held_out=1, prompt="3 squared")
    job = prepare(given)
    assert "Sample:\n3 squared" in train(given)
    assert metrics(given)[-1] < metrics(given)[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model").eos_token == "<|endoftext|>"
    sequences = Sequences(tmp_path / "run/tokens.bin", job.tokens, job.sequence)
    batch = sequences.batch([len(sequences) // 2])
    loss = model(input_ids=batch.inputs, labels=batch.labels, shift_labels=batch.labels).loss
    assert metrics(given, "held_out_loss") == pytest.approx([loss.item()], abs=1e-5)


def test_tokenizing_in_pieces_gives_the_tokens_of_the_whole_file_and_an_end_token(tmp_path):
    saved(tmp_path / "base")
    (tmp_path / "text.txt").write_text(long := (TEXT + "\n") * 600)
    job = prepare(fine_tuning(tmp_path, sequence=1))
    sequences = Sequences(tmp_path / "run/tokens.bin", job.tokens, job.tokens.count)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")(long + "<|endoftext|>").input_ids
    assert sequences.batch([0]).inputs[0].tolist() == expected


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({}, {"sequence": 65}, "--sequence is 65, but the model has 64 positions"),
        ({}, {"units": ["LlamaLayer"]}, "--units names LlamaLayer, but .* LlamaDecoderLayer"),
        ({}, {"model": "./nowhere"}, "--model ./nowhere is not a folder"),
        ({"vocab_size": 100}, {}, "the model embeds only 100"),
        ({"kind": "bert"}, {}, "masked language model"),
        ({"kind": "gpt2", "tokenizer": False}, {}, "tokenizer"),
        ({"tokenizer": False}, {}, "tokenizer"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_before_any_rank_starts(tmp_path, settings, changes, message):
    saved(tmp_path / "base", **settings)
    with pytest.raises(naught.ConfigError, match=message):
        prepare(fine_tuning(tmp_path, **changes))
    assert not (tmp_path / "run").exists()
