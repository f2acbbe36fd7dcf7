"""Where this rank's bytes are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from naught.engine.engine import Engine
from naught.memory.store import Store
from naught.sizes import bytes_cell
from naught.zero.footprint import Allocation

KINDS = ("parameters", "gradients", "optimizer", "activations", "buffers")
TIERS = ("device", "cpu", "disk")


@dataclass(frozen=True, repr=False)
class Report:
    """This rank's bytes. Memory that ranks share is split evenly among them. Print it for a table."""

    parameters: int
    gradients: int
    optimizer: int  # with the master weights
    activations: int  # the checkpoints that `recompute` keeps, at their most
    buffers: int  # temporary, and reused
    tiers: Mapping[str, Mapping[str, int]]  # by kind, then "device", "cpu" or "disk"
    reserved: int  # what was taken from the tiers to hold all that
    sent: int
    skipped: int
    title: str
    expert_load: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by layer: the tokens for each expert

    @property
    def used(self) -> int:
        return sum(getattr(self, kind) for kind in KINDS)

    def __repr__(self) -> str:
        rows = {kind: [self.tiers[kind].get(tier, 0) for tier in TIERS] for kind in KINDS}
        rows["used"] = [sum(column) for column in zip(*rows.values(), strict=True)]
        lines = [self.title, " " * 12 + "".join(f"{head:>11}" for head in (*TIERS, "total"))]
        lines += [
            f"{kind:12}" + "".join(f"{bytes_cell(n):>11}" for n in (*row, sum(row))) for kind, row in rows.items()
        ]
        lines += [f"{'reserved':12}{bytes_cell(self.reserved):>44}", f"{'sent':12}{bytes_cell(self.sent):>44}"]
        return "\n".join([*lines, f"{'skipped steps':13}{self.skipped:>43}", *self._load_lines()])

    def _load_lines(self) -> Iterator[str]:
        if self.expert_load:
            yield (
                f"{'experts':>12}" + "".join(f"{head:>11}" for head in ("least", "mean", "most", "unused")) + "  tokens"
            )
        for name, load in self.expert_load.items():
            cells = min(load), round(sum(load) / len(load)), max(load), list(load).count(0)
            yield f"{len(load):>12}" + "".join(f"{cell:>11,}" for cell in cells) + f"  {name}"


def _stores(engine: Engine) -> list[Store]:
    stores = list(engine.states.stores.by_tier.values())
    return stores + ([] if engine.recompute is None else [engine.recompute.checkpoints.store])


def _allocations(engine: Engine) -> Iterator[Allocation]:
    states, policy = engine.states, engine.states.policy
    for flat, gradient in states.grad_sync.buffers.items() if not states.closed else ():
        weights, master, *gradients = flat.footprint
        yield from [weights, master, *gradients * (gradient.shard is not None)]
    for optimizer in engine.optimizers.all:
        yield from (Allocation("optimizer", *each) for each in optimizer.update.bytes_by_tier().items())
        yield Allocation(
            "buffers", "device" if policy.update_device == policy.device else "cpu", optimizer.update.scratch
        )
    yield Allocation(
        "buffers", "device", states.stores.pool.nbytes + sum(each.nbytes for each in states.comms.transports)
    )
    if engine.recompute is not None:
        yield Allocation("activations", engine.recompute.checkpoints.store.tier, engine.recompute.checkpoints.most)
    for store in _stores(engine):
        yield Allocation("buffers", "device" if policy.device.type == "cpu" else "cpu", store.staging)
        yield Allocation("buffers", "device", store.gpu_staging)


def report_on(engines: Iterable[Engine]) -> Report:
    tiers: dict[str, Counter[str]] = {kind: Counter() for kind in KINDS}
    titles, reserved, sent, skipped = [], 0, 0, 0
    load: dict[str, list[int]] = {}
    for engine in engines:
        load |= engine.experts.load() if engine.experts else {}
        states, groups = engine.states, engine.groups
        for flat in states.flats if not groups.control.failure else ():
            flat.wait_all_gather()  # so that `sent` has all of the last step
        allocations = list(_allocations(engine))
        for kind, tier, nbytes in allocations:
            tiers[kind][tier] += nbytes
        outside_stores = ("buffers", "parameters") if states.policy.one_copy else ("buffers",)
        in_stores = sum(each.nbytes for each in allocations if each.kind not in outside_stores)
        reserved += max(in_stores, sum(store.reserved for store in _stores(engine)))
        reserved += sum(each.nbytes for each in allocations if each.kind in outside_stores)
        sent += sum(each.sent for each in engine.comms.transports)
        skipped += engine.optimizers.skipped
        titles.append(
            f"rank {groups.world.rank} of {groups.mesh} on {engine.device}: stage {engine.config.stage}, "
            f"{len(states.units)} units, {engine.comms.shard.transport.name} transport"
        )
    return Report(
        **{kind: sum(sizes.values()) for kind, sizes in tiers.items()},
        tiers={kind: dict(+sizes) for kind, sizes in tiers.items()},
        reserved=reserved,
        sent=sent,
        skipped=skipped,
        title="\n".join(titles),
        expert_load=load,
    )
