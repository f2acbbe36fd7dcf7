"""Checks what `shard` was given, on all ranks together, before anything is changed."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from naught import private, trace
from naught.comm.control import ControlPlane
from naught.comm.groups import ProcessGroups, join
from naught.comm.interception import follow_user_collectives
from naught.config import Config, configured
from naught.errors import ConfigError, NaughtError, UsageError
from naught.experts.plan import ExpertPlan, plan_experts
from naught.hardware import compute_device
from naught.mesh import Mesh, Placement, Split
from naught.optim.kinds import Kind, kind_of
from naught.optim.sharded import foreign, is_sharded, needs_whole
from naught.proxy import kept_views
from naught.sequence.parallel import check_blocks
from naught.tensor.plan import TensorPlan, make_plan
from naught.weights import Source, address_of, fingerprint, source_of
from naught.zero.guard import Sharded, find_info
from naught.zero.precision import Dtypes, choose_dtypes
from naught.zero.scopes import Scope, find_scopes

if TYPE_CHECKING:
    from naught.pipeline.cut import Cut

T = TypeVar("T")
SHARD_FAILED = "naught.shard failed"
# These may differ between ranks, or are compared by their effects.
_LOCAL_FIELDS = {"device", "units", "keep_fp32", "expert_plan", "offload_folder", "timeout", "tensor_plan"}
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "DeepSpeedEngine")


@dataclass
class ShardSpec:
    """What to shard, and how. It describes the whole model, and is the same on every rank.

    `homes` gives the pipeline ranks that hold a parameter, by its id; all of them hold one that is missing. A rank
    keeps no memory for the others, and `ModelStates.units` leaves them out. Homes of one parameter add their gradients
    up when these are finalized. By a module's id, `homes` says where it runs, so whose buffers are the true ones.
    """

    config: Config
    device: torch.device
    roots: list[tuple[str, nn.Module]]  # each with the prefix of its names
    parameters: list[tuple[str, nn.Parameter]]
    buffers: list[tuple[str, torch.Tensor]]
    sources: dict[int, Source]  # by id, for tensors that have no value yet
    optimizers: list[tuple[torch.optim.Optimizer, Kind]]
    scopes: list[Scope]
    dtypes: Dtypes
    differing: frozenset[int] = frozenset()  # the ids whose source is not the same on all ranks, so rank 0 must send
    homes: dict[int, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    plan: TensorPlan | None = None  # of tensor parallelism
    cut: Cut | None = None  # a pipeline's chunks
    experts: ExpertPlan = dataclasses.field(default_factory=ExpertPlan)

    @property
    def splits(self) -> Mapping[int, Split]:
        """The first rank's shard of each parameter that is split, by its id."""
        return ChainMap({} if self.plan is None else self.plan.splits, self.experts.splits)

    def placement(self, parameter: nn.Parameter, groups: ProcessGroups) -> Placement:
        homes, split = self.homes.get(id(parameter), range(groups.mesh.pipeline)), self.splits.get(id(parameter))
        if split is not None:
            split = split.of_rank(groups.tensor.rank if split.axis == "tensor" else groups.rank % split.ranks)
        return Placement(groups.mesh, groups.position, tuple(sorted(homes)), split)


def listed(given: Any, kind: type[T], what: str) -> list[T]:
    """One object or a list of them, as a list."""
    items = list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise ConfigError(f"{what} must be a {kind.__name__} or a list of them, not a {type(item).__name__}.")
    return list({id(item): item for item in items}.values())


def validate(
    model: Any, optimizer: Any, config: Config | None, fields: Mapping[str, Any], arrange: Callable[[ShardSpec], None]
) -> tuple[ShardSpec, ProcessGroups]:
    """Return the spec and this rank's shard group, or raise the same complaint on every rank.

    `arrange` fills in the spec's `homes`.
    """
    spec: ShardSpec | None = None
    complaint: NaughtError | None = None
    try:
        spec = _spec(model, optimizer, configured(config, fields))
        arrange(spec)
        trace.begin()
    except NaughtError as error:
        complaint = error
    if spec is not None and spec.device.type == "cuda":
        torch.cuda.set_device(spec.device)
    groups = join(Config().timeout if spec is None else spec.config.timeout)
    follow_user_collectives(groups.scheduler)
    groups.scheduler.barrier("naught.shard()")

    def mine() -> ShardSpec:
        if complaint is not None:
            raise complaint
        assert spec is not None
        return spec

    spec = agree_on(mine, groups.control)
    groups.trace.follow(groups.rank, spec.device)
    return spec, groups.on(Mesh.configured(groups.size, spec.config))


