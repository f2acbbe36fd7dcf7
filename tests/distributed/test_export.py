"""Exports, from a live model and from a checkpoint, as transformers, peft and load_state_dict read them."""

import copy
import json

import pytest
import torch
from harness import every_device, models
from harness.oracle import draw
from safetensors.torch import load_file
from torch import nn

import naught
from naught import CheckpointError, ConfigError, NaughtWarning
from naught.checkpoint import export_checkpoint, inspect
from naught.checkpoint.export import plan

IDS = torch.arange(1, 9)[None]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def one_step(model, loss, sharded=None):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    if sharded is not None:
        naught.shard(model, optimizer, **sharded)
    loss(model, draw(0, 0)).backward()
    optimizer.step()
    return model, optimizer


def export_and_save(rank, folder, model, loss, fields, precision=None, shard_bytes=plan.SHARD_BYTES):
    model, optimizer = one_step(model, loss, fields)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "SHARD_BYTES", shard_bytes)
        naught.export(folder / "export", model, precision)
    naught.save(folder / "checkpoint", model, optimizer, {"step": 1})
    naught.close(model)


@pytest.mark.parametrize(
    ("size", "fields"), [(3, {"stage": 0}), (2, {"stage": 2}), (3, {"stage": 3, "transport": "collective"})]
)
@every_device
def test_load_state_dict_reads_the_export_of_a_plain_torch_model(ranks, tmp_path, size, fields):
    def build():
        model = nn.Sequential(models.convnet(), nn.Linear(3, 3), nn.Linear(3, 3))
        model[2].weight = model[1].weight
        return model

    model, fresh = build(), build()
    ranks(size).run(export_and_save, tmp_path, model, models.classification, fields)
    fresh.load_state_dict(load_file(tmp_path / "export/model.safetensors"))
    torch.testing.assert_close(fresh.state_dict(), one_step(model, models.classification)[0].state_dict())
    export_checkpoint(tmp_path / "checkpoint", tmp_path / "again")
    assert contents(tmp_path / "again") == contents(tmp_path / "export")


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1}
    return MixtralForCausalLM(MixtralConfig(vocab_size=37, num_hidden_layers=2, num_local_experts=3, **sizes))


@pytest.mark.parametrize("build", [models.gpt2, models.llama, mixtral])
def test_an_export_has_what_save_pretrained_writes_and_from_pretrained_reads_it(ranks, tmp_path, monkeypatch, build):
    model = build()
    ranks(2).run(export_and_save, tmp_path, model, models.language, {"transport": "collective"}, None, 9000)
    one_step(model, models.language)[0].save_pretrained(tmp_path / "theirs")
    folder = tmp_path / "export"
    assert len(list(folder.glob("model-0000?-of-0000?.safetensors"))) > 2
    torch.testing.assert_close(tensors_in(folder), tensors_in(tmp_path / "theirs"))
    for name in "config.json", "generation_config.json":
        assert json.loads((folder / name).read_text()) == json.loads((tmp_path / "theirs" / name).read_text())
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded(IDS).logits, model.eval()(IDS).logits)
    monkeypatch.setattr(plan, "SHARD_BYTES", 9000)
    export_checkpoint(tmp_path / "checkpoint", tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)


@pytest.mark.filterwarnings("ignore::naught.NaughtWarning")
def test_the_precision_is_the_one_asked_for_or_else_the_one_that_the_model_came_in(tmp_path):
    from transformers import AutoModelForCausalLM

    model, optimizer = one_step(models.llama(1).bfloat16(), models.language, {})
    masters = naught.full_state_dict(model)
    naught.save(tmp_path / "checkpoint", model, optimizer)
    for precision, dtype in (None, torch.bfloat16), ("fp32", torch.float32), ("fp16", torch.float16):
        naught.export(tmp_path / "live", model, precision)
        export_checkpoint(tmp_path / "checkpoint", tmp_path / "saved", precision)
        assert contents(tmp_path / "live") == contents(tmp_path / "saved")
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "live").state_dict()
        torch.testing.assert_close(loaded, {name: value.to(dtype) for name, value in masters.items()}, rtol=0, atol=0)
    with pytest.raises(ConfigError, match="precision='int8' is not one of"):
        naught.export(tmp_path / "live", model, "int8")


def test_weights_that_fp16_cannot_hold_are_refused_and_the_earlier_export_stays(tmp_path):
    model = nn.Linear(2, 2)
    nn.init.constant_(model.bias, -1e5)
    naught.export(tmp_path, model)
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="bias has values too large for fp16"):
        naught.export(tmp_path, model, "fp16")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("method", ["lora", "resized", "prompt"])
