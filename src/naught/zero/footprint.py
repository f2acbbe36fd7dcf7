"""The bytes that a rank keeps of a flat buffer: the one formula behind allocation, `report` and the planner."""

from __future__ import annotations

from typing import NamedTuple

import torch

from naught.layout import Layout
from naught.memory.precision import state_bytes, state_format
from naught.zero.policy import Policy, master_dtype


class Allocation(NamedTuple):
    kind: str  # as in `naught.report`
    tier: str
    nbytes: int


class Footprint(NamedTuple):
    """Without the optimizer's own state. What a flat buffer does not need has no bytes."""

    weights: Allocation  # where ranks share one copy, this rank's part of it
    master: Allocation
    accumulator: Allocation
    gradient: Allocation


def footprint(
    policy: Policy, layout: Layout, dtype: torch.dtype, trainable: bool, stored: torch.dtype | None = None
) -> Footprint:
    """`dtype` is what the weights compute in. Those that were frozen at first go on being `stored` as they were."""
    stored, gradient = stored or policy.stored_dtype(dtype, trainable), policy.gradient_dtype(dtype)
    owned, full = (span.size * trainable for span in (policy.owned(layout, 0), layout.full))
    tier = policy.optimizer_tier
    return Footprint(
        Allocation("parameters", policy.weights_tier, policy.kept(layout, 0).size * stored.itemsize),
        Allocation("optimizer", tier, owned * master_dtype(dtype).itemsize * policy.has_master(stored)),
        Allocation("gradients", "device", full * gradient.itemsize * policy.accumulates_locally),
        Allocation("gradients", tier, owned * gradient.itemsize * (not policy.gradient_in_place)),
    )


def state_footprint(policy: Policy, numel: int, dtype: torch.dtype, rounded: int, exact: int = 0) -> Allocation:
    """An elementwise optimizer's state for `numel` weights of `dtype`, with so many values for each.

    The `rounded` ones are kept in `state_precision`, and the `exact` ones like the master weights.
    """
    master = master_dtype(dtype)
    each = state_bytes(state_format(policy.config.state_precision, master), numel, master)
    return Allocation("optimizer", policy.optimizer_tier, rounded * each + exact * numel * master.itemsize)
