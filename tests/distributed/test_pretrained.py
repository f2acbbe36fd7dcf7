"""`naught.from_pretrained` against transformers' own, and the safetensors reader beneath it."""

import json
import os
import struct
from unittest import mock

import pytest
import safetensors.torch
import torch
from harness import every_backend
from test_deferred import assert_same_tensors, ordinary_against_deferred, small_pieces  # noqa: F401

import naught
from naught import CheckpointError, ConfigError, NaughtWarning, UsageError, from_pretrained
from naught.weights import source_of
from naught.weights.safetensors_file import DTYPES, SafetensorsFile

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {"num_key_value_heads": 2}
MODELS = {
    "LlamaForCausalLM": DECODER | {"tie_word_embeddings": True},
    "GPT2LMHeadModel": {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8},
    "BertForMaskedLM": SIZES | {"max_position_embeddings": 8},
    "T5ForConditionalGeneration": {"vocab_size": 50, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1},
    "MixtralForCausalLM": DECODER | {"num_local_experts": 11},
    "Qwen2MoeForCausalLM": DECODER
    | {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
}
LLAMA = "LlamaForCausalLM"
NORM = "model.norm.weight"


def saved(folder, architecture=LLAMA, dtype=torch.float32, **options):
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**MODELS[architecture]))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    model.to(dtype).save_pretrained(folder, **options)
    return folder


def edit_weights(folder, change):
    tensors = {key: value.clone() for key, value in safetensors.torch.load_file(folder / "model.safetensors").items()}
    safetensors.torch.save_file(change(tensors) or tensors, folder / "model.safetensors", {"format": "pt"})


def assert_loaded_alike(folder, architecture=LLAMA, **options):
    torch.manual_seed(3)
    expected = getattr(transformers, architecture).from_pretrained(folder, **options)
    state = torch.get_rng_state()
    torch.manual_seed(3)
    model = from_pretrained(folder, architecture, **options)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(source_of(parameter) is not None for parameter in model.parameters())
    assert_same_tensors(model, expected)
    assert model.config.to_dict() == expected.config.to_dict()
    assert (model.name_or_path, model.training) == (expected.name_or_path, expected.training)
    return model


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read = [], SafetensorsFile.read

    def counting(*args, **kwargs):
        found = read(*args, **kwargs)
        sizes.append(found.nbytes)
        return found

    monkeypatch.setattr(SafetensorsFile, "read", counting)
    return sizes


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("architecture", MODELS)
@pytest.mark.parametrize(("stored", "wanted"), [(torch.float32, "auto"), (torch.bfloat16, torch.float16)])
@pytest.mark.filterwarnings("error::naught.NaughtWarning")
def test_every_tensor_equals_transformers_own(tmp_path, architecture, stored, wanted):
    saved(tmp_path, architecture, stored, max_shard_size="1GB" if wanted == "auto" else "4KB")
    assert (tmp_path / "model.safetensors.index.json").exists() == (wanted != "auto")
    assert_loaded_alike(tmp_path, architecture, dtype=wanted)


def test_only_the_range_asked_for_is_read_even_of_fused_experts(tmp_path, bytes_read):
    saved(tmp_path, "MixtralForCausalLM")
    assert (
        "model.layers.0.block_sparse_moe.experts.10.w3.weight"
        in SafetensorsFile(tmp_path / "model.safetensors").entries
    )
    model = from_pretrained(tmp_path, dtype="bf16")
    sources = {name: source_of(parameter) for name, parameter in model.named_parameters()}
    assert bytes_read == []
    sources["model.layers.0.mlp.experts.gate_up_proj"].read(500, 2500)
    assert sum(bytes_read) == 2000 * 4


@pytest.mark.filterwarnings("error::naught.NaughtWarning")
def test_old_key_names_are_renamed(tmp_path):
    def old(key):
        return key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    edit_weights(saved(tmp_path, "BertForMaskedLM"), lambda tensors: {old(k): v for k, v in tensors.items()})
    assert_loaded_alike(tmp_path, "BertForMaskedLM")


@pytest.mark.parametrize("same", [True, False])
def test_tied_weights_that_are_stored_twice_are_tied_only_if_equal(tmp_path, same):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + (0 if same else 1)

    edit_weights(saved(tmp_path), add_head)
    model = assert_loaded_alike(tmp_path)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == same


def test_missing_and_unexpected_keys_are_reported_and_missing_ones_initialized(tmp_path):
    edit_weights(saved(tmp_path), lambda tensors: tensors.update(stray=tensors.pop(NORM)))
    with pytest.warns(NaughtWarning) as caught:
        model = assert_loaded_alike(tmp_path, "LlamaForSequenceClassification", num_labels=3)
    missing, unexpected = (str(warning.message) for warning in caught)
    assert missing.startswith("Missing") and missing.endswith(f"{NORM}, score.weight.")
    assert unexpected.startswith("Unexpected") and unexpected.endswith("stray.")
    assert model.score.weight.shape == (3, 16)


