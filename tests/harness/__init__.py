"""Real processes that stand in for ranks, the single-process oracle, and the models that tests train."""

import pytest
import virtual_gpu

BACKENDS = ["shared", "collective", "late"]

every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])
sharding_stages = pytest.mark.parametrize("stage", [1, 2, 3])


def device():
    """Where this process computes: "cuda" in a rank of the backend "cuda", and otherwise "cpu"."""
    return "cuda" if virtual_gpu.installed() else "cpu"
