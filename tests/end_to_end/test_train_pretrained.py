import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from train_cases import TEXT, metrics, prepare, run_job, sgd, train, write_records
from train_models import ASKING, CHATS, TEMPLATE, TURNS, fine_tuning, said, saved

import naught
from naught.train.data import reading
from naught.train.data.batches import IGNORED, SampleOrder, Sequences, TokenBatch
from naught.train.data.chat import Chats
from naught.train.data.records import BadRecord, Schema
from naught.train.models.pretrained import Pretrained, PretrainedTokenizer
from naught.train.options import Options

pytestmark = pytest.mark.filterwarnings("ignore:The loss of .* needs all the logits")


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
    loss = language.loss(TokenBatch(tokens[:, :-1], labels))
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
    sequences = Sequences(tmp_path / "run/tokens", job.tokens, job.sequence)
    batch = sequences.batch([len(sequences) // 2])
    loss = model(input_ids=batch.inputs, labels=batch.labels, shift_labels=batch.labels).loss
    assert metrics(given, "held_out_loss") == pytest.approx([loss.item()], abs=1e-5)


def test_tokenizing_in_pieces_gives_the_tokens_of_the_whole_file_and_an_end_token(tmp_path):
    saved(tmp_path / "base")
    (tmp_path / "text.txt").write_text(long := (TEXT + "\n") * 600)
    job = prepare(fine_tuning(tmp_path, sequence=1))
    sequences = Sequences(tmp_path / "run/tokens", job.tokens, job.tokens.count)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")(long + "<|endoftext|>").input_ids
    batch = sequences.batch([0])
    assert [batch.inputs[0, 0], *batch.labels[0].tolist()] == expected


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({}, {"sequence": 65}, "--sequence is 65, but the model has 64 positions"),
        ({}, {"units": ["LlamaLayer"]}, "--units names LlamaLayer, but .* LlamaDecoderLayer"),
        ({}, {"lora": 2, "lora_targets": ["query"]}, "--lora-targets names query, but .* q_proj"),
        ({}, {"lora": 2, "train_whole": ["head"]}, "--train-whole names head, but .* lm_head"),
        ({}, {"attn_implementation": "fast"}, "--attn-implementation fast cannot be used"),
        ({"kind": "bloom"}, {"pack": True}, "does not build its attention mask from the positions"),
        ({"kind": "lfm2", "layer_types": ["conv", "full_attention"]}, {"pack": True}, "its conv layers do not stop"),
        ({}, {"chat_template": __file__}, "--chat-template .* Give a Jinja template|Fix the template"),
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


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("tokenizer"))
    return transformers.AutoTokenizer.from_pretrained(folder)


def learnt(tokenizer, template, record):
    """Return for each example of a record its tokens as text, with the answers in brackets."""
    tokenizer.chat_template = template
    ours, shown = PretrainedTokenizer(tokenizer), []
    for tokens, answers in ours.mark(list(Chats(ours).examples(Schema({}).read(record).content, 10**6))):
        words = (f"[{tokenizer.decode(t)}]" if a else tokenizer.decode(t) for t, a in zip(tokens, answers, strict=True))
        shown.append("".join(words).replace("][", ""))
    return shown


TWO_TURNS = "<t>user\nQ</t>\n<t>assistant\n[R;A</t>]\n<t>user\nA</t>\n<t>assistant\n[S;B</t>]\n"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, [TWO_TURNS]),
        (TEMPLATE.removesuffix(ASKING), [TWO_TURNS]),
        (TEMPLATE.replace("assistant\n{% endif", "assistant\nthink:{% endif"), [TWO_TURNS]),
        (
            TURNS.replace("CONTENT", "m.content if loop.last else m.content.split(';')[-1]") + ASKING,
            [
                "<t>user\nQ</t>\n<t>assistant\n[R;A</t>]\n",
                "<t>user\nQ</t>\n<t>assistant\nA</t>\n<t>user\nA</t>\n<t>assistant\n[S;B</t>]\n",
            ],
        ),
        (None, ["User: Q\n\nAssistant:[ R;A<|endoftext|>]User: A\n\nAssistant:[ S;B<|endoftext|>]"]),
    ],
    ids=["usual", "never asks", "asks otherwise", "drops reasoning", "none"],
)
def test_the_loss_is_on_each_answer_and_its_end_token_under_any_template(tokenizer, template, expected):
    assert learnt(tokenizer, template, {"messages": said("Q", "R;A", "A", "S;B")}) == expected


def test_a_template_that_loses_the_answers_is_refused(tokenizer):
    with pytest.raises(BadRecord, match="leaves out message 2"):
        learnt(tokenizer, TURNS.replace("CONTENT", "m.text") + ASKING, {"messages": said("Q", "A")})


