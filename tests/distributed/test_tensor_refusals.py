"""What tensor parallelism cannot do right, it refuses by name."""

import pytest
import torch
import transformers
from harness.models import VOCABULARY, Stack, gpt2, llama
from torch import nn

import naught
from naught.tensor.plan import make_plan
from naught.train.models.gpt import GPT

PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}


@pytest.mark.parametrize(
    ("build", "plan", "size", "message"),
    [
        (llama, None, 4, r"does not divide the 2 key-value heads of model.layers.0.self_attn.k_proj.*\[1, 2\]"),
        (gpt2, None, 4, "does not divide the 2 attention heads of transformer.h.0.attn.c_attn"),
        (lambda: GPT(1, 96), None, 2, r"does not divide the 3 attention heads.*\[1, 3\]"),
        (Stack, None, 2, "Stack has no tp_plan of its own"),
        (Stack, {"block.*.up": "colwise"}, 2, r"names 'block.\*.up', which is no module.*blocks.\*.up"),
        (Stack, {"blocks.*.up": "columns"}, 2, "the style 'columns'.*colwise"),
        (Stack, {"blocks.*.norm": "colwise"}, 2, "splits blocks.0.norm, a LayerNorm"),
        (Stack, {"last": "colwise"}, 2, "last has 1 features"),
        (lambda: GPT(1, 32), {"embedding": "rowwise", "head": "rowwise"}, 2, "a layer tied to it in another"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(build, plan, size, message):
    with pytest.raises(naught.ConfigError, match=message):
        make_plan([("", build())], plan, size)


def test_experts_stay_whole_with_a_warning():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=9, num_hidden_layers=1, **sizes))
    with pytest.warns(naught.NaughtWarning, match="of its weights whole on every tensor rank, such as .*experts"):
        plan = make_plan([("", model)], None, 2)
    split = [name for name, parameter in model.named_parameters() if id(parameter) in plan.splits]
    assert "model.layers.0.self_attn.q_proj.weight" in split and not any("experts" in name for name in split)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tensor_plan": PLAN}, "tensor_plan is for tensor parallelism"),
        ({"tensor_plan": ["up"], "tensor_parallel": 2}, "must give styles by module name"),
        ({"partition_activations": True, "recompute": True}, "partition_activations is for tensor parallelism"),
        ({"partition_activations": True, "tensor_parallel": 2}, "recompute is off"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(fields, message):
    with pytest.raises(naught.ConfigError, match=message):
        naught.Config(**fields)


def test_an_optimizer_of_whole_tensors_is_refused_for_pieces_and_the_model_is_left_as_it_was(ranks):
    def attempt(rank):
        model = Stack()
        with pytest.raises(naught.ConfigError, match=r"Adafactor is given whole tensors.*blocks.0.up.weight"):
            naught.shard(model, torch.optim.Adafactor(model.parameters()), tensor_parallel=2, tensor_plan=PLAN)
        optimizer = torch.optim.Muon([model.first.weight])
        naught.shard(model, optimizer, tensor_parallel=2, tensor_plan=PLAN)
        with pytest.raises(naught.ConfigError, match=r"Muon is given whole tensors.*blocks.1.up.weight"):
            optimizer.add_param_group({"params": [model.blocks[1].up.weight]})
        naught.close(model)

    ranks(2).run(attempt)


@pytest.mark.parametrize(
    ("plan", "own_data", "message"),
    [
        ({"0": "colwise", "1": "rowwise"}, True, "tensor ranks 0, 1 got different inputs.*data_rank"),
        ({"1": "colwise"}, False, '1 is split "colwise", but no "rowwise" layer ran after it'),
        ({"1": "rowwise"}, False, "takes 2 features on this tensor rank, but got 4"),
    ],
)
def test_a_forward_pass_that_would_be_wrong_is_refused(ranks, plan, own_data, message):
    def attempt(rank):
        model, _ = naught.shard(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), tensor_parallel=2, tensor_plan=plan)
        with pytest.raises(naught.UsageError, match=message):
            model(torch.ones(3, 4) + rank * own_data)
        naught.close(model)

    ranks(2).run(attempt)


def test_a_split_vocabulary_refuses_tokens_outside_it_and_explains_its_missing_logits(ranks):
    def attempt(rank):
        model, _ = naught.shard(llama(1), tensor_parallel=2)
        ids = torch.tensor([[1, 30, 2]])
        for wrong in VOCABULARY, -1:
            with pytest.raises(IndexError):
                model(input_ids=torch.tensor([[1, wrong]]))
            with pytest.raises(RuntimeError, match="out of bounds"):
                model(input_ids=ids, labels=torch.tensor([[1, 1, wrong]]))
        logits = model(input_ids=ids, labels=ids).logits
        for use in (lambda: logits.argmax(-1), lambda: logits[0], lambda: torch.softmax(logits, -1)):
            with pytest.raises(naught.UsageError, match="call it without labels"):
                use()
        assert model(input_ids=ids).logits.shape == (1, 3, VOCABULARY)
        naught.close(model)

    ranks(2).run(attempt)
