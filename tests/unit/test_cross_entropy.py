"""chunked_cross_entropy against torch's loss on the whole logits."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import naught
from naught.activations.cross_entropy import Chunking, chunked_cross_entropy


def plain(hidden, head, labels):
    logits = head(hidden)
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, -2), labels.flatten())


def problem(shape=(3, 11), width=8, vocabulary=37, bias=True):
    torch.manual_seed(0)
    labels = torch.randint(vocabulary, shape)
    labels.view(-1)[1::4] = -100
    return torch.randn(*shape, width), nn.Linear(width, vocabulary, bias=bias), labels


def results(loss_of, hidden, head, labels, scale=3.0):
    hidden, head = hidden.clone().requires_grad_(), copy.deepcopy(head)
    loss = loss_of(hidden, head, labels)
    (loss * scale).backward()
    return [loss.detach(), hidden.grad, *(parameter.grad for parameter in head.parameters())]


class Adapted(nn.Linear):
    def __init__(self, width, vocabulary):
        super().__init__(width, vocabulary)
        self.extra = nn.Sequential(nn.Dropout(0.0), nn.Linear(width, vocabulary))

    def forward(self, hidden):
        return torch.tanh(super().forward(hidden)) + self.extra(hidden)


@pytest.mark.parametrize("shape", [(1,), (3, 11), (2, 3, 5)])
@pytest.mark.parametrize("bias", [False, True])
def test_the_loss_and_its_gradients_equal_the_plain_ones(shape, bias):
    case = problem(shape, bias=bias)
    torch.testing.assert_close(results(chunked_cross_entropy, *case), results(plain, *case))


def test_huge_logits_do_not_overflow():
    hidden, head, labels = problem()
    case = hidden.double() * 1e4, head.double(), labels
    torch.testing.assert_close(results(chunked_cross_entropy, *case), results(plain, *case))


def test_a_frozen_head_gets_no_gradient():
    hidden, head, labels = problem()
    case = hidden, head.requires_grad_(False), labels
    torch.testing.assert_close(results(chunked_cross_entropy, *case), results(plain, *case))


def test_a_head_with_its_own_forward_is_called_and_not_read():
    hidden, _, labels = problem()
    case = hidden, Adapted(8, 37), labels
    torch.testing.assert_close(results(chunked_cross_entropy, *case), results(plain, *case))


@pytest.mark.parametrize("kind", [nn.Linear, Adapted])
def test_labels_that_are_all_ignored_give_nan_and_zero_gradients_as_in_torch(kind):
    hidden, _, labels = problem()
    case = hidden, kind(8, 37), torch.full_like(labels, -100)
    torch.testing.assert_close(results(chunked_cross_entropy, *case), results(plain, *case), equal_nan=True)


def test_a_retained_graph_adds_the_gradient_twice():
    def twice(hidden, head, labels):
        loss = chunked_cross_entropy(hidden, head, labels)
        (loss * 2).backward(retain_graph=True)
        return loss

    torch.testing.assert_close(results(twice, *problem(), scale=1.0), results(plain, *problem(), scale=3.0))


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float16, 2.0**14)])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("width", [8, 256], ids=["summed in fp32", "one product"])
def test_sixteen_bits_are_as_near_the_truth_as_the_plain_loss_in_sixteen_bits(dtype, scale, autocast, width):
    hidden, head, labels = problem((600,), width, vocabulary=3000 if width == 8 else 100)
    truth = results(plain, hidden, head, labels, scale)
    case = (hidden, head, labels) if autocast else (hidden.to(dtype), head.to(dtype), labels)

    def errors(loss_of):
        got = results(torch.autocast("cpu", dtype, enabled=autocast)(loss_of), *case, scale)
        assert got[0].dtype == torch.float32
        return [(a.float() - b).norm() / b.norm() for a, b in zip(got, truth, strict=True)]

    for ours, theirs in zip(errors(chunked_cross_entropy), errors(plain), strict=True):
        assert ours <= 1.5 * theirs + 1e-6


@pytest.mark.parametrize("sizes", [Chunking(4, 12, 5), Chunking(4, 4, 99), Chunking(7, 25, 1)])
def test_the_result_does_not_depend_on_the_chunking(sizes, monkeypatch):
    monkeypatch.setattr("naught.activations.cross_entropy.chunking", lambda *_: sizes)
    torch.testing.assert_close(results(chunked_cross_entropy, *problem()), results(plain, *problem()))


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = self.products = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        if isinstance(output, torch.Tensor):
            self.largest = max(self.largest, output.numel())
        if "mm" in function.__name__:
            self.products += args[-2].numel() * args[-1].shape[1]
        return output


def test_no_tensor_is_as_large_as_the_logits_and_no_product_is_repeated():
    hidden, head, labels = problem((2048,), width=2, vocabulary=2**15)
    labels.clamp_(min=0)
    with Watch() as training:
        results(chunked_cross_entropy, hidden, head, labels)
    with Watch() as evaluation, torch.no_grad():
        chunked_cross_entropy(hidden, head, labels)
    assert training.largest <= 2048 * 2**15 // 4
    assert training.products == 3 * evaluation.products == 3 * 2048 * 2**15 * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda hidden, head, labels: (hidden, head, labels[:, 1:]), "one integer label per token"),
        (lambda hidden, head, labels: (hidden, head, labels.float()), "one integer label per token"),
        (lambda hidden, head, labels: (hidden, head.weight, labels), "must be the module"),
        (lambda hidden, head, labels: (head(hidden), head, labels), "not the logits"),
        (lambda hidden, head, labels: (hidden, head, torch.full_like(labels, 37)), "label 37"),
        (lambda hidden, head, labels: (hidden, head, torch.full_like(labels, -1)), "label -1"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    with pytest.raises(naught.UsageError, match=message):
        chunked_cross_entropy(*change(*problem()))
