"""Checks what `shard` was given, on all ranks together, before anything is changed."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from naught import private, trace
from naught.comm.control import name_ranks
from naught.comm.peers import Peers, join
from naught.config import Config, configured
from naught.errors import ConfigError, NaughtError, UsageError
from naught.hardware import compute_device
from naught.mesh import Mesh, Placement, Split
from naught.optim.kinds import Kind, kind_of
from naught.optim.sharded import foreign, is_sharded, needs_whole
from naught.tensor.plan import Plan, make_plan
from naught.weights import Source, address_of, fingerprint, source_of
from naught.zero.guard import Sharded, find_slot
from naught.zero.partition import Scope, find_scopes

T = TypeVar("T")
# These may differ between ranks, or are compared by their effects.
_LOCAL_FIELDS = {"device", "units", "offload_folder", "timeout", "tensor_plan"}
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "DeepSpeedEngine")


@dataclass
class Order:
    """What to shard, and how. It describes the whole model, and is the same on every rank.

    `homes` gives the pipeline ranks that hold a parameter, by its id; all of them hold one that is missing. A rank
    keeps no memory for the others, and `engine.units` leaves them out. Homes of one parameter add their gradients
    up when these are settled. By a module's id, `homes` says where it runs, so whose buffers are the true ones.
    """

    config: Config
    device: torch.device
    roots: list[tuple[str, nn.Module]]  # each with the prefix of its names
    parameters: list[tuple[str, nn.Parameter]]
    buffers: list[tuple[str, torch.Tensor]]
    sources: dict[int, Source]  # by id, for tensors that have no value yet
    optimizers: list[tuple[torch.optim.Optimizer, Kind]]
    scopes: list[Scope]
    differing: frozenset[int] = frozenset()  # the ids whose source is not the same on all ranks, so rank 0 must send
    homes: dict[int, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    plan: Plan | None = None  # of tensor parallelism
    cut: Any = None  # a pipeline's chunks

    @property
    def splits(self) -> Mapping[int, Split]:
        """Tensor rank 0's piece of each parameter that is split, by its id."""
        return {} if self.plan is None else self.plan.splits

    def placement(self, parameter: nn.Parameter, peers: Peers) -> Placement:
        homes, split = self.homes.get(id(parameter), range(peers.mesh.pipeline)), self.splits.get(id(parameter))
        return Placement(peers.mesh, peers.position, tuple(sorted(homes)), split and split.of_rank(peers.tensor.rank))


def listed(given: Any, kind: type[T], what: str) -> list[T]:
    """One object or a list of them, as a list."""
    items = list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise ConfigError(f"{what} must be a {kind.__name__} or a list of them, not a {type(item).__name__}.")
    return list({id(item): item for item in items}.values())


def admit(
    model: Any, optimizer: Any, config: Config | None, fields: Mapping[str, Any], arrange: Callable[[Order], None]
) -> tuple[Order, Peers]:
    """Return the order and this rank's shard group, or raise the same complaint on every rank.

    `arrange` fills in the order's `homes`.
    """
    order: Order | None = None
    complaint: NaughtError | None = None
    try:
        order = _order(model, optimizer, configured(config, fields))
        arrange(order)
        trace.begin()
    except NaughtError as error:
        complaint = error
    if order is not None and order.device.type == "cuda":
        torch.cuda.set_device(order.device)
    peers = join(Config().timeout if order is None else order.config.timeout)
    peers.conductor.meet("naught.shard()")
    facts = [] if order is None else list(_facts(order))
    recipes = [] if order is None else [fingerprint(source) for source in order.sources.values()]
    answers = peers.control.share([complaint and str(complaint), _digest(facts), recipes])
    if complaint is not None:
        raise complaint
    assert order is not None
    if ranks := [rank for rank, answer in enumerate(answers) if answer[0]]:
        raise ConfigError(f"naught.shard failed on {name_ranks(ranks)}: {answers[ranks[0]][0]}")
    if len({answer[1] for answer in answers}) > 1:
        raise _difference(peers.control.share(facts))
    by_tensor = zip(order.sources, *(answer[2] for answer in answers), strict=True)
    order.differing = frozenset(key for key, *prints in by_tensor if len(set(prints)) > 1)
    peers.trace.follow(peers.rank, order.device)
    config = order.config
    return order, peers.on(Mesh.of(peers.size, config.pipeline_parallel, config.tensor_parallel, config.replicas))


