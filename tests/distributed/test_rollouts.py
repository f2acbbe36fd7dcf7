"""What reinforcement learning needs between steps: whole weights as a stream, and a GPU that is free for rollouts."""

import copy

import peft
import pytest
import torch
from harness import every_backend, on_device
from harness.mixtures import mixture
from harness.models import Stack, adamw, language, llama, regression, sgd
from harness.ranks import transport_of

import naught


def adapted():
    torch.manual_seed(0)
    options = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["norm"], "init_lora_weights": False}
    model = peft.get_peft_model(llama(2), peft.LoraConfig(r=2, use_dora=True, **options))
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name or "magnitude" in name:
            parameter.data.mul_(1.5)
    return on_device(model)


@every_backend
def test_named_weights_are_whole_and_merge_as_peft_does(ranks, backend):
    def script(rank):
        model, plain = adapted(), adapted()
        before = copy.deepcopy(dict(plain.named_parameters()))
        naught.shard(model, adamw(model), transport=transport_of(backend))
        merged = dict(plain.merge_and_unload().named_parameters())
        torch.testing.assert_close(dict(naught.named_weights(model, merge=True)), merged)
        torch.testing.assert_close(dict(naught.named_weights(model)), before, rtol=0, atol=0)

    ranks(2).run(script, backend=backend)


def test_named_weights_take_less_memory_than_two_units(ranks):
    def script(rank):
        model = peft.get_peft_model(Stack(8, 64), peft.LoraConfig(r=2, target_modules=["up", "down"]))
        unit = sum(each.numel() for each in model.blocks[0].parameters()) * 2
        naught.shard(model, adamw(model), precision="bf16")
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        assert {weight.dtype for _, weight in naught.named_weights(model, merge=True)} == {torch.bfloat16}
        return (torch.cuda.max_memory_allocated() - start) / unit

    print(units := ranks(2).run(script, backend="cuda"))
    assert max(units) <= 2


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


@pytest.mark.parametrize(
    ("size", "optimize", "fields", "most"),
    [
        (2, adamw, {"stage": 3}, 0.02),
        (2, adafactor, {"stage": 3}, 0.02),
        (2, adamw, {"stage": 1, "precision": "bf16"}, 0.2),  # the 16-bit weights stay
        (1, adamw, {"stage": 3, "precision": "bf16"}, 0.15),
    ],
)
def test_offloading_frees_the_gpu_and_changes_no_result(ranks, size, optimize, fields, most):
    def script(rank, offloading):
        torch.manual_seed(0)
        start, model, seen = torch.cuda.memory_allocated(), Stack(3, 96), []
        model, optimizer = naught.shard(model, optimize(model), **fields)
        generator = torch.Generator().manual_seed(rank)
        for step in range(3):
            regression(model, generator).backward()  # this gradient must survive too
            if offloading and step:
                held = torch.cuda.memory_allocated() - start
                naught.offload_states(model, ["optimizer"])
                assert torch.cuda.memory_allocated() - start < held
                naught.offload_states(model)
                assert (left := (torch.cuda.memory_allocated() - start) / held) < most, left
                with pytest.raises(naught.UsageError, match="Call reload_states first"):
                    optimizer.step()
            with torch.no_grad():
                seen.append(regression(model, generator).item())
            seen.append(dict(naught.named_weights(model))["last.weight"].cpu())
            naught.reload_states(model)
            optimizer.step()
            optimizer.zero_grad()
        seen.append(naught.full_state_dict(model))
        naught.close(model)
        return seen

    run = ranks(size).run
    torch.testing.assert_close(run(script, True, backend="cuda"), run(script, False, backend="cuda"), rtol=0, atol=0)


@pytest.mark.parametrize(("size", "fields"), [(2, {}), (2, {"precision": "bf16"}), (2, {"stage": 1}), (4, {})], ids=str)
def test_offloading_changes_no_result_under_expert_parallelism(ranks, size, fields):
    def script(rank, offloading):
        torch.manual_seed(0)
        model = mixture(num_hidden_layers=1, intermediate_size=16)
        model, optimizer = naught.shard(model, sgd(model), expert_parallel=2, **fields)
        generator, losses = torch.Generator().manual_seed(rank), []
        for _ in range(3):
            if offloading:
                naught.offload_states(model)
            with torch.no_grad():
                losses.append(language(model, generator).item())
            naught.reload_states(model)
            language(model, generator).backward()
            optimizer.step()
            optimizer.zero_grad()
        weights = naught.full_state_dict(model)
        naught.close(model)
        return losses, weights

    run = ranks(size).run
    torch.testing.assert_close(run(script, True, backend="cuda"), run(script, False, backend="cuda"), rtol=0, atol=0)


def test_an_unknown_kind_of_state_is_refused():
    with pytest.raises(naught.UsageError, match="include has 'masters', which is not one of 'parameters'"):
        naught.offload_states(Stack(), ["masters"])
