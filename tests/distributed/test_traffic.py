"""What goes over the wire, counted at torch.distributed, and when it starts."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import every_stage
from harness.models import Stack, adamw, language, llama, regression
from harness.oracle import draw
from harness.ranks import transport_of
from torch.testing._internal.distributed.fake_pg import FakeStore

import naught
from naught.comm import transport
from naught.comm.control import ControlPlane
from naught.comm.pairwise import Pairwise
from naught.zero.gradient import GradBuffer
from naught.zero.unit import Unit

wired = pytest.mark.parametrize("backend", ["collective", "cuda"])


@contextlib.contextmanager
def counting(sent):
    """Append to `sent` the elements of 4 bytes that each call sends from this rank."""

    def spy(owner, name, count):
        real = getattr(owner, name)

        def counted(*args, **kwargs):
            sent.append(count(*args) // 4)
            return real(*args, **kwargs)

        return mock.patch.object(owner, name, counted)

    with (
        spy(Pairwise, "_send_and_receive", lambda _, outgoing, incoming: sum(each.nbytes for each in outgoing)),
        spy(transport, "_all_gather", lambda whole, own: whole.nbytes - own.nbytes),
        spy(transport, "_reduce_scatter", lambda own, whole: whole.nbytes - own.nbytes),
    ):
        yield


def elements_sent(rank, build, loss, micro_batches, fields):
    model = build()
    parameters, optimizer = sum(p.numel() for p in model.parameters()), adamw(model)
    naught.shard(model, optimizer, **fields)
    steps = []
    for step in range(3):
        before = naught.report(model).sent
        with counting(sent := []):
            for micro in range(micro_batches):
                loss(model, draw(rank, step, micro)).backward()
            naught.clip_grad_norm_(model, 1)
            optimizer.step()
            optimizer.zero_grad()
            after = naught.report(model).sent
        assert after - before == 4 * sum(sent)
        steps.append(sum(sent) / parameters)
    naught.close(model)
    return steps


@wired
@every_stage
@pytest.mark.parametrize("tied", [False, True])
def test_a_step_sends_no_more_than_the_paper_says(ranks, stage, backend, tied):
    def build():
        return llama(hidden_size=32, intermediate_size=64, tie_word_embeddings=tied)

    fields = {"stage": stage, "transport": transport_of(backend)}
    bound = (3 if stage == 3 else 2) * 3 / 4  # a rank sends nothing to itself
    for steps in ranks(4).run(elements_sent, build, language, 1, fields, backend=backend):
        assert all(0.95 * bound < sent < 1.01 * bound for sent in steps)


@wired
@pytest.mark.parametrize("stage", [0, 1])
def test_in_a_steady_loop_stages_0_and_1_reduce_once_per_step(ranks, stage, backend):
    fields = {"stage": stage, "transport": transport_of(backend)}
    one, four = (ranks(2).run(elements_sent, Stack, regression, n, fields, backend=backend)[0] for n in (1, 4))
    assert four[1:] == one[1:]


def test_stage_3_prefetches_reduces_during_backward_and_agrees_a_few_times_a_step(ranks):
    def task(rank):
        model, events = Stack(depth=8), []
        optimizer = adamw(model)
        naught.shard(model, optimizer, transport="collective")

        def spy(owner, name, label):
            real = getattr(owner, name)
            return mock.patch.object(owner, name, lambda self, *args: events.append(label(self)) or real(self, *args))

        for index, block in enumerate(model.blocks):
            block.up.register_forward_hook(lambda *_, index=index: events.append(f"forward blocks.{index}"))
            block.up.register_full_backward_hook(lambda *_, index=index: events.append(f"backward blocks.{index}"))
        with (
            spy(Unit, "start_all_gather", lambda unit: f"gather {unit.name}"),
            spy(GradBuffer, "start_reduce_scatter", lambda gradient: f"reduce {gradient.name}"),
            spy(ControlPlane, "exchange", lambda _: "round"),
        ):
            for step in range(2):
                events.clear()
                regression(model, draw(rank, step)).backward()
                optimizer.step()
                optimizer.zero_grad()
        return events

    for events in ranks(2).run(task):
        backward = events[events.index("forward blocks.7") :]
        for index in range(7):
            assert events.index(f"gather blocks.{index + 1}") < events.index(f"forward blocks.{index}")
            assert backward.index(f"gather blocks.{index}") < backward.index(f"backward blocks.{index + 1}")
            assert backward.index(f"reduce blocks.{index + 1}") < backward.index(f"backward blocks.{index}")
        assert events.count("round") == 6  # two for each pass, the step and zero_grad


def test_a_unit_with_unused_parameters_is_reduced_without_waiting_for_the_end_of_backward(ranks):
    def task(rank):
        model, reduced = Stack(), []
        for block in model.blocks:
            block.spare = torch.nn.Linear(2, 2)
        naught.shard(model, adamw(model), stage=2, transport="collective")
        real = GradBuffer.start_reduce_scatter
        with mock.patch.object(
            GradBuffer, "start_reduce_scatter", lambda self, how: reduced.append(self.name) or real(self, how)
        ):
            regression(model, draw(rank, 0)).backward()
        return reduced

    assert ranks(2).run(task)[0] == ["last", *(f"blocks.{index}" for index in (3, 2, 1, 0)), "first"]


def test_neither_a_final_norm_nor_the_heads_reduction_holds_up_a_gather(ranks):
    def task(rank):
        model, events = llama(vocab_size=400), []
        naught.shard(model, adamw(model), transport="collective")
        model.model.layers[2].mlp.register_forward_hook(lambda *_: events.append("last block"))
        gather, reduce = Unit.start_all_gather, GradBuffer.start_reduce_scatter
        with (
            mock.patch.object(Unit, "start_all_gather", lambda self: events.append(self.name) or gather(self)),
            mock.patch.object(
                GradBuffer, "start_reduce_scatter", lambda self, how: events.append("reduce") or reduce(self, how)
            ),
        ):
            for step in range(2):
                events.clear()
                language(model, draw(rank, step)).backward()
        return events

    events = ranks(2).run(task)[0]
    assert events[events.index("model.norm") : events.index("reduce")] == [
        *("model.norm", "lm_head", "last block"),
        *("model.norm", "model.layers.2"),
    ]


def test_one_process_can_play_a_rank_of_1024_on_the_fake_process_group():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1024)
    try:
        model = torch.nn.Linear(1024, 64, bias=False)
        optimizer = adamw(model)
        naught.shard(model, optimizer)
        model(torch.ones(1, 1024)).sum().backward()
        optimizer.step()
        report = naught.report(model)
        naught.close(model)
    finally:
        dist.destroy_process_group()
    assert (report.parameters, report.optimizer, report.sent) == (4 * 64, 8 * 64, 2 * 4 * 64 * 1023)


def test_evaluating_through_submodules_after_training_reduces_nothing(ranks):
    def task(rank):
        model, x = Stack(), torch.ones(1, 7)
        _, optimizer = naught.shard(model, adamw(model), transport="collective")

        def through_submodules():
            return model.last(model.blocks[1](model.blocks[0](model.first(x)))).sum()

        through_submodules().backward()
        optimizer.step()
        with mock.patch.object(GradBuffer, "start_reduce_scatter") as reduce, torch.no_grad(), naught.uneven(model):
            through_submodules(), through_submodules()
        naught.close(model)
        return reduce.call_count

    assert ranks(2).run(task) == [0, 0]
