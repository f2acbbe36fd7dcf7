"""Weights that stay in fp32 under half precision: declared by the model, made so by the user, or asked for."""

import copy

import peft
import pytest
import torch
import transformers
from harness import every_backend, on_device
from harness.models import VOCABULARY, Stack, language, llama, regression, sgd
from harness.oracle import draw
from harness.ranks import transport_of
from torch import nn

import naught

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def in_fp32(model):
    return {name for name, parameter in model.named_parameters() if parameter.dtype is torch.float32}


def ernie():
    experts = {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 8, "moe_layer_start_index": 0}
    return transformers.Ernie4_5_MoeForCausalLM(transformers.Ernie4_5_MoeConfig(**SIZES, **HEADS, **experts))


def t5():
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **sizes))
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data.mul_(2e5)  # beyond the range of fp16
    return model


@pytest.mark.parametrize(("build", "precision"), [(ernie, "bf16"), (t5, "fp16"), (t5, "bf16")])
def test_a_model_computes_as_transformers_loads_it_in_half_precision(build, precision, tmp_path):
    model = build().eval()
    model.save_pretrained(tmp_path)
    reference = type(model).from_pretrained(tmp_path, dtype=torch.float16 if precision == "fp16" else torch.bfloat16)
    naught.shard(model, precision=precision)
    assert in_fp32(model) == in_fp32(reference)
    assert bool(in_fp32(model)) == ((build, precision) != (t5, "bf16"))
    torch.testing.assert_close(language(model, draw(0, 0)), language(reference, draw(0, 0)), rtol=0, atol=0)


def test_a_head_that_was_made_fp32_stays_so_but_adapters_and_master_weights_do_not():
    def fp32_after_shard(model):
        language(naught.shard(model, precision="bf16")[0], draw(0, 0)).backward()
        return in_fp32(model)

    model = llama(1).bfloat16()
    model.lm_head.float()
    assert fp32_after_shard(copy.deepcopy(model)) == {"lm_head.weight"}
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    assert fp32_after_shard(adapted) == {"base_model.model.lm_head.weight"}
    model.requires_grad_(False)
    for layer in model.lm_head, model.model.layers[0].self_attn.q_proj:
        layer.float().requires_grad_()
    assert fp32_after_shard(model) == {"lm_head.weight"}


@pytest.mark.parametrize("pick", ["q_norm", "self_attn.q_norm.weight", "layers.*.q_norm"])
def test_a_query_norm_in_fp32_still_meets_half_precision_values(pick):
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SIZES, **HEADS, head_dim=8))
    naught.shard(model, precision="bf16", keep_fp32=pick)
    assert in_fp32(model) == {f"model.layers.{index}.self_attn.q_norm.weight" for index in range(2)}
    assert language(model, draw(0, 0)).isfinite()


@every_backend
@pytest.mark.parametrize("stage", [1, 3])
def test_picked_modules_give_the_gradients_of_a_model_with_explicit_casts(ranks, backend, stage):
    def task(rank):
        torch.manual_seed(0)
        model = Stack(depth=2)
        plain = on_device(copy.deepcopy(model))
        plain.first.bfloat16().register_forward_pre_hook(lambda _, args: args[0].bfloat16())
        plain.last.register_forward_pre_hook(lambda _, args: args[0].float())
        for block in plain.blocks:
            block.up.bfloat16(), block.down.bfloat16()
            block.norm.register_forward_pre_hook(lambda _, args: args[0].float())
            block.norm.register_forward_hook(lambda _, args, output: output.bfloat16())
        fields = {"stage": stage, "transport": transport_of(backend), "recompute": True}
        naught.shard(model, sgd(model), precision="bf16", keep_fp32=[nn.LayerNorm, "last"], **fields)
        assert in_fp32(model) == in_fp32(plain)
        regression(model, draw(rank, 0)).backward()
        each = [torch.autograd.grad(regression(plain, draw(r, 0)), list(plain.parameters())) for r in range(2)]
        for parameter, first, second in zip(model.parameters(), *each, strict=True):
            torch.testing.assert_close(naught.full_grad(parameter), (first.float() + second.float()) / 2)

    ranks(2).run(task, backend=backend)


def test_a_pick_that_matches_nothing_or_is_no_pick_is_named():
    with pytest.raises(naught.ConfigError, match="'lats', which picks no parameter.*Did you mean 'last'"):
        naught.shard(Stack(), precision="bf16", keep_fp32=["first", "lats"])
    with pytest.raises(naught.ConfigError, match="keep_fp32 must be module classes, names or a function"):
        naught.Config(keep_fp32=nn.Linear(1, 1))
    model, _ = naught.shard(Stack(), precision="bf16", keep_fp32=lambda module: getattr(module, "out_features", 0) == 1)
    assert in_fp32(model) == {"last.weight", "last.bias"}
