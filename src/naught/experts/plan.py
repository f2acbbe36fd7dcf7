"""Finds a model's experts, and deals them over the ranks of an expert group."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from naught.config import Config
from naught.errors import ConfigError
from naught.layout import Span
from naught.mesh import Split
from naught.tensor.plan import matching_modules
from naught.zero.picking import pick, picks_nothing

_DISPATCHED = "ep_dispatch_experts"  # the style of a module of experts in transformers' ep_plan
_LISTS = nn.ModuleList | nn.ModuleDict
_FORMS = (
    "naught deals an nn.ModuleList of experts, or a module whose forward takes the hidden states, the chosen experts "
    "and their weights, and whose parameters all belong to experts"
)


@dataclass(frozen=True, eq=False)
class ExpertSet:
    """The experts that one all-to-all reaches, of which each rank of an expert group has some.

    With a `module`, one call takes the tokens of all the experts. Without, the model calls the `members` one by one,
    and a set has one of them for each rank. Packed experts have no members: each parameter has a row for each expert.
    """

    name: str
    module: nn.Module | None
    members: tuple[nn.Module, ...]
    ranges: tuple[Span, ...]  # each rank's experts
    numbers: Sequence[int]  # by which the model knows them

    @property
    def count(self) -> int:
        return self.ranges[-1].stop

    @property
    def modules(self) -> tuple[nn.Module, ...]:
        """Those that the model calls."""
        return self.members if self.module is None else (self.module,)

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [parameter for module in self.modules for parameter in module.parameters()]


@dataclass
class ExpertPlan:
    sets: list[ExpertSet] = field(default_factory=list)
    splits: dict[int, Split] = field(default_factory=dict)  # by a parameter's id

    @property
    def modules(self) -> set[nn.Module]:
        return {module for each in self.sets for module in each.modules}


def plan_experts(roots: Sequence[tuple[str, nn.Module]], config: Config) -> ExpertPlan:
    plan, ranks = ExpertPlan(), config.expert_parallel
    if ranks == 1:
        return plan
    names = {module: name for prefix, root in roots for name, module in root.named_modules(prefix=prefix)}
    found = find_experts([root for _, root in roots], config.expert_plan)
    lists = [m for m in names if isinstance(m, _LISTS) and len(m) > 1 and all(each in found for each in m.children())]
    for module in lists or found:  # a class of experts may serve as a dense layer too, which stays as it is
        _add(plan, names[module], module, ranks, one_by_one=bool(lists))
    if not plan.sets:
        likely = [name for module, name in names.items() if isinstance(module, _LISTS) and "expert" in name]
        example = likely[0].rpartition(".")[2] if likely else "experts"
        raise ConfigError(
            f"expert_parallel={ranks} finds no experts: {type(roots[0][1]).__name__} has no ep_plan of its own. If it "
            f'is a mixture, name its experts, as in expert_plan=["{example}"]. If not, leave expert_parallel out.'
        )
    inside = {inner for module in plan.modules for inner in module.modules()}
    for module, name in names.items():
        for key, parameter in () if module in inside else module.named_parameters(name, recurse=False):
            if id(parameter) in plan.splits:
                raise ConfigError(f"{key} is tied to an expert's weight. Untie it, or leave expert_parallel out.")
    return plan


def find_experts(roots: Sequence[nn.Module], given: Any) -> list[nn.Module]:
    """The outermost modules that hold a layer's experts: those that `given` picks, or else the model's own."""
    found: set[nn.Module] = set()
    for picker in given or ():
        if not (picked := pick(roots, picker)[0]):
            raise picks_nothing("expert_plan", picker, roots)
        found.update(picked)
    if given is None:
        found = {each for root in roots for module in root.modules() for each in _declared(module)}
    modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
    for module in reversed(modules):  # an adapter around the experts goes with them
        if dict(module.named_children()).get("base_layer") in found:
            found.add(module)
    inner = {each for module in found for each in module.modules() if each is not module}
    return [module for module in modules if module in found and module not in inner]


def _declared(module: nn.Module) -> Iterator[nn.Module]:
    """transformers' ep_plan names them. Some models lack one, and only take part in its `ExpertsInterface`."""
    if "_is_expert_parallel" in vars(module):
        yield module
    model: Any = module
    for pattern, style in (model.ep_plan or {}).items() if hasattr(type(module), "ep_plan") else ():
        if style == _DISPATCHED:
            yield from matching_modules(module, pattern)