def test_a_peft_model_exports_its_adapter_alone(ranks, tmp_path, method):
    import peft
    from transformers import LlamaForCausalLM

    models.llama(2).save_pretrained(tmp_path / "base")

    def base():
        model = LlamaForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(40 if method == "resized" else None, mean_resizing=False)
        return model

    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "down_proj"], modules_to_save=["norm"], task_type="CAUSAL_LM"
    )
    if method == "prompt":
        config = peft.PromptEncoderConfig(num_virtual_tokens=3, encoder_hidden_size=5, task_type="CAUSAL_LM")
    model = peft.get_peft_model(base(), config)
    ranks(2).run(export_and_save, tmp_path, model, models.language, {"transport": "collective"})
    one_step(model, models.language)[0].save_pretrained(tmp_path / "theirs")
    assert set(contents(tmp_path / "export")) == {"adapter_config.json", "adapter_model.safetensors"}
    torch.testing.assert_close(tensors_in(tmp_path / "export"), tensors_in(tmp_path / "theirs"))
    loaded = peft.PeftModel.from_pretrained(base(), tmp_path / "export")
    torch.testing.assert_close(loaded(IDS).logits, model.eval()(IDS).logits)
    export_checkpoint(tmp_path / "checkpoint", tmp_path / "again")
    torch.testing.assert_close(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "export"), rtol=0, atol=0)


def test_an_export_replaces_an_earlier_one_and_leaves_all_else(tmp_path, monkeypatch):
    model = models.mlp()
    (tmp_path / "tokenizer.json").write_text("mine")
    (tmp_path / "model-best.safetensors").write_text("mine")
    naught.save(tmp_path, model)
    others = contents(tmp_path)
    for shard_bytes, count in (10**9, 1), (500, 3), (1000, 2), (10**9, 1):
        monkeypatch.setattr(plan, "SHARD_BYTES", shard_bytes)
        naught.export(tmp_path, model)
        index = tmp_path / "model.safetensors.index.json"
        shards = set(json.loads(index.read_text())["weight_map"].values()) if count > 1 else {"model.safetensors"}
        assert len(shards) == count
        assert set(contents(tmp_path)) == {*others, *shards, *[index.name] * (count > 1)}
        assert contents(tmp_path).items() >= others.items()


def test_each_model_of_a_list_gets_a_folder_and_what_safetensors_cannot_hold_is_named(tmp_path):
    pair = [models.mlp(), nn.Linear(2, 2)]
    expected = copy.deepcopy([model.state_dict() for model in pair])
    pair[1].register_buffer("graph", torch.eye(2).to_sparse())
    naught.shard(pair)
    with pytest.warns(NaughtWarning, match="leaves out graph"):
        naught.export(tmp_path, pair)
    torch.testing.assert_close([tensors_in(tmp_path / name) for name in "01"], expected, rtol=0, atol=0)


def test_inspect_shows_step_layout_tensors_and_sizes_and_verifies(ranks, tmp_path):
    def run(rank):
        model = models.convnet()
        model[4].bias.requires_grad_(False)
        model, optimizer = naught.shard(model, models.adamw(model), stage=2, transport="collective")
        for step in range(3):
            models.classification(model, draw(rank, step)).backward()
            optimizer.step()
        naught.save(tmp_path / "counted", model, optimizer)
        naught.save(tmp_path / "told", model, optimizer, {"step": 70, "scheduler": {}})

    ranks(2).run(run)
    heard = []
    summary = inspect(tmp_path / "told", progress=lambda *counts: heard.append(counts))
    assert (summary.step, inspect(tmp_path / "counted").step) == (70, 3)
    data = sorted((tmp_path / "told").glob("*/*.safetensors"))
    assert heard[-1] == (sum(path.stat().st_size for path in data),) * 2
    lines = [" ".join(line.split()) for line in str(summary).splitlines()]
    assert {
        "4.weight parameter 3 x 24 float32 288 B 580 B",
        "4.bias frozen 3 float32 12 B -",
        "0.1.num_batches_tracked buffer scalar int64 8 B -",
        "Step 70",
        "Layout ranks 2, device cpu, stage 2, transport collective",
        "Model Sequential: 513 parameters, 3 frozen",
        "Optimizer AdamW",
        "Extra {'step': 70, 'scheduler': ...}",
        "Checksums all match",
    } <= set(lines)
    data[1].write_bytes(data[1].read_bytes()[:-1] + b"?")
    assert "not verified" in str(inspect(tmp_path / "told", verify=False))
    for command in inspect, lambda folder: export_checkpoint(folder, tmp_path / "export"):
        with pytest.raises(CheckpointError, match=r"rank-00001\.safetensors was altered"):
            command(tmp_path / "told")
    assert not (tmp_path / "export").exists()
