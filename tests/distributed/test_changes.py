"""A model that changes after `shard` goes on training like one process."""

import peft
import pytest
import torch
import transformers
from harness import every_backend, every_stage, on_device
from harness.models import VOCABULARY, Block, Stack, adamw, language, llama, regression, sgd
from harness.oracle import OneRank, draw, training
from harness.ranks import transport_of
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import naught


def train(run, model, optimizers, loss, steps):
    for step in steps:
        for rank in run.ranks:
            run.backward(model, loss(model, draw(rank, step)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def changing(change, build=Stack, loss=regression):
    """`change(run, model, optimizer)` may return another model and more optimizers."""

    def loop(run):
        model = build()
        optimizer = sgd(model)
        run.shard(model, optimizer)
        train(run, model, [optimizer], loss, range(2))
        torch.manual_seed(1)
        model, *more = change(run, model, optimizer) or [model]
        train(run, model, [optimizer, *more], loss, range(2, 5))
        run.note_weights(model)

    return loop


def new_head_and_block(run, model, optimizer):
    torch.manual_seed(1 + run.ranks[0])  # rank 0's values win
    model.last = on_device(nn.Linear(6, 1))
    model.blocks.append(on_device(Block(6)))
    optimizer.add_param_group({"params": [*model.last.parameters(), *model.blocks[-1].parameters()]})


@every_backend
@every_stage
def test_a_new_head_and_a_new_block_are_trained_by_an_extended_optimizer(ranks, backend, stage):
    ranks(2).runs_like_one_process(changing(new_head_and_block), backend, stage=stage, recompute=True)


def test_new_parameters_are_offloaded_and_replicated_like_the_others(ranks, tmp_path):
    fields = {"offload_optimizer": "disk", "offload_parameters": "disk", "offload_folder": tmp_path}
    ranks(2).runs_like_one_process(changing(new_head_and_block), replicas=2, **fields)


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "init_lora_weights": False} | options)


def trainable(model):
    return nn.ParameterList(parameter for parameter in model.parameters() if parameter.requires_grad)


@every_backend
@pytest.mark.parametrize("stage", [1, 3])
def test_adapters_that_come_later_are_trained_by_a_later_optimizer(ranks, backend, stage):
    def adapt(run, model, _):
        adapted = peft.get_peft_model(model, lora(target_modules=["q_proj", "down_proj"]))
        run.shard(adapted, optimizer := adamw(trainable(adapted)))
        return adapted, optimizer

    ranks(2).runs_like_one_process(changing(adapt, lambda: llama(2), language), backend, stage=stage)


def test_a_module_around_the_model_joins_in_a_second_call(ranks):
    def wrap(run, model, _):
        outer = nn.Sequential(model, nn.Linear(1, 1))
        run.shard(outer, optimizer := sgd(outer[1]))
        return outer, optimizer

    ranks(2).runs_like_one_process(changing(wrap))


def test_a_rank_without_a_batch_joins_in_its_step_and_one_rank_may_evaluate_first(ranks):
    def loop(run):
        model = Stack()
        run.shard(model, optimizer := sgd(model))
        model.blocks[0].gain = nn.Parameter(torch.ones(6))
        model.blocks[0].register_forward_hook(lambda block, _, output: output * block.gain)
        if 0 in run.ranks:
            with torch.no_grad():
                run.note_own(0, regression(model, draw(0, 9)))
            regression(model, draw(0, 0)).div(run.size if len(run.ranks) > 1 else 1).backward()
        optimizer.step()
        run.note_gradients(model)

    ranks(2).runs_like_one_process(loop)


