"""Data, tensor and pipeline parallelism together, and with naught's other features."""

import os
import warnings

import pytest
import safetensors.torch
import torch
from harness import every_device, every_stage, on_device
from harness.models import adamw, gpt2, llama
from harness.oracle import draw
from harness.pipelines import language_loss, pipeline_trains_like_one_process, tokens
from torch import nn
from train_cases import assert_matches_plain_run, prepare, run_job, tiny

import naught
from naught.train.models.gpt import GPT

BOTH = {"tensor_parallel": 2, "pipeline_parallel": 2}


def gpt():
    return GPT(2, 64)


def text(generator):
    return on_device(torch.randint(256, (2, 6), generator=generator))


def next_byte(model, ids):
    return naught.chunked_cross_entropy(model(ids[:, :-1], logits=False), model.head, ids[:, 1:])


def seeded(build, seed=0):
    torch.manual_seed(seed)
    model = build()
    return model, adamw(model)


def take_step(model, optimizer, step, loss_fn=next_byte, batch=text):
    """The same four micro-batches on any mesh, and on a plain model."""
    batches = [batch(draw(0, step, micro)) for micro in range(4)]
    if type(next(model.parameters())) is nn.Parameter:
        torch.stack([loss_fn(model, each) for each in batches]).mean().backward()
    else:
        naught.forward_backward(model, loss_fn, batches[naught.data_rank(model) :: naught.data_size(model)])
    optimizer.step()
    optimizer.zero_grad()


def assert_same_weights(model, oracle, tolerance=1e-5):
    torch.testing.assert_close(naught.full_state_dict(model), oracle.state_dict(), rtol=tolerance, atol=tolerance)


@pytest.mark.halved
@every_stage
def test_two_by_two_by_two_ranks_train_like_one_process(ranks, stage):
    backend = ["collective", "shared", "collective", "cuda"][stage]
    pipeline_trains_like_one_process(ranks(8), gpt, next_byte, text, [3, 2], stage=stage, backend=backend, **BOTH)


@pytest.mark.parametrize("build", [lambda: llama(2), lambda: gpt2(2)], ids=["llama", "gpt2"])
@every_device
def test_a_transformers_model_is_split_and_cut_at_once(ranks, build):
    pipeline_trains_like_one_process(ranks(4), build, language_loss, tokens, **BOTH)


def test_recomputation_and_every_offload_work_on_a_mesh(ranks, tmp_path):
    fields = dict.fromkeys(["offload_optimizer", "offload_parameters", "offload_activations"], "disk")
    fields |= {"recompute": True, "partition_activations": True, "offload_folder": tmp_path}
    pipeline_trains_like_one_process(ranks(8), gpt, next_byte, text, 2, **BOTH, **fields)


def test_fp16_trains_and_all_ranks_skip_a_step_that_overflows_on_one(ranks):
    def train(rank):
        (model, optimizer), (oracle, plain) = seeded(gpt), seeded(gpt)
        naught.shard(model, optimizer, precision="fp16", loss_scale=naught.LossScale(initial=256), **BOTH)
        hook = model.blocks[1].mlp.up.weight.register_hook(lambda values: values * (torch.inf if rank == 7 else 1))
        with pytest.warns(naught.NaughtWarning, match=r"blocks.1.mlp.up.weight is not finite.*falls to 128"):
            take_step(model, optimizer, 0)
        assert_same_weights(model, oracle, tolerance=0)
        hook.remove()
        naught.forward_backward(model, next_byte, [text(draw(0, 1))])
        next_byte(oracle, text(draw(0, 1))).backward()
        for mine, theirs in zip(model.parameters(), oracle.parameters(), strict=True):
            assert (naught.full_grad(mine) - theirs.grad).norm() < 0.01 * theirs.grad.norm()
        before = naught.full_state_dict(model)
        optimizer.step()
        plain.step()
        for name, after in naught.full_state_dict(model).items():
            wanted = oracle.state_dict()[name]
            assert (after - wanted).norm() < 0.01 * (wanted - before[name]).norm()
        assert naught.report(model).skipped == 1
        naught.close(model)

    ranks(8).run(train)


@pytest.mark.parametrize("own_seeds", [False, True])
def test_a_deferred_model_comes_into_being_on_a_mesh(ranks, own_seeds):
    def build(rank):
        with naught.deferred():
            torch.manual_seed(rank * own_seeds)
            model = gpt()
        naught.shard(model, **BOTH)
        assert_same_weights(model, seeded(gpt)[0], tolerance=0)
        naught.close(model)

    ranks(8).run(build)


def test_a_pretrained_model_is_loaded_trained_and_exported_on_a_mesh(ranks, tmp_path):
    oracle, plain = seeded(lambda: gpt2(2))
    oracle.save_pretrained(tmp_path / "base")
    take_step(oracle, plain, 0, language_loss, tokens)

    def train(rank):
        model = naught.from_pretrained(tmp_path / "base")
        take_step(*naught.shard(model, adamw(model), **BOTH), 0, language_loss, tokens)
        naught.export(tmp_path / "tuned", model)
        naught.close(model)

    ranks(4).run(train)
    tuned = type(oracle).from_pretrained(tmp_path / "tuned")
    torch.testing.assert_close(tuned.state_dict(), oracle.state_dict(), rtol=1e-5, atol=1e-5)


