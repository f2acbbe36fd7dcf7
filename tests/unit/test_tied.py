"""The gradient of an embedding that is tied to the head."""

import pytest
import torch
from harness.oracle import draw
from torch import nn

import naught

ROWS, WIDTH = 50, 6


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, ROWS, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        hidden = self.table(ids)
        hidden += 1
        return self.head(hidden.tanh()).square().mean()


def penalized(model, ids):
    (slope,) = torch.autograd.grad(model(ids), model.table.weight, create_graph=True)
    return slope.square().sum()


LOSSES = {
    "plain": lambda model, ids: model(ids),
    "lookup alone": lambda model, ids: model.table(ids).square().sum(),
    "twice and a penalty": lambda model, ids: model(ids) + model(ids[:1].int()) + model.table.weight.square().sum(),
    "second derivative": penalized,
}


@pytest.mark.parametrize("loss", LOSSES)
def test_it_is_that_of_plain_torch_to_the_last_bit(loss):
    ids, found = torch.randint(5, (3, 4), generator=draw(0, 0)), []
    for sharded in False, True:
        torch.manual_seed(0)
        model, seen = Tied(), []
        model.table.weight.register_hook(lambda gradient, seen=seen: seen.append(gradient.clone()))
        if sharded:
            naught.shard(model, transport="collective")
        LOSSES[loss](model, ids).backward()
        found.append((seen, naught.full_grad(model.table.weight) if sharded else model.table.weight.grad))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_backward_makes_two_tables_where_plain_torch_makes_three():
    def tables_of(model):
        loss = model(torch.ones(1, 2, dtype=torch.long))
        with torch.profiler.profile(profile_memory=True) as profile:
            torch.autograd.grad(loss, model.table.weight)
        return sum(event.self_cpu_memory_usage >= 4 * ROWS * WIDTH for event in profile.events())

    assert (tables_of(Tied()), tables_of(naught.shard(Tied())[0])) == (3, 2)