def agree_on(describe: Callable[[], ShardSpec], control: ControlPlane) -> ShardSpec:
    """Return the spec that `describe` gives if it is the same on all ranks, or raise the same complaint on each."""
    specs: list[ShardSpec] = []

    def mine() -> str:
        specs.append(describe())
        return _digest(list(_facts(specs[0])))

    answers = control.run_on_all_ranks(mine, SHARD_FAILED, ConfigError)
    (spec,) = specs
    if len(set(answers)) > 1:
        raise _difference(control.all_gather_object(list(_facts(spec))))
    spec.differing = _differing_sources(spec, control) if spec.sources else frozenset()
    return spec


def sources_of(
    parameters: list[tuple[str, nn.Parameter]], buffers: list[tuple[str, torch.Tensor]]
) -> dict[int, Source]:
    """Check that the parameters can be sharded, and return the sources of the tensors that have no value yet."""
    sources = {}
    for name, tensor in [*parameters, *buffers]:
        try:
            if (source := source_of(tensor)) is not None:
                sources[id(tensor)] = source
        except ConfigError as error:
            raise ConfigError(f"{name} cannot be sharded: {error}") from None
    for name, parameter in parameters:
        _check_parameter(name, parameter, deferred=id(parameter) in sources)
    _check_overlap(parameters)
    return sources


def _spec(model: Any, optimizer: Any, config: Config) -> ShardSpec:
    models = listed(model, nn.Module, "The model")
    roots = [(str(index) if len(models) > 1 else "", each) for index, each in enumerate(models)]
    parameters = distinct(named for name, root in roots for named in root.named_parameters(name))
    buffers = distinct(named for name, root in roots for named in root.named_buffers(name))
    if not parameters:
        raise ConfigError("The model has no parameters, so there is nothing to shard.")
    for wrapper in (m for root in models for m in root.modules() if type(m).__name__ in _WRAPPERS):
        raise ConfigError(
            f"The model is wrapped in {type(wrapper).__name__}. naught replaces that: pass the bare model."
        )
    for name, parameter in parameters:
        if isinstance(parameter, Sharded) or find_info(parameter) is not None:
            raise UsageError(
                f"{name} is sharded already. Call naught.shard once for each model; models that share parameters "
                "go in one call, as a list."
            )
    kept_views.separate(parameters)
    sources = sources_of(parameters, buffers)
    real = [(name, parameter) for name, parameter in parameters if id(parameter) not in sources]
    optimizers = [] if optimizer is None else listed(optimizer, torch.optim.Optimizer, "The optimizer")
    known = {id(parameter) for _, parameter in parameters}
    for each in optimizers:
        if is_sharded(each):
            raise UsageError(f"This {type(each).__name__} is sharded already. Pass all its models in one call.")
        for parameter in (p for group in each.param_groups for p in group["params"] if id(p) not in known):
            raise foreign(each, parameter)
    device = compute_device(config.device, (parameter.device for _, parameter in real))
    kinds = [(each, kind_of(each, config.elementwise)) for each in optimizers]
    experts = plan_experts(roots, config)
    scopes, dtypes = find_scopes(roots, config.units, experts=experts.modules), choose_dtypes(models, config)
    spec = ShardSpec(config, device, roots, parameters, buffers, sources, kinds, scopes, dtypes, experts=experts)
    if config.tile_tokens:
        check_blocks(roots, "sequence_parallel" if config.sequence_parallel > 1 else "sequence_tile")
    if config.tensor_parallel > 1:
        spec.plan = make_plan(roots, config.tensor_plan, config.tensor_parallel)
        for name in (name for name, each in parameters if id(each) in spec.plan.splits and id(each) in experts.splits):
            raise ConfigError(
                f"tensor_parallel splits {name}, and expert_parallel deals it. Leave the experts out of tensor_plan."
            )
    for each in (each for each, kind in kinds if kind is Kind.TENSORWISE):
        own = {id(p) for group in each.param_groups for p in group["params"]}
        for name, parameter in parameters:
            if id(parameter) in own and (split := spec.splits.get(id(parameter))):
                raise needs_whole(each, name, split)
    return spec