def test_a_misshapen_key_is_refused_unless_it_is_to_be_initialized(tmp_path):
    saved(tmp_path)
    with pytest.raises(CheckpointError, match=r"embed_tokens.weight \(\(50, 16\) in the file, \(60, 16\) in the model"):
        from_pretrained(tmp_path, vocab_size=60)
    with pytest.warns(NaughtWarning) as caught:
        assert_loaded_alike(tmp_path, vocab_size=60, ignore_mismatched_sizes=True)
    assert any("Misshapen" in str(warning.message) for warning in caught)


def test_experts_that_cannot_be_fused_are_refused(tmp_path):
    key = "model.layers.1.block_sparse_moe.experts.3.w1.weight"
    edit_weights(saved(tmp_path, "MixtralForCausalLM"), lambda tensors: tensors.update({key: torch.ones(2, 2)}))
    with pytest.raises(CheckpointError, match=r"(?s)do not fit MixtralForCausalLM.*gate_up_proj"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("given", [None, "AutoModelForCausalLM", transformers.AutoModelForCausalLM])
def test_the_class_comes_from_the_config_or_the_caller(tmp_path, given):
    assert type(from_pretrained(saved(tmp_path), given)) is transformers.LlamaForCausalLM


def test_code_in_a_folder_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    path = saved(tmp_path) / "config.json"
    own = {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    (tmp_path / "own.py").write_text("from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass")
    with pytest.raises(ConfigError, match=r"Own is not a model class.*trust_remote_code"):
        from_pretrained(tmp_path)
    model = from_pretrained(tmp_path, trust_remote_code=True)
    assert type(model).__name__ == "Own"
    assert_same_tensors(model, transformers.LlamaForCausalLM.from_pretrained(tmp_path))


def test_generation_settings_and_overrides_are_kept(tmp_path):
    transformers.GenerationConfig(do_sample=True, top_k=7).save_pretrained(saved(tmp_path))
    model = from_pretrained(str(tmp_path), attention_dropout=0.25, attn_implementation="eager")
    assert (model.generation_config.top_k, model.model.layers[0].self_attn.attention_dropout) == (7, 0.25)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "auto"}, "device_map: neither a field of LlamaConfig"),
        ({"dtype": "int8"}, "not a floating-point dtype"),
        ({"model_class": "Lama"}, "Lama is not a model class"),
        ({"model_class": "BertModel"}, "BertModel does not take the LlamaConfig"),
        ({"model_class": "AutoModelForMaskedLM"}, "has no model for the LlamaConfig"),
        ({"architectures": None}, "names no architecture"),
    ],
)
def test_a_bad_option_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        from_pretrained(saved(tmp_path), **options)


def test_a_pickled_checkpoint_is_refused_by_name(tmp_path):
    (saved(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"only pickled weights \(pytorch_model.bin\)"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("config.json", os.remove, "has no config.json"),
        ("config.json", lambda path: os.truncate(path, 9), "Cannot read a model's config"),
        ("model-00002*", os.remove, "model-00002.* is listed in .*, but missing"),
        ("model-00002*", lambda path: os.truncate(path, path.stat().st_size - 1), "model-00002.*truncated"),
        ("model-00002*", lambda path: safetensors.torch.save_file({}, path), "which its shards lack"),
        ("*index.json", lambda path: path.write_text("[]"), "not a valid index"),
    ],
)
def test_a_damaged_folder_is_refused_by_name(tmp_path, pattern, damage, message):
    damage(next(saved(tmp_path, max_shard_size="8KB").glob(pattern)))
    with pytest.raises(CheckpointError, match=message):
        from_pretrained(tmp_path)


def test_a_file_that_changes_before_it_is_read_is_refused(tmp_path):
    model = from_pretrained(saved(tmp_path))
    edit_weights(tmp_path, lambda tensors: tensors.update(extra=torch.ones(1)))
    with pytest.raises(CheckpointError, match="changed after its header was read"):
        source_of(model.model.norm.weight).read(0, 1)


