"""The memory of one sharded model: a store for each kind of model state, and the pool of temporary buffers."""

from __future__ import annotations

from naught.memory.arena import Arena
from naught.memory.pool import Pool
from naught.memory.store import Store
from naught.memory.tiers import open_store
from naught.zero.policy import Policy


class Stores:
    def __init__(self, policy: Policy) -> None:
        self.pool = Pool(policy.device, policy.config.keep_gathered)
        self.arena = Arena(policy.device)
        self.by_tier: dict[str, Store] = {"device": self.arena}
        for tier in policy.weights_tier, policy.optimizer_tier:
            if tier not in self.by_tier:
                self.by_tier[tier] = open_store(tier, policy.device, policy.config.offload_folder)
        self.weights, self.optimizer = self.by_tier[policy.weights_tier], self.by_tier[policy.optimizer_tier]

    def close(self) -> None:
        self.pool.close()
        for store in self.by_tier.values():
            store.close()
