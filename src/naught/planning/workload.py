"""What a plan knows of a model: its trace, and the flat buffers and chunks that the engine would make of it."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from naught.activations.recompute import chosen
from naught.config import Config
from naught.errors import ConfigError, NaughtWarning, UsageError
from naught.pipeline.cut import Cut, cut_model
from naught.pipeline.schedule import default_schedule
from naught.planning.logits import Logits
from naught.planning.optimizers import StateSize, states_of
from naught.planning.tracing import Segment, trace
from naught.quantized import count_parameters
from naught.tensor.plan import TensorPlan, make_plan
from naught.zero.guard import find_info
from naught.zero.precision import choose_dtypes
from naught.zero.scopes import find_scopes

_AMOUNTS = [each.name for each in dataclasses.fields(Segment)][1:]
_FUSED_OPERATORS = 0.25  # of a block's operators and views: its products, and a kernel between each two
_MAPPED = 2**25  # bytes from which glibc always uses mmap


class FlatShape(NamedTuple):
    """What the planner needs of a `FlatBuffer`, with an entry of `sizes` and of `states` for each parameter."""

    sizes: tuple[int, ...]  # on one tensor rank
    dtype: torch.dtype
    trainable: bool
    states: tuple[StateSize | None, ...]
    is_block: bool

    @property
    def nbytes(self) -> int:
        return sum(self.sizes) * self.dtype.itemsize


@dataclass(eq=False)
class Arrangement:
    """The model under one tensor degree and one cut. Arrays have an entry for each segment of the trace."""

    cut: Cut | None
    flats: list[Counter[FlatShape]]  # by pipeline rank
    chunk: np.ndarray
    weights: np.ndarray  # bytes that it gathers
    trained: np.ndarray  # elements that it gives a gradient for
    gradients: np.ndarray  # their bytes, as autograd makes them
    waiting: np.ndarray  # bytes of tied weights' partial gradients that are held meanwhile, and of their sum
    mapped: np.ndarray  # the bytes of those two that glibc allocates with mmap, outside its heap
    tied: int = 0  # trained elements that several pipeline ranks hold
    cache: dict[Any, Any] = field(default_factory=dict)  # a cache of results that several configurations share

    @property
    def chunks(self) -> int:
        return 1 if self.cut is None else self.cut.last + 1

    def by_chunk(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.chunk, values, self.chunks)


class Workload:
    """`run(model, sample)` is a forward pass on `rows` rows. With `logits`, it ends before the head.

    Of `config`, only what no search changes counts: the precision, the units, the tensor plan and `elementwise`.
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
        self._roots, self._tensor_plan = [("", model)], config.tensor_plan
        self._scopes = find_scopes(self._roots, config.units)
        modules = {scope.module for scope in self._scopes}
        leaf_modules = [scope for scope in self._scopes if len(modules.intersection(scope.module.modules())) == 1]
        self._blocks = [scope.module for scope in [each for each in self._scopes if each.is_block] or leaf_modules]
        dtypes = choose_dtypes([model], config)
        self.dtypes = dict(dtypes.of)
        self._states = states_of(model, optimizer, config.elementwise)
        self._cache: dict[Any, Any] = {}
        plan = self._cached(("plan", 1), lambda: self._plan(1), raises=False)
        self.segments = trace(model, run, sample, leaf_modules, dtypes, plan, gpu)
        if logits is not None:
            self.segments.append(Segment(logits.head))

    @property
    def trained(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters if id(parameter) in self._states)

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

    def costs(self, rows: int, tensor: int) -> Segment:
        """The whole trace as one `Segment`, whose amounts have an entry for each segment. See Note [Amounts]."""

        def make() -> Segment:
            scales = np.array([1, rows / self.rows, 1 / tensor, rows / self.rows / tensor])
            costs = Segment(None, *(np.array([getattr(s, name) for s in self.segments]) @ scales for name in _AMOUNTS))
            costs.working = np.maximum(costs.working, costs.norming - costs.kept)
            if self.logits is not None:
                dtype = self.dtypes[id(self.logits.head.weight)]
                for name, value in self.logits.costs(rows, tensor, dtype, self.device).items():
                    getattr(costs, name)[-1] = value
            return costs

        return self._cached(("costs", rows, tensor), make)

    def recomputed(self, fraction: float) -> np.ndarray:
        def make() -> np.ndarray:
            inside = {inner for block in chosen(self._blocks, fraction) for inner in block.modules()}
            return np.array([segment.module in inside for segment in self.segments])

        return self._cached(("recomputed", float(fraction)), make)

    def arranged(self, config: Config) -> Arrangement:
        """Raises the engine's own ConfigError if it cannot split or cut the model so."""
        tensor, ranks = config.tensor_parallel, config.pipeline_parallel
        schedule = config.schedule or default_schedule(config.stage, config.chunks, config.round_size)
        how = (ranks, schedule, config.chunks) if ranks > 1 else None

        def make() -> Arrangement:
            plan = self._cached(("plan", tensor), lambda: self._plan(tensor)) if tensor > 1 else None
            cut = self._cached(("cut", how), lambda: cut_model(self._roots, self._scopes, config)) if how else None
            return self._arrange(plan, cut, self._cached(("holders", how), cut.holders if cut else dict))

        return self._cached(("arranged", tensor, how), make)

    def _plan(self, ranks: int) -> TensorPlan:
        if ranks > 1 and any(kept.total is not None for kept in self._states.values()):
            raise ConfigError("This optimizer needs whole tensors, which tensor_parallel splits. Leave it out.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NaughtWarning)  # the plan shows how little is split
            return make_plan(self._roots, self._tensor_plan, ranks)

    def _groups(self) -> dict[tuple[tuple[nn.Module, ...], torch.dtype, bool], list[nn.Parameter]]:
        """The parameters of each flat buffer, by the modules that use them."""
        users: dict[int, tuple[nn.Module, ...]] = {}
        for scope in self._scopes:
            users |= {id(p): (*users.get(id(p), ()), scope.module) for p in scope.parameters}
        groups: dict[Any, list[nn.Parameter]] = {}
        for p in self.parameters:
            groups.setdefault((users.get(id(p), ()), self.dtypes[id(p)], p.requires_grad), []).append(p)
        return groups

    def _arrange(self, plan: TensorPlan | None, cut: Cut | None, holders: dict[int, tuple[int, ...]]) -> Arrangement:
        count, ranks, splits = len(self.segments), cut.ranks if cut else 1, plan.splits if plan else {}
        made = Arrangement(cut, [Counter() for _ in range(ranks)], np.zeros(count, int), *np.zeros((5, count)))
        blocks = {scope.module for scope in self._scopes if scope.is_block}
        calls: dict[nn.Module | None, list[int]] = {}
        for index, segment in enumerate(self.segments):
            calls.setdefault(segment.module, []).append(index)
            homes = cut.chunks_of.get(segment.module, ()) if cut and segment.module else ()
            before = made.chunk[index - 1] if index else 0
            made.chunk[index] = next((home for home in homes if home >= before), before)
        for (users, dtype, trainable), members in self._cached("groups", self._groups).items():
            sizes = tuple(splits[id(p)].room if id(p) in splits else self._sizes[id(p)] for p in members)
            states = tuple(self._states.get(id(p)) for p in members)
            flat = FlatShape(sizes, dtype, trainable, states, not blocks.isdisjoint(users))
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
