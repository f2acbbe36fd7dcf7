"""Rounds without a pipeline give the result of plain accumulation, for the traffic of one micro-batch."""

import threading
from functools import partial
from unittest import mock

import pytest
import torch
import virtual_gpu
from harness import device, every_backend, every_device, every_stage, on_device
from harness.models import VOCABULARY, Block, Stack, adamw, gpt2, llama, sgd
from harness.oracle import draw
from harness.pipelines import language_loss, pipeline_trains_like_one_process, points, squared_error, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

import naught
from naught.memory.disk import DiskStore

trains_in_rounds = partial(pipeline_trains_like_one_process, pipeline_parallel=1, round_size=3, micro_batches=5)
STACK = Stack, squared_error, points
ON_DISK = {"offload_optimizer": "disk", "offload_parameters": "disk"}
ALL_ON_DISK = ON_DISK | {"recompute": True, "offload_activations": "disk"}


def with_lora():
    import peft

    return peft.get_peft_model(llama(2), peft.LoraConfig(r=2, init_lora_weights=False))


def with_checkpoints(reentrant):
    model = llama(2, use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


@every_stage
@every_backend
@pytest.mark.parametrize("build", [partial(llama, 2), partial(gpt2, 2)], ids=["llama", "tied gpt2"])
def test_an_unmodified_model_equals_the_oracle(ranks, build, backend, stage):
    trains_in_rounds(ranks(2), build, language_loss, tokens, stage=stage, backend=backend)


@pytest.mark.halved
@pytest.mark.parametrize("backend", ["collective", "cuda"])
@pytest.mark.parametrize(
    "build", [with_lora, partial(with_checkpoints, True), partial(with_checkpoints, False)], ids=["lora", "re", "not"]
)
def test_adapters_and_the_models_own_checkpoints_equal_the_oracle(ranks, build, backend):
    trains_in_rounds(ranks(2), build, language_loss, tokens, steps=1, backend=backend)


@every_backend
@pytest.mark.parametrize("stage", [1, 3])
def test_ranks_may_have_different_numbers_of_micro_batches(ranks, stage, backend):
    trains_in_rounds(ranks(2), *STACK, micro_batches=[1, 7], steps=4, stage=stage, backend=backend)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    "fields",
    [ALL_ON_DISK, {"offload_optimizer": "cpu"}, {"precision": "fp16", "loss_scale": 64.0, "tolerance": 5e-3}],
    ids=["disk", "cpu", "fp16"],
)
@every_device
def test_rounds_work_with(ranks, tmp_path, fields, size):
    folder = {"offload_folder": tmp_path} if "disk" in fields.values() else {}
    trains_in_rounds(ranks(size), *STACK, calls=2, **fields, **folder)


@pytest.mark.slow
def test_rounds_work_with_tensor_parallelism(ranks):
    trains_in_rounds(ranks(4), partial(llama, 2), language_loss, tokens, steps=1, tensor_parallel=2)


class Routed(Block):
    def forward(self, x):
        self.auxiliary = self.up(x).square().mean()
        return super().forward(x)


class Irregular(Stack):
    """All that a pipeline refuses: paths that depend on the data, a skip connection and auxiliary losses."""

    def __init__(self):
        super().__init__()
        self.blocks[2], self.gain = Routed(6), nn.Parameter(torch.ones(6))

    def forward(self, x):
        early = self.first(x) * self.gain
        hidden = early
        for index in {3: (0, 2, 3), 4: (2, 1, 2, 0), 5: (0, 1, 2, 3)}[len(x)]:
            hidden = self.blocks[index](hidden)
        return self.last(hidden + early) + self.blocks[2].auxiliary


@every_backend
def test_irregular_paths_two_calls_and_attributes_equal_the_oracle(ranks, backend):
    def loss(model, batch):
        with torch.no_grad():
            target = model(batch[0].flip(0))
        return squared_error(model, (batch[0], target))

    trains_in_rounds(ranks(2), Irregular, loss, points, backend=backend)


def test_loss_fn_may_call_a_collective_while_another_rank_still_gathers(ranks):
    def task(rank):
        def loss(model, batch):
            hidden = model.first(batch[0])
            hidden = model.blocks[1](hidden) if rank else hidden
            torch.distributed.all_reduce(total := torch.ones(()))
            return model.last(hidden).sum() * total

        batches = [points(draw(rank, 0, micro)) for micro in range(2)]
        plain, rounds = (gradients(partial(Stack, 2), loss, batches, round_size=size) for size in (1, 2))
        torch.testing.assert_close(rounds, plain)

    ranks(2).run(task)


