"""The jobs of the fault run, and the faults that a seed deals to them."""

import random
from dataclasses import dataclass, field, replace

PHASES = "forward", "backward", "step", "save"
SAVE_EVERY = 2
_SPACING = 2 * SAVE_EVERY  # so that a job saves between two faults


@dataclass(frozen=True)
class Fault:
    kind: str  # kill, freeze, cut, disk, sigterm (to a rank), preempt (SIGTERM to the launcher), nan or inf
    phase: str
    rank: int
    step: int


@dataclass(frozen=True)
class Case:
    """`launcher` is naught, torchrun, hosts (torchrun on each of two) or elastic (the same, and one may be lost)."""

    launcher: str
    ranks: int
    flags: str
    kinds: str  # "again" repeats the fault before it, which costs the job that rank
    faults: list[Fault] = field(default_factory=list)

    @property
    def shrinks(self):
        return self.launcher == "elastic" or "again" in self.kinds

    @property
    def steps(self):
        return self.faults[-1].step + _SPACING


_ALONE = "kill freeze nan disk kill preempt inf freeze sigterm kill"
_APART = "cut kill nan cut disk cut inf sigterm cut"
CASES = {
    "shared-3": Case("naught", 3, "--transport shared --stage 3", f"{_ALONE} again"),
    "collective-3": Case("naught", 3, "--transport collective --stage 3", f"{_ALONE} again"),
    "shared-2": Case("naught", 2, "--transport shared --stage 2 --offload-optimizer disk", _ALONE),
    "collective-2": Case("naught", 2, "--transport collective --stage 2 --recompute", _ALONE),
    "shared-1": Case("naught", 3, "--transport shared --stage 1", _ALONE),
    "replicas": Case("naught", 4, "--transport collective --stage 1 --replicas 2", _ALONE),
    "offload": Case("naught", 2, "--transport collective --offload-optimizer disk --offload-parameters disk", _ALONE),
    "pipeline": Case("naught", 4, "--pipeline-parallel 2 --stage 2", _ALONE),
    "tensor": Case("naught", 2, "--tensor-parallel 2", _ALONE),
    "torchrun": Case("torchrun", 3, "", "kill nan disk kill sigterm inf preempt kill"),
    "hosts-collective": Case("hosts", 2, "--transport collective", _APART),
    "hosts-auto": Case("hosts", 4, "", _APART),
    "elastic": Case("elastic", 2, "", "nan cut"),
}
# For the test suite.
QUICK = {
    "quick-shared": Case("naught", 3, "--transport shared --offload-optimizer disk", "disk sigterm kill again"),
    "quick-collective": Case("naught", 2, "--transport collective", "freeze nan"),
    "quick-hosts": Case("hosts", 2, "", "cut"),
}


def dealt(seed):
    """Return all cases with their faults. Each kind meets every phase before it meets one again."""
    draw, decks, cases = random.Random(seed), {}, {}
    for name, case in (CASES | QUICK).items():
        faults = []
        for index, kind in enumerate(case.kinds.split()):
            if kind == "again":
                faults.append(faults[-1])
                continue
            if not decks.get(kind):
                decks[kind] = draw.sample(PHASES, len(PHASES))
            phase = "backward" if kind in ("nan", "inf") else decks[kind].pop()
            step = _SPACING * (index + 1) - (phase != "save")
            faults.append(Fault(kind, phase, draw.randrange(case.ranks), step))
        cases[name] = replace(case, faults=faults)
    return cases