def _differing_sources(spec: ShardSpec, control: ControlPlane) -> frozenset[int]:
    """Each rank compares its own with rank 0's, so that no message grows with the number of ranks."""
    mine = [fingerprint(source) for source in spec.sources.values()]
    first = control.all_gather_object(mine if control.rank == 0 else None)[0] or mine
    differs = torch.tensor([a != b for a, b in zip(mine, first, strict=True)], dtype=torch.float64, device="cpu")
    control.all_reduce(differs)
    return frozenset(itertools.compress(spec.sources, differs.tolist()))


def distinct(named: Iterator[tuple[str, T]]) -> list[tuple[str, T]]:
    first: dict[int, tuple[str, T]] = {}
    for name, tensor in named:
        first.setdefault(id(tensor), (name, tensor))
    return list(first.values())


def _check_parameter(name: str, parameter: nn.Parameter, deferred: bool) -> None:
    if nn.parameter.is_lazy(parameter):
        raise ConfigError(f"{name} belongs to a lazy module and has no shape yet. Run one forward pass before shard.")
    if type(parameter) is not nn.Parameter and not deferred:
        raise ConfigError(
            f"{name} is a {type(parameter).__name__}, whose own behaviour would be lost in a flat buffer. "
            "naught shards plain nn.Parameters, and the frozen weights of linear layers that bitsandbytes or torchao "
            "has quantized. Load this layer without quantization or other wrappers."
        )
    if parameter.is_complex() or parameter.is_quantized or parameter.layout is not torch.strided:
        kind = parameter.dtype if parameter.layout is torch.strided else parameter.layout
        raise ConfigError(f"{name} is a {kind} parameter, which naught does not shard. Store it as dense real numbers.")
    if private.has_accumulation_hooks(parameter):
        raise ConfigError(
            f"{name} has a post-accumulate-grad hook, which would never run: naught takes gradients before they reach "
            "`.grad`. Remove the hook, or use register_hook."
        )


def _check_overlap(parameters: list[tuple[str, nn.Parameter]]) -> None:
    extents = sorted(
        (*address_of(parameter), parameter.nbytes if parameter.is_contiguous() else 1, name)
        for name, parameter in parameters
        if parameter.numel()
    )
    for (device, start, nbytes, name), (next_device, next_start, _, next_name) in itertools.pairwise(extents):
        if device == next_device and next_start < start + nbytes:
            raise ConfigError(
                f"{name} and {next_name} are two parameters in the same memory, and would drift apart. "
                "Tie them by making them one object: `b.weight = a.weight`."
            )


def _facts(spec: ShardSpec) -> Iterator[str]:
    """All that must be the same on every rank, in words."""
    for field in dataclasses.fields(spec.config):
        if field.name not in _LOCAL_FIELDS:
            yield f"{field.name}={getattr(spec.config, field.name)!r}"
    yield f"a device of type {spec.device.type}"
    for kind, tensors in ("parameter", spec.parameters), ("buffer", spec.buffers):
        for name, tensor in tensors:
            traits = ["frozen"] * (kind == "parameter" and not tensor.requires_grad)
            traits += ["deferred"] * (id(tensor) in spec.sources)
            yield f"the {' '.join([*traits, kind])} {name} of shape {tuple(tensor.shape)} and {tensor.dtype}"
    yield from (f"{name} in keep_fp32" for name, each in spec.parameters if id(each) in spec.dtypes.asked)
    for scope in spec.scopes:
        yield f"the unit {scope.name or 'at the root'}"
    names = {id(parameter): name for name, parameter in spec.parameters}
    for key, name in names.items():
        if key in spec.homes or key in spec.splits:
            yield f"{name} on the pipeline ranks {spec.homes.get(key, 'all')}, cut as {spec.splits.get(key)}"
    for optimizer, _ in spec.optimizers:
        for index, group in enumerate(optimizer.param_groups):
            for parameter in group["params"]:
                yield f"{names[id(parameter)]} in group {index} of {type(optimizer).__name__}"


def _digest(facts: list[str]) -> str:
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()


def _difference(facts: list[list[str]]) -> ConfigError:
    rank = next(rank for rank, each in enumerate(facts) if each != facts[0])
    pairs = itertools.zip_longest(facts[0], facts[rank], fillvalue="nothing more")
    first, other = next(pair for pair in pairs if pair[0] != pair[1])
    return ConfigError(
        f"The ranks differ: rank 0 has {first} where rank {rank} has {other}. "
        "Build the same model, optimizer and configuration on every rank."
    )
