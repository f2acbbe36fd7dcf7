"""Cuts a model into chunks of even cost, from its modules alone. Pure."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from naught.config import Config
from naught.errors import ConfigError
from naught.pipeline.schedule import default_schedule
from naught.zero.scopes import Scope

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_LOOKUP = 8  # an embedding's element costs this many times less than a matrix's: it is in no matrix product
_MOST_CHUNKS = 4  # by default
_TOLERATED = 1.1  # the load that more chunks may add to the busiest rank, by default


@dataclass(frozen=True)
class Cut:
    """The chunk of each module of a model. Chunk c is on pipeline rank c % ranks."""

    ranks: int
    chunks: int  # on each rank
    schedule: str
    scopes: tuple[Scope, ...]
    chunks_of: Mapping[nn.Module, tuple[int, ...]]  # the chunks that may use each scope's parameters
    leaf_modules: tuple[Scope, ...]  # the scopes with no other inside, each of which a chunk runs or skips

    @property
    def last(self) -> int:
        return self.ranks * self.chunks - 1

    def holders(self) -> dict[int, tuple[int, ...]]:
        """The pipeline ranks that hold each parameter, and that run each submodule of a leaf module, by its id."""
        found: dict[int, set[int]] = {}
        owned: list[tuple[Scope, Iterable[object]]] = [(scope, scope.parameters) for scope in self.scopes]
        for scope, members in [*owned, *((leaf, leaf.module.modules()) for leaf in self.leaf_modules)]:
            for member in members:
                found.setdefault(id(member), set()).update(chunk % self.ranks for chunk in self.chunks_of[scope.module])
        return {key: tuple(sorted(ranks)) for key, ranks in found.items()}


def balanced(costs: Sequence[int], parts: int) -> list[range]:
    """Cut `costs` into `parts` non-empty runs. Minimize the largest sum, and then the sum of squares."""
    sums = [0, *itertools.accumulate(costs)]
    low, high = max(costs), sums[-1]
    while low < high:
        limit, runs, start = (low + high) // 2, 1, 0
        for stop in range(1, len(sums)):
            if sums[stop] - sums[start] > limit:
                runs, start = runs + 1, stop - 1
        low, high = (low, limit) if runs <= parts else (limit + 1, high)
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, (0,))}  # by where the runs so far stop
    for _ in range(parts):
        longer: dict[int, tuple[int, tuple[int, ...]]] = {}
        for start, (squares, bounds) in best.items():
            for stop in range(start + 1, len(sums)):
                if (cost := sums[stop] - sums[start]) > low:
                    break
                if stop not in longer or squares + cost**2 < longer[stop][0]:
                    longer[stop] = squares + cost**2, (*bounds, stop)
        best = longer
    return [range(*pair) for pair in itertools.pairwise(best[len(costs)][1])]


def _embedding_weights(scope: Scope) -> set[int]:
    return {id(module.weight) for module in scope.module.modules() if isinstance(module, _EMBEDDINGS)}


def _cost(scope: Scope) -> int:
    embeddings = _embedding_weights(scope)
    return sum(math.ceil(each.numel() / (_LOOKUP if id(each) in embeddings else 1)) for each in scope.parameters)


def _trunk(root: nn.Module, leaf_modules: Sequence[Scope]) -> range:
    """The leaf modules that run in the order of their definition: the costliest stack, and others of its classes."""
    if isinstance(root, nn.Sequential):
        return range(len(leaf_modules))
    stacks: dict[str, list[Scope]] = {}
    for leaf in leaf_modules:
        if leaf.is_block:
            stacks.setdefault(leaf.name.rpartition(".")[0], []).append(leaf)
    if not stacks:
        return range(0)
    costliest = max(stacks.values(), key=lambda stack: sum(map(_cost, stack)))
    modules = {leaf.module for leaf in costliest}
    kinds = {type(module) for module in modules if not type(module).__module__.startswith("torch.nn.")}
    places = [i for i, p in enumerate(leaf_modules) if p.module in modules or (p.is_block and type(p.module) in kinds)]
    return range(places[0], places[-1] + 1)


def _ends(leaf: Scope, before: bool, any_before: bool) -> tuple[bool, bool]:
    """Whether a leaf module outside the trunk may run before it, and after it.

    Only a forward pass could tell. So it is in the first and the last chunk, unless it is an embedding that is defined
    before the trunk, or another module that is defined after it.
    """
    embeddings = _embedding_weights(leaf)
    if before:
        return True, not embeddings
    return bool(embeddings) or not any_before, True


def cut_model(roots: Sequence[tuple[str, nn.Module]], scopes: Sequence[Scope], config: Config) -> Cut:
    ranks = config.pipeline_parallel
    if len(roots) > 1:
        raise ConfigError(
            f"pipeline_parallel={ranks} cuts one model, but {len(roots)} were given. Put them in one module whose "
            "forward runs them in turn, or shard each in a call of its own."
        )
    root, modules = roots[0][1], {scope.module for scope in scopes}
    leaf_modules = [s for s in scopes if not any(m in modules for m in s.module.modules() if m is not s.module)]
    trunk = _trunk(root, leaf_modules)
    if len(trunk) < (needed := ranks * (config.chunks or 1)):
        asked = f"pipeline_parallel={ranks}" + f" with chunks={config.chunks}" * (config.chunks is not None)
        raise ConfigError(
            f"{asked} needs {needed} blocks that run one after another, but {type(root).__name__} has {len(trunk)}. "
            "Ask for fewer, keep the blocks in an nn.ModuleList or nn.Sequential, or name their class with `units`."
        )
    costs = [_cost(leaf_modules[index]) for index in trunk]
    costs[0] += sum(map(_cost, leaf_modules[: trunk.start]))
    costs[-1] += sum(map(_cost, leaf_modules[trunk.stop :]))
    schedule = config.schedule or default_schedule(config.stage, config.chunks, config.round_size)
    chunks = config.chunks or (1 if schedule == "1f1b" else _default_chunks(costs, ranks))
    last = ranks * chunks - 1
    chunks_of: dict[nn.Module, tuple[int, ...]] = dict.fromkeys(modules, (0, last))
    for index, leaf in enumerate(leaf_modules):
        if index not in trunk:
            ends = _ends(leaf, index < trunk.start, trunk.start > 0)
            chunks_of[leaf.module] = tuple(itertools.compress((0, last), ends))
    for chunk, run in enumerate(balanced(costs, last + 1)):
        chunks_of |= {leaf_modules[trunk[index]].module: (chunk,) for index in run}
    return Cut(ranks, chunks, schedule, tuple(scopes), chunks_of, tuple(leaf_modules))


def _default_chunks(costs: Sequence[int], ranks: int) -> int:
    """As many as leave the ranks' loads about as even as one chunk each would."""

    def busiest(chunks: int) -> int:
        runs = balanced(costs, ranks * chunks)
        return max(sum(costs[index] for run in runs[rank::ranks] for index in run) for rank in range(ranks))

    limit = _TOLERATED * busiest(1)
    return next(each for each in range(min(_MOST_CHUNKS, len(costs) // ranks), 0, -1) if busiest(each) <= limit)