@every_backend
def test_checkpoints_and_exports_have_the_new_parameters_at_master_precision(ranks, backend, tmp_path):
    def task(rank):
        torch.manual_seed(0)
        model, run = Stack(depth=2), OneRank(rank, 2, {"precision": "bf16", "transport": transport_of(backend)})
        run.shard(model, optimizer := adamw(model))
        model.blocks.append(block := Block(6))  # on the CPU, in fp32
        given = block.up.weight.detach().clone()
        with torch.no_grad():
            regression(model, draw(rank, 0))
        assert block.up.weight.dtype is torch.bfloat16
        assert torch.equal(naught.full_state_dict(model)["blocks.2.up.weight"], given)
        optimizer.add_param_group({"params": list(block.parameters())})
        train(run, model, [optimizer], regression, range(2))
        naught.save(tmp_path / "checkpoint", model, optimizer)
        naught.export(tmp_path / "export", model)
        return naught.full_state_dict(model), given

    (weights, given), _ = ranks(2).run(task, backend=backend)
    assert not torch.equal(weights["blocks.2.up.weight"], given)
    naught.load(tmp_path / "checkpoint", plain := Stack(depth=3))
    for found in plain.state_dict(), load_file(tmp_path / "export" / "model.safetensors"):
        torch.testing.assert_close(dict(found), dict(weights), rtol=0, atol=0)


def test_what_cannot_join_is_named_on_every_rank(ranks):
    def task(rank):
        model, _ = naught.shard(Stack())
        with pytest.raises(naught.ConfigError, match="sharded already with stage=3, which cannot become 1"):
            naught.shard(model, sgd(model), stage=1)
        model.last = nn.Linear(6, 1 + rank)
        with pytest.raises(naught.ConfigError, match=r"rank 0 has the parameter last.weight of shape \(1, 6\)"):
            model(torch.ones(1, 7))
        model, _ = naught.shard(Stack(), pipeline_parallel=2)
        model.last = nn.Linear(6, 1)
        with pytest.raises(naught.UsageError, match="last.weight was added after naught.shard, but pipeline_parallel"):
            naught.full_state_dict(model)

    ranks(2).run(task)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def with_new_parameters(parametrize):
    def change(layer, optimizer):
        old = {id(parameter) for parameter in layer.parameters()}
        new = [parameter for parameter in parametrize(layer).parameters() if id(parameter) not in old]
        optimizer.add_param_group({"params": new})

    return change


def baked_in(layer, _):
    parametrize.register_parametrization(layer, "weight", Doubled())
    parametrize.remove_parametrizations(layer, "weight")


PARAMETRIZATIONS = {
    "custom": lambda layer, _: parametrize.register_parametrization(layer, "weight", Doubled()),
    "removed again": baked_in,
    "spectral_norm": lambda layer, _: parametrizations.spectral_norm(layer),
    "spectral_norm by hook": lambda layer, _: nn.utils.spectral_norm(layer),
    "orthogonal": lambda layer, _: parametrizations.orthogonal(layer, orthogonal_map="cayley"),
    "weight_norm": with_new_parameters(parametrizations.weight_norm),
    "weight_norm by hook": with_new_parameters(nn.utils.weight_norm),
    "pruning": lambda layer, _: prune.l1_unstructured(layer, "weight", 0.3),
}


@every_backend
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("kind", PARAMETRIZATIONS)
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_a_weight_that_is_parametrized_later_goes_on_training(ranks, backend, stage, kind):
    def change(run, model, optimizer):
        for layer in model.first, model.blocks[1].up:
            PARAMETRIZATIONS[kind](layer, optimizer)
            layer.eval()  # a power iteration in each pass would depend on how many passes a process makes

    ranks(2).runs_like_one_process(changing(change), backend, stage=stage, tolerance=1e-4)


@every_backend
@pytest.mark.parametrize("recompute", [False, True])
def test_lora_on_packed_experts_trains_like_one_process(ranks, backend, recompute):
    def build():
        sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
        config = transformers.Qwen3MoeConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes, **heads)
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
        return peft.get_peft_model(model, lora(target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"]))

    loop = training(build, lambda model: sgd(trainable(model)), language, steps=2, micro_batches=2)
    ranks(2).runs_like_one_process(loop, backend, recompute=recompute)
