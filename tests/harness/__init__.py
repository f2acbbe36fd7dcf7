"""Real processes that stand in for ranks, the single-process oracle, and the models that tests train."""

import os
import sys

import pytest
import torch
import virtual_gpu
from torch.utils._pytree import tree_map_only

# Users need not have DeepSpeed, and accelerate imports it wherever it is installed. A test that wants it deletes this.
sys.modules.setdefault("deepspeed", None)

BACKENDS = ["shared", "collective", "cuda"]

every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])
sharding_stages = pytest.mark.parametrize("stage", [1, 2, 3])
# For a test that names no backend: with "cuda", all that it runs on `ranks` or `fresh_ranks` runs on virtual GPUs.
every_device = pytest.mark.parametrize("ranks_device", ["cpu", "cuda"])


def device():
    """Where this process computes: "cuda" in a rank that has a virtual GPU, and otherwise "cpu"."""
    return "cuda" if virtual_gpu.installed() else "cpu"


def on_device(value):
    """A tensor or module, or containers of them, on `device()`."""
    return tree_map_only((torch.Tensor, torch.nn.Module), lambda each: each.to(device()), value)


def skip_unless_in_ci(reason):
    """Skip for lack of something that CI must have."""
    (pytest.fail if os.environ.get("NAUGHT_TEST_CI") else pytest.skip)(reason)
