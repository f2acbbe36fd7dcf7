"""The models and optimizers of one call, sharded or plain, with their checkpoint keys."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from naught.checkpoint.state.shards import placement_of
from naught.comm.control import ControlPlane
from naught.engine.engine import Engine
from naught.engine.validation import listed
from naught.errors import UsageError
from naught.mesh import Mesh
from naught.optim.kinds import inner_optimizers
from naught.optim.lockstep import LockstepUpdate
from naught.optim.update import Update
from naught.weights.cell import NO_VALUE, cell_of
from naught.zero.flat import ParamInfo
from naught.zero.guard import Sharded, find_info

EXTRA_STATE = "_extra_state"  # how torch ends the name of what `get_extra_state` returns
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def plain_name(name: str) -> str:
    """A name without the level that torch.compile adds."""
    return re.sub(r"(^|(?<=\.))_orig_mod\.", "", name)


def key_of(index: int, name: str) -> str:
    """The key of a parameter or buffer of the model with this index."""
    return f"model/{index}/{name}"


@dataclass(eq=False)
class Weight:
    """One parameter, however many names it has."""

    name: str  # the first
    key: str
    parameter: nn.Parameter
    info: ParamInfo | None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.parameter.shape) if self.info is None else placement_of(self.info).shape

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the master weight if there is one, else of the parameter."""
        return self.parameter.dtype if self.info is None else self.info.flat.precise.dtype

    @property
    def given_dtype(self) -> torch.dtype:
        return self.parameter.dtype if self.info is None else self.info.given_dtype


@dataclass
class Model:
    module: nn.Module
    weights: dict[str, Weight]  # under each of their names
    buffers: dict[str, Any]  # all else that its state_dict has
    listed: list[str]  # the names in its state_dict
    engine: Engine | None


class Stateful:
    """The models and optimizers that `save`, `load` or `export` was given."""

    def __init__(self, model: Any, optimizer: Any, call: str) -> None:
        """Wait for the other ranks to enter `call`. If no model is sharded, no other rank takes part."""
        self.call = call
        self._modules = listed(model, nn.Module, "The model")
        self.optimizers = [] if optimizer is None else listed(optimizer, torch.optim.Optimizer, "The optimizer")
        if not self._modules:
            raise UsageError(f"{call} got an empty list of models.")
        infos = [find_info(parameter) for module in self._modules for parameter in module.parameters()]
        self.engines: list[Engine] = list(dict.fromkeys(info.engine for info in infos if info is not None))
        self.control = self.engines[0].groups.world.control if self.engines else ControlPlane(None)
        self.rank, self.size = self.control.rank, self.control.size
        self.weights: dict[int, Weight] = {}
        self.models: list[Model] = []
        for engine in self.engines:
            engine.follow_changes(True)
        self.barrier()
        for engine in self.engines:
            engine.share_buffers()

    @property
    def mesh(self) -> list[int]:
        """The numbers of data, pipeline and tensor ranks."""
        mesh = self.engines[0].groups.mesh if self.engines else Mesh()
        return [mesh.readers, mesh.pipeline, mesh.tensor]

    def barrier(self) -> None:
        for engine in self.engines:
            engine.barrier(f"{self.call} with {len(self._modules)} model(s) and {len(self.optimizers)} optimizer(s)")

    def run_on_all_ranks(self, work: Callable[[], Any], failed: str) -> list[Any]:
        """`ControlPlane.run_on_all_ranks`, for work that reads or writes the models' tensors."""
        with torch.inference_mode(False), torch.no_grad():
            return self.control.run_on_all_ranks(work, failed)

    def survey(self) -> None:
        """Fill in `models` and `weights`."""
        self.models = [self._survey(index, module) for index, module in enumerate(self._modules)]
        for optimizer in (each for outer in self.optimizers for each in (outer, *self.inner(outer).values())):
            if any(id(each) not in self.weights for group in optimizer.param_groups for each in group["params"]):
                raise UsageError(
                    f"{type(optimizer).__name__} holds a parameter that is not in the model. Pass all the models that "
                    f"it trains to {self.call} as a list."
                )

    def _survey(self, index: int, module: nn.Module) -> Model:
        module = module.module if isinstance(module, _WRAPPERS) else module
        parameters = {id(parameter): (name, parameter) for name, parameter in module.named_parameters()}
        state = {plain_name(name): value for name, value in module.state_dict(keep_vars=True).items()}
        shown = {id(value) for value in state.values()}
        hidden = {plain_name(name): value for name, value in parameters.values() if id(value) not in shown}
        model = Model(module, {}, {}, list(state), None)
        for name, value in (state | hidden).items():
            if id(value) not in parameters:
                model.buffers[name] = value
                continue
            info = find_info(value)
            self._check(name, value, info)
            model.weights[name] = self.weights.setdefault(id(value), Weight(name, key_of(index, name), value, info))
            model.engine = model.engine or (None if info is None else info.engine)
        return model

    def _check(self, name: str, parameter: nn.Parameter, info: ParamInfo | None) -> None:
        if info is not None:
            if info.lent:
                raise UsageError(f"{self.call} was called inside naught.gathered, which holds {name}. End the block.")
        elif isinstance(parameter, Sharded):
            raise UsageError(f"The sharded model that {name} belongs to was deleted, and its weights with it.")
        elif nn.parameter.is_lazy(parameter):
            raise UsageError(f"{name} belongs to a lazy module and has no shape yet. Run one forward pass first.")
        elif parameter.is_meta or cell_of(parameter) is not None:
            raise UsageError(f"{self.call} cannot use {name}: {NO_VALUE}")
        elif type(parameter.data) is not torch.Tensor or parameter.layout is not torch.strided:
            raise UsageError(f"{name} is a {type(parameter).__name__}, but {self.call} takes dense, plain parameters.")

    def omit(self, weights: Iterable[Weight]) -> None:
        """Go on as if the models and optimizers did not have these parameters."""
        for weight in weights:
            del self.weights[id(weight.parameter)]
        for model in self.models:
            model.weights = {name: each for name, each in model.weights.items() if id(each.parameter) in self.weights}

    def inner(self, optimizer: torch.optim.Optimizer) -> dict[str, torch.optim.Optimizer]:
        """The optimizers inside this one, if it runs in lockstep or is not sharded. Each has a record of its own."""
        sharded = [
            each.update for engine in self.engines for each in engine.optimizers.all if each.optimizer is optimizer
        ]
        return inner_optimizers(optimizer) if all(isinstance(each, LockstepUpdate) for each in sharded) else {}

    def members(self, optimizer: torch.optim.Optimizer) -> Iterator[tuple[int, Weight]]:
        """Each parameter of an optimizer, with the number of its group."""
        for index, group in enumerate(optimizer.param_groups):
            yield from ((index, self.weights[id(each)]) for each in group["params"] if id(each) in self.weights)

    def update_of(self, optimizer: torch.optim.Optimizer) -> Update | None:
        """The `Update` that holds a sharded optimizer's state, or None for a plain optimizer."""
        for sharded in (each for engine in self.engines for each in engine.optimizers.all):
            if sharded.optimizer is optimizer:
                sharded.group_of()  # registers parameters that were added since
                sharded.commit_state()
                return sharded.update
            if isinstance(sharded.update, LockstepUpdate) and (inner := sharded.update.of(optimizer)) is not None:
                return inner
        return None

    @property
    def device(self) -> torch.device:
        if self.engines:
            return self.engines[0].device
        devices = [weight.parameter.device for weight in self.weights.values()]
        return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))
