"""Real architectures train at stage 3 as in one process, with no code for any of them in naught."""

import pytest
import torch
import transformers
from harness import every_backend, on_device, sharding_stages
from harness.models import VOCABULARY, language, llama, sgd
from harness.oracle import draw
from harness.ranks import transport_of

import naught

TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
CORE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = TEXT | CORE | {"num_key_value_heads": 1, "head_dim": 8}
EXPERTS = DECODER | {"num_experts_per_tok": 2}
VISION = CORE | {"image_size": 8, "patch_size": 4}
HALVES = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
SEQ2SEQ = TEXT | {"d_model": 16, "decoder_start_token_id": 1}
SEQ2SEQ |= {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in HALVES.items()}
T5 = TEXT | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
SPEECH = CORE | {"vocab_size": VOCABULARY, "conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (4, 2)}
SPEECH |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "ctc_loss_reduction": "mean"}


def tokens(generator, length=6):
    return torch.randint(4, VOCABULARY, (2, length), generator=generator)


def text(generator):
    ids = tokens(generator)
    return {"input_ids": ids, "labels": ids}


def images(generator):
    return {"pixel_values": torch.randn(4, 3, 8, 8, generator=generator), "labels": torch.tensor([0, 1, 1, 0])}


def pairs(generator):
    return {"input_ids": tokens(generator), "pixel_values": images(generator)["pixel_values"][:2], "return_loss": True}


def captions(generator):
    ids = tokens(generator)
    inputs = {"input_ids": ids.index_fill(1, torch.arange(4), 3), "labels": ids}
    with_image = generator.initial_seed() % 200 == 0 or generator.initial_seed() > 10**6  # not rank 0's second batch
    return inputs | {"pixel_values": images(generator)["pixel_values"][:2]} if with_image else text(generator)


def spectra(generator):
    return {"input_features": torch.randn(2, 8, 12, generator=generator), "labels": tokens(generator)}


def waves(generator):
    return {"input_values": torch.randn(2, 64, generator=generator), "labels": tokens(generator, 3)}


ARCHITECTURES = {
    "LlamaForCausalLM": (DECODER, text),
    "MistralForCausalLM": (DECODER | {"sliding_window": 3}, text),
    "Qwen3ForCausalLM": (DECODER, text),
    "Gemma2ForCausalLM": (DECODER, text),
    "Phi3ForCausalLM": (DECODER, text),
    "GPT2LMHeadModel": (TEXT | {"n_embd": 16, "n_layer": 2, "n_head": 2}, text),
    "GPTNeoXForCausalLM": (TEXT | CORE, text),
    "OPTForCausalLM": (TEXT | CORE | {"ffn_dim": 24, "word_embed_proj_dim": 8}, text),
    "BloomForCausalLM": (TEXT | {"hidden_size": 16, "n_layer": 2, "n_head": 2}, text),
    "FalconForCausalLM": (TEXT | CORE, text),
    "MixtralForCausalLM": (EXPERTS | {"num_local_experts": 4, "output_router_logits": True}, text),
    "Qwen3MoeForCausalLM": (EXPERTS | {"num_experts": 8, "moe_intermediate_size": 8}, text),
    "SwitchTransformersForConditionalGeneration": (
        T5
        | {"num_decoder_layers": 2, "num_experts": 6, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
        text,
    ),
    "MambaForCausalLM": (TEXT | {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}, text),
    "BertForMaskedLM": (TEXT | CORE, text),
    "RobertaForMaskedLM": (TEXT | CORE, text),
    "AlbertForMaskedLM": (TEXT | CORE | {"embedding_size": 8}, text),
    "DebertaV2ForMaskedLM": (TEXT | CORE | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}, text),
    "T5ForConditionalGeneration": (T5, text),
    "BartForConditionalGeneration": (SEQ2SEQ, text),
    "WhisperForConditionalGeneration": (SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 6}, spectra),
    "Wav2Vec2ForCTC": (SPEECH, waves),
    "ViTForImageClassification": (VISION, images),
    "SwinForImageClassification": (
        {"image_size": 8, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 2},
        images,
    ),
    "ResNetForImageClassification": ({"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1]}, images),
    "ConvNextForImageClassification": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [2, 1]}, images),
    "CLIPModel": ({"text_config": TEXT | CORE, "vision_config": VISION, "projection_dim": 8}, pairs),
    "LlavaForConditionalGeneration": (
        {
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_id": 3,
        },
        captions,
    ),
}


@every_backend
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_two_steps_equal_the_oracle(ranks, name, backend):
    settings, inputs = ARCHITECTURES[name]

    def build():
        kind = getattr(transformers, name)
        return kind(kind.config_class(**settings)).train()

    def loss(model, generator, *_):
        transformers.set_seed(generator.initial_seed())  # dropout, dropped layers and masks differ from rank to rank
        return model(**on_device(inputs(generator))).loss

    def optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.1)

    ranks(2).trains_like_one_process(build, optimizer, loss, steps=2, stage=3, backend=backend)


def lora(reentrant, layers=3, **sizes):
    import peft

    model = llama(layers, **sizes)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


@every_backend
@sharding_stages
@pytest.mark.parametrize("reentrant", [True, False])
def test_lora_with_gradient_checkpointing_equals_the_oracle(ranks, stage, backend, reentrant):
    ranks(2).trains_like_one_process(lambda: lora(reentrant), sgd, language, stage=stage, backend=backend)


@pytest.mark.parametrize("backend", ["collective", "cuda"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_frozen_blocks_are_released_during_backward(ranks, backend, reentrant):
    def task(rank):
        model = lora(reentrant, layers=12, hidden_size=32, intermediate_size=128)
        block = sum(p.nbytes for p in model.base_model.model.model.layers[0].parameters())
        naught.shard(model, sgd(model), transport=transport_of(backend))
        held = []
        for layer in model.base_model.model.model.layers:
            layer.mlp.down_proj.lora_A.default.weight.register_hook(lambda _: held.append(naught.report(model).buffers))
        for step in range(2):
            language(model, draw(rank, step)).backward()
        assert len(held) == 24 and max(held) < 5 * block
        assert naught.report(model).gradients < block

    ranks(2).run(task, backend=backend)
