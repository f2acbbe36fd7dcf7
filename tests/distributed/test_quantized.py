"""QLoRA: frozen weights that bitsandbytes or torchao has quantized, against those libraries in one process."""

import harness
import pytest
import torch
import transformers
from harness import every_backend
from harness.models import gpt2, language, llama, regression
from harness.oracle import OneRank, draw
from torch import nn

import naught
from naught.quantized import count_parameters, packed_linear
from naught.weights.quantizing import quantize_base

bitsandbytes, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")
SIZES = {"hidden_size": 32, "intermediate_size": 64}


@pytest.fixture(autouse=True)
def one_kernel_for_training_and_evaluation(monkeypatch):
    """With AVX-512 bf16, the oracle would evaluate in bf16 with a kernel that layers this small do not fit."""
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)


def config_of(kind):
    if kind == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        return transformers.TorchAoConfig(Int8WeightOnlyConfig())
    if kind == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    settings = {"bnb_4bit_use_double_quant": kind == "nf4", "bnb_4bit_quant_type": kind}
    return transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for seed, name in enumerate(["llama", "other"]):
        torch.manual_seed(seed)
        llama(2, **SIZES, attention_bias=True, initializer_range=0.2).save_pretrained(folder / name)
    gpt2(2).save_pretrained(folder / "gpt2")
    return folder


def adapted(folder, kind, deferred, **settings):
    options = {"quantization_config": config_of(kind)} if kind else {}
    if deferred:
        model = naught.from_pretrained(folder, **options)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map={"": harness.device()}, **options)
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **settings)
    return peft.get_peft_model(model, lora).train()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def loop_of(build, loss=language):
    def loop(run):
        model = build(sharded=isinstance(run, OneRank))
        optimizer = sgd(model)
        run.shard(model, optimizer)
        for step in range(2):
            for rank in run.ranks:
                run.backward(model, value := loss(model, draw(rank, step)))
                run.note_own(rank, value)
            for name, parameter in model.named_parameters():
                run.note(name, run.gradient(parameter) if parameter.requires_grad else None)
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            run.note("evaluation", loss(model.eval(), draw(9, 9)))

    return loop


@every_backend
@pytest.mark.parametrize(
    ("kind", "deferred", "fields"),
    [
        ("nf4", True, {"stage": 3, "recompute": True}),
        ("nf4", False, {"stage": 0}),
        ("fp4", True, {"stage": 1}),
        ("int8", True, {"stage": 2}),
        ("int8", False, {"stage": 3, "offload_parameters": "cpu"}),
        ("nf4", False, {"stage": 3, "offload_parameters": "disk"}),
    ],
    ids=str,
)
def test_qlora_trains_like_bitsandbytes_in_one_process(ranks, bases, tmp_path, backend, kind, deferred, fields):
    fields = fields | ({"offload_folder": str(tmp_path)} if "disk" in fields.values() else {})
    loop = loop_of(lambda sharded: adapted(bases / "llama", kind, deferred and sharded))
    ranks(2).runs_like_one_process(loop, backend, **fields)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["collective", "cuda"])
@pytest.mark.parametrize("deferred", [False, True])
def test_qlora_trains_like_torchao_in_one_process(ranks, bases, backend, deferred):
    pytest.importorskip("torchao")
    loop = loop_of(lambda sharded: adapted(bases / "llama", "torchao", deferred and sharded))
    ranks(2).runs_like_one_process(loop, backend)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_model_that_was_saved_quantized_is_read_as_it_is(ranks, bases, tmp_path, kind):
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(bases / "llama", quantization_config=config_of(kind)).save_pretrained(tmp_path)
    ranks(2).runs_like_one_process(loop_of(lambda sharded: adapted(tmp_path, None, sharded)))


def test_transposed_layers_are_quantized_as_transformers_does(ranks, bases):
    ranks(1).runs_like_one_process(loop_of(lambda sharded: adapted(bases / "gpt2", "nf4", sharded)))