def base_of(module: nn.Module) -> nn.Module:
    """The module inside any adapters."""
    inner = dict(module.named_children()).get("base_layer")
    return module if inner is None else base_of(inner)


def _add(plan: ExpertPlan, name: str, module: nn.Module, ranks: int, one_by_one: bool) -> None:
    base = base_of(module)
    lists = [each for each in base.modules() if isinstance(each, _LISTS)]
    members = tuple(lists[0].children()) if lists else ()
    count = len(members) or next((len(each) for each in base.parameters() if each.dim()), 0)
    whole = not members or (not one_by_one and type(base).forward is not nn.Module.forward)
    if not count or (whole and len(inspect.signature(base.forward).parameters) < 3):
        raise ConfigError(f"{name}, a {type(base).__name__}, does not suit expert_parallel. {_FORMS}.")
    if count < ranks:
        raise ConfigError(
            f"{name} has {count} experts, too few for expert_parallel={ranks}. Set it to {count} or less."
        )
    for inner in (each for each in module.modules() if "BatchNorm" in type(each).__name__):
        raise ConfigError(
            f"An expert in {name} has a {type(inner).__name__}, which would mix the ranks' tokens. "
            "Leave expert_parallel out."
        )
    if whole:
        ranges = tuple(Split((count,), 0, ranks, rank).ranges[0] for rank in range(ranks))
        sets = [ExpertSet(name, module, members, ranges, range(count))]
    else:
        sets = []
        for first in range(0, count, ranks):
            numbers = range(count)[first : first + ranks]
            ranges = tuple(Span(min(rank, len(numbers)), min(rank + 1, len(numbers))) for rank in range(ranks))
            sets.append(ExpertSet(name, None, members[first : first + ranks], ranges, numbers))
    for each in sets:
        for parameter, split in _listed(each) if members else _packed(each):
            if plan.splits.setdefault(id(parameter), split) is not split:
                raise ConfigError(f"Experts in {name} share a weight. Untie it, or leave expert_parallel out.")
    for key, parameter in module.named_parameters(name):
        if id(parameter) not in plan.splits:
            fix = "Give the class of one expert as expert_plan" if members else "Leave expert_parallel out"
            raise ConfigError(f"{key} of shape {tuple(parameter.shape)} belongs to no one expert. {_FORMS}. {fix}.")
    plan.sets += sets


def _listed(experts: ExpertSet) -> Iterator[tuple[nn.Parameter, Split]]:
    for rank, (start, stop) in enumerate(experts.ranges):
        for parameter in (p for member in experts.members[start:stop] for p in member.parameters() if p.dim()):
            yield parameter, Split(tuple(parameter.shape), 0, len(experts.ranges), axis="experts", owner=rank)


def _packed(experts: ExpertSet) -> Iterator[tuple[nn.Parameter, Split]]:
    """peft keeps the experts' factors side by side: A's rows go by expert, and B's columns by expert within rank."""
    module: Any = experts.module
    base, ranks, count = base_of(module), len(experts.ranges), experts.count
    for parameter in (each for each in base.parameters() if each.shape[:1] == (count,)):
        yield parameter, Split(tuple(parameter.shape), 0, ranks, axis="experts")
    while module is not base:
        if count % ranks or (count < 2 * ranks and getattr(base, "is_transposed", False)):
            fitting = [each for each in range(2, count // 2 + 1) if count % each == 0]
            raise ConfigError(
                f"LoRA on the {count} experts of {experts.name} needs as many of them on each rank, and peft more "
                f"than one. Set expert_parallel to one of {[1, *fitting]}."
            )
        for weight in (layer.weight for layer in getattr(module, "lora_A", {}).values()):
            yield weight, Split(tuple(weight.shape), 0, ranks, axis="experts")
        for weight in (layer.weight for layer in getattr(module, "lora_B", {}).values()):
            yield weight, Split(tuple(weight.shape), 1, ranks, sections=weight.shape[1] // count, axis="experts")
        module = module.base_layer
