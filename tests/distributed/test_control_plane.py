"""The control plane gives every rank the same answer, scales with log N, and names a failed rank on all others."""

import os
import pickle
import socket
import time
from unittest import mock

import cloudpickle
import psutil
import pytest
import torch
import torch.distributed as dist
from harness import forking
from harness.models import mlp, sgd

import naught
from naught import CheckpointError, ConfigError, RankError, hardware
from naught.comm import frames
from naught.comm.groups import join
from naught.mesh import Mesh


def summand(rank):
    values = torch.randn(3000, dtype=torch.float64, generator=torch.Generator().manual_seed(rank))
    return values * 10.0 ** (3 * rank)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_an_exchange_returns_every_message_and_one_sum(ranks, size):
    messages = [b"", b"x" * 100_000, b"", b"y" * 2000][:size]

    def task(rank):
        control = join(60).control
        before = control.exchanges
        heard, total = control.exchange(messages[rank], summand(rank))
        assert heard == messages and control.exchanges == before + 1
        for odd in None, torch.zeros(5, dtype=torch.float64):
            assert size == 1 or control.exchange(b"", odd if rank == size - 1 else summand(rank))[1] is None
        for length in range(1990, 2060):  # around the end of the first frame
            assert control.all_gather_bytes(bytes([rank]) * length) == [bytes([r]) * length for r in range(size)]
        assert control.gather_object({"rank": rank}) == [{"rank": r} for r in range(size) if rank == 0]
        return total

    totals = ranks(size).run(task)
    assert all(torch.equal(total, totals[0]) for total in totals)
    torch.testing.assert_close(totals[0], sum(map(summand, range(size))), rtol=1e-9, atol=0)


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [(ConfigError("Set x."), ConfigError, "Set x."), (KeyError("k"), CheckpointError, "It failed: KeyError: 'k'.")],
)
def test_an_error_on_one_rank_is_raised_on_all(ranks, error, kind, message):
    def task(rank):
        control = join(60).control
        with pytest.raises(kind) as raised:
            control.run_on_all_ranks(mock.Mock(side_effect=error) if rank == 1 else str, "It failed")
        assert control.run_on_all_ranks(lambda: rank, "It failed") == [0, 1, 2]
        return str(raised.value)

    assert ranks(3).run(task) == [f"On rank 1: {message}", message, f"On rank 1: {message}"]


def answer(pipe, task, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    pipe.send(pickle.loads(task)(rank))
    pipe.recv()  # rank 0 hosts the store, so it must outlive the others' work


def run_without_a_group(task, size):
    """The harness's ranks have a process group already, with a socket for each other rank."""
    pipes = [forking.context.Pipe() for _ in range(size)]
    task = cloudpickle.dumps(task)
    processes = [forking.fork(answer, theirs, task, rank, gpu=True) for rank, (_, theirs) in enumerate(pipes)]
    try:
        for _, theirs in pipes:
            theirs.close()
        return [ours.recv() for ours, _ in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def test_a_gpu_job_of_32_ranks_has_logarithmic_depth_sockets_and_bytes():
    size, bits = 32, 5
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def task(rank):
        before = len(psutil.Process().net_connections("all"))
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        with mock.patch.object(hardware, "gpu_uuid", lambda _: f"GPU {rank}"):
            world = join(100)
        assert "nccl" in dist.get_backend_config()
        control, pipeline = world.control, world.on(Mesh.of(size, 4, 1, 1)).pipeline
        world.background_control()
        pipeline.control.connect([(pipeline.rank + step) % 4 for step in (1, -1)])
        opened = len(psutil.Process().net_connections("all")) - before
        with mock.patch.object(frames.Incoming, "wait", autospec=True, side_effect=frames.Incoming.wait) as waits:
            start = control.sent
            assert control.all_gather_bytes(b"x" * 100_000) == [b"x" * 100_000] * size
        same, start = control.sent - start, control.sent
        records = control.gather_object(f"{rank:100000}")
        gathered = control.sent - start
        assert len(records) == size * (rank == 0) and control.all_gather_object(rank) == list(range(size))
        return opened, waits.call_count, same, gathered

    opened, hops, same, gathered = zip(*run_without_a_group(task, size), strict=True)
    # Two control planes of all ranks, those of 8 and 4 ranks, a pipeline neighbour, 6 listeners and the store.
    assert max(opened[1:]) <= 2 * bits + 3 + 2 + 1 + 6 + 1  # rank 0 hosts the store, as torchrun does otherwise
    assert set(hops) == {bits} and max(same) < bits * 101_000
    assert gathered[0] == 0 and sum(gathered) < size * bits / 2 * 101_000


def test_a_save_sends_the_records_to_rank_0_alone(ranks, tmp_path):
    def task(rank):
        model = mlp()
        _, optimizer = naught.shard(model, sgd(model))
        received, real = [], frames.Incoming.wait
        with mock.patch.object(frames.Incoming, "wait", lambda *a: received.append(bytes(real(*a))) or received[-1]):
            naught.save(tmp_path, model, optimizer)
        naught.close(model)
        return sum(message.count(b'"checksums"') for message in received)

    assert ranks(4).run(task) == [3, 0, 1, 0]


@pytest.mark.parametrize("fault", ["dies", "freezes"])
def test_a_failed_rank_is_named_by_ranks_that_are_not_its_neighbours(fresh_ranks, fault):
    """Ranks 1 and 2 wait for the late rank 0, so no connection that they wait on ever closes."""

    def task(rank):
        world = join(100)
        world.set_timeout(2 if rank == 6 else 100)
        world.control.doing = "the test"
        if rank == 7 and fault == "dies":
            os._exit(1)
        if rank in (0, 7):
            return time.sleep(6)
        with pytest.raises(RankError) as raised:
            world.control.exchange(b"")
        return str(raised.value)

    cause = "A connection was lost" if fault == "dies" else "No answer in 2 s"
    for message in fresh_ranks(8).run(task, may_die=[7])[1:7]:
        assert message.startswith(f"{cause}: ranks 0, 7 did not answer")
        assert "ranks 1, 2, 3, 4, 5, 6 waited in the test" in message


def test_an_error_is_not_taken_for_a_timeout_by_its_text(fresh_ranks):
    def task(rank):
        control = join(100).control
        with pytest.raises(RankError) as raised, control.watching():
            if rank == 0:
                raise dist.DistBackendError("Timed out waiting 5ms for a closed connection")
            control.exchange(b"")
        return str(raised.value)

    first, second = fresh_ranks(2).run(task)
    assert first.startswith("A transfer failed (Timed out waiting 5ms") and "ranks 0, 1 waited in" in second
