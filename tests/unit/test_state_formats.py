"""The formats in which `state_precision` keeps optimizer state."""

import pytest
import torch

from naught.memory.arena import Arena
from naught.memory.precision import BLOCK, Encoded, state_bytes, state_format
from naught.memory.store import read_into, write_from

every_format = pytest.mark.parametrize(("precision", "step"), [("bf16", 2**-7), ("int8", 2**-3)])


def rounded(precision, values, step=None):
    kept = state_format(precision, values.dtype)
    packed = torch.empty(state_bytes(kept, len(values), values.dtype), dtype=torch.uint8)
    kept.encode(values.clone(), packed, step)
    return kept.decode(packed)


@every_format
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_the_error_is_relative_and_a_second_rounding_changes_nothing(precision, step, scale):
    torch.manual_seed(0)
    values = scale * torch.randn(4096).sign() * 2 ** (14 * torch.rand(4096))
    values[::5], values[1::50], values[:BLOCK] = 0.0, -0.0, 0.0
    torch.testing.assert_close(once := rounded(precision, values), values, rtol=step / 2, atol=0)
    for update in (None, 1, 2, 3):
        assert torch.equal(rounded(precision, once, update), once)


def test_a_small_value_beside_a_large_one_is_raised_and_never_becomes_zero():
    values = torch.tensor([1.0, 1e-9, -1e-30, 0, 0, 0, 0, 0])
    assert rounded("int8", values, 1).tolist() == [1.0, 1.125 * 2**-15, -1.125 * 2**-15, 0, 0, 0, 0, 0]


@every_format
def test_a_decay_that_is_far_below_the_precision_is_followed_on_average(precision, step):
    values = torch.ones(BLOCK)
    for update in range(1, 1001):
        values = rounded(precision, values * 0.999, update)
    assert values.mean().item() == pytest.approx(0.999**1000, rel=step / 2)


@every_format
def test_a_write_to_a_part_of_a_block_keeps_the_rest(precision, step):
    kept = state_format(precision, torch.float32)
    packed = Arena(torch.device("cpu")).allocate(state_bytes(kept, 21, torch.float32), torch.uint8)
    stored, expected, found = Encoded(packed, kept, 21, torch.float32), torch.zeros(21), torch.empty(21)
    for start, stop, value in (8, 16, 2.0), (3, 10, -0.75), (15, 21, 24.0):
        expected[start:stop] = value
        write_from(expected[start:stop], stored, start)
        read_into(found, stored)
        assert torch.equal(found, expected)
