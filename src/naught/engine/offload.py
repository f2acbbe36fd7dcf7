"""Sets up what offload and recomputation need: room on the disk, and the blocks that run twice."""

from __future__ import annotations

import contextlib
import socket
from collections import Counter
from collections.abc import Mapping
from functools import partial

import torch

from naught.activations.recompute import Recompute, chosen
from naught.activations.store import ActivationStore
from naught.engine.validation import SHARD_FAILED, ShardSpec
from naught.errors import ConfigError
from naught.layout import Layout
from naught.memory.disk import DiskStore
from naught.memory.tiers import open_store
from naught.tensor.partition import TensorPartition
from naught.zero.communicators import ShardGroup
from naught.zero.footprint import footprint, state_footprint
from naught.zero.forward import ForwardHooks
from naught.zero.states import ModelStates


def _states(optimizer: torch.optim.Optimizer, group: Mapping[str, object]) -> int:
    """The values per element that the optimizer is sure to keep. The first step checks the space for any others."""
    if isinstance(optimizer, torch.optim.Adam):  # AdamW is one
        return 2 + bool(group["amsgrad"])
    return bool(group["momentum"]) if isinstance(optimizer, torch.optim.SGD) else 0


def disk_bytes(spec: ShardSpec, group: ShardGroup) -> int:
    """The bytes of model states that one rank puts on the disk, without the flat buffers' padding."""
    policy = group.policy
    states = {id(p): _states(each, g) for each, _ in spec.optimizers for g in each.param_groups for p in g["params"]}
    sizes: Counter[tuple[torch.dtype, bool, int | None]] = Counter()
    for _, parameter in spec.parameters:
        if (placement := spec.placement(parameter, group.groups)).here:
            dtype = spec.dtypes.of[id(parameter)]
            size = placement.split.room if placement.split else parameter.numel()
            size *= spec.config.expert_parallel if placement.expert and spec.config.stage else 1  # fewer ranks shard it
            sizes[dtype, parameter.requires_grad, states.get(id(parameter))] += size
    total = 0
    for (dtype, trainable, kept), size in sizes.items():
        layout = Layout((size,), policy.ranks)
        weights, master, _, gradient = footprint(policy, layout, dtype, trainable)
        state = state_footprint(policy, policy.owned(layout, 0).size * trainable, dtype, kept or 0)
        needed = [weights, master, state, *[gradient] * (kept is not None)]
        total += sum(each.nbytes for each in needed if each.tier == "disk")
    return total


def check_disk(spec: ShardSpec, group: ShardGroup) -> None:
    """Fail on every rank unless each disk has room for all its ranks. No rank takes any before all have looked."""
    if (folder := spec.config.offload_folder) is None:
        return
    on_all_ranks = partial(group.groups.world.control.run_on_all_ranks, failed=SHARD_FAILED, error_type=ConfigError)
    with contextlib.ExitStack() as stack:
        opened: list[DiskStore] = []

        def disk() -> str:
            opened.append(stack.enter_context(contextlib.closing(DiskStore(folder))))
            return f"{socket.gethostname()} {opened[0].disk}"

        disks = on_all_ranks(disk)
        on_all_ranks(lambda: opened[0].check_room(disk_bytes(spec, group), disks.count(disks[group.groups.world.rank])))


def start_recompute(spec: ShardSpec, forward: ForwardHooks, states: ModelStates) -> Recompute | None:
    """Recompute the model's blocks or, if it has no stack of them, its innermost units."""
    config, comms, modules = spec.config, states.comms, {scope.module for scope in spec.scopes}
    if not config.recompute:
        return None
    blocks = [scope for scope in spec.scopes if scope.is_block]
    blocks = blocks or [scope for scope in spec.scopes if len(modules.intersection(scope.module.modules())) == 1]
    new_store = partial(open_store, config.offload_activations, spec.device, config.offload_folder)
    return Recompute(
        [root for _, root in spec.roots],
        chosen([scope.module for scope in blocks], config.recompute),
        ActivationStore(new_store, spec.device, comms.groups.control.abort),
        spec.device,
        scope=lambda module: forward.using(forward.needs[module]),
        partition=TensorPartition(spec.plan, comms.tensor) if spec.plan and config.partition_activations else None,
        verifier=states.verifier,
    )
