"""A rank holds its share and little more, the same in every step, and gives it back."""

import gc
import os
import threading
import weakref
from unittest import mock

import pytest
import torch
from harness import every_backend, every_stage
from harness.loops import LOOPS, Net
from harness.models import Stack, adamw, regression, sgd
from harness.oracle import OneRank, draw
from harness.ranks import transport_of
from torch import nn

import naught
from naught.zero.policy import Policy


def report_after_training(rank, build, fields):
    model = build()
    optimizer = adamw(model)
    naught.shard(model, optimizer, **fields)
    reports = []
    for step in range(3):
        regression(model, draw(rank, step)).backward()
        optimizer.step()
        reports.append(naught.report(model))
        optimizer.zero_grad()
    naught.close(model)
    assert reports[1].reserved == reports[2].reserved, reports
    return reports[2]


def size_of(model):
    return sum(parameter.numel() for parameter in model.parameters())


@every_backend
@every_stage
def test_model_states_are_the_papers_without_a_16_bit_shard_at_stage_3(ranks, stage, backend):
    fields = {"stage": stage, "transport": transport_of(backend), "precision": "bf16", "grad_precision": "bf16"}
    size = size_of(Stack(4, 64))
    for report in ranks(4).run(report_after_training, lambda: Stack(4, 64), fields, backend=backend):
        assert report.used <= report.reserved < 1.02 * report.used, report
        one_copy = stage == 3 or (backend == "shared" and stage > 0)
        weights, optimizer = (4, 8) if stage == 3 and backend != "shared" else (2, 12)  # cast from the master
        assert report.parameters == pytest.approx(weights * size / (4 if one_copy else 1), rel=0.02)
        assert report.gradients == pytest.approx(2 * size / (4 if stage >= 2 else 1), rel=0.02)
        assert report.optimizer == pytest.approx(optimizer * size / (4 if stage >= 1 else 1), rel=0.02)


@every_backend
def test_frozen_parameters_are_sharded_and_have_no_gradient_or_optimizer_memory(ranks, backend):
    def build():
        model = Stack(4, 64)
        for block in model.blocks:
            block.up.requires_grad_(False)
        return model

    trainable = sum(p.numel() for p in build().parameters() if p.requires_grad)
    fields = {"transport": transport_of(backend), "precision": "bf16"}
    for report in ranks(2).run(report_after_training, build, fields, backend=backend):
        states = report.parameters, report.gradients, report.optimizer
        weights, optimizer = (0, 6) if backend == "shared" else (1, 4)
        expected = size_of(build()) + weights * trainable, 2 * trainable, optimizer * trainable
        assert states == pytest.approx(expected, rel=0.02)


@every_backend
def test_buffers_do_not_grow_with_the_number_of_layers(ranks, backend):
    fields = {"transport": transport_of(backend)}

    def measure(rank, depth):
        with mock.patch.object(Policy, "update_size", 64):  # small flat buffers are updated together, up to this
            return report_after_training(rank, lambda: Stack(depth), fields)

    few, many = (ranks(2).run(measure, depth, backend=backend) for depth in (4, 16))
    assert 0 < many[0].buffers == few[0].buffers


@pytest.mark.parametrize("backend", ["shared", "collective"])
def test_buffers_do_not_grow_with_the_size_of_a_tensor(ranks, backend):
    def task(rank, rows):
        model = nn.Embedding(rows, 1024)
        _, optimizer = naught.shard(model, sgd(model), stage=2, transport=backend)
        model(torch.tensor([rank])).sum().backward()
        optimizer.step()
        buffers = naught.report(model).buffers
        naught.close(model)
        return buffers

    assert ranks(2).run(task, 2048) == ranks(2).run(task, 8192)


def tensors_alive():
    gc.collect()
    return sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())


@pytest.mark.parametrize("steps", [50, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LOOPS)
def test_memory_is_flat_over_the_steps_of_each_kind_of_loop(ranks, name, steps):
    # Stage 3 with real gathers holds the most that could leak. One rank makes the same gathers, and quickly.
    def task(rank):
        gc.collect()
        gc.freeze()  # so that counting need not walk what earlier tests have imported
        run, model = OneRank(0, 1, {"transport": "collective"}), Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)
        run.shard(model, optimizer)
        held = []
        for step in range(steps):
            LOOPS[name](run, model, optimizer, step)
            run.seen.clear()
            if step in (19, steps - 1):
                held.append((naught.report(model).reserved, tensors_alive(), len(gc.get_objects())))
        return held

    [((reserved, tensors, objects), (later_reserved, later_tensors, later_objects))] = ranks(1).run(task)
    assert (later_reserved, later_tensors) == (reserved, tensors)
    assert later_objects < objects + (steps - 20) / 2  # half an object a step


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("backend", ["shared", "collective"])
@pytest.mark.parametrize("closing", [True, False], ids=["close", "del"])
def test_closing_or_deleting_a_model_returns_its_memory_and_files(ranks, backend, closing):
    def once(rank):
        model = Stack(4, 512)
        optimizer = adamw(model)
        naught.shard(model, optimizer, transport=backend)
        regression(model, draw(rank, 0)).backward()
        optimizer.step()
        held, used, reference = resident_bytes(), naught.report(model).used, weakref.ref(model)
        if closing:
            naught.close(model)
            assert naught.report(model).used == naught.report(model).reserved == 0
        else:
            del model, optimizer
            gc.collect()
            assert reference() is None
        assert held - resident_bytes() > 0.8 * used
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    def task(rank):
        gc.collect()
        assert once(rank) == once(rank)

    ranks(2).run(task)


def test_a_report_prints_as_a_table():
    model = nn.Linear(1000, 1000, bias=False)
    lines = str(naught.report(naught.shard(model, adamw(model), precision="bf16")[0])).splitlines()
    assert lines[1].split() == ["device", "cpu", "disk", "total"]
    assert lines[2].split() == ["parameters", "2", "MB", "-", "-", "2", "MB"]
