"""Offload and recomputation on sharded models: the oracle's result, with bounded memory and clear failures."""

import errno
import gc
import os
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from harness import BACKENDS, every_backend, every_device, every_stage, on_device
from harness.models import FAMILIES, VOCABULARY, Stack, adamw, gpt2, language, llama, regression, sgd
from harness.oracle import assert_same, draw, training
from torch import nn
from torch.nn import functional as F

import naught
from naught.engine.lookup import engine_of
from naught.zero.policy import Policy

OPTIMIZER = {"offload_optimizer": "disk"}
PARAMETERS = {"offload_parameters": "disk"}
ACTIVATIONS = {"recompute": True, "offload_activations": "disk"}
EVERYTHING = OPTIMIZER | PARAMETERS | ACTIVATIONS


def most_for(stage):
    return EVERYTHING if stage == 3 else OPTIMIZER | ACTIVATIONS


@pytest.fixture
def folder(tmp_path):
    return {"offload_folder": tmp_path}


def train(model, optimizer, steps=1, loss=regression):
    for step in range(steps):
        loss(model, draw(0, step)).backward()
        naught.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def sharded(model, **fields):
    return naught.shard(model, adamw(model), device="cpu", **fields)


@pytest.mark.parametrize("backend", [*BACKENDS, "late"])
@every_stage
@pytest.mark.parametrize(("family", "size", "optimizer"), [("gpt2", 2, adamw), ("convnet", 3, sgd)])
def test_all_on_disk_with_accumulation_and_clipping_equals_the_oracle(
    ranks, folder, family, size, optimizer, stage, backend
):
    build, loss = FAMILIES[family]
    fields = most_for(stage) | folder | {"stage": stage, "backend": backend}
    ranks(size).trains_like_one_process(build, optimizer, loss, micro_batches=2, clip=0.5, **fields)


@every_backend
@pytest.mark.parametrize(
    "fields",
    [
        OPTIMIZER,
        PARAMETERS,
        ACTIVATIONS,
        {"recompute": 0.5},
        {"recompute": True, "offload_optimizer": "cpu", "offload_parameters": "cpu", "offload_activations": "cpu"},
        {"recompute": True, "offload_optimizer": "cpu", "offload_parameters": "disk"},
    ],
    ids=lambda fields: ",".join(f"{name}={value}" for name, value in fields.items()),
)
def test_each_setting_alone_equals_the_oracle(ranks, folder, fields, backend):
    fields = fields | (folder if "disk" in fields.values() else {})
    ranks(2).trains_like_one_process(Stack, adamw, regression, micro_batches=2, clip=0.5, backend=backend, **fields)


@pytest.mark.parametrize(("stage", "backend"), [(1, "collective"), (2, "shared"), (3, "cuda")])
def test_recomputed_dropout_equals_the_oracle(ranks, stage, backend):
    def loss(model, generator, *_):
        torch.manual_seed(generator.initial_seed())
        return language(model, generator)

    def build():
        return gpt2(resid_pdrop=0.2, attn_pdrop=0.2)

    ranks(2).trains_like_one_process(build, sgd, loss, recompute=True, stage=stage, backend=backend)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("stage", "backend"), [(1, "shared"), (2, "collective"), (3, "late"), (3, "cuda")])
def test_mixed_precision_on_disk_is_bit_for_bit_the_run_in_memory(ranks, folder, stage, backend, precision):
    loop = training(Stack, adamw, regression, micro_batches=2, clip=0.5)
    fields = {"stage": stage, "precision": precision} | ({"loss_scale": 256} if precision == "fp16" else {})
    in_memory = ranks(2).play(loop, backend, **fields)
    on_disk = ranks(2).play(loop, backend, **fields, **most_for(stage), **folder)
    for ours, theirs in zip(on_disk, in_memory, strict=True):
        assert_same([ours], theirs, tolerance=0)


@every_backend
def test_ranks_that_take_different_paths_equal_the_oracle_on_disk(ranks, folder, backend):
    def loss(model, generator, rank, step):
        return model(
            on_device(torch.randn(5, 7, generator=generator)), [[0, 1, 1, 2], [2, 0], [1]][(rank + step) % 3]
        ).mean()

    fields = EVERYTHING | folder | {"backend": backend}
    ranks(2).trains_like_one_process(Stack, adamw, loss, micro_batches=lambda rank, step: (rank + step) % 3, **fields)


@pytest.mark.parametrize("stage", [1, 3])
@every_device
def test_optimizers_of_whole_tensors_and_frozen_blocks_equal_the_oracle_on_disk(ranks, folder, stage):
    def build():
        model = Stack()
        model.first.requires_grad_(False)
        model.blocks[1].requires_grad_(False)
        return model

    def adafactor(model):
        return torch.optim.Adafactor([p for p in model.parameters() if p.requires_grad])

    ranks(2).trains_like_one_process(build, adafactor, regression, clip=0.5, stage=stage, **most_for(stage), **folder)


