"""Where this rank's bytes are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from naught.engine.engine import Engine
from naught.memory.store import Store, Stored
from naught.sizes import bytes_cell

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
        return "\n".join([*lines, f"{'skipped steps':13}{self.skipped:>43}"])


def _nbytes(stored: Stored | None) -> int:
    return 0 if stored is None else stored.numel * stored.dtype.itemsize


def _stores(engine: Engine) -> list[Store]:
    return engine.resources.stores + ([] if engine.recompute is None else [engine.recompute.checkpoints.store])


def _entries(engine: Engine) -> Iterator[tuple[str, str, int]]:
    resources = engine.resources
    policy, states = resources.policy, resources.optimizer_store.tier
    for flat, gradient in engine.backward.gradients.items():
        yield "parameters", resources.weight_store.tier, _nbytes(flat.copy)
        yield "optimizer", states, _nbytes(flat.master)
        yield "gradients", "device", gradient.sums.nbytes if gradient.sums is not None and policy.holds_gradients else 0
        yield "gradients", states, 0 if policy.gradient_in_place else _nbytes(gradient.shard)
    for optimizer in engine.optimizers:
        yield from (("optimizer", tier, nbytes) for tier, nbytes in optimizer.update.bytes_by_tier().items())
        yield "buffers", "device" if policy.update_device == policy.device else "cpu", optimizer.update.scratch
    yield "buffers", "device", resources.pool.nbytes + sum(each.nbytes for each in resources.transports)
    if engine.recompute is not None:
        yield "activations", engine.recompute.checkpoints.store.tier, engine.recompute.checkpoints.most
    for store in _stores(engine):
        yield "buffers", "device" if policy.device.type == "cpu" else "cpu", store.staging


def report_on(engines: Iterable[Engine]) -> Report:
    tiers: dict[str, Counter[str]] = {kind: Counter() for kind in KINDS}
    titles, reserved, sent, skipped = [], 0, 0, 0
    for engine in engines:
        resources, groups = engine.resources, engine.groups
        for flat in engine.flats if not groups.control.failure else ():
            flat.await_copy()  # so that `sent` has all of the last step
        entries = list(_entries(engine))
        for kind, tier, nbytes in entries:
            tiers[kind][tier] += nbytes
        outside_stores = ("buffers", "parameters") if resources.policy.one_copy else ("buffers",)
        in_stores = sum(nbytes for kind, _, nbytes in entries if kind not in outside_stores)
        reserved += max(in_stores, sum(store.reserved for store in _stores(engine)))
        reserved += sum(nbytes for kind, _, nbytes in entries if kind in outside_stores)
        sent, skipped = sent + sum(each.sent for each in resources.transports), skipped + engine.skipped
        titles.append(
            f"rank {groups.world.rank} of {groups.mesh} on {resources.device}: "
            f"stage {engine.config.stage}, "
            f"{len(engine.units)} units, {resources.transport.name} transport"
        )
    return Report(
        **{kind: sum(sizes.values()) for kind, sizes in tiers.items()},
        tiers={kind: dict(+sizes) for kind, sizes in tiers.items()},
        reserved=reserved,
        sent=sent,
        skipped=skipped,
        title="\n".join(titles),
    )
