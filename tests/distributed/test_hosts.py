"""Jobs on several hosts: two-level traffic, replicas, and the copy within a host."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import every_backend, every_device, every_stage, meshes, on_device
from harness.hosts import pretending
from harness.models import Stack, adamw, language, llama, regression, sgd
from harness.oracle import draw, training
from harness.ranks import transport_of
from two_hosts import Unavailable, two_hosts

import naught
from naught.engine.lookup import engine_of
from naught.mesh import Mesh


def on(hosts, loop):
    def placed(run):
        with pretending(hosts):
            loop(run)

    return placed


def uneven_paths(model, generator, rank, step):
    order = [[0, 1, 2, 3], [3, 1], [0, 0, 1], [1]][(rank + step) % 4]
    return model(on_device(torch.randn(5, 7, generator=generator)), order).square().mean()


@pytest.mark.parametrize(
    ("mesh", "hosts", "each"),
    [
        (Mesh(4), "aaaa", 4),
        (Mesh(4), "aabb", 2),
        (Mesh(4), "abab", 1),
        (Mesh(4), "aaab", 1),
        (Mesh(6), "aaaabb", 2),
        (Mesh(2, tensor=2), "aabb", 1),
        (Mesh(4, tensor=2), "aaaabbbb", 2),
        (Mesh(2, replicas=2), "aabb", 2),
    ],
)
def test_ranks_are_grouped_by_host_as_far_as_all_shard_groups_allow(mesh, hosts, each):
    assert mesh.ranks_per_host(hosts) == each
    within, rails = mesh.levels(each)
    assert all(len({hosts[rank] for rank in part}) == 1 and len(part) == each for part in within)
    for parts in within, rails:
        assert sorted(rank for part in parts for rank in part) == list(range(mesh.size))


@every_backend
@every_stage
def test_two_hosts_train_like_one_process(ranks, stage, backend):
    loop = training(lambda: llama(2, tie_word_embeddings=True), sgd, language, micro_batches=2, clip=0.5)
    ranks(4).runs_like_one_process(on("aabb", loop), backend, stage=stage)


@every_backend
def test_three_hosts_with_shards_of_several_pieces(ranks, backend):
    def loop(run):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("naught.comm.transport.tile_size", lambda device: 1024)
            training(lambda: Stack(1, 48), sgd, regression, steps=2, clip=0.5)(run)

    ranks(6).runs_like_one_process(on("aabbcc", loop), backend)


@every_backend
@pytest.mark.parametrize(
    ("hosts", "fields"),
    [
        *(("aabb", fields) for fields in ({}, {"host_copy": True}, {"replicas": 2})),
        *(("abcd", fields) for fields in ({"host_copy": True}, {"replicas": 4})),
    ],
    ids=str,
)
def test_ranks_that_take_different_paths(ranks, hosts, fields, backend):
    loop = training(Stack, sgd, uneven_paths, micro_batches=lambda rank, step: (rank + step) % 3, clip=0.5)
    transport = {"transport": "auto"} if backend == "shared" else {}
    meshes.runs_like_one_process(ranks(4), on(hosts, loop), backend, **fields | transport)


@every_backend
@pytest.mark.parametrize("fields", [{"stage": 2}, {"host_copy": True}, {"replicas": 2}], ids=str)
def test_writes_whole_tensor_optimizers_and_checkpoints_know_where_each_shard_is(ranks, tmp_path, fields, backend):
    def loop(run):
        sharded = hasattr(run, "fields")
        model = Stack(2)
        optimizer = torch.optim.Adafactor(model.parameters(), lr=0.05)
        run.shard(model, optimizer)
        with naught.gathered(model.first) if sharded else torch.no_grad(), torch.no_grad():
            model.first.weight.mul_(2)
        for step in range(3):
            for rank in run.ranks:
                run.backward(model, regression(model, draw(rank, step)))
            optimizer.step()
            optimizer.zero_grad()
            if sharded and step == 1:
                naught.save(tmp_path, model, optimizer)
                model = Stack(2)
                optimizer = torch.optim.Adafactor(model.parameters())
                run.shard(model, optimizer)
                naught.load(tmp_path, model, optimizer)
        run.note("output", model(on_device(torch.ones(1, 7))))
        run.note_weights(model)

    meshes.runs_like_one_process(ranks(4), on("aabb", loop), backend, **fields)


@every_stage
@pytest.mark.parametrize("fields", [{}, {"tensor_parallel": 2}], ids=str)
@every_device
def test_replicas_train_like_one_process(ranks, stage, fields):
    meshes.trains_like_one_process(ranks(4), llama, sgd, language, micro_batches=2, replicas=2, stage=stage, **fields)


def test_replicas_of_a_pipeline(ranks):
    def loop(run):
        model = Stack()
        optimizer = sgd(model)
        run.shard(model, optimizer)
        for step in range(2):
            for rank in run.ranks:
                batches = [on_device(torch.randn(5, 7, generator=draw(rank, step, micro))) for micro in range(2)]
                if hasattr(run, "fields"):
                    assert (naught.data_rank(model), naught.data_size(model)) == (rank, 2)
                    naught.forward_backward(model, lambda model, x: model(x).square().mean(), batches)
                else:
                    run.backward(model, sum(model(x).square().mean() for x in batches) / 2)
            run.note("norm", run.clip(model, 0.5))
            optimizer.step()
            optimizer.zero_grad()
        run.note_weights(model)

    meshes.runs_like_one_process(ranks(4), loop, replicas=2, pipeline_parallel=2)


def test_replicas_stay_the_same_to_the_last_bit_when_one_adds_to_a_clipped_gradient(ranks):
    def task(rank):
        model = Stack()
        optimizer = sgd(model)
        naught.shard(model, optimizer, replicas=2, transport="collective")
        regression(model, draw(rank, 0)).backward()
        naught.clip_grad_norm_(model, 0.0123)
        if rank < 2:
            regression(model, draw(rank, 1)).backward()
        optimizer.step()
        return [naught.full_grad(each) for each in model.parameters()], naught.full_state_dict(model)

    first, *others = ranks(4).run(task)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def traffic(rank, fields, micro_batches):
    """The weights' worth that this rank sends to the other host in a step, and that it holds."""
    model = Stack(4, 32)
    optimizer, nbytes = adamw(model), sum(each.nbytes for each in model.parameters())
    with pretending("aabb"):
        naught.shard(model, optimizer, **fields)
    comms = engine_of(model).comms
    far = comms.replicas if "replicas" in fields else comms.shard.reductions.inter_node
    for step in range(3):
        naught.report(model)  # it waits for the step's last gathers
        before = far.sent
        for micro in range(micro_batches):
            model(torch.randn(5, 7, generator=draw(rank, step, micro), requires_grad=True)).mean().backward()
        naught.clip_grad_norm_(model, 1)
        optimizer.step()
        optimizer.zero_grad()
    held = naught.report(model).parameters
    naught.close(model)
    return (far.sent - before) / nbytes, held / nbytes


