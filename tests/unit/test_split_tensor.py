"""An operation on a split tensor gives what it gives on the whole one, with the same gradient."""

import types

import pytest
import torch
import torch.nn.functional as F

from naught.layout import Span
from naught.sequence.group import SequenceGroup
from naught.sequence.masks import Tile, tiles_of
from naught.sequence.parts import Parts
from naught.sequence.tensor import SplitTensor
from naught.sequence.tokens import TokenMap

LABELS = torch.tensor([[1, 5, -100, 0, 2], [3, -100, 4, 4, 1]])


def clamped_without_gradients(x):
    with torch.no_grad():
        x.clamp_(max=0.5)
    return x * 2


def with_a_token_set(x):
    x[:, 1] = 0
    return x


STAY_SPLIT = {
    "arithmetic": lambda x: (2 - x / 3).tanh() * x + torch.arange(5.0)[:, None],
    "in place": lambda x: x.mul_(2).add_(1),
    "casts": lambda x: x.double().to(torch.float32).type_as(LABELS.double()),
    "tokens": lambda x: x[LABELS > 1][1:],
    "gathered tokens": lambda x: x[torch.arange(2), torch.tensor([4, 2])],
    "features": lambda x: x[:, None, :-1, 1:3],
    "shapes": lambda x: x.view(-1, 2, 3).flatten(1).unsqueeze(-1),
    "norms": lambda x: F.layer_norm(x, (6,)) * x.pow(2).mean(-1, keepdim=True).rsqrt(),
    "top": lambda x: x.softmax(2).topk(2).values,
}
COME_BACK_WHOLE = {
    "picked": lambda x: x.log_softmax(-1).gather(2, LABELS.clamp(min=0)[..., None]).squeeze(-1),
    "largest": lambda x: x.max(-1).values,
    "over tokens": lambda x: x.cumsum(1).transpose(0, 1),
    "loss": lambda x: F.cross_entropy(x.float().flatten(0, 1), LABELS.flatten()),
    "weighted loss": lambda x: F.cross_entropy(x.view(-1, 6), LABELS.flatten(), torch.arange(6.0), label_smoothing=0.1),
    "losses": lambda x: F.cross_entropy(x.view(-1, 6), LABELS.flatten().abs(), ignore_index=100, reduction="none"),
    "equal": lambda x: x.sum() * torch.equal(x, x),
    "number": lambda x: x.sum() * float(x[:1, 3:4, 0].detach()),
}
WRITES = {"without gradients": clamped_without_gradients, "a token": with_a_token_set}


def group_of_one():
    groups = types.SimpleNamespace(mesh=types.SimpleNamespace(sequence=1), position=types.SimpleNamespace(data=0))
    return SequenceGroup(types.SimpleNamespace(groups=groups, sequence=None, device=torch.device("cpu")))


@pytest.mark.parametrize("width", [6, 3], ids=["computed", "deferred"])
@pytest.mark.parametrize("name", [*STAY_SPLIT, *COME_BACK_WHOLE, *WRITES])
def test_an_operation_on_logits_gives_the_whole_tensors_result(name, width):
    operation, random = (STAY_SPLIT | COME_BACK_WHOLE | WRITES)[name], torch.Generator().manual_seed(0)
    inputs = [torch.randn(each, width, generator=random, requires_grad=True) for each in (10, 6)]
    hidden = SplitTensor.of(Parts(group_of_one(), TokenMap.of_sequences(2, [5], 0), inputs[0]))
    result, expected = (operation(F.linear(each, inputs[1])) for each in (hidden, inputs[0].view(2, 5, -1)))
    assert name in WRITES or isinstance(result, SplitTensor) == (name in STAY_SPLIT)
    gradients = [torch.autograd.grad(each.sin().sum(), inputs) for each in (result, expected)]
    torch.testing.assert_close(result.cpu(), expected)
    torch.testing.assert_close(*gradients)


def test_packed_examples_need_no_mask_and_a_window_sees_only_its_keys():
    places = torch.arange(12)
    first = torch.tensor([0, 0, 0, 3, 3, 3, 3, 4, 5, 6, 7, 8])
    assert tiles_of(first, places, places - first + 1, pairs=24, squares=True) == [
        Tile(Span(0, 3), Span(0, 3), True),
        Tile(Span(3, 7), Span(3, 7), True),
        Tile(Span(7, 10), Span(4, 10), False),
        Tile(Span(10, 12), Span(7, 12), False),
    ]