def _order(model: Any, optimizer: Any, config: Config) -> Order:
    models = listed(model, nn.Module, "The model")
    roots = [(str(index) if len(models) > 1 else "", each) for index, each in enumerate(models)]
    parameters = _distinct(named for name, root in roots for named in root.named_parameters(name))
    buffers = _distinct(named for name, root in roots for named in root.named_buffers(name))
    if not parameters:
        raise ConfigError("The model has no parameters, so there is nothing to shard.")
    for wrapper in (m for root in models for m in root.modules() if type(m).__name__ in _WRAPPERS):
        raise ConfigError(
            f"The model is wrapped in {type(wrapper).__name__}. naught replaces that: pass the bare model."
        )
    for name, parameter in parameters:
        if isinstance(parameter, Sharded) or find_slot(parameter) is not None:
            raise UsageError(
                f"{name} is sharded already. Call naught.shard once for each model; models that share parameters "
                "go in one call, as a list."
            )
    sources = {}
    for name, tensor in [*parameters, *buffers]:
        try:
            if (source := source_of(tensor)) is not None:
                sources[id(tensor)] = source
        except ConfigError as error:
            raise ConfigError(f"{name} cannot be sharded: {error}") from None
    real = [(name, parameter) for name, parameter in parameters if id(parameter) not in sources]
    for name, parameter in parameters:
        _check_parameter(name, parameter, deferred=id(parameter) in sources)
    _check_overlap(parameters)
    optimizers = [] if optimizer is None else listed(optimizer, torch.optim.Optimizer, "The optimizer")
    known = {id(parameter) for _, parameter in parameters}
    for each in optimizers:
        if is_sharded(each):
            raise UsageError(f"This {type(each).__name__} is sharded already. Pass all its models in one call.")
        for parameter in (p for group in each.param_groups for p in group["params"] if id(p) not in known):
            raise foreign(each, parameter)
    device = compute_device(config.device, (parameter.device for _, parameter in real))
    kinds = [(each, kind_of(each, config.elementwise)) for each in optimizers]
    order = Order(config, device, roots, parameters, buffers, sources, kinds, find_scopes(roots, config.units))
    if config.tensor_parallel > 1:
        order.plan = make_plan(roots, config.tensor_plan, config.tensor_parallel)
        for each in (each for each, kind in kinds if kind is not Kind.ELEMENTWISE):
            split = {id(p) for group in each.param_groups for p in group["params"] if id(p) in order.splits}
            for name in (name for name, parameter in parameters if id(parameter) in split):
                raise needs_whole(each, name)
    return order


def _distinct(named: Iterator[tuple[str, T]]) -> list[tuple[str, T]]:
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
            "naught shards plain nn.Parameters: load the model without quantization or other wrappers."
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


def _facts(order: Order) -> Iterator[str]:
    """All that must be the same on every rank, in words."""
    for field in dataclasses.fields(order.config):
        if field.name not in _LOCAL_FIELDS:
            yield f"{field.name}={getattr(order.config, field.name)!r}"
    yield f"a device of type {order.device.type}"
    for kind, tensors in ("parameter", order.parameters), ("buffer", order.buffers):
        for name, tensor in tensors:
            traits = ["frozen"] * (kind == "parameter" and not tensor.requires_grad)
            traits += ["deferred"] * (id(tensor) in order.sources)
            yield f"the {' '.join([*traits, kind])} {name} of shape {tuple(tensor.shape)} and {tensor.dtype}"
    for scope in order.scopes:
        yield f"the unit {scope.name or 'at the root'}"
    names = {id(parameter): name for name, parameter in order.parameters}
    for key, name in names.items():
        if key in order.homes or key in order.splits:
            yield f"{name} on the pipeline ranks {order.homes.get(key, 'all')}, cut as {order.splits.get(key)}"
    for optimizer, _ in order.optimizers:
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
