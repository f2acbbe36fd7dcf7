"""The backend "cuda" and the subprocesses' sessions give each rank a GPU, and fail a test for any fault."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import virtual_gpu
from harness.forking import need_virtual_gpu
from harness.workers import RankFailed


def uuid_and_sum(rank):
    with virtual_gpu.recording() as recorded:
        dist.all_reduce(total := torch.full((256,), rank + 1.0, device="cuda"))
        value = total[0].item()
    assert [each.op for each in recorded.collectives] == ["nccl allreduce_"]
    assert len(recorded.launches) == 2 and len(recorded.host_waits) == 1 and recorded.peak >= 1024
    return str(total.device), value, str(torch.cuda.get_device_properties(total.device).uuid)


def test_each_rank_has_a_gpu_of_its_own_however_many_it_sees(ranks, fresh_ranks):
    first, second = ranks(2).run(uuid_and_sum, backend="cuda")
    assert (first[:2], second[:2]) == (("cuda:0", 3), ("cuda:1", 3)) and first[2] != second[2]
    alone = fresh_ranks(2, one_visible_gpu=True).run(uuid_and_sum, backend="cuda")
    assert alone == [first, ("cuda:0", *second[1:])]


def race(rank):
    tensor = torch.ones(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor.mul_(2)
    virtual_gpu.drain()  # a test that reads the log hides no fault


def second_gpu(rank):
    torch.empty(1, device="cuda:1")


@pytest.mark.parametrize(("task", "fault"), [(race, "race, write by mul_"), (second_gpu, "context on a second GPU")])
def test_a_fault_fails_the_task(fresh_ranks, task, fault):
    with pytest.raises(RankFailed, match=fault):
        fresh_ranks(1).run(task, backend="cuda")


def test_a_session_reports_the_faults_of_a_subprocess():
    need_virtual_gpu()
    program = "import os, torch; [torch.ones(4, device=gpu) for gpu in range(torch.cuda.device_count())]; os._exit(0)"
    with pytest.raises(AssertionError, match="second GPU, cuda:1"), virtual_gpu.session(gpus=4) as session:
        subprocess.run([sys.executable, "-c", program], env=session.environment | {"CUDA_VISIBLE_DEVICES": "3,1"})
    (report,) = session.reports
    assert list(report.contexts) == [0, 1] and len(report.launches) == 2
