"""An offloaded update runs beside the next forward pass, and nothing can tell it from one that has finished."""

import contextlib
import errno
import threading
import time
from unittest import mock

import pytest
import torch
from harness import device, every_device
from harness.models import Stack, regression
from harness.oracle import draw

import naught
from naught.optim import overlap
from naught.optim.elementwise import ElementwiseUpdate

OPTIMIZER = {"offload_optimizer": "disk"}
EVERYTHING = OPTIMIZER | {"offload_parameters": "disk"}


@contextlib.contextmanager
def on_update_thread(action):
    """Call `action` ahead of each tile that the update's own thread works on, and yield a list of those."""
    update, tiles = ElementwiseUpdate._update, []

    def delayed(self, *arguments):
        if threading.current_thread().name.startswith("naught-update"):
            tiles.append(action())
        update(self, *arguments)

    with mock.patch.object(ElementwiseUpdate, "_update", delayed):
        yield tiles


def sharded(folder, fields):
    torch.manual_seed(0)
    model = Stack(2)
    optimizer = torch.optim.AdamW([*model.blocks.parameters(), *model.first.parameters()], lr=torch.tensor(0.01))
    where = {"offload_folder": folder} if "disk" in fields.values() else {}
    return naught.shard(model, optimizer, device=device(), transport="collective", **fields, **where)


def take_step(model, optimizer, rank=0, step=0, factor=1.0):
    naught.backward(model, regression(model, draw(rank, step)) * factor)
    norm = naught.clip_grad_norm_(model, 0.1)
    optimizer.step()
    return norm


def eventful_run(rank, folder, fields):
    """Right after each step comes something else that an unfinished update could disturb, or be disturbed by."""
    model, optimizer = sharded(folder, fields)
    scheduler, weight, seen = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7), model.blocks[1].up.weight, []
    view = weight.detach() if fields.get("stage", 3) < 3 else None

    def write():
        with naught.gathered(model.blocks[1]), torch.no_grad():
            weight.mul_(0.9)

    def save_and_load():
        naught.save(folder / "saved", model, optimizer)
        naught.load(folder / "saved", model, optimizer)

    for step, event in enumerate(
        [
            lambda: None,
            lambda: None,
            lambda: seen.append(weight.sum().detach() if view is None else view.sum()),
            lambda: seen.append(naught.full_grad(weight)),
            lambda: seen.extend(naught.full_state_dict(model).values()),
            lambda: None,  # this step is skipped
            write,
            save_and_load,
            lambda: optimizer.add_param_group({"params": model.last.parameters()}),
            lambda: None,
            optimizer.step,
        ]
    ):
        seen.append(take_step(model, optimizer, rank, step, torch.inf if step == 5 else 1.0).nan_to_num(0, 0))
        if step < 8:
            scheduler.step()
        event()
        if step != 1:  # then the next backward adds to the gradient that the update is reading
            model.zero_grad()
    seen += naught.full_state_dict(model).values()
    assert naught.report(model).skipped == 1
    naught.close(model)
    return [each.cpu() for each in seen]


@pytest.mark.filterwarnings("ignore::naught.NaughtWarning")
@pytest.mark.parametrize(
    ("size", "fields"),
    [
        (1, OPTIMIZER | {"stage": 2}),
        (2, OPTIMIZER | {"stage": 0}),
        (2, EVERYTHING | {"precision": "fp16", "loss_scale": 16.0}),
        (2, OPTIMIZER | {"state_precision": "int8"}),
    ],
    ids=str,
)
@every_device
def test_the_result_is_bit_for_bit_that_of_an_update_inside_step(ranks, tmp_path, size, fields):
    ranks(size).run(compare, tmp_path, fields)


@pytest.mark.filterwarnings("ignore::naught.NaughtWarning")
@pytest.mark.parametrize("parameters", [None, "cpu"])
def test_so_is_that_of_cpu_offload_from_a_gpu(ranks, tmp_path, parameters):
    fields = {"offload_optimizer": "cpu", "offload_parameters": parameters, "precision": "bf16"}
    ranks(2).run(compare, tmp_path, fields, backend="cuda")


def compare(rank, folder, fields):
    with mock.patch.object(overlap, "can_overlap", return_value=False):
        expected = eventful_run(rank, folder, fields)
    with on_update_thread(lambda: time.sleep(0.01)) as tiles:  # so that whatever does not wait comes too early
        seen = eventful_run(rank, folder, fields)
    assert tiles
    torch.testing.assert_close(seen, expected, rtol=0, atol=0)


@every_device
def test_forward_begins_before_the_update_has_reached_the_last_block(ranks, tmp_path):
    def task(_):
        model, optimizer = sharded(tmp_path, {"stage": 2, **OPTIMIZER})
        take_step(model, optimizer)
        allowed = threading.Semaphore(2)  # the first layer and the first block
        model.blocks[0].register_forward_hook(lambda *_: allowed.release() if tiles else None)
        with on_update_thread(lambda: allowed.acquire(timeout=10)) as tiles:
            take_step(model, optimizer)
            regression(model, draw(0, 0))
        naught.close(model)
        return tiles

    assert ranks(1).run(task) == [[True] * 3]


def test_a_disk_that_fails_during_the_update_is_reported_by_the_next_use(fresh_ranks, tmp_path):
    def task(rank):
        model, optimizer = sharded(tmp_path, EVERYTHING | {"timeout": 30})
        take_step(model, optimizer)

        def fail():
            if rank:
                raise OSError(errno.EIO, "the disk is gone")

        with on_update_thread(fail), pytest.raises((OSError, naught.RankError), match="the disk is gone"):
            take_step(model, optimizer)
            take_step(model, optimizer)
        naught.close(model)
        assert not [each for each in threading.enumerate() if each.name.startswith("naught-update")]

    fresh_ranks(2).run(task)
