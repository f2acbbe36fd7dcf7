"""Sequence parallelism gives the results of one process."""

import pytest
import torch
import torch.nn.functional as F
from harness import every_device, every_stage, on_device
from harness.meshes import trains_like_one_process
from harness.models import VOCABULARY, adamw, llama, sgd
from harness.sequences import family, packed, padded, tokens, with_labels

import naught
from naught.train.models.gpt import GPT

MIXTURE = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6}
ARCHITECTURES = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen2": {},
    "qwen3": {},
    "gemma2": {"sliding_window": 4, "attn_implementation": "eager"},
    "gemma3_text": {"sliding_window": 4},
    "phi3": {},
    "phi": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 12, "word_embed_proj_dim": 16, "dropout": 0.0},
    "olmo2": {},
    "granite": {"logits_scaling": 2.0, "embedding_multiplier": 3.0},
    "cohere": {},
    "starcoder2": {"sliding_window": 4},
    "smollm3": {},
    "mixtral": {"num_local_experts": 4, **MIXTURE},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, **MIXTURE},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, **MIXTURE},
    "olmoe": {"num_experts": 4, **MIXTURE},
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 4, **MIXTURE},
    "deepseek_v3": {
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
        **{"moe_intermediate_size": 8, "num_key_value_heads": 4, **LATENT},
    },
}


@pytest.mark.halved
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_trains_like_one_process_on_padded_sequences_that_do_not_divide(ranks, name):
    build = family(name, **ARCHITECTURES[name])
    trains_like_one_process(ranks(2), build, sgd, padded, steps=1, sequence_parallel=2, sequence_tile=4)


@pytest.mark.halved
@every_stage
def test_two_sequence_groups_train_like_one_process_with_different_numbers_of_micro_batches(ranks, stage):
    backend, optimizer = ["collective", "shared", "collective", "cuda"][stage], [sgd, adamw][stage % 2]
    fields = {"stage": stage, "backend": backend, "sequence_parallel": 2}
    counts = lambda rank, step: [[1, 2], [2, 0], [1, 1]][step][rank]  # noqa: E731
    trains_like_one_process(ranks(4), lambda: llama(2), optimizer, with_labels, steps=3, micro_batches=counts, **fields)


def own_loss(model, generator, *_):
    ids = tokens(generator)
    return F.cross_entropy(model(input_ids=ids).logits[:, :-1].reshape(-1, VOCABULARY), ids[:, 1:].flatten())


def log_probabilities(model, generator, *_):
    ids = tokens(generator)
    logits = model(input_ids=ids).logits[:, 4:-1]
    logits /= 0.7
    each = logits.log_softmax(-1).gather(2, ids[:, 5:, None]).squeeze(2)
    assert type(each) is torch.Tensor
    return -F.logsigmoid(each[0].sum() - each[1].sum())


def pooled(model, generator, *_):
    output = model.model(input_ids=tokens(generator), output_hidden_states=True)
    return output.last_hidden_state.cumsum(1).square().mean() + output.hidden_states[1][:, -1].sum()


def chunked(model, generator, *_):
    ids = tokens(generator)
    labels = ids.masked_fill(ids < 4, -100)
    labels[:, :12] = -100  # the first rank has none
    if isinstance(model, GPT):
        positions = on_device(torch.arange(ids.shape[1]).expand(2, -1) % 8)
        hidden = model(ids, logits=False, positions=positions)
        return naught.chunked_cross_entropy(hidden[:, :-1], model.head, labels[:, 1:])
    return naught.chunked_cross_entropy(model.model(input_ids=ids)[0][:, :-1], model.lm_head, labels[:, 1:])


@pytest.mark.parametrize(
    ("build", "loss"),
    [
        (family("gpt2", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0), own_loss),
        (lambda: llama(1), log_probabilities),
        (lambda: llama(2), pooled),
        (lambda: llama(1, tie_word_embeddings=True), chunked),
        (lambda: GPT(2, 64), chunked),
        (lambda: llama(2), packed),
    ],
    ids=["logits", "log-probabilities", "hidden states", "chunked", "built-in", "packed"],
)
@every_device
def test_a_loss_of_the_users_trains_like_one_process(ranks, build, loss):
    trains_like_one_process(ranks(2), build, sgd, loss, sequence_parallel=2)


@pytest.mark.parametrize(("heads", "key_value_heads"), [(4, 1), (9, 3), (2, 2)])
@every_device
def test_four_ranks_share_any_number_of_heads(ranks, heads, key_value_heads):
    build = family("qwen3", num_attention_heads=heads, num_key_value_heads=key_value_heads)
    trains_like_one_process(ranks(4), build, sgd, padded, steps=1, sequence_parallel=4)
