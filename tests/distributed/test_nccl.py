"""On the virtual GPU: when NCCL is chosen, how pipelines launch on it, and that a failure aborts it."""

import os
import threading
import warnings
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist
import virtual_gpu
from harness.models import Stack, mlp, regression, sgd
from harness.oracle import draw
from harness.pipelines import pipeline_trains_like_one_process, points, squared_error, train_beside_the_oracle

import naught
from naught import ConfigError, NaughtWarning, RankError, hardware
from naught.comm.backend import default_backend


def backends_and_warnings(rank):
    with warnings.catch_warnings(record=True) as caught, virtual_gpu.recording() as step:
        warnings.simplefilter("always")
        model = mlp()
        _, optimizer = naught.shard(model, sgd(model), device="cuda")
        regression(model, draw(rank, 0)).backward()
        optimizer.step()
        naught.close(model)
    used = {each.op.split()[0] for each in step.collectives}
    return used, [str(each.message) for each in caught if each.category is NaughtWarning]


@pytest.mark.parametrize("one_visible_gpu", [False, True])
def test_gpu_tensors_travel_over_nccl_although_the_default_group_is_gloo(fresh_ranks, one_visible_gpu):
    job = fresh_ranks(2, group_backend="gloo", one_visible_gpu=one_visible_gpu)
    assert job.run(backends_and_warnings, backend="cuda") == [({"nccl"}, [])] * 2


@pytest.mark.parametrize(
    ("owner", "name", "value", "one_visible_gpu", "advice"),
    [
        (hardware, "gpu_uuid", "GPU-0", True, "Start one rank for each GPU"),
        (hardware, "gpu_uuid", "GPU-0", False, "torch.cuda.set_device"),
        (dist, "is_nccl_available", False, False, "has no NCCL"),
    ],
    ids=["one GPU", "a GPU to spare", "no NCCL"],
)
def test_one_rank_warns_if_gloo_must_serve(fresh_ranks, owner, name, value, one_visible_gpu, advice):
    def task(rank):
        with mock.patch.object(owner, name, lambda *_: value):
            return backends_and_warnings(rank)

    job = fresh_ranks(2, group_backend="gloo", one_visible_gpu=one_visible_gpu)
    (used, (warning,)), second = job.run(task, backend="cuda")
    assert used == {"gloo"} and "travel over gloo" in warning and advice in warning and second == ({"gloo"}, [])


def test_two_ranks_on_one_gpu_by_mistake_are_told_to_call_set_device(fresh_ranks):
    def task(rank):
        model = mlp()
        with pytest.raises(ConfigError, match=r"ranks 0, 1 compute on the same GPU.*torch\.cuda\.set_device"):
            naught.shard(model, sgd(model), device="cuda:0")
        virtual_gpu.take_faults()  # rank 1 was asked for a second GPU
        assert regression(model, draw(0, 0)).isfinite()

    fresh_ranks(2).run(task, backend="cuda")


def test_the_default_group_gets_nccl_if_the_ranks_see_enough_gpus_between_them(fresh_ranks, tmp_path):
    def task(rank):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        apart = default_backend(dist.PrefixStore("apart", store), 2)
        with mock.patch.object(hardware, "gpu_uuid", lambda _: "GPU-0"):
            return apart, default_backend(dist.PrefixStore("shared", store), 2)

    assert fresh_ranks(2, one_visible_gpu=True).run(task, backend="cuda") == [("cpu:gloo,cuda:nccl", "gloo")] * 2


@pytest.mark.parametrize(
    "fields",
    [
        {"pipeline_parallel": 4, "schedule": "1f1b", "stage": 1},
        {"pipeline_parallel": 4, "schedule": "interleaved", "chunks": 2, "stage": 2},
        {"round_size": 4, "chunks": 2},
        {"round_size": 1},
    ],
    ids=str,
)
def test_a_pipeline_equals_the_oracle_although_transfers_with_a_peer_run_in_order(ranks, fields):
    arguments = partial(Stack, 8), squared_error, points
    pipeline_trains_like_one_process(ranks(4), *arguments, backend="cuda", steps=1, micro_batches=5, **fields)


def test_pipelines_with_different_numbers_of_micro_batches_equal_the_oracle(ranks):
    """They skip different transfers, so they rely on a send that does not block the host, as NCCL's does not."""

    def task(rank):
        real, started = dist.ProcessGroup.send, []

        def send(group, tensors, peer, tag):
            if not tensors[0].is_cuda:
                return real(group, tensors, peer, tag)
            started.append(group._get_backend(tensors[0].device).send([tensors[0].cpu()], peer, tag))
            return mock.Mock()

        with mock.patch.object(dist.ProcessGroup, "send", send):
            for fields in {}, {"round_size": 1}:
                train_beside_the_oracle(Stack, squared_error, points, [2, 5], steps=1, pipeline_parallel=2, **fields)

    ranks(4).run(task, backend="cuda")


def test_a_pipeline_connects_in_shard_and_launches_from_the_calling_thread(ranks):
    def task(rank):
        pairs = []

        def spy(name):
            real = getattr(dist.ProcessGroup, name)

            def launch(group, tensors, peer, tag):
                if tensors[0].is_cuda:
                    pairs.append((group.group_name, peer, threading.current_thread().name))
                return real(group, tensors, peer, tag)

            return mock.patch.object(dist.ProcessGroup, name, launch)

        with spy("send"), spy("recv"):
            model, _ = naught.shard(Stack(8), pipeline_parallel=4, chunks=2, device="cuda")
            connected = set(pairs)
            pairs.clear()
            naught.forward_backward(model, squared_error, [points(draw(0, index)) for index in range(4)])
        naught.close(model)
        assert set(pairs) == connected and {thread for *_, thread in pairs} == {"MainThread"}
        return len(connected), list(virtual_gpu.contexts())

    assert ranks(4).run(task, backend="cuda") == [(4, [rank]) for rank in range(4)]


def test_a_failure_aborts_every_nccl_group(fresh_ranks):
    def task(rank):
        aborted = threading.Semaphore(0)
        with mock.patch.object(dist, "new_group", side_effect=dist.new_group) as made:
            model, _ = naught.shard(mlp(), device="cuda")
        if rank == 1:
            os._exit(1)
        with mock.patch.object(dist.ProcessGroup, "abort", lambda _: aborted.release()):
            with pytest.raises(RankError, match="rank 1 did not answer"):
                regression(model, draw(0, 0)).backward()
            naught.close(model)
            return [aborted.acquire(timeout=30) for call in made.call_args_list if call.kwargs["backend"] == "nccl"]

    aborts = fresh_ranks(2).run(task, backend="cuda", may_die=[1])[0]
    assert aborts and all(aborts)