def test_a_checkpoint_moves_from_mesh_to_mesh_and_to_plain_pytorch(ranks, tmp_path):
    meshes = [
        (8, BOTH),
        (4, {"tensor_parallel": 2, "stage": 0}),
        (4, {"pipeline_parallel": 2, "stage": 1}),
        (2, {"stage": 2}),
        (4, BOTH | {"transport": "collective"}),
    ]

    def go_on(rank, step, fields):
        model, optimizer = naught.shard(*seeded(gpt, seed=step), **fields)
        if step:  # what a rank saved for itself is of no use to the rank of that number on another mesh
            assert naught.load(tmp_path / "saved", model, optimizer) == {"rank": 0}
        take_step(model, optimizer, step)
        saving = naught.save(tmp_path / "saved", model, optimizer, {"rank": rank}, background=step == 1)
        saving and saving.wait()
        naught.export(tmp_path / "exported", model)
        naught.close(model)

    oracle, plain = seeded(gpt)
    for step, (size, fields) in enumerate(meshes):
        ranks(size).run(go_on, step, fields)
        take_step(oracle, plain, step)
        exported = safetensors.torch.load_file(tmp_path / "exported/model.safetensors")
        torch.testing.assert_close(exported, dict(oracle.state_dict()), rtol=1e-5, atol=1e-5)
    model, optimizer = seeded(gpt, seed=9)
    naught.load(tmp_path / "saved", model, optimizer)
    torch.testing.assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"], rtol=1e-4, atol=1e-6)


def test_a_checkpoint_has_the_masters_and_buffers_of_every_pipeline_rank(ranks, tmp_path):
    def build():
        return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2)))

    def save(rank):
        model, optimizer = seeded(build)
        with warnings.catch_warnings(action="ignore"):
            naught.shard(model, optimizer, pipeline_parallel=2, precision="bf16")
        take_step(
            model,
            optimizer,
            0,
            lambda model, x: model(x).float().sin().mean(),
            lambda g: torch.randn(5, 4, generator=g),
        )
        naught.save(tmp_path, model, optimizer)
        state = naught.full_state_dict(model)
        naught.close(model)
        return state

    state, model = ranks(2).run(save)[1], build()
    naught.load(tmp_path, model, None)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model[1][1].num_batches_tracked == 4


def test_tensor_ranks_in_a_pipeline_draw_the_same_masks_whatever_their_seeds(ranks):
    def masks(rank):
        model, seen = GPT(2, 64, dropout=0.5), []
        naught.shard(model, **BOTH)
        model.blocks[rank // 2].dropout.register_forward_hook(lambda *call: seen.append(call[-1].detach() == 0))
        torch.manual_seed(rank)
        naught.forward_backward(model, next_byte, [text(draw(0, 0))] * 2)
        naught.close(model)
        return torch.stack(seen)

    first, second, third, fourth = ranks(4).run(masks)
    assert torch.equal(first, second) and torch.equal(third, fourth) and not torch.equal(first, third)


def test_an_optimizer_of_whole_tensors_trains_and_is_saved_in_a_pipeline(ranks, tmp_path):
    def build():
        model = seeded(gpt)[0]
        return model, torch.optim.Adafactor(model.parameters())

    def train(rank):
        (model, optimizer), (oracle, plain) = naught.shard(*build(), pipeline_parallel=2), build()
        for step in range(2):
            take_step(model, optimizer, step)
            take_step(oracle, plain, step)
            naught.save(tmp_path, model, optimizer)
            naught.close(model)
            model, optimizer = naught.shard(*build(), pipeline_parallel=2)
            naught.load(tmp_path, model, optimizer)
        assert_same_weights(model, oracle)
        naught.close(model)

    ranks(4).run(train)


def test_the_death_of_one_rank_reaches_every_group_at_once(fresh_ranks):
    def train(rank):
        model, optimizer = naught.shard(*seeded(gpt), tensor_parallel=2)
        if rank == 3:
            model.blocks[1].mlp.register_forward_pre_hook(lambda *_: os._exit(1))
        with pytest.raises(naught.RankError, match="rank 3 did not answer"):
            take_step(model, optimizer, 0)

    fresh_ranks(4).run(train, may_die=[3])


def test_naught_train_takes_both_flags_and_resumes_on_another_mesh(ranks, tmp_path):
    job = prepare(given := tiny(tmp_path, width=64, steps=3, tensor_parallel=2), 2)
    ranks(2).run(lambda rank: run_job(job, stop_after=1))
    job = prepare(given | BOTH | {"resume": True}, 8)
    assert "Sample:" in ranks(8).run(lambda rank: run_job(job))[0]
    assert_matches_plain_run(given, job)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tensor_parallel": 2, "ranks": 3}, "need 2 ranks or a multiple of that, but the job has 3"),
        ({"tensor_parallel": 2}, "does not divide the 1 attention heads"),
        ({"pipeline_parallel": 3}, "needs 3 blocks"),
    ],
)
def test_naught_train_refuses_a_mesh_that_does_not_fit_before_any_rank_starts(tmp_path, flags, message):
    with pytest.raises(naught.ConfigError, match=message):
        prepare(tiny(tmp_path, **flags))
