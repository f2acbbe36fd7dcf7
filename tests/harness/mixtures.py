"""Tiny mixtures of experts: transformers' architectures, and the three forms that users write."""

import torch
import torch.nn.functional as F
from torch import nn

from harness.models import VOCABULARY, Stack, device_of

_SIZES = {
    **{"vocab_size": VOCABULARY, "num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 12, "head_dim": 4},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 30, "bos_token_id": 0, "eos_token_id": 0},
    **{"num_experts_per_tok": 2, "moe_intermediate_size": 8, "initializer_range": 0.3},
}
_GROUPED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "n_shared_experts": 1}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
ARCHITECTURES = {
    "mixtral": {"num_local_experts": 8},
    "qwen2_moe": {"num_experts": 8, "shared_expert_intermediate_size": 8},
    "qwen3_moe": {"num_experts": 8},
    "olmoe": {"num_experts": 8},
    "phimoe": {"num_local_experts": 8, "router_jitter_noise": 0.0},
    "gpt_oss": {"num_local_experts": 8},
    "granitemoe": {"num_local_experts": 8},
    "deepseek_v3": _GROUPED | _LATENT | {"num_key_value_heads": 4},
    "glm4_moe": _GROUPED,
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_k": 2, "moe_layer_start_index": 0},
}


def mixture(name="mixtral", **overrides):
    import transformers

    config = transformers.AutoConfig.for_model(name, **_SIZES | ARCHITECTURES[name] | overrides)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora(model):
    import peft

    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def balanced(model, generator, *_):
    """The language loss with the balancing loss."""
    ids = torch.randint(VOCABULARY, (2, 9), generator=generator).to(device_of(model))
    return model(input_ids=ids, labels=ids, use_cache=False, output_router_logits=True).loss


def _expert(width, dropout):
    return nn.Sequential(nn.Linear(width, 5), nn.Tanh(), nn.Dropout(dropout), nn.Linear(5, width))


def _loop(experts, x, chosen, weights, skip):
    mixed = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        tokens, choice = torch.where(chosen == number)
        if len(tokens) or not skip:
            mixed = mixed.index_add(0, tokens, (expert(x[tokens]) * weights[tokens, choice, None]).to(x.dtype))
    return mixed


class Listed(nn.ModuleList):
    def forward(self, x, chosen, weights):
        return _loop(self, x, chosen, weights, self.skip)


class Packed(nn.Module):
    def __init__(self, count, width):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(count, width, 5)), nn.Parameter(torch.randn(count, 5, width) / 5)
        self.register_buffer("gain", torch.rand(count))

    def forward(self, x, chosen, weights):
        hidden = torch.einsum("ti,tkih->tkh", x, self.up[chosen]).tanh()
        return torch.einsum("tkh,tkho,tk->to", hidden, self.down[chosen], weights * self.gain[chosen])


class Sparse(nn.Module):
    """Its last expert never gets a token. With `skip`, an expert without tokens is not called."""

    def __init__(self, width, form, count, skip, dropout):
        super().__init__()
        self.form, self.skip, self.router = form, skip, nn.Linear(width, count - 1)
        members = [_expert(width, dropout) for _ in range(count)]
        self.experts = {"loop": nn.ModuleList(members), "listed": Listed(members), "packed": Packed(count, width)}[form]
        self.experts.skip = skip
        self.shared = nn.Linear(width, width)

    def forward(self, x):
        weights, chosen = F.softmax(self.router(x), -1).topk(2)
        if self.form == "loop":
            return self.shared(x) + _loop(self.experts, x, chosen, weights, self.skip)
        return self.shared(x) + self.experts(x, chosen, weights=weights)


FORMS = ["loop", "listed", "packed"]


def own_mixture(form="packed", count=5, skip=True, dropout=0.0, depth=2):
    """A model for `regression`."""
    model = Stack(depth)
    model.blocks = nn.ModuleList(Sparse(6, form, count, skip, dropout) for _ in range(depth))
    return model
