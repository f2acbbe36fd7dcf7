"""The transports of one sharded model: those of its shard group, and one for each other axis of the mesh."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import torch

from naught.comm.groups import ProcessGroups
from naught.comm.scheduler import CollectiveScheduler
from naught.comm.selection import open_collective, open_transport, ranks_per_host
from naught.comm.transport import Transport
from naught.config import Config
from naught.zero.policy import Policy


@dataclass(frozen=True, eq=False)
class ShardGroup:
    """The ranks that shard a flat buffer together, and what each of them keeps of it."""

    groups: ProcessGroups
    policy: Policy
    transport: Transport
    reductions: Transport  # on a GPU a lane of its own, so that all-gathers do not queue behind reduce-scatters

    @staticmethod
    def open(config: Config, groups: ProcessGroups, device: torch.device) -> ShardGroup:
        """Every rank of the job opens its own at the same point."""
        per_host = ranks_per_host(groups)
        transport = reductions = open_transport(config.transport, groups, device, per_host)
        if device.type != "cpu":
            reductions = open_transport("collective", groups, device, per_host, "reductions")
        policy = Policy(config, groups.size, device, transport.shares_weights, groups.size // per_host)
        return ShardGroup(groups, policy, transport, reductions)

    def of_experts(self) -> ShardGroup:
        """The ranks among these that hold the same experts. Every rank of the job opens its own at the same point."""
        config, device = self.policy.config, self.policy.device
        ranks = self.groups.levels(config.expert_parallel)[1]
        transport = reductions = open_collective(ranks, device, "expert transfers")
        if device.type != "cpu":
            reductions = open_collective(ranks, device, "expert reductions")
        return ShardGroup(self.groups, self.policy.of_experts(), transport, reductions)

    @property
    def rank(self) -> int:
        """The number of this rank's shard."""
        return self.transport.rank

    @property
    def size(self) -> int:
        return self.transport.size

    @property
    def scheduler(self) -> CollectiveScheduler:
        """The ranks' scheduler, which models share, set to wait as long as this model allows."""
        if self.groups.control.timeout != self.policy.config.timeout:
            self.groups.world.set_timeout(self.policy.config.timeout)
        return self.groups.scheduler


class Communicators:
    def __init__(self, shard: ShardGroup) -> None:
        groups, transport = shard.groups, shard.transport
        self.shard, self.groups, self.device = shard, groups, transport.device
        self.tensor = open_collective(groups.tensor, self.device)
        self.pipeline = open_collective(groups.pipeline, self.device)
        self.replicas = open_collective(groups.replicas, self.device)
        # These have lanes of their own: the same ranks may be a host's or a rail's, which another stream serves.
        experts, parts = groups.mesh.experts, groups.mesh.sequence
        self.expert_shard = shard.of_experts() if experts > 1 else shard
        self.experts = open_collective(groups.levels(experts)[0], self.device, "experts") if experts > 1 else None
        self.sequence = open_collective(groups.levels(parts)[0], self.device, "sequence") if parts > 1 else None
        same_ranks = groups.mesh.data_only and transport.intra_node is transport
        self.world = transport if same_ranks else open_collective(groups.world, self.device)

    @property
    def transports(self) -> list[Transport]:
        lanes = [lane for group in (self.shard, self.expert_shard) for lane in (group.transport, group.reductions)]
        lanes += [self.experts] if self.experts else []
        levels = [level for lane in lanes for level in (lane, lane.intra_node, lane.inter_node)]
        levels += [self.sequence] if self.sequence else []
        return list(dict.fromkeys([*levels, self.tensor, self.pipeline, self.replicas, self.world]))

    def waiting_for_all(self) -> contextlib.AbstractContextManager[None]:
        """The context for a wait that needs every rank of the job. See Note [Deadlocks on a mesh]."""
        return self.groups.world.control.waiting_for_all([self.groups.tensor.control, self.groups.pipeline.control])

    def close(self) -> None:
        for transport in self.transports:
            transport.close()