def gradients(build, loss_fn, batches, **fields):
    torch.manual_seed(0)
    model, _ = naught.shard(build(), device=device(), transport="collective", **fields)
    naught.forward_backward(model, loss_fn, on_device(batches))
    found = [each.cpu() for each in map(naught.full_grad, model.parameters()) if each is not None]
    naught.close(model)
    return found


def with_dropout():
    return nn.Sequential(nn.Linear(7, 6), *(nn.Sequential(nn.Dropout(), Block(6)) for _ in range(3)), nn.Linear(6, 1))


@every_device
def test_each_micro_batch_has_a_random_stream_of_its_own(ranks):
    def seeded(model, batch):
        torch.manual_seed(len(batch[0]))
        return checkpoint(squared_error, model, batch, use_reentrant=False)

    def recorded(model, batch):
        losses.append(squared_error(model, batch))
        return losses[-1]

    def task(rank):
        batches = [points(draw(rank, 0, micro)) for micro in range(4)]
        plain = gradients(with_dropout, seeded, batches)
        torch.testing.assert_close(gradients(with_dropout, seeded, batches, round_size=4), plain)
        kept = gradients(with_dropout, recorded, batches[:1] * 4, round_size=2)
        assert len({loss.item() for loss in losses}) == 4
        torch.testing.assert_close(
            gradients(with_dropout, recorded, batches[:1] * 4, round_size=2, recompute=True), kept
        )
        states = [(gradients(*STACK[:2], batches, round_size=size), torch.get_rng_state())[1] for size in (1, 4)]
        assert torch.equal(*states), "a model that draws nothing leaves the generator alone"

    losses = []
    ranks(1).run(task)


@every_device
def test_half_precision_gradients_are_summed_in_fp32_under_the_callers_settings(ranks):
    def task(rank):
        batches = [points(draw(rank, 0, micro)) for micro in range(6)]
        for fields, autocast in ({"precision": "fp16", "loss_scale": 8.0}, False), ({}, True):
            with torch.autocast(device(), torch.bfloat16, autocast, cache_enabled=False):
                plain, rounds = (gradients(Irregular, squared_error, batches, round_size=n, **fields) for n in (1, 6))
            torch.testing.assert_close(rounds, plain, rtol=1e-5, atol=1e-6)

    ranks(2).run(task)


def traffic(rank, folder, micro_batches, fields):
    """Bytes for each parameter in the second step: sent by this rank, and moved by it to and from the disk."""
    model = llama(2, hidden_size=128, intermediate_size=384, tie_word_embeddings=True)
    size, optimizer = sum(each.numel() for each in model.parameters()), adamw(model)
    folder = folder if "disk" in fields.values() else None
    naught.shard(model, optimizer, device=device(), transport="collective", offload_folder=folder, **fields)
    ids, moved = on_device(torch.arange(4).view(1, 4) % VOCABULARY), []

    def counted(method):
        return lambda store, offset, buffer: (moved.append(buffer.nbytes), method(store, offset, buffer))

    with mock.patch.multiple(DiskStore, read=counted(DiskStore.read), write=counted(DiskStore.write)):
        for _ in range(2):
            sent, before = naught.report(model).sent, sum(moved)
            naught.forward_backward(model, language_loss, [{"input_ids": ids, "labels": ids}] * micro_batches)
            naught.clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            naught.full_state_dict(model.model.norm)
        sent = naught.report(model).sent - sent
    naught.close(model)
    return sent / size, (sum(moved) - before) / size


def test_16_micro_batches_send_the_bytes_of_one(ranks):
    (one, _), (sixteen, _) = (ranks(2).run(traffic, None, *each)[0] for each in [(1, {}), (16, {"round_size": 16})])
    assert 0.9 * one < sixteen <= 1.1 * one


@pytest.mark.filterwarnings("ignore::naught.NaughtWarning")
def test_16_micro_batches_move_at_most_40_bytes_a_parameter_to_and_from_the_disk(ranks, tmp_path):
    ((_, moved),) = ranks(1).run(traffic, tmp_path, 16, ON_DISK | {"precision": "bf16", "round_size": 16})
    assert 30 < moved <= 40


