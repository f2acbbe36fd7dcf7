"""The virtual GPU reports each kind of fault, and is silent about its repaired form."""

import threading

import pytest
import torch
import torch.distributed as dist
import virtual_gpu
from torch import nn


def on_a_side_stream(tensor, wait=True):
    side = torch.cuda.Stream()
    if wait:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.mul_(2)
    return side


def write_without_a_wait(repaired):
    on_a_side_stream(tensor := torch.ones(4, device="cuda"), wait=repaired)
    return tensor


def read_without_a_wait(repaired):
    side = on_a_side_stream(tensor := torch.ones(4, device="cuda"))
    if repaired:
        torch.cuda.current_stream().wait_event(side.record_event())
    return tensor, tensor + 1


def write_to_the_same_half(repaired):
    on_a_side_stream((tensor := torch.ones(4, device="cuda"))[:2])
    return tensor[1 + repaired :].zero_()


def free_too_early(repaired):
    side = on_a_side_stream(tensor := torch.ones(4, device="cuda"))
    if repaired:
        tensor.record_stream(side)
    del tensor
    return torch.empty(4, device="cuda")


def change_a_pinned_source(repaired):
    pinned = torch.ones(4).pin_memory()
    pinned.to("cuda", non_blocking=True)
    if repaired:
        torch.cuda.current_stream().synchronize()
    pinned.zero_()


def read_back_through_pinned_memory(repaired):
    pinned, side = torch.zeros(4).pin_memory(), torch.cuda.Stream()
    pinned.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    if repaired:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        back = pinned[1:].to("cuda", non_blocking=True)
        if repaired:
            pinned[:2].copy_(back[:2] * 2, non_blocking=True)
            assert back.tolist() == [1, 1, 1] and pinned.tolist() == [2, 2, 1, 1]


def read_an_asynchronous_collective(repaired):
    work = dist.all_reduce(tensor := torch.ones(4, device="cuda"), async_op=True)
    if repaired:
        work.wait()
    return tensor + 1


FAULTS = {
    write_without_a_wait: "race, write by mul_",
    read_without_a_wait: "race, read by add",
    write_to_the_same_half: "race, write by zero_",
    free_too_early: "freed while another stream uses it",
    change_a_pinned_source: "pinned source changed before its copy was known to be over",
    read_back_through_pinned_memory: "race on pinned memory, by copy_ to device",
    read_an_asynchronous_collective: "race, read by add",
}


@pytest.fixture
def on_gpu(ranks):
    return lambda function: ranks(1).run(lambda rank: function(), backend="cuda")[0]


@pytest.mark.parametrize("program", FAULTS, ids=lambda program: program.__name__)
def test_a_fault_is_reported_and_its_repaired_form_is_not(on_gpu, program):
    def faults(repaired):
        _kept = program(repaired)
        torch.cuda.synchronize()
        return {fault.op for fault in virtual_gpu.take_faults()}

    assert on_gpu(lambda: (faults(False), faults(True))) == ({FAULTS[program]}, set())


def test_fresh_memory_and_an_unfinished_copy_to_the_host_are_nan(on_gpu):
    def check():
        assert torch.empty(4, device="cuda").isnan().all()
        pinned = torch.zeros(4, pin_memory=True).copy_(torch.ones(4, device="cuda"), non_blocking=True)
        copied = torch.cuda.current_stream().record_event()
        assert pinned.isnan().all() and not copied.query()
        copied.synchronize()
        assert pinned.tolist() == [1] * 4 and copied.query()

    on_gpu(check)


def test_mixed_devices_are_refused_but_for_a_cpu_scalar(on_gpu):
    def check():
        tensor = torch.ones(4, device="cuda")
        assert type(tensor) is torch.Tensor and (tensor + torch.tensor(1.0)).tolist() == [2] * 4
        with pytest.raises(RuntimeError, match="same device.*other of add is on cpu"):
            tensor + torch.ones(4)
        with pytest.raises(RuntimeError, match="same device.*tensors of cat is on cpu"):
            torch.cat([tensor, torch.ones(1)])
        with pytest.raises(TypeError, match="can't convert cuda:0"):
            tensor.numpy()

    on_gpu(check)


def test_a_training_step_runs_backward_on_a_device_thread_and_only_reading_a_value_waits(on_gpu):
    def check():
        model, threads = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout()).cuda(), []
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        model[0].weight.register_hook(lambda _: threads.append(threading.current_thread()))
        with virtual_gpu.recording() as step:
            (loss := model(torch.ones(2, 4, device="cuda")).square().sum()).backward()
            optimizer.step()
            loss.item()
        assert len(threads) == 1 and threads[0] is not threading.current_thread()
        assert [launch.op for launch in step.launches].count("_fused_adamw_") == 1
        assert [wait.op for wait in step.host_waits] == ["_local_scalar_dense"]
        assert {launch.where.thread for launch in step.launches} == {"MainThread", "autograd"}

    on_gpu(check)


def test_the_gpu_has_a_random_generator_of_its_own(on_gpu):
    def check():
        on_cpu, on_gpu = torch.get_rng_state(), torch.cuda.get_rng_state()
        first, second = torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
        torch.cuda.set_rng_state(on_gpu)
        assert torch.equal(torch.rand(4, device="cuda"), first) and not torch.equal(first, second)
        assert torch.equal(torch.get_rng_state(), on_cpu)

    on_gpu(check)


def test_a_send_or_receive_does_not_block_the_host(ranks):
    def exchange(rank):
        there, back = (dist.new_group(backend="nccl") for _ in range(2))
        received = torch.empty(4, device="cuda")
        receiving = dist.irecv(received, 1 - rank, [back, there][rank])
        dist.send(torch.full((4,), rank + 1.0, device="cuda"), 1 - rank, [there, back][rank])
        receiving.wait()
        return received.tolist()

    assert ranks(2).run(exchange, backend="cuda") == [[2] * 4, [1] * 4]


def test_nccl_refuses_two_ranks_on_one_gpu(fresh_ranks):
    def share(rank):
        torch.cuda.set_device(0)
        with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
            dist.all_reduce(torch.ones(1, device="cuda"))
        return [fault.op for fault in virtual_gpu.take_faults()]

    assert fresh_ranks(2).run(share, backend="cuda") == [[], ["a context on a second GPU, cuda:0,"]]
