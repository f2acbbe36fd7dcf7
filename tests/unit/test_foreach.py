"""Work on lists of tensors gives what torch gives for each."""

import pytest
import torch

from naught import foreach

DTYPES = [torch.float64, torch.float32, torch.bfloat16]


@pytest.mark.parametrize("target", DTYPES)
def test_sums_in_mixed_dtypes_equal_torchs_at_any_size(target):
    torch.manual_seed(0)
    pairs = [
        (torch.randn(size).to(target), torch.randn(size).to(source))
        for size in (0, 5, 2**20 + 3)
        for source in (*DTYPES, torch.float16)
    ]
    expected = [first.clone().add_(second) for first, second in pairs]
    foreach.add(pairs)
    assert all(torch.equal(got, want) for (got, _), want in zip(pairs, expected, strict=True))