def test_a_round_goes_unit_by_unit_forward_and_backward(ranks):
    def task(_):
        model, _ = naught.shard(Stack(2), round_size=3, transport="collective")
        seen = []
        for index, block in enumerate(model.blocks):
            block.down.register_forward_hook(lambda *_, index=index: seen.append(f"F{index}"))
            block.up.register_full_backward_hook(lambda *_, index=index: seen.append(f"B{index}"))
        naught.forward_backward(model, squared_error, [points(draw(0, 0))] * 3)
        naught.close(model)
        return " ".join(seen), [each.name for each in threading.enumerate() if "micro-batch" in each.name]

    assert ranks(1).run(task) == [("F0 F0 F0 F1 F1 F1 B1 B1 B1 B0 B0 B0", [])]


def test_what_cannot_run_in_rounds_is_told_why_and_errors_leave_the_model_usable(ranks):
    def through_a_list(model, batch):
        with model.blocks[1].register_forward_hook(lambda *call: collected.append(call[2].mean())):
            return squared_error(model, batch) + collected[-1]

    def switching(model, batch):
        with torch.no_grad():
            target = model.eval()(batch[0])
        return squared_error(model.train(), (batch[0], target))

    def carrying(model, batch):
        output = model(batch[0] + getattr(model, "memory", 0))
        model.memory = output.mean().detach()
        return output.sum()

    def carrying_in_a_buffer(model, batch):
        output = model(batch[0] + model.mean)
        model.mean.copy_(output.mean().detach())
        return output.sum()

    def failing_in_backward(model, batch):
        hidden = model.first(batch[0])
        hidden.register_hook(lambda _: 1 / 0)
        return model.last(model.blocks[0](hidden)).sum()

    def task(_):
        torch.manual_seed(0)
        model, batches = Stack(), [points(draw(0, 0, micro)) for micro in range(3)]
        model.register_buffer("mean", torch.zeros(()))
        _, optimizer = naught.shard(model, sgd(model), round_size=3, transport="collective")
        for loss_fn, kind, reason in [
            (through_a_list, naught.UsageError, "two micro-batches depend on the same tensor"),
            (switching, naught.UsageError, "loss_fn switches training"),
            (carrying, naught.UsageError, "keeps a tensor in memory"),
            (carrying_in_a_buffer, naught.UsageError, "keeps a tensor in mean"),
            (lambda model, _: naught.forward_backward(model, squared_error, []), naught.UsageError, "its own loss_fn"),
            (failing_in_backward, ZeroDivisionError, "zero"),
        ]:
            with pytest.raises(kind, match=reason):
                naught.forward_backward(model, loss_fn, batches)
            assert model.training and not hasattr(model, "memory")
        optimizer.zero_grad()
        assert naught.forward_backward(model, squared_error, []).isnan()
        naught.forward_backward(model, squared_error, batches)
        found = [naught.full_grad(each) for each in model.parameters()]
        naught.close(model)
        torch.testing.assert_close(found, gradients(Stack, squared_error, batches))

    collected = []
    ranks(1).run(task)


def test_a_loop_that_accumulates_by_itself_is_told_that_it_has_no_rounds(ranks):
    def task(_):
        model = Stack()
        _, optimizer = naught.shard(model, sgd(model), round_size=2)
        for micro in range(2):
            squared_error(model, points(draw(0, 0, micro))).backward()
        with pytest.warns(naught.NaughtWarning, match="round_size=2 changes nothing in this loop"):
            optimizer.step()
        naught.close(model)

    ranks(1).run(task)


def peak_of_a_round(rank, size):
    model = nn.Sequential(nn.Embedding(2**14, 16), nn.Linear(16, 16), nn.Linear(16, 16)).cuda()
    naught.shard(model, sgd(model), round_size=size, units=nn.Linear)
    with virtual_gpu.recording() as recorded:
        naught.forward_backward(model, lambda model, ids: model(ids).sum(), [torch.arange(4).cuda()] * size)
    naught.close(model)
    return recorded.peak


def test_a_longer_round_holds_no_more_gradients_of_an_embedding(ranks):
    (short, _), (long, _) = (ranks(2).run(peak_of_a_round, size, backend="cuda") for size in (2, 8))
    assert long - short < 2**14 * 16 * 4
