"""PyTorch's own ways to save and copy give whole tensors at master precision, on all ranks or on one."""

import copy
import io
from unittest import mock

import peft
import pytest
import torch
import transformers
from harness import every_backend, on_device
from harness.models import Stack, adamw, convnet, language, llama, regression, sgd
from harness.oracle import draw
from harness.pipelines import points, squared_error
from harness.ranks import transport_of
from safetensors.torch import load_file
from torch import nn

import naught


def exactly(value, wanted):
    torch.testing.assert_close(value, wanted, rtol=0, atol=0, check_device=False)


def through_a_file(value, weights_only=True):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=weights_only)


def steps(model, optimizer, rank, numbers, loss=regression):
    for step in numbers:
        loss(model, draw(rank, step)).backward()
        optimizer.step()
        optimizer.zero_grad()


def trained(rank, build=Stack, optimize=adamw, loss=regression, backend="collective", **fields):
    torch.manual_seed(0)
    model = build()
    _, optimizer = naught.shard(model, optimize(model), transport=transport_of(backend), **fields)
    steps(model, optimizer, rank, range(2), loss)
    return model, optimizer


class OwnAdamW(torch.optim.AdamW):
    """A class that naught does not know."""


OPTIMIZERS = {
    "elementwise": adamw,
    "tensorwise": lambda model: torch.optim.Adafactor(model.parameters()),
    "unknown": lambda model: OwnAdamW(model.parameters(), lr=0.01, eps=1e-2),
}


@every_backend
@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_run_that_rank_0_saved_resumes_bit_for_bit_in_bf16(ranks, backend, stage, kind, tmp_path):
    def task(rank):
        fields = {"optimize": OPTIMIZERS[kind], "backend": backend, "stage": stage, "precision": "bf16"}
        model, optimizer = trained(rank, **fields)
        if rank == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "state.pt")
        steps(model, optimizer, rank, range(2, 4))
        wanted = naught.full_state_dict(model)
        weights, state = torch.load(tmp_path / "state.pt", "cpu")
        for _ in range(2):  # a load must not keep the given tensors
            model.load_state_dict(weights), optimizer.load_state_dict(state)
            steps(model, optimizer, rank, range(2, 4))
            exactly(naught.full_state_dict(model), wanted)

    ranks(2).run(task, backend=backend)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("layout", [{}, {"offload_optimizer": "disk", "offload_parameters": "disk"}])
def test_state_dicts_and_copies_go_on_training_as_one_plain_process(ranks, kind, layout, tmp_path):
    def task(rank):
        torch.manual_seed(0)
        plain = Stack()
        steps(plain, own := OPTIMIZERS[kind](plain), 0, range(2))
        model, optimizer = trained(0, optimize=OPTIMIZERS[kind], **layout, offload_folder=tmp_path if layout else None)
        torch.testing.assert_close(through_a_file(optimizer.state_dict())["state"], own.state_dict()["state"])
        steps(plain, own, 0, range(2, 4))
        for copy_of in (copy.deepcopy, lambda value: through_a_file(value, False))[: 2 * rank]:
            twin, twins = copy_of((model, optimizer)) if kind != "unknown" else copy.deepcopy((model, optimizer))
            steps(twin, twins, 0, range(2, 4))
            torch.testing.assert_close(twin.state_dict(), plain.state_dict())
        naught.close(model)

    ranks(2).run(task)


