"""Sets up what offload and recomputation need: room on the disk, and the blocks that run twice."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from functools import partial

import torch

from naught.activations.recompute import Recompute, chosen
from naught.activations.store import ActivationStore
from naught.comm.control import name_ranks
from naught.comm.groups import ProcessGroups
from naught.engine.validation import ShardSpec
from naught.errors import ConfigError
from naught.memory.disk import DiskStore
from naught.memory.tiers import open_store
from naught.tensor.partition import Partition
from naught.zero.forward import Forward, needed
from naught.zero.policy import Policy, master_dtype
from naught.zero.resources import Resources
from naught.zero.unit import Unit


def _states(optimizer: torch.optim.Optimizer, group: Mapping[str, object]) -> int:
    """The values per element that the optimizer is sure to keep. The first step checks the space for any others."""
    if isinstance(optimizer, torch.optim.Adam):  # AdamW is one
        return 2 + bool(group["amsgrad"])
    return bool(group["momentum"]) if isinstance(optimizer, torch.optim.SGD) else 0


def disk_bytes(spec: ShardSpec, policy: Policy, groups: ProcessGroups) -> int:
    """The bytes of model states that one rank puts on the disk."""
    config, total = spec.config, 0
    states = {id(p): _states(each, g) for each, _ in spec.optimizers for g in each.param_groups for p in g["params"]}
    for _, parameter in spec.parameters:
        dtype = policy.compute_dtype(parameter.dtype, batch_norm=False)
        each = dtype.itemsize * (config.offload_parameters == "disk")
        if config.offload_optimizer == "disk" and parameter.requires_grad:
            each += master_dtype(dtype).itemsize * (policy.has_master(dtype) + states.get(id(parameter), 0))
            if id(parameter) in states and not policy.gradient_in_place:
                each += policy.gradient_dtype(dtype).itemsize
        placement = spec.placement(parameter, groups)
        total += each * placement.here * (placement.split.room if placement.split else parameter.numel())
    return total // (policy.ranks if config.stage else 1)


def check_disk(spec: ShardSpec, policy: Policy, groups: ProcessGroups) -> None:
    """Fail on every rank unless each disk has room for all its ranks. No rank takes any before all have looked."""
    if spec.config.offload_folder is None:
        return
    store = disk = complaint = None
    try:
        store = DiskStore(spec.config.offload_folder)
        disk = f"{socket.gethostname()} {store.disk}"
    except ConfigError as error:
        complaint = error
    disks = groups.world.control.all_gather_object(disk)
    if store is not None:
        try:
            store.check_room(disk_bytes(spec, policy, groups), disks.count(disk))
        except ConfigError as error:
            complaint = error
        store.close()
    complaints = groups.world.control.all_gather_object(complaint and str(complaint))
    if complaint is not None:
        raise complaint
    if ranks := [rank for rank, each in enumerate(complaints) if each]:
        raise ConfigError(f"naught.shard failed on {name_ranks(ranks)}: {complaints[ranks[0]]}")


def start_recompute(
    spec: ShardSpec, forward: Forward, units: Mapping[int, Unit], resources: Resources
) -> Recompute | None:
    """Recompute the model's blocks or, if it has no stack of them, its innermost units."""
    config, modules = spec.config, {scope.module for scope in spec.scopes}
    if not config.recompute:
        return None
    blocks = [scope for scope in spec.scopes if scope.is_block]
    blocks = blocks or [scope for scope in spec.scopes if len(modules.intersection(scope.module.modules())) == 1]
    needs = {scope.module: needed(scope, units) for scope in blocks}
    new_store = partial(open_store, config.offload_activations, spec.device, config.offload_folder)
    return Recompute(
        [root for _, root in spec.roots],
        chosen(list(needs), config.recompute),
        ActivationStore(new_store, spec.device, resources.groups.control.abort),
        spec.device,
        scope=lambda module: forward.using(needs[module]),
        partition=Partition(spec.plan, resources.tensor) if spec.plan and config.partition_activations else None,
    )