def by_hand(kind):
    """No transformers: a quantized layer with a trained bias, between two plain ones."""
    torch.manual_seed(0)
    if kind == "bitsandbytes":
        middle = bitsandbytes.nn.Linear4bit(128, 128, quant_type="nf4", quant_storage=torch.bfloat16)
    else:
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

        middle = nn.Linear(128, 128)
        middle.weight = nn.Parameter(to_nf4(middle.weight.detach()), requires_grad=False)
    return nn.Sequential(nn.Linear(7, 128), middle, nn.ReLU(inplace=True), nn.Linear(128, 1))


@pytest.mark.parametrize("kind", ["bitsandbytes", pytest.param("torchao", marks=pytest.mark.slow)])
def test_a_layer_that_the_user_has_quantized_trains_like_one_process(ranks, kind):
    pytest.importorskip(kind)
    ranks(2).runs_like_one_process(loop_of(lambda sharded: by_hand(kind), regression))


def test_nf4_holds_about_half_a_byte_a_weight_and_backward_keeps_none_of_it(ranks, tmp_path):
    llama(4, hidden_size=256, intermediate_size=512).save_pretrained(tmp_path)

    def held(rank):
        model = naught.from_pretrained(tmp_path).requires_grad_(False)
        quantize_base(model, "nf4")
        naught.shard(model, transport="collective", precision="bf16")
        saved, inputs = [], torch.ones(1, 1, 256, dtype=torch.bfloat16, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.numel()) or each, lambda x: x):
            logits = model(inputs_embeds=inputs).logits
        logits.sum().backward()
        report = naught.report(model)
        naught.close(model)
        return report.parameters, count_parameters(model), max(saved), inputs.grad.isfinite().all()

    nbytes, (count, _), largest, finite = zip(*ranks(2).run(held), strict=True)
    assert count == llama(4, hidden_size=256, intermediate_size=512).num_parameters()
    assert sum(nbytes) <= 0.6 * count and max(largest) <= 512 and all(finite)


def test_a_refused_call_leaves_the_model_as_the_library_made_it(ranks, bases):
    def refused(rank, kind):
        model = adapted(bases / "llama", kind, False)
        state, loss = {name: value.clone() for name, value in model.state_dict().items()}, language(model, draw(0, 0))
        with pytest.raises(naught.ConfigError, match="stage=7"):
            naught.shard(model, stage=7)
        planned = naught.plan(model, {"input_ids": torch.ones(1, 4, dtype=torch.long)}, device="cpu", devices=1)
        assert not any(map(packed_linear, model.modules()))
        torch.testing.assert_close((model.state_dict(), language(model, draw(0, 0))), (state, loss), rtol=0, atol=0)
        naught.shard(model)
        assert planned.stages[3].memory.parameters == naught.report(model).parameters
        naught.close(model)

    for kind in "nf4", "int8":
        ranks(1).run(refused, kind)


def test_what_needs_the_unpacked_weight_is_refused_by_name(ranks, bases, tmp_path):
    def refused(rank):
        with pytest.raises(naught.ConfigError, match="q_proj has DoRA"):
            naught.shard(adapted(bases / "llama", "nf4", False, use_dora=True))
        with pytest.raises(naught.ConfigError, match="not quantized"):
            naught.shard(adapted(bases / "llama", "nf4", True), tensor_parallel=2)
        model = naught.from_pretrained(bases / "llama", quantization_config=config_of("nf4"))
        naught.shard(model)
        with pytest.raises(naught.CheckpointError, match="has quantized weights"):
            naught.export(tmp_path, model)
        naught.close(model)

    ranks(2).run(refused)


def test_a_pipeline_runs_quantized_blocks(ranks, bases):
    def losses(rank, fields):
        model = adapted(bases / "llama", "nf4", True)
        model, optimizer = naught.shard(model, sgd(model), **fields)
        found = []
        for _ in range(2):
            found.append(naught.forward_backward(model, lambda model, index: language(model, draw(0, index)), [0, 1]))
            optimizer.step()
            optimizer.zero_grad()
        naught.close(model)
        return found

    torch.testing.assert_close(ranks(2).run(losses, {"pipeline_parallel": 2})[0], ranks(1).run(losses, {})[0])
