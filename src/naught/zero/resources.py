"""What all the units of one engine work with."""

from __future__ import annotations

from collections import deque
from typing import Any, NoReturn

from naught.comm.groups import ProcessGroups
from naught.comm.scheduler import CollectiveScheduler
from naught.comm.selection import open_collective
from naught.comm.transport import Transport
from naught.errors import UsageError
from naught.memory.arena import Arena
from naught.memory.pool import Pool
from naught.memory.store import Store
from naught.memory.tiers import open_store
from naught.streams import Pending
from naught.zero.policy import Policy


class Resources:
    def __init__(self, policy: Policy, groups: ProcessGroups, transport: Transport) -> None:
        config, device = policy.config, policy.device
        self.policy, self.groups, self.transport, self.device = policy, groups, transport, device
        # `transport` serves the shard group. These serve the mesh's other groups, and the whole job.
        self.tensor, self.pipeline = open_collective(groups.tensor, device), open_collective(groups.pipeline, device)
        self.replicas = open_collective(groups.replicas, device)
        same_ranks = groups.mesh.data_only and transport.intra_node is transport
        self.world = transport if same_ranks else open_collective(groups.world, device)
        self.pool = Pool(device, config.keep_gathered)
        self.arena = Arena(device)
        self._stores: dict[str | None, Store] = {None: self.arena}
        self.weight_store = self.store(None if policy.resident else config.offload_parameters)
        self.optimizer_store = self.store(config.offload_optimizer)
        self.loss_scale = 1.0
        self.reductions: deque[Pending] = deque()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        # Every hook on the model leads here.
        raise UsageError(
            "A sharded model cannot be pickled or copied. Copy it before naught.shard, take its weights with "
            "naught.full_state_dict(model), or use naught.save."
        )

    @property
    def scheduler(self) -> CollectiveScheduler:
        """The ranks' conductor, which models share, set to wait as long as this model allows."""
        if self.groups.control.timeout != self.policy.config.timeout:
            self.groups.world.set_timeout(self.policy.config.timeout)
        return self.groups.scheduler

    def store(self, tier: str | None) -> Store:
        if tier not in self._stores:
            self._stores[tier] = open_store(tier, self.device, self.policy.config.offload_folder)
        return self._stores[tier]

    @property
    def stores(self) -> list[Store]:
        return list(self._stores.values())

    @property
    def transports(self) -> list[Transport]:
        levels = self.transport, self.transport.intra_node, self.transport.inter_node
        return list(dict.fromkeys([*levels, self.tensor, self.pipeline, self.replicas, self.world]))

    def finish_reductions(self, but: int = 0) -> None:
        """Wait until at most `but` reductions are under way. Each keeps a unit's whole gradient alive."""
        while len(self.reductions) > but:
            self.reductions.popleft().wait()

    def close(self) -> None:
        self.reductions.clear()
        for transport in self.transports:
            transport.close()
        self.pool.close()
        for store in self.stores:
            store.close()