def test_tensors_larger_than_a_window_equal_the_oracle_on_disk(ranks, folder):
    def loop(run):
        model = nn.Sequential(nn.Linear(7, 1201), nn.Linear(1201, 2003), nn.Linear(2003, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-2)
        run.shard(model, optimizer)
        for step in range(2):
            for rank, micro in ((rank, micro) for rank in run.ranks for micro in range(2)):
                run.backward(model, regression(model, draw(rank, step, micro)))
            run.note("gradient", run.gradient(model[1].weight)[::7, ::3])
            optimizer.step()
            optimizer.zero_grad()
        run.note("weights", run.weights(model)["1.weight"][::7, ::3])

    ranks(2).runs_like_one_process(loop, **EVERYTHING, **folder)


@every_backend
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("build", [llama, gpt2])
def test_the_chunked_loss_on_a_sharded_head_equals_the_plain_loss_of_the_oracle(ranks, build, stage, backend):
    def loss(model, generator, *_):
        ids = on_device(torch.randint(VOCABULARY, (2, 9), generator=generator))
        hidden, labels = model.base_model(ids).last_hidden_state[:, :-1], ids[:, 1:].masked_fill(ids[:, 1:] < 5, -100)
        if type(model.lm_head.weight) is nn.Parameter:
            return F.cross_entropy(model.lm_head(hidden).transpose(1, 2), labels)
        return naught.chunked_cross_entropy(hidden, model.lm_head, labels)

    ranks(2).trains_like_one_process(build, sgd, loss, steps=2, clip=0.5, recompute=True, stage=stage, backend=backend)


@pytest.mark.parametrize("fraction", [True, 0.5])
def test_recompute_runs_its_share_of_the_blocks_twice_and_sends_no_more(ranks, fraction):
    def measure(rank, recompute):
        model, optimizer = sharded(Stack(), transport="collective", recompute=recompute)
        calls = []
        for index, block in enumerate(model.blocks):
            block.up.register_forward_pre_hook(lambda *_, index=index: calls.append(index))
        train(model, optimizer, 3)
        sent = naught.report(model).sent
        naught.close(model)
        return sent, [calls.count(index) for index in range(4)]

    (plain, _), (sent, calls) = ranks(2).run(measure, False)[0], ranks(2).run(measure, fraction)[0]
    assert sent == plain
    assert calls == ([6, 6, 6, 6] if fraction is True else [6, 6, 3, 3])


def test_a_model_without_a_stack_is_recomputed_too():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.one, self.other = nn.Linear(7, 7), nn.Linear(7, 1)

        def forward(self, x):
            return self.other(self.one(x))

    model, optimizer = sharded(Two(), recompute=True)
    train(model, optimizer)
    assert naught.report(model).activations > 0


@pytest.mark.parametrize("fields", [{"recompute": True}, EVERYTHING], ids=["in memory", "on disk"])
def test_compiled_blocks_are_recomputed_exactly(ranks, folder, fields):
    def backend(graph, inputs):
        assert "checkpoint" in graph.code
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def build():
        model = Stack(depth=2)
        if torch.distributed.is_initialized():
            torch.compiler.reset()
            for block in model.blocks:
                block.compile(backend=backend)
        return model

    ranks(2).trains_like_one_process(build, sgd, regression, **fields, **(folder if fields is EVERYTHING else {}))


def test_the_report_puts_every_byte_in_its_tier(folder):
    model, optimizer = sharded(Stack(width=64), precision="bf16", **EVERYTHING, **folder)
    for _ in range(2):
        train(model, optimizer, loss=lambda model, _: model(torch.randn(96, 7)).sum())
    report, count = naught.report(model), sum(parameter.numel() for parameter in model.parameters())
    for kind, size in {"parameters": 2, "gradients": 4, "optimizer": 12}.items():
        assert report.tiers[kind] == {"disk": pytest.approx(size * count, rel=0.01)}
    assert report.tiers["activations"] == {"disk": 4 * 96 * 64 * 2}
    assert report.used <= report.reserved


def test_a_step_passes_over_each_byte_on_the_disk_no_more_than_it_must(folder):
    model, optimizer = sharded(Stack(width=256), precision="bf16", **OPTIMIZER, **PARAMETERS, **folder)
    store, count = engine_of(model).states.stores.optimizer, sum(p.numel() for p in model.parameters())

    def moved():
        naught.full_state_dict(model)  # which waits for the writes behind, and reads the masters
        return dict(store.moved)

    train(model, optimizer, 2)
    before = moved()
    train(model, optimizer)
    read, written = ((after - before[verb]) / count for verb, after in moved().items())
    assert read <= (2 + 2 + 16 + 4) * 1.05
    assert written <= (4 + 14) * 1.05


@pytest.mark.parametrize("backend", ["shared", "collective"])
@pytest.mark.parametrize("fields", [{"recompute": True}, EVERYTHING], ids=["in memory", "on disk"])
def test_buffers_do_not_grow_with_depth_and_nothing_grows_after_warm_up(ranks, folder, fields, backend):
    fields = fields | (folder if fields is EVERYTHING else {})

    def measure(rank, depth):
        model, optimizer = sharded(Stack(depth, width=32), transport=backend, **fields)
        sizes = []
        for _ in range(2):
            with mock.patch.object(Policy, "update_size", 1024):  # small flat buffers are updated together, up to this
                train(model, optimizer, 3)
            tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
            sizes.append((naught.report(model).buffers, naught.report(model).reserved, tensors))
        naught.close(model)
        return sizes

    shallow, deep = (ranks(2).run(measure, depth)[0] for depth in (4, 16))
    assert deep[1][:2] == deep[0][:2]
    assert deep[1][2] <= deep[0][2]
    assert deep[1][0] == shallow[1][0]


def test_buffers_do_not_grow_with_a_huge_embedding(ranks):
    def buffers(rank, rows):
        model, optimizer = sharded(nn.Embedding(rows, 64), stage=2, transport="collective")
        train(model, optimizer, loss=lambda model, _: model(torch.tensor([1, 2])).sum())
        nbytes = naught.report(model).buffers
        naught.close(model)
        return nbytes

    assert ranks(2).run(buffers, 2**15) == ranks(2).run(buffers, 2**17)


def test_close_gives_back_every_file(tmp_path):
    def files():
        links = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
        return sum(link.startswith(str(tmp_path.resolve())) for link in links)

    model, optimizer = sharded(Stack(), **EVERYTHING, offload_folder=tmp_path)
    train(model, optimizer, 2)
    assert (files(), os.listdir(tmp_path)) == (2, [])
    naught.close(model)
    assert files() == 0


def test_space_for_one_rank_but_not_for_both_is_refused_on_both_with_the_model_untouched(ranks, folder):
    def attempt(rank):
        model = Stack(width=256)
        free = SimpleNamespace(free=16 * sum(parameter.numel() for parameter in model.parameters()) * 1.2)
        with (
            mock.patch.object(shutil, "disk_usage", lambda _: free),
            pytest.raises(naught.ConfigError, match="MB free, but the 2 ranks of this host need"),
        ):
            sharded(model, **EVERYTHING, **folder)
        return all(type(parameter) is nn.Parameter for parameter in model.parameters())

    assert ranks(2).run(attempt) == [True, True]


def test_a_bad_folder_on_one_rank_is_named_on_all(ranks, tmp_path):
    (tmp_path / "1").touch()

    def attempt(rank):
        with pytest.raises(naught.ConfigError, match="1 cannot hold files"):
            sharded(Stack(), **OPTIMIZER, offload_folder=tmp_path / str(rank))

    ranks(2).run(attempt)


@pytest.mark.parametrize(
    ("call", "code", "fields"),
    [("pwrite", errno.ENOSPC, OPTIMIZER), ("preadv", errno.EIO, EVERYTHING), ("pwrite", errno.ENOSPC, ACTIVATIONS)],
)
def test_a_disk_that_fails_on_one_rank_stops_all_ranks_with_its_reason(fresh_ranks, folder, call, code, fields):
    def attempt(rank):
        model, optimizer = sharded(Stack(), **fields, **folder)
        train(model, optimizer, 2)
        if rank == 1:
            setattr(os, call, mock.Mock(side_effect=OSError(code, os.strerror(code))))
        with pytest.raises(naught.NaughtError) as failure:
            train(model, optimizer, 3)
        return str(failure.value)

    messages = fresh_ranks(2).run(attempt)
    assert os.strerror(code) in messages[1]
    assert "rank 1" in messages[0].lower()
    assert os.strerror(code) in messages[0]


@pytest.mark.parametrize(("call", "code"), [("pwrite", errno.ENOSPC), ("preadv", errno.EIO)])
def test_a_failed_disk_cannot_spoil_the_last_checkpoint(fresh_ranks, tmp_path, call, code):
    fields = EVERYTHING | {"offload_folder": tmp_path / "offload"}

    def fail(rank):
        model, optimizer = sharded(Stack(), **fields)
        train(model, optimizer, 2)
        naught.save(tmp_path / "saved", model, optimizer)
        saved, real = naught.full_state_dict(model), getattr(os, call)
        offloaded = engine_of(model).states.stores.optimizer._file.fileno()

        def failing(descriptor, *arguments):
            if descriptor == offloaded and rank == 1:
                raise OSError(code, os.strerror(code))
            return real(descriptor, *arguments)

        train(model, optimizer)
        regression(model, draw(0, 0)).backward()
        setattr(os, call, failing)
        with pytest.raises(naught.NaughtError, match=os.strerror(code)):
            if call == "pwrite":
                optimizer.step()  # its writes go behind, so the failure may first show in the save
            naught.save(tmp_path / "saved", model, optimizer)
        return saved

    saved = fresh_ranks(2).run(fail)[0]
    model, optimizer = sharded(Stack(), **fields)
    naught.load(tmp_path / "saved", model, optimizer)
    torch.testing.assert_close(naught.full_state_dict(model), saved, rtol=0, atol=0)
    naught.close(model)
