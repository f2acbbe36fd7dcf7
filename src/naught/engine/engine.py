"""The engine of one `shard` call: it assembles the parts, holds them together, and takes them apart again."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

from naught import private
from naught.comm.groups import ProcessGroups
from naught.engine import building, changes, methods, offload
from naught.engine.validation import ShardSpec
from naught.errors import NaughtError, NaughtWarning
from naught.experts.parallel import ExpertParallel
from naught.hardware import has_native_bf16
from naught.memory.arena import trim_heap
from naught.optim.kinds import kind_of
from naught.optim.step import Optimizers
from naught.patching import Patches
from naught.proxy import kept_views
from naught.proxy.access import TensorAccess
from naught.proxy.assigned_data import AssignedData
from naught.sequence.parallel import SequenceParallel
from naught.tensor.parallel import TensorParallel
from naught.zero import forward_writes, full, guard
from naught.zero.backward import BackwardHooks
from naught.zero.communicators import Communicators, ShardGroup
from naught.zero.flat import ParamInfo, tp_shard_of
from naught.zero.forward import ForwardHooks
from naught.zero.policy import Policy
from naught.zero.precision import Casts
from naught.zero.states import ModelStates
from naught.zero.stores import Stores
from naught.zero.unit import Unit
from naught.zero.weights import WeightAccess


class Executor(Protocol):
    """Runs the micro-batches of `naught.forward_backward`, and returns their losses' mean."""

    def run(self, loss_fn: Callable[[Any], Any], batches: Sequence[Any]) -> torch.Tensor: ...

    def close(self) -> None: ...


def _remarks(policy: Policy) -> Iterator[str]:
    if policy.config.precision == "bf16" and not has_native_bf16(policy.device):
        yield (
            f'This {policy.device.type.upper()} has no bf16 instructions, so precision="bf16" may be many times '
            'slower than "fp32".'
        )
    for name, reason in policy.idle_options().items():
        yield f"{name} changes nothing in this job, because {reason}."