@every_backend
@pytest.mark.parametrize("fields", [{"stage": 1}, {"precision": "bf16", "recompute": True, "keep_fp32": "norm"}])
def test_one_rank_saves_and_copies_a_tied_language_model(ranks, backend, fields, tmp_path):
    def task(rank):
        model, _ = trained(rank, lambda: llama(2, tie_word_embeddings=True), sgd, language, backend, **fields)
        wanted = naught.full_state_dict(model)
        if rank == 0:
            model.save_pretrained(tmp_path, is_main_process=True)
            twin = copy.deepcopy(model)
        naught.close(model)
        if rank == 0:
            exactly(twin.state_dict(), wanted)
            assert twin.lm_head.weight is twin.model.embed_tokens.weight
            for module, fresh in zip(twin.modules(), llama(2).modules(), strict=True):
                assert not module._forward_pre_hooks and not {"forward", "zero_grad"} & vars(module).keys()
                assert type(module) is type(fresh)
            language(twin, draw(0, 0)).backward()
        return wanted

    wanted, _ = ranks(2).run(task, backend=backend)
    exactly(transformers.LlamaForCausalLM.from_pretrained(tmp_path).state_dict(), wanted)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")


@every_backend
def test_a_write_to_a_state_dict_moves_a_teacher_as_in_one_process(ranks, backend):
    def task(rank):
        student, optimizer = trained(rank, backend=backend, precision="bf16")
        teacher, plain = copy.deepcopy(student), copy.deepcopy(student)
        naught.shard(teacher, transport=transport_of(backend))
        steps(student, optimizer, rank, [2])
        for each in teacher, plain:
            for value, target in zip(each.state_dict().values(), student.state_dict().values(), strict=True):
                value *= 0.9
                value.data.view(-1).add_(0.1 * target.view(-1))
        exactly(naught.full_state_dict(teacher), plain.state_dict())
        stale = student.state_dict()["last.bias"]
        steps(student, optimizer, rank, [3])
        with pytest.raises(naught.UsageError, match="last.bias changes the model, but the model has changed since"):
            stale.zero_()

    ranks(2).run(task, backend=backend)


@pytest.mark.parametrize("layout", ["tensor_parallel", "pipeline_parallel"])
def test_a_model_on_a_mesh_is_read_and_copied_whole(ranks, layout):
    def task(rank):
        torch.manual_seed(0)
        plan = {"tensor_plan": {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}} if "tensor" in layout else {}
        model = Stack()
        _, optimizer = naught.shard(model, adamw(model), **{layout: 2}, **plan)
        naught.forward_backward(model, squared_error, [points(draw(0, 0))])
        optimizer.step()
        state, twin, moments = model.state_dict(), copy.deepcopy(model), optimizer.state_dict()["state"]
        exactly(state, naught.full_state_dict(model))
        assert [each["exp_avg"].shape for each in moments.values()] == [each.shape for each in twin.parameters()]
        with torch.no_grad():
            batch = points(draw(0, 1))
            torch.testing.assert_close(
                squared_error(twin, batch), naught.forward_backward(model, squared_error, [batch])
            )
        if not plan:
            with pytest.raises(naught.UsageError, match="running_mean, which only one pipeline rank updates"):
                naught.shard(convnet(), pipeline_parallel=2)[0].state_dict()

    ranks(2).run(task)


def test_what_does_not_fit_names_export_but_an_adapter_can_still_be_saved(tmp_path):
    model, optimizer = trained(0, lambda: llama(2), loss=language)
    config = peft.LoraConfig(r=1, target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
    adapted = peft.get_peft_model(naught.shard(llama(2))[0], config)
    wanted = peft.get_peft_model_state_dict(adapted, naught.full_state_dict(adapted))
    with mock.patch("naught.hardware.available_memory", lambda: 4000):
        for call in model.state_dict, optimizer.state_dict, lambda: copy.deepcopy(model):
            with pytest.raises(naught.UsageError, match="too large for the .* free on cpu.*naught.export"):
                call()
        adapted.save_pretrained(tmp_path)
    exactly(load_file(tmp_path / "adapter_model.safetensors"), wanted)


def test_a_copy_keeps_the_users_hooks_and_parametrizations():
    model = Stack(depth=1)
    nn.utils.parametrizations.spectral_norm(model.first)
    model.last.register_forward_hook(lambda _, args, output: 2 * output)
    x = on_device(torch.ones(1, 7))
    wanted = model.eval()(x)
    exactly(copy.deepcopy(naught.shard(model, precision="bf16", recompute=True)[0])(x), wanted)