@pytest.mark.parametrize("backend", ["shared", "collective"])
@pytest.mark.parametrize(
    ("fields", "crossings", "held"),
    [
        ({}, 3 * 2, 1 / 4),  # two gathers and a reduction for each of the two micro-batches
        ({"host_copy": True}, 1 + 2, 1 / 2),
        ({"keep_gathered": 1e6}, 1 + 2, 1 / 4),
        ({"replicas": 2}, 2, 1 / 2),
        ({"quantize": True}, 3 * 2 * 0.255, 1 / 4),
    ],
    ids=str,
)
def test_each_gather_and_reduction_sends_half_the_model_to_the_other_host(ranks, backend, fields, crossings, held):
    results = ranks(4).run(traffic, fields | {"transport": transport_of(backend)}, 2)
    for host in results[:2], results[2:]:
        assert sum(sent for sent, _ in host) == pytest.approx(crossings / 2, rel=0.03)
    assert [each for _, each in results] == pytest.approx([held] * 4, rel=0.03)


def test_what_cannot_be_done_is_refused_and_what_has_no_effect_is_named(ranks):
    def task(rank):
        with pytest.raises(naught.ConfigError, match="replicas=3 does not divide the job's 4"):
            naught.shard(Stack(), replicas=3)
        with pretending("abcd"), pytest.raises(naught.ConfigError, match="several ranks on the CPUs of each"):
            naught.shard(Stack(), transport="shared")
        for name in "host_copy", "keep_gathered", "quantize":
            with pytest.warns(naught.NaughtWarning, match=f"{name} changes nothing"):
                naught.close(naught.shard(Stack(), **{name: 10**6 if name == "keep_gathered" else True})[0])

    ranks(4).run(task)
    with pytest.raises(naught.ConfigError, match="host_copy keeps more"):
        naught.Config(host_copy=True, offload_parameters="cpu")


def test_torchrun_on_two_real_hosts_gives_the_oracles_result_and_a_byte_crosses_once(tmp_path):
    program = str(Path(__file__).parents[1] / "scripts/hosts_job.py")
    try:
        with two_hosts() as hosts:
            hosts.limit(200e6)
            jobs = [
                subprocess.Popen(hosts.torchrun(host, sys.executable, 2, program, str(tmp_path))) for host in (0, 1)
            ]
            try:
                assert [job.wait(200) for job in jobs] == [0, 0]
            finally:
                for job in jobs:
                    job.terminate()
    except Unavailable as reason:
        pytest.skip(str(reason))
    for rank in range(4):
        result = json.loads((tmp_path / f"{rank}.json").read_text())
        assert result["transport"] == "two-level shared"
        assert 1.45 < result["models_on_the_link"] < 1.6  # half of it three times; each rank to each would send 3
