"""chunked_cross_entropy on the virtual GPU: the CPU's result, few launches, and no host wait."""

import copy
import gc
from unittest import mock

import pytest
import torch
import virtual_gpu
from torch import nn
from torch.nn import functional as F

import naught
from naught.activations import cross_entropy


def results(loss_of, hidden, head, labels):
    hidden = hidden.clone().requires_grad_()
    loss = loss_of(hidden, head, labels)
    (loss * 3).backward()
    return [loss.detach(), hidden.grad, *(parameter.grad for parameter in head.parameters())]


def plain(hidden, head, labels):
    return F.cross_entropy(head(hidden), labels)


def compare(rank, linear, labels_on, ignored):
    torch.manual_seed(0)
    hidden, labels = torch.randn(33, 8), torch.randint(37, (33,))
    head = nn.Linear(8, 37) if linear else nn.Sequential(nn.Linear(8, 37), nn.Tanh())
    labels[ignored] = -100
    case = hidden.masked_fill((labels == -100)[:, None], torch.nan).cuda(), copy.deepcopy(head).cuda()
    there = labels.to(labels_on)
    with virtual_gpu.recording() as recorded:
        got = results(naught.chunked_cross_entropy, *case, there)
    torch.testing.assert_close(got, results(plain, hidden, head, labels), check_device=False, equal_nan=True)
    return [str(wait) for wait in recorded.host_waits]


@pytest.mark.parametrize("labels_on", ["cuda", "cpu"])
def test_the_result_is_the_plain_one_whatever_ignored_tokens_hold_and_the_host_never_waits(ranks, labels_on):
    for linear in True, False:
        for ignored in slice(0), slice(1, None, 4), slice(None):
            assert ranks(1).run(compare, linear, labels_on, ignored, backend="cuda") == [[]]


def count(rank, chunk):
    head = nn.Linear(64, 500, bias=False).to("cuda", torch.bfloat16)
    hidden, labels = torch.randn(128, 64).to("cuda", torch.bfloat16), torch.randint(500, (128,)).cuda()
    sizes = cross_entropy.chunking(128, 500, 64, True, hidden.device)._replace(chunk=chunk)
    with mock.patch.object(cross_entropy, "chunking", lambda *_: sizes), virtual_gpu.recording() as recorded:
        results(naught.chunked_cross_entropy, hidden, head, labels)
    return [launch.op for launch in recorded.launches]


def test_a_chunk_takes_six_launches_and_the_heads_gradient_one_product(ranks):
    (few,), (many,) = (ranks(1).run(count, chunk, backend="cuda") for chunk in (64, 8))
    assert len(many) - len(few) <= 6 * (16 - 2)
    assert many.count("mm") == 3


def use_a_frozen_head(rank):
    """The bytes that a step leaves for the garbage collector."""
    model = nn.ModuleDict({"body": nn.Linear(8, 256), "head": nn.Linear(256, 512, bias=False).requires_grad_(False)})
    optimizer = torch.optim.SGD(model.body.parameters())
    naught.shard(model.cuda(), optimizer, units=nn.Linear, precision="bf16")
    gc.collect()
    gc.disable()
    try:
        hidden = model.body(torch.randn(8, 8).cuda())
        naught.chunked_cross_entropy(hidden, model.head, torch.randint(512, (8,))).backward()
        optimizer.step()
        held = torch.cuda.memory_allocated()
        gc.collect()
        return held - torch.cuda.memory_allocated()
    finally:
        gc.enable()
        naught.close(model)


def test_a_frozen_head_is_freed_without_a_garbage_collection(ranks):
    assert ranks(2).run(use_a_frozen_head, backend="cuda") == [0, 0]


def wrong_label(rank, label):
    with pytest.raises(RuntimeError, match="label out of range: the head has 5 classes"):
        naught.chunked_cross_entropy(torch.ones(1, 2).cuda(), nn.Linear(2, 5).cuda(), torch.tensor([label]).cuda())


@pytest.mark.parametrize("label", [5, -1])
def test_a_kernel_names_a_label_out_of_range(ranks, label):
    ranks(1).run(wrong_label, label, backend="cuda")
