"""Offload on the virtual GPU: exact results, no race, and no wait on the thread that launches kernels."""

import concurrent.futures
import contextlib
import threading
import traceback
import warnings
from unittest import mock

import pytest
import torch
import virtual_gpu
from harness.models import Stack, adamw, regression, sgd
from store_cases import CLAIMS, CPU, slow_writes, write

import naught
from naught.engine.lookup import engine_of
from naught.memory import staging
from naught.memory.tiers import open_store


def gpu():
    return torch.device("cuda", torch.cuda.current_device())


@contextlib.contextmanager
def refusing_to_pin():
    with mock.patch.object(torch.cuda.cudart(), "cudaHostRegister", lambda *_: 2), warnings.catch_warnings():
        warnings.simplefilter("ignore", naught.NaughtWarning)
        yield


def hold_to_claims(rank, tier, folder):
    for claim in CLAIMS:
        with slow_writes(), contextlib.closing(open_store(tier.split()[0], gpu(), folder)) as store:
            if "pageable" in tier:
                with refusing_to_pin():
                    store.reserve(64)
            claim(store, gpu())


@pytest.mark.parametrize("tier", ["cpu", "cpu pageable", "disk"])
def test_a_store_behaves_like_a_plain_tensor(ranks, tier, tmp_path):
    ranks(2).run(hold_to_claims, tier, tmp_path, backend="cuda")


def view_after_writes(rank):
    with contextlib.closing(open_store("cpu", gpu(), None)) as store:
        pinned = store.allocate(10, torch.float32)
        with refusing_to_pin(), pytest.warns(naught.NaughtWarning, match="Could not pin .* Training goes on"):
            pageable = store.allocate(2000, torch.float32)
        for stored in pinned, pageable:
            assert stored.view(gpu()) is None
            for value in range(1, 9):
                write(stored, 0, torch.full((10,), value, device="cuda"), gpu())
                assert stored.view(CPU)[:10].tolist() == [value] * 10
    with pytest.raises(naught.UsageError, match="closed"):
        write(pinned, 0, torch.ones(1, device="cuda"), gpu())


def test_the_host_waits_for_copies_before_it_reads_whether_pinning_works_or_not(ranks):
    ranks(1).run(view_after_writes, backend="cuda")


def everything(tier, folder):
    return {f"offload_{what}": tier for what in ("optimizer", "parameters", "activations")} | {
        "recompute": True,
        "offload_folder": folder if tier == "disk" else None,
    }


@pytest.mark.parametrize("tier", ["cpu", "disk"])
def test_training_with_accumulation_equals_one_process(ranks, tier, tmp_path):
    fields = everything(tier, tmp_path)
    ranks(2).trains_like_one_process(Stack, sgd, regression, micro_batches=2, clip=0.5, backend="cuda", **fields)


class PromptDisk:
    """A simulated disk with a latency: a transfer ends at the next `tick`, or when a thread has to wait for it."""

    def __init__(self):
        self.waits, self._started, self._gate = [], [], threading.Event()

    def tick(self, *_):
        self._gate.set()
        concurrent.futures.wait(self._started)
        self._started, self._gate = [], threading.Event()

    @contextlib.contextmanager
    def installed(self):
        submit, result = staging.Staging.submit, concurrent.futures.Future.result

        def gated(store, work, *args):
            gate = self._gate
            self._started.append(submit(store, lambda: gate.wait() and work(), *args))
            return self._started[-1]

        def counted(future, *args):
            if not future.done():
                self.waits.append("".join(traceback.format_stack(limit=7)))
                self.tick()
            return result(future, *args)

        with (
            mock.patch.object(staging.Staging, "submit", gated),
            mock.patch.object(concurrent.futures.Future, "result", counted),
        ):
            yield
            self.tick()


def waits_in_forward_and_backward(rank, tier, folder):
    """The disk is given the time of one layer for each transfer. There are more blocks than staging buffers."""
    model, disk = Stack(depth=staging.PINNED_SLOTS + 1), PromptDisk()
    model, optimizer = naught.shard(model, adamw(model), device=gpu(), **everything(tier, folder))
    for unit in engine_of(model).states.units:
        unit.tiny = False  # as at real sizes, where one all-gather is prefetched at a time
    inputs = torch.ones(5, 7, device="cuda")
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(disk.tick)
    for _ in range(5):  # until the scheduler plans whole steps, and so reads ahead from one pass into the next
        with contextlib.ExitStack() as counting:
            recorded = counting.enter_context(virtual_gpu.recording())
            counting.enter_context(disk.installed())
            disk.waits.clear()
            # Nothing precedes a step's first two gathers, so nothing can have announced them.
            for unit in engine_of(model).states.units[:2]:
                unit.read_ahead()
            disk.tick()
            for _ in range(2):
                model(inputs).sum().backward()
                disk.tick()
        optimizer.step()
        optimizer.zero_grad()
        naught.report(model)  # waits for the overlapped update, as the next forward pass would
    tiers = naught.report(model).tiers["buffers"]
    naught.close(model)
    launching = {each.where.thread for each in recorded.launches + recorded.collectives}
    syncs = [str(each) for each in recorded.host_waits if each.where.thread != "naught-staging"]
    return syncs + disk.waits, launching, tiers


@pytest.mark.parametrize("tier", ["cpu", "disk"])
def test_the_launching_thread_never_waits_for_offload(ranks, tier, tmp_path):
    for waits, launching, buffers in ranks(2).run(waits_in_forward_and_backward, tier, tmp_path, backend="cuda"):
        assert not waits, "\n".join([str(len(waits)), *waits])
        assert launching == {"MainThread", "autograd"}
        assert (buffers.get("cpu", 0) > 2**20) == (tier == "disk")
