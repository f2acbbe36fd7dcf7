"""What a plan knows of a model: its trace, and the flat buffers and chunks that the engine would make of it."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from naught import private
from naught.activations.recompute import chosen
from naught.config import Config
from naught.errors import ConfigError, NaughtWarning, UsageError
from naught.experts.plan import ExpertPlan, find_experts, plan_experts
from naught.mesh import Split
from naught.pipeline.cut import Cut, cut_model
from naught.pipeline.schedule import default_schedule
from naught.planning.logits import Logits
from naught.planning.optimizers import StateSize, states_of
from naught.planning.segment import Segment, scaled
from naught.planning.tracing import trace
from naught.quantized import count_parameters
from naught.tensor.plan import TensorPlan, make_plan
from naught.zero.guard import find_info
from naught.zero.precision import choose_dtypes
from naught.zero.scopes import find_scopes

_FUSED_OPERATORS = 0.25  # of a block's operators and views: its products, and a kernel between each two
_MAPPED = 2**25  # bytes from which glibc always uses mmap


class FlatShape(NamedTuple):
    """What the planner needs of a `FlatBuffer`, with an entry of `sizes` and of `states` for each parameter."""

    sizes: tuple[int, ...]  # on one tensor rank, or one expert rank
    dtype: torch.dtype
    trainable: bool
    states: tuple[StateSize | None, ...]
    is_block: bool
    expert: bool = False  # whether an expert group deals it

    @property
    def nbytes(self) -> int:
        return sum(self.sizes) * self.dtype.itemsize


class _FlatKey(NamedTuple):
    """What the parameters of one flat buffer have in common."""

    users: tuple[nn.Module, ...]
    dtype: torch.dtype
    trainable: bool
    expert: bool


_Groups = dict[_FlatKey, list[nn.Parameter]]


@dataclass(eq=False)
class Arrangement:
    """The model under one tensor degree, expert degree and cut. Arrays have an entry for each segment of the trace."""

    cut: Cut | None
    flats: list[Counter[FlatShape]]  # by pipeline rank
    chunk: np.ndarray
    weights: np.ndarray  # bytes that it gathers
    trained: np.ndarray  # elements that it gives a gradient for
    gradients: np.ndarray  # their bytes, as autograd makes them
    waiting: np.ndarray  # bytes of tied weights' partial gradients that are held meanwhile, and of their sum
    mapped: np.ndarray  # the bytes of those two that glibc allocates with mmap, outside its heap
    tied: int = 0  # trained elements that several pipeline ranks hold
    expert: bool = False  # whether these are the experts' weights alone
    parts: list[Arrangement] = field(default_factory=list)  # the weights of each shard group: this, or two others
    cache: dict[Any, Any] = field(default_factory=dict)  # a cache of results that several configurations share

    @property
    def chunks(self) -> int:
        return 1 if self.cut is None else self.cut.last + 1

    def by_chunk(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.chunk, values, self.chunks)


class Workload:
    """`run(model, sample)` is a forward pass on `rows` rows. With `logits`, it ends before the head.

    Of `config`, only what no search changes counts: the precision, the units, the two plans and `elementwise`.
    """

    def __init__(
        self,
        model: nn.Module,
        run: Callable[[Any, Any], Any],
        sample: Any,
        rows: int,
        optimizer: Any,
        config: Config,
        gpu: bool,
        logits: Logits | None = None,
    ) -> None:
        self.model, self.rows, self.logits = model, rows, logits
        self.paper_accounting = False  # count model states as the ZeRO paper does, not as the engine keeps them
        self.device = torch.device("cuda" if gpu else "cpu")
        self.parameters, self.size = list(model.parameters()), count_parameters(model)
        self._sizes = {id(p): p.numel() for p in self.parameters}  # now, while quantized weights are packed
        if not self.parameters:
            raise ConfigError("The model has no parameters, so there is nothing to plan.")
        if any(find_info(parameter) is not None for parameter in self.parameters):
            raise UsageError(
                "This model is sharded already. Plan before naught.shard; naught.report shows what it holds."
            )
        self._roots, self._tensor_plan, self._expert_pickers = [("", model)], config.tensor_plan, config.expert_plan
        self._scopes = find_scopes(self._roots, config.units)
        modules = {scope.module for scope in self._scopes}
        leaf_modules = [scope for scope in self._scopes if len(modules.intersection(scope.module.modules())) == 1]
        self._blocks = [scope.module for scope in [each for each in self._scopes if each.is_block] or leaf_modules]
        dtypes = choose_dtypes([model], config)
        self.dtypes = dict(dtypes.of)
        self._states = states_of(model, optimizer, config.elementwise)
        self._cache: dict[Any, Any] = {}
        plan = self._cached(("plan", 1), lambda: self._plan(1), raises=False)
        found = find_experts([model], config.expert_plan)
        # The modules that the model calls: packed experts, or those of a list one by one.
        self.experts = [m for each in found for m in (each if isinstance(each, nn.ModuleList) else [each])]
        traced = trace(model, run, sample, leaf_modules, dtypes, plan, self.experts, gpu)
        self.segments, (self.heads, self.key_heads) = traced
        shapes = [leaf.shape for leaf in private.tree_leaves(sample) if isinstance(leaf, torch.Tensor)]
        self.sequence = next((shape[1] for shape in shapes if len(shape) > 1), 1)
        if logits is not None:
            self.segments.append(Segment(logits.head))

    @property
    def trained(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters if id(parameter) in self._states)

    @cached_property
    def splits_sequences(self) -> bool:
        """Whether this is a language model whose blocks mix tokens only in attention that naught can reach."""
        blocks = list(itertools.compress(self.segments, self.recomputed(True)))
        reached = getattr(self.model, "_supports_attention_backend", True)
        convolves = any(isinstance(module, nn.Conv1d) for module in self.model.modules())
        return bool(self.logits and blocks and reached and not convolves) and all(b.attention.any() for b in blocks)

    def assume_kept(self, factor: float) -> None:
        """Let each block keep `factor` times its input, whatever the trace has found."""
        for segment in itertools.compress(self.segments, self.recomputed(True)):
            segment.kept *= factor * segment.inputs.sum() / segment.kept.sum()
            segment.norming = np.zeros(4)

    def assume_compiled(self) -> None:
        """Price each block's elementwise operators as fused. Their memory stays that of the trace, which is more."""
        for segment in itertools.compress(self.segments, self.recomputed(True)):
            segment.moved, segment.operators = segment.fused, segment.operators * _FUSED_OPERATORS

    def _cached(self, key: Any, make: Callable[[], Any], raises: bool = True) -> Any:
        if key not in self._cache:
            try:
                self._cache[key] = make()
            except ConfigError as error:
                self._cache[key] = error
        if not isinstance(self._cache[key], ConfigError):
            return self._cache[key]
        if raises:
            raise self._cache[key]
        return None

    def costs(self, rows: int, config: Config) -> Segment:
        """One rank's costs for a micro-batch, with an entry for each segment."""
        tensor, sequence = config.tensor_parallel, config.sequence_parallel

        def make() -> Segment:
            costs = scaled(self.segments, rows / self.rows, rows * self.sequence, self.key_heads, config)
            if self.logits is not None:
                dtype = self.dtypes[id(self.logits.head.weight)]
                for name, value in self.logits.costs(rows / sequence, tensor, dtype, self.device).items():
                    getattr(costs, name)[-1] = value
            return costs

        return self._cached(("costs", rows, tensor, sequence, config.expert_parallel, config.tile_tokens), make)

    def recomputed(self, fraction: float) -> np.ndarray:
        def make() -> np.ndarray:
            inside = {inner for block in chosen(self._blocks, fraction) for inner in block.modules()}
            return np.array([segment.module in inside for segment in self.segments])

        return self._cached(("recomputed", float(fraction)), make)

    def arranged(self, config: Config) -> Arrangement:
        """Raises the engine's own ConfigError if it cannot split or cut the model so."""
        tensor, ranks, dealt = config.tensor_parallel, config.pipeline_parallel, config.expert_parallel
        schedule = config.schedule or default_schedule(config.stage, config.chunks, config.round_size)
        how = (ranks, schedule, config.chunks) if ranks > 1 else None

        def make() -> Arrangement:
            plan = self._cached(("plan", tensor), lambda: self._plan(tensor)) if tensor > 1 else None
            cut = self._cached(("cut", how), lambda: cut_model(self._roots, self._scopes, config)) if how else None
            experts = self._cached(("experts", dealt), lambda: self._expert_plan(dealt)).splits
            if plan and not plan.splits.keys().isdisjoint(experts):
                raise ConfigError("tensor_parallel splits the experts. Leave them out of tensor_plan.")
            holders = self._cached(("holders", how), cut.holders if cut else dict)
            splits = {**(plan.splits if plan else {}), **experts}
            groups = self._cached(("groups", dealt > 1), lambda: self._groups(experts))
            made = self._arrange(groups, splits, cut, holders)
            for expert in (False, True) if experts else ():
                own = {key: members for key, members in groups.items() if key.expert == expert}
                made.parts.append(dataclasses.replace(self._arrange(own, splits, cut, holders), expert=expert))
            made.parts = made.parts or [made]
            return made

        return self._cached(("arranged", tensor, dealt, how), make)

    def _expert_plan(self, ranks: int) -> ExpertPlan:
        pickers = self._expert_pickers if ranks > 1 else None
        plan = plan_experts(self._roots, Config(expert_parallel=ranks, expert_plan=pickers))
        self._check_optimizer(plan.splits, "expert_parallel")
        return plan

    def _check_optimizer(self, split: Container[int], field: str) -> None:
        if any(kept.total is not None and key in split for key, kept in self._states.items()):
            raise ConfigError(f"This optimizer needs whole tensors, which {field} splits. Leave it out.")

    def _plan(self, ranks: int) -> TensorPlan:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NaughtWarning)  # the plan shows how little is split
            plan = make_plan(self._roots, self._tensor_plan, ranks)
        self._check_optimizer(plan.splits if ranks > 1 else (), "tensor_parallel")
        return plan

    def _groups(self, experts: Container[int]) -> _Groups:
        """The parameters of each flat buffer. `experts` has the ids of those that are dealt."""
        users: dict[int, tuple[nn.Module, ...]] = {}
        for scope in self._scopes:
            users |= {id(p): (*users.get(id(p), ()), scope.module) for p in scope.parameters}
        groups: _Groups = {}
        for p in self.parameters:
            key = _FlatKey(users.get(id(p), ()), self.dtypes[id(p)], p.requires_grad, id(p) in experts)
            groups.setdefault(key, []).append(p)
        return groups

    def _arrange(
        self, groups: _Groups, splits: dict[int, Split], cut: Cut | None, holders: dict[int, tuple[int, ...]]
    ) -> Arrangement:
        count, ranks = len(self.segments), cut.ranks if cut else 1
        made = Arrangement(cut, [Counter() for _ in range(ranks)], np.zeros(count, int), *np.zeros((5, count)))
        blocks = {scope.module for scope in self._scopes if scope.is_block}
        calls: dict[nn.Module | None, list[int]] = {}
        for index, segment in enumerate(self.segments):
            calls.setdefault(segment.module, []).append(index)
            homes = cut.chunks_of.get(segment.module, ()) if cut and segment.module else ()
            before = made.chunk[index - 1] if index else 0
            made.chunk[index] = next((home for home in homes if home >= before), before)
        for (users, dtype, trainable, expert), members in groups.items():
            sizes = tuple(splits[id(p)].room if id(p) in splits else self._sizes[id(p)] for p in members)
            states = tuple(self._states.get(id(p)) for p in members)
            flat = FlatShape(sizes, dtype, trainable, states, expert or not blocks.isdisjoint(users), expert)
            homes = holders.get(id(members[0]), tuple(range(ranks)))
            for rank in homes:
                made.flats[rank][flat] += 1
            made.tied += sum(sizes) * trainable * (len(homes) > 1)
            # The parameters of a module around the units are gathered from the start.
            uses = sorted(index for user in users for index in calls.get(user, [0])) or [0]
            made.weights[uses] += flat.nbytes
            if trainable:
                made.gradients[uses] += flat.nbytes
                made.trained[list({made.chunk[index]: index for index in reversed(uses)}.values())] += sum(sizes)
                copies = np.bincount(uses, minlength=count)
                if len(uses) > 1 and made.chunk[uses[0]] == made.chunk[uses[-1]]:
                    waiting = np.bincount([uses[0], *range(uses[0], uses[-1])], minlength=count)
                    made.waiting += waiting * flat.nbytes
                    copies += waiting
                made.mapped += copies * sum(n for size in sizes if (n := size * dtype.itemsize) >= _MAPPED)
        return made