def test_running_or_saving_without_shard_is_refused(tmp_path):
    model = from_pretrained(saved(tmp_path))
    with pytest.raises(UsageError, match=r"naught\.shard"):
        model.generate(torch.ones(1, 3, dtype=torch.long), max_new_tokens=1)
    with pytest.raises(UsageError, match=r"naught\.shard"):
        model.save_pretrained(tmp_path / "copy")


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"init_lora_weights": "pissa"}, {"modules_to_save": ["norm"]}], ids=str
)
def test_peft_puts_its_ordinary_adapters_beside_deferred_weights(tmp_path, options):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options))

    saved(tmp_path, dtype=torch.bfloat16)
    model = adapted(from_pretrained(tmp_path))
    assert_same_tensors(model, adapted(transformers.LlamaForCausalLM.from_pretrained(tmp_path)))
    assert source_of(model.base_model.model.model.layers[0].mlp.up_proj.weight) is not None


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "google-t5/t5-small",
        "google-bert/bert-base-uncased",
    ],
)
@pytest.mark.filterwarnings("ignore:Unexpected in google-bert")
def test_a_published_model_gives_transformers_logits(name):
    try:
        architecture = transformers.AutoConfig.from_pretrained(name).architectures[0]
        expected = getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    tokens = torch.arange(100, 108)[None]
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if "t5" in name else {})
    model = from_pretrained(name, dtype=torch.float32)
    naught.shard(model, device="cpu")
    with torch.no_grad():
        assert torch.equal(model(**inputs).logits, expected(**inputs).logits)
    naught.close(model)


@every_backend
@pytest.mark.parametrize(("architecture", "lora"), [("MixtralForCausalLM", False), (LLAMA, True)])
def test_a_loaded_model_trains_like_transformers_own(ranks, tmp_path, architecture, lora, backend):
    def build(sharded):
        model = (naught if sharded else getattr(transformers, architecture)).from_pretrained(tmp_path)
        if not lora:
            return model
        peft = pytest.importorskip("peft")
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))

    saved(tmp_path, architecture, max_shard_size="8KB")
    ranks(3).runs_like_one_process(ordinary_against_deferred(build), backend=backend)


def test_each_rank_reads_only_its_share_even_when_the_seeds_differ(ranks, tmp_path):
    def load(rank):
        torch.manual_seed(rank)
        with pytest.warns(NaughtWarning, match="score.weight"):
            model = from_pretrained(tmp_path, "AutoModelForSequenceClassification")
        with mock.patch.object(SafetensorsFile, "read", autospec=True, side_effect=SafetensorsFile.read) as read:
            naught.shard(model, transport="collective")
        weights = naught.full_state_dict(model)
        naught.close(model)
        return sum(call.args[3] - call.args[2] for call in read.call_args_list), weights

    stored = sum(entry.numel for entry in SafetensorsFile(saved(tmp_path) / "model.safetensors").entries.values())
    counts, weights = zip(*ranks(3).run(load), strict=True)
    assert sum(counts) == stored and max(counts) < 0.4 * stored
    torch.manual_seed(0)
    expected = transformers.LlamaForSequenceClassification.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(weights, (expected,) * 3, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_the_reader_gives_any_range_of_any_dtype(tmp_path, dtype):
    value = torch.arange(24).remainder(7).to(dtype)
    tensors = {"x": value.view(4, 6), "scalar": value[5].clone(), "none": torch.ones(0, 3)}
    safetensors.torch.save_file(tensors, tmp_path / "f", {"note": "é"})
    file = SafetensorsFile(tmp_path / "f")
    assert (file.entries["x"].shape, file.metadata) == ((4, 6), {"note": "é"})
    for found, wanted in ((file.read("x", 5, 19), value[5:19]), (file.read("scalar"), value[5:6])):
        assert found.dtype == dtype and torch.equal(found.view(torch.uint8), wanted.view(torch.uint8))
    assert file.read("none").numel() == 0
    with pytest.raises(CheckpointError, match="has 24 elements"):
        file.read("x", 20, 25)


def file_of(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated"),
        (file_of({"x": ENTRY})[:20], "truncated"),
        (file_of({"x": ENTRY}, bytes(7)), "truncated"),
        (file_of({"x": ENTRY}, bytes(9)), "too long"),
        (b"\xff" * 16, "above the limit"),
        (b"version https://git-lfs", "Git LFS pointer"),
        (file_of(b"{oops"), "not valid JSON"),
        (file_of(b"[" * 100_000), "not valid JSON"),
        (file_of([]), "not a JSON object"),
        (file_of({"x": ENTRY | {"shape": [-2]}}), "'x' is malformed"),
        (file_of({"x": ENTRY | {"shape": [3]}}), "does not fit"),
        (file_of({"x": ENTRY | {"dtype": "F4"}}), "dtype 'F4'"),
        (file_of({"x": ENTRY, "y": ENTRY}), "overlaps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_reader_names_what_is_wrong_with_a_file(tmp_path, content, message):
    (tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match=f"bad.safetensors.*{message}"):
        SafetensorsFile(tmp_path / "bad.safetensors")
