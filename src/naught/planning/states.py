"""The bytes of model states on one rank, by the engine's own `footprint` or by the ZeRO paper's accounting."""

from __future__ import annotations

from collections import Counter

from naught.layout import Layout, balance
from naught.planning.setting import Setting
from naught.planning.workload import FlatShape
from naught.zero.footprint import footprint, state_footprint
from naught.zero.policy import Policy, master_dtype

States = Counter[tuple[str, str]]  # by kind and tier, as in `naught.report`
_DECISIVE = ("stage", "grad_precision", "state_precision", "host_copy", "offload_optimizer", "offload_parameters")


def model_states(setting: Setting) -> list[States]:
    """For each pipeline rank, those of its fullest data rank."""
    config, policy, cache = setting.config, setting.policy, setting.arrangement.cache
    key = policy.ranks, policy.hosts, policy.shared, *(getattr(config, name) for name in _DECISIVE)
    if key not in cache:
        count = _by_the_paper if setting.workload.paper_accounting else _by_the_engine
        cache[key] = [States() for _ in setting.arrangement.flats]
        for part in setting.arrangement.parts:
            distinct = {frozenset(flats.items()): flats for flats in part.flats}
            held = {name: count(setting, setting.policy_of(part), flats) for name, flats in distinct.items()}
            for states, flats in zip(cache[key], part.flats, strict=True):
                states.update(held[frozenset(flats.items())])
    return cache[key]


def on_device(states: States) -> int:
    return sum(nbytes for (_, tier), nbytes in states.items() if tier == "device")


def _by_the_paper(setting: Setting, policy: Policy, flats: Counter[FlatShape]) -> States:
    """Rajbhandari et al., ZeRO, section 5: 16-bit weights and gradients, and an fp32 master with the optimizer's state.

    Each stage divides one more of the three by the ranks. There is no padding, and no copy is saved.
    """
    config, ranks = setting.config, policy.ranks
    weights = gradients = optimizer = 0
    for flat, count in flats.items():
        weights += count * 2 * sum(flat.sizes)
        for size, state in zip(flat.sizes, flat.states, strict=True):
            if state is not None:
                gradients += count * 2 * size
                optimizer += count * 4 * (size + size * state.per_element + (state.total or 0))
    stage, states = config.stage, States()
    states["parameters", setting.tier(config.offload_parameters)] = weights // (ranks if stage >= 3 else 1)
    states["gradients", policy.optimizer_tier if stage >= 2 else "device"] = gradients // (ranks if stage >= 2 else 1)
    states["optimizer", policy.optimizer_tier] = optimizer // (ranks if stage >= 1 else 1)
    return states


def _by_the_engine(setting: Setting, policy: Policy, flats: Counter[FlatShape]) -> States:
    """Each flat buffer's footprint, and the optimizer's own state."""
    states = States()
    full_tensors: list[tuple[int, int]] = []  # elements, and bytes of state
    for flat, count in flats.items():
        layout = Layout(flat.sizes, policy.ranks)
        for kind, tier, nbytes in footprint(policy, layout, flat.dtype, flat.trainable):
            states[kind, tier] += count * nbytes
        owned, master = policy.owned(layout, 0), master_dtype(flat.dtype).itemsize
        for span, state in zip(layout.spans, flat.states, strict=True):
            if state is not None and state.total is not None:
                full_tensors += [(span.size, state.total * master)] * count
            elif state is not None:
                values = state.per_element - state.exact, state.exact
                kind, tier, nbytes = state_footprint(policy, (span & owned).size, flat.dtype, *values)
                states[kind, tier] += count * nbytes
    if full_tensors:
        owners = balance([size for size, _ in full_tensors], [0] * (policy.ranks if setting.config.stage else 1))
        loads: Counter[int] = Counter()
        for owner, (_, nbytes) in zip(owners, full_tensors, strict=True):
            loads[owner] += nbytes
        states["optimizer", policy.optimizer_tier] += max(loads.values())
    return states
