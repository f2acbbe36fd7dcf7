"""The bytes of model states on one rank, from the engine's own `Layout` and `Policy`."""

from __future__ import annotations

from collections import Counter

from naught.layout import Layout, balance
from naught.planning.setting import Setting
from naught.planning.workload import FlatShape
from naught.zero.policy import master_dtype

States = Counter[tuple[str, str]]  # by kind and tier, as in `naught.report`
_DECISIVE = ("stage", "grad_precision", "host_copy", "offload_optimizer", "offload_parameters")


def model_states(setting: Setting) -> list[States]:
    """For the fullest rank at each place in the pipeline."""
    config, policy, cache = setting.config, setting.policy, setting.arrangement.cache
    key = policy.ranks, policy.hosts, policy.shared, *(getattr(config, name) for name in _DECISIVE)
    if key not in cache:
        distinct = {frozenset(flats.items()): flats for flats in setting.arrangement.flats}
        count = _by_the_paper if setting.workload.paper_accounting else _held
        held = {name: count(setting, flats) for name, flats in distinct.items()}
        cache[key] = [held[frozenset(flats.items())] for flats in setting.arrangement.flats]
    return cache[key]


def on_device(states: States) -> int:
    return sum(nbytes for (_, tier), nbytes in states.items() if tier == "device")


def _by_the_paper(setting: Setting, flats: Counter[FlatShape]) -> States:
    """Rajbhandari et al., ZeRO, section 5: 16-bit weights and gradients, and an fp32 master with the optimizer's state.

    Each stage divides one more of the three by the ranks. There is no padding, and no copy is saved.
    """
    config, ranks = setting.config, setting.policy.ranks
    weights = gradients = optimizer = 0
    for flat, count in flats.items():
        weights += count * 2 * sum(flat.sizes)
        for size, state in zip(flat.sizes, flat.states, strict=True):
            if state is not None:
                gradients += count * 2 * size
                optimizer += count * 4 * (size + size * state.per_element + (state.total or 0))
    offloaded = setting.tier(config.offload_optimizer)
    return States(
        {
            ("parameters", setting.tier(config.offload_parameters)): weights // (ranks if config.stage >= 3 else 1),
            ("gradients", offloaded if config.stage >= 2 else "device"): gradients
            // (ranks if config.stage >= 2 else 1),
            ("optimizer", offloaded): optimizer // (ranks if config.stage >= 1 else 1),
        }
    )


def _held(setting: Setting, flats: Counter[FlatShape]) -> States:
    policy, config = setting.policy, setting.config
    weights = "device" if policy.resident else setting.tier(config.offload_parameters)
    optimizer, states = setting.tier(config.offload_optimizer), States()
    wholes: list[tuple[int, int]] = []
    for flat, count in flats.items():
        layout = Layout(flat.sizes, policy.ranks)
        owned, master = policy.owned(layout, 0), master_dtype(flat.dtype).itemsize
        stored = policy.stored_dtype(flat.dtype, flat.trainable)
        states["parameters", weights] += count * policy.kept(layout, 0).size * stored.itemsize
        if not flat.trainable:
            continue
        gradient = policy.gradient_dtype(flat.dtype).itemsize
        states["gradients", "device"] += count * layout.full.size * gradient * policy.accumulates_locally
        states["gradients", optimizer] += count * owned.size * gradient * (not policy.gradient_in_place)
        values = owned.size * policy.has_master(stored)
        for span, kept in zip(layout.spans, flat.states, strict=True):
            if kept is not None and kept.total is not None:
                wholes += [(span.size, kept.total * master)] * count
            elif kept is not None:
                values += (span & owned).size * kept.per_element
        states["optimizer", optimizer] += count * values * master
    ranks = policy.ranks if config.stage else 1
    loads: Counter[int] = Counter()
    for owner, (_, nbytes) in (
        zip(balance([size for size, _ in wholes], [0] * ranks), wholes, strict=True) if wholes else ()
    ):
        loads[owner] += nbytes
    states["optimizer", optimizer] += max(loads.values(), default=0)
    return states