def test_a_prompt_goes_through_the_template_if_there_is_one(tokenizer):
    record = {"prompt": "Q", "completion": "A"}
    assert learnt(tokenizer, TEMPLATE, record) == ["<t>user\nQ</t>\n<t>assistant\n[A</t>]\n"]
    assert learnt(tokenizer, None, record) == ["Q[A<|endoftext|>]"]


CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
WITH_CALL = {"messages": [*said("f x?"), {"role": "assistant", "tool_calls": [CALL]}], "tools": [{"name": "f"}]}
WITH_TOOLS = "{{ tools | tojson }}" + TURNS.replace("CONTENT", "m.content ~ (m.tool_calls or '')") + ASKING


@pytest.mark.parametrize(
    ("template", "record", "seen", "warning"),
    [
        (
            TEMPLATE,
            WITH_CALL,
            'Tools: [{"name": "f"}]\n\nf x?</t>\n<t>assistant\n{"name": "f", "arguments": {"x": 1}}',
            "no place for tools",
        ),
        (WITH_TOOLS, WITH_CALL, "'arguments': {'x': 1}", None),
        (
            TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
            {"system": "Q", "messages": said("Q", "A")},
            "A",
            "the content of system",
        ),
        (
            TURNS.replace("CONTENT", "m.content.split(';')[-1]") + ASKING,
            {"messages": said("Q", "R; A")},
            "A",
            "the content of assistant",
        ),
    ],
    ids=["no tools", "tools", "no system", "no reasoning"],
)
def test_what_a_template_has_no_place_for_is_shown_or_named(tmp_path, tokenizer, template, record, seen, warning):
    tokenizer.chat_template = template
    read = reading.read(write_records(tmp_path, [record]), Options(), PretrainedTokenizer(tokenizer), 999, None)
    assert seen in tokenizer.decode(read.first_example.marked.tokens)
    assert [warning in each and "records.jsonl, line 1" in each for each in read.warnings] == [True] * bool(warning)


def test_a_record_that_the_template_refuses_is_named(tmp_path):
    saved(tmp_path / "base")
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role.') }}{% endif %}"
    (tmp_path / "chat.jinja").write_text(refusal + TEMPLATE, encoding="utf-16")
    data = write_records(tmp_path, [{"messages": said("Q", "A")}, {"system": "S", "messages": said("Q", "A")}])
    with pytest.raises(naught.ConfigError, match="line 2: the chat template refuses the record: No system role. Fix"):
        prepare(fine_tuning(tmp_path, data=data, chat_template=str(tmp_path / "chat.jinja")))


def test_lora_on_chats_resumes_on_other_ranks_and_peft_loads_the_adapter_of_a_plain_run(tmp_path, ranks, monkeypatch):
    import peft

    base = saved(tmp_path / "base", max_position_embeddings=128)
    data = write_records(tmp_path, [{"messages": chat} for chat in CHATS])
    flags = {"data": data, "sequence": None, "held_out": 0, "steps": 3, "batch_size": 3, "micro_batch": 1}
    monkeypatch.chdir(tmp_path)
    given = fine_tuning(tmp_path, lora=2, deepspeed=sgd(tmp_path), prompt="3 squared", **flags)
    job = prepare(given | {"transport": "collective"}, 2)
    ranks(2).run(lambda rank: run_job(job, stop_after=1))
    assert "Sample:\nuser\n3 squared\nassistant\n" in train({"resume": True, "output": given["output"]})

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    torch.manual_seed(0)
    plain = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear"))
    optimizer, losses = torch.optim.SGD(plain.parameters(), lr=0.1), []
    for step in range(3):
        terms = []
        for chat in (CHATS[index] for index in SampleOrder(7, 0, seed=0).take(3 * step, 3)):
            tokens = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"])
            each = torch.nn.functional.cross_entropy(plain(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
            for turn in range(1, len(chat), 2):
                start = len(tokenizer.apply_chat_template(chat[:turn], add_generation_prompt=True)["input_ids"])
                terms.append(each[start - 1 :][: len(tokenizer(chat[turn]["content"] + "</t>").input_ids)])
        (loss := torch.cat(terms).mean()).backward()
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    assert metrics(given) == pytest.approx(losses, abs=1e-5)
    assert json.loads(Path("run/model/adapter_config.json").read_text())["r"] == 2
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/model")
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-5)
    with pytest.raises(naught.ConfigError, match="--lora-alpha is 8, but the run in .* has 4"):
        prepare({"resume": True, "output": given["output"], "lora_alpha": 8})


def test_lora_with_its_default_targets_trains_packed_experts(tmp_path):
    saved(tmp_path / "base", "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8, head_dim=8)
    train(fine_tuning(tmp_path, lora=2, steps=2, transport="collective"))
    adapter = load_file(tmp_path / "run/model/adapter_model.safetensors")
    experts = [value for name, value in adapter.items() if "experts" in name and "lora_B" in name]
    assert experts and all(each.any() for each in experts)  # they start at zero