class Engine:
    def __init__(self, spec: ShardSpec, groups: ProcessGroups) -> None:
        self.config, self.device, self.groups = spec.config, spec.device, groups
        self.roots, self._homes, self._dealt = spec.roots, spec.homes, spec.experts.modules
        shard_group = ShardGroup.open(spec.config, groups, spec.device)
        offload.check_disk(spec, shard_group)
        self.comms, stores = Communicators(shard_group), Stores(shard_group.policy)
        self.states = ModelStates(building.lay_out(spec, self.comms, stores), self.comms, stores)
        self.forward, self.backward = ForwardHooks(self.states), BackwardHooks(self.states)
        self.casts = Casts(spec.device)
        self.weights = WeightAccess(self.states, self.backward)
        self.tensors = TensorAccess(self.states, self.forward)
        self.assigned = AssignedData()
        self.views = kept_views.KeptViews(self.states, self.assigned, lambda: [root for _, root in self.roots])
        self.optimizers = Optimizers(self.states, self.forward)
        self.pipeline: Executor | None = None
        self._patches, self._watcher = Patches(), changes.Watcher(self.follow_changes)
        for remark in _remarks(shard_group.policy):
            warnings.warn(remark, NaughtWarning, stacklevel=1)
        try:
            self._take_over(spec)
        except Exception as error:
            groups.control.abort(error)
            raise
        self.barrier("the end of naught.shard()")
        for transport in self.comms.transports:
            transport.reset_count()

    def _take_over(self, spec: ShardSpec) -> None:
        """Move the model's weights into the flat buffers, and hook the model and its optimizers."""
        states, roots = self.states, [root for _, root in spec.roots]
        earlier = self._load(spec, states.all_units)
        self.forward.attach(roots, spec.scopes)
        self.tensor = TensorParallel(spec.plan, roots, spec.scopes, states.infos, self.comms) if spec.plan else None
        self.experts = ExpertParallel(spec.experts, states) if spec.experts.sets else None
        self._hook(spec)
        self.recompute = offload.start_recompute(spec, self.forward, states)
        self.sequence = SequenceParallel(spec.roots, self.forward, states) if spec.config.tile_tokens else None
        for optimizer, kind in spec.optimizers:
            for flat in dict.fromkeys(info.flat for info in self.optimizers.add(optimizer, kind).group_of()):
                if flat.trainable and flat.here:
                    states.grad_sync.buffers[flat].allocate()
        self._add_gradients(earlier)
        states.follow_changes = self.follow_changes
        states.after_write = self.views.after_write
        self.forward.before_pass = self._before_pass

    def _load(self, spec: ShardSpec, units: Sequence[Unit]) -> dict[ParamInfo, torch.Tensor]:
        """Move these units' weights into their flat buffers. Return the gradients that the parameters had."""
        infos = [info for unit in units for info in unit.infos]
        earlier = {info: grad for info in infos if (grad := info.parameter.grad) is not None}
        places = kept_views.places_of(infos)
        building.allocate(self.states, units, with_gradients=bool(spec.optimizers))
        for info in infos:
            guard.register(info, self)
        with torch.no_grad():
            for unit in units:
                building.load(unit, spec, self.comms.world)
        self.backward.attach(infos)
        self.views.make_live(places, "before naught.shard")
        with torch.no_grad():
            building.load_buffers(spec, self.comms.world)
        trim_heap()
        with private.unguarded():
            forward_writes.check_views(infos)
        return earlier

    def _hook(self, spec: ShardSpec) -> None:
        roots = [root for _, root in spec.roots]
        self.casts.attach(roots, spec.scopes, spec.dtypes)
        self._patches.close()
        elsewhere = {key for key, homes in self._homes.items() if len(homes) < self.groups.pipeline.size}
        methods.install(roots, self.states, elsewhere, self._patches)
        self._watcher.watch(roots)

    def _add_gradients(self, earlier: Mapping[ParamInfo, torch.Tensor]) -> None:
        for info, grad in earlier.items():
            if info.flat.here:
                grad = tp_shard_of(grad, info.split).to(self.device, info.flat.dtype)
                self.states.grad_sync.add(info, grad, info.placement.gain)

    def _before_pass(self) -> None:
        self.assigned.check()
        if self._watcher.changed:
            self.follow_changes(True, optional=not torch.is_grad_enabled())

    def follow_changes(self, look: bool, optional: bool = False) -> None:
        """Shard the parameters and hook the modules that have been added. See Note [New parameters]."""
        if self.closed or not (look or self._watcher.changed):
            return
        roots = [root for _, root in self.roots]
        new_modules = self._watcher.new_modules(roots)
        if not new_modules and all(guard.find_info(each) is not None for root in roots for each in root.parameters()):
            self._watcher.changed = False
            return
        spec = changes.addition(self.roots, new_modules, self.states, self._dealt)
        if spec.parameters:
            if optional and changes.usable_as_given(spec):
                return
            changes.agree(spec, self.states)
            try:
                with torch.inference_mode(False):
                    self.states.add(units := building.lay_out(spec, self.comms, self.states.stores))
                    self._add_gradients(self._load(spec, units))
            except Exception as error:
                self.groups.control.abort(error)
                raise
            self.barrier("the end of the sharding of new parameters")
        self.forward.attach(roots, spec.scopes)
        self._hook(spec)

    def extend(self, models: Sequence[torch.nn.Module], optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Shard what is new in `models`, which may lie around this engine's or beside them, and new optimizers."""
        inside = {module for _, root in self.roots for module in root.modules()}
        before = self.roots
        self.roots = [*before, *(("", model) for model in models if model not in inside)]
        try:
            self.follow_changes(True)
        except NaughtError:
            self.roots = before
            raise
        for optimizer in optimizers:
            self.add_optimizer(optimizer)

    @property
    def closed(self) -> bool:
        return self.states.closed

    def barrier(self, call: str) -> None:
        self.states.barrier(call)
        self.assigned.check()

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Shard an optimizer that was built after the model was. All ranks call it."""
        self.follow_changes(False)
        self.barrier(f"the sharding of {type(optimizer).__name__}")
        self.optimizers.add(optimizer, kind_of(optimizer, self.config.elementwise))

    def set_pipeline(self, pipeline: Executor) -> None:
        self.pipeline = pipeline

    def share_buffers(self) -> None:
        """Give a pipeline's ranks each saved buffer from the one that runs its module. It follows a barrier."""
        for _, root in self.roots if self.groups.pipeline.size > 1 else ():
            saved = {id(value) for value in root.state_dict(keep_vars=True).values()}
            for module in root.modules():
                for buffer in module.buffers(recurse=False):
                    if id(buffer) in saved and id(module) in self._homes and buffer.layout is torch.strided:
                        home = min(self._homes[id(module)])
                        buffer.data.copy_(full.broadcast(self.comms.pipeline, buffer, buffer.device, home))

    def begin_load(self, infos: Sequence[ParamInfo]) -> None:
        """Prepare for a checkpoint to overwrite these parameters' shards. All ranks call it, and then `end_load`."""
        self.states.finalize("naught.load()")
        self.states.zero_grad(infos, to_none=True)

    def end_load(self, infos: Sequence[ParamInfo]) -> None:
        for flat in self.states.flats:
            flat.start_all_gather()
        self.states.end_write(infos, all_gathering=True)

    def resume(self, skipped: int, passes: int | None, loss_scale: Mapping[str, Any] | None) -> None:
        """Restore the counters that a checkpoint has."""
        self.optimizers.resume(skipped)
        self.states.grad_sync.resume(passes or 1)
        self.states.scaler.load_state_dict(loss_scale)

    def close(self) -> None:
        if self.closed:
            return
        self.forward.unwind()
        try:
            if not self.groups.control.failure:
                self.barrier("naught.close()")
                self.states.grad_sync.wait()
        finally:
            parts = self.forward, self.backward, self.optimizers, self.recompute, self.casts, self.tensor, self.pipeline
            for part in (self.sequence, *parts, self.experts, self._patches, self.tensors, self.states):
                if part is not None:
                    part.close()
            self.groups.trace.write(wait=True)
