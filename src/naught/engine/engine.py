"""The engine: the units, gradients and optimizers of one `shard` call, and the calls that all ranks make on them."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from naught import private
from naught.comm.groups import ProcessGroups
from naught.comm.scheduler import Schedulable
from naught.comm.selection import open_transport
from naught.engine import building, methods, offload
from naught.engine.validation import ShardSpec
from naught.errors import NaughtWarning, UsageError
from naught.hardware import has_native_bf16
from naught.layout import Span
from naught.memory.arena import trim_heap
from naught.optim.scale import Scale
from naught.optim.sharded import ShardedOptimizer
from naught.tensor.parallel import TensorParallel
from naught.zero import full, guard
from naught.zero.backward import Backward
from naught.zero.flat import ParamInfo, tp_shard_of
from naught.zero.forward import Forward
from naught.zero.grad_sync import GradSync
from naught.zero.policy import Policy, master_dtype
from naught.zero.resources import Resources
from naught.zero.unit import closed


def _remarks(policy: Policy) -> Iterator[str]:
    if policy.config.precision == "bf16" and not has_native_bf16(policy.device):
        yield (
            f'This {policy.device.type.upper()} has no bf16 instructions, so precision="bf16" may be many times '
            'slower than "fp32".'
        )
    for name, reason in policy.idle_options().items():
        yield f"{name} changes nothing in this job, because {reason}."


class Engine:
    """`units` and `flats` are those that this rank holds. `infos` has every parameter, on other pipeline ranks too."""

    def __init__(self, spec: ShardSpec, groups: ProcessGroups) -> None:
        self.config, self.groups, self.roots = spec.config, groups, spec.roots
        self.closed = False
        self.skipped = 0
        self.pipeline: Any = None  # what runs the model, if it is cut
        transport, hosts = open_transport(spec.config.transport, groups, spec.device)
        policy = Policy(spec.config, groups.size, spec.device, transport.shares_weights, hosts)
        offload.check_disk(spec, policy, groups)
        self.resources = resources = Resources(policy, groups, transport)
        self.scale = Scale.of(spec.config)
        self._all_units = building.lay_out(spec, resources)
        self.units = [unit for unit in self._all_units if unit.here]
        self.homes = spec.homes
        self.flats = [flat for unit in self.units for flat in unit.flats]
        self.infos = {id(info.parameter): info for unit in self._all_units for info in unit.infos}
        self._unit_of = {id(info.parameter): unit for unit in self._all_units for info in unit.infos}
        self.backward = Backward(self.units, resources)
        self.forward = Forward(resources, self.backward)
        self.grad_sync = GradSync(list(self.infos.values()), self.backward, resources)
        self._verdict: tuple[int, ParamInfo | None] = (0, None)  # a settlement, and a non-finite gradient in it
        self._subjects: list[Schedulable] = [*self.units, *self.backward.gradients.values()]
        for subject in self._subjects:
            groups.scheduler.enroll(subject)
        groups.world.engines += 1
        self._number = groups.world.engines
        for remark in _remarks(policy):
            warnings.warn(remark, NaughtWarning, stacklevel=1)
        try:
            self._take_over(spec)
        except Exception as error:
            groups.control.abort(error)
            raise
        self.barrier("the end of naught.shard()")
        for each in resources.transports:
            each.sent = 0

    def _take_over(self, spec: ShardSpec) -> None:
        resources, roots = self.resources, [root for _, root in spec.roots]
        earlier = {info: grad for info in self.infos.values() if (grad := info.parameter.grad) is not None}
        building.allocate(self.flats, resources)
        if spec.optimizers:
            building.reserve_gradients(self.flats, resources)
        for info in self.infos.values():
            info.engine = self
            guard.register(info)
        with torch.no_grad():
            for unit in self._all_units:
                building.load(unit, spec)
            building.load_buffers(spec, resources)
        trim_heap()
        self.backward.attach(self.infos.values())
        self.forward.attach(roots, spec.scopes, self._unit_of)
        self.tensor = TensorParallel(spec.plan, roots, spec.scopes, self.infos, resources) if spec.plan else None
        self.recompute = offload.start_recompute(spec, self.forward, self._unit_of, resources)
        methods.install(roots, self.infos, self.grad_sync)
        self.optimizers = [ShardedOptimizer(optimizer, kind, self) for optimizer, kind in spec.optimizers]
        for optimizer in self.optimizers:
            for flat in dict.fromkeys(
                info.flat for info in optimizer.groups() if info.flat.trainable and info.flat.here
            ):
                self.backward.gradients[flat].allocate()
        for info, grad in earlier.items():
            if info.flat.here:
                grad = tp_shard_of(grad, info.split).to(resources.device, info.flat.dtype)
                self.backward.add(info, grad, info.placement.gain)

    @property
    def scale(self) -> Scale:
        return self._scale

    @scale.setter
    def scale(self, scale: Scale) -> None:
        self._scale = scale
        self.resources.loss_scale = scale.value

    @contextlib.contextmanager
    def scaled(self, scale: float) -> Iterator[None]:
        """Say that backward passes in this block start from `scale` times their loss."""
        world = self.groups.world
        outer, world.loss_scale = world.loss_scale, scale
        try:
            yield
        finally:
            world.loss_scale = outer

    def check_open(self) -> None:
        if self.closed:
            raise closed("this model")

    def _named(self, call: str) -> str:
        """Tell this engine's calls from another's, where a process has several."""
        return call if self._number == 1 else f"{call} (sharded model {self._number})"

    def barrier(self, call: str) -> None:
        """Serve this rank's shard until all ranks are in `call`."""
        self.check_open()
        self.resources.scheduler.barrier(self._named(call))
        self._come_to_rest()

    def finalize(self, call: str) -> None:
        """Meet, with every gradient reduced."""
        self.check_open()
        self.grad_sync.finalize(self._named(call))
        self._come_to_rest()

    def _come_to_rest(self) -> None:
        """After a meeting the weights may be read or changed, so none may be on their way or kept gathered."""
        self.backward.residency.release_idle()
        for flat in self.flats:
            flat.await_copy()

    def step(self, optimizer: ShardedOptimizer) -> None:
        with self.groups.trace.span("step", type(optimizer.optimizer).__name__):
            self._step(optimizer)
        self.groups.trace.write()

    def _step(self, optimizer: ShardedOptimizer) -> None:
        self.forward.unwind()
        group_of = optimizer.groups()
        index = self.optimizers.index(optimizer)
        self.finalize(f"optimizer[{index}].step()" if len(self.optimizers) > 1 else "optimizer.step()")
        self.backward.stepped()
        group_of = {info: group for info, group in group_of.items() if self.grad_sync.tally(info).used}
        if not group_of or self._must_skip(group_of):
            return
        if lent := [info.name for info in group_of if info.lent]:
            raise UsageError(f"optimizer.step() would change {lent[0]} inside naught.gathered. End the block first.")
        try:
            optimizer.apply(group_of)
        except Exception as error:
            self.groups.control.abort(error)
            raise
        self.changed(group_of)

    def _must_skip(self, infos: Iterable[ParamInfo]) -> bool:
        """Whether a gradient is not finite. All optimizers of one engine skip together, and it counts once."""
        if self._verdict[0] == self.grad_sync.settlements:
            return self._verdict[1] is not None and (
                self._verdict[1] not in infos or self._non_finite(infos) is not None
            )
        culprit = self._non_finite(info for optimizer in self.optimizers for info in optimizer.groups())
        self._verdict = self.grad_sync.settlements, culprit
        before, self.scale = self.scale.value, self.scale.after(overflow=culprit is not None)
        if culprit is not None:
            self.skipped += 1
            lowered = f" The loss scale falls to {self.scale.value:g}." * (self.scale.value < before)
            warnings.warn(
                f"The gradient of {culprit.name} is not finite, so all ranks skipped this step "
                f"({self.skipped} so far).{lowered}",
                NaughtWarning,
                stacklevel=7,
            )
        return culprit is not None

    def _non_finite(self, infos: Iterable[ParamInfo]) -> ParamInfo | None:
        return next((info for info in infos if not math.isfinite(self.grad_sync.tally(info).square)), None)

    def changed(self, infos: Iterable[ParamInfo]) -> None:
        """End a call that has written weights: no rank may read a shared copy before all have written theirs."""
        with private.unguarded():
            torch.autograd.graph.increment_version([info.parameter for info in infos])
        if self.resources.policy.one_copy and self.groups.size > 1:
            self.groups.scheduler.shard_group_barrier(self._named("the end of a write to the weights"))

    def full_weight(self, info: ParamInfo, device: torch.device | None) -> torch.Tensor | None:
        """A whole parameter at master precision. The ranks must have met."""
        precise = info.flat.precise
        # Another pipeline rank does not know whether there is a master.
        dtype = precise.dtype if self.groups.mesh.pipeline == 1 else master_dtype(info.flat.dtype)
        return full.assemble(info, full.reader(info, precise), dtype, device)

    def full_gradient(self, info: ParamInfo) -> torch.Tensor | None:
        """A parameter's whole gradient, which must be settled."""

        def read(span: Span, out: torch.Tensor) -> None:
            self.backward.gradients[info.flat].read(info, span, out)

        used = self.has_gradient(info)
        return full.assemble(info, read, master_dtype(info.flat.dtype), self.resources.device) if used else None

    def share_buffers(self) -> None:
        """Give a pipeline's ranks each saved buffer from the one that runs its module. The ranks must have met."""
        for _, root in self.roots if self.groups.pipeline.size > 1 else ():
            saved = {id(value) for value in root.state_dict(keep_vars=True).values()}
            for module in root.modules():
                for buffer in module.buffers(recurse=False):
                    if id(buffer) in saved and id(module) in self.homes and buffer.layout is torch.strided:
                        home = min(self.homes[id(module)])
                        buffer.data.copy_(full.broadcast(self.resources.pipeline, buffer, buffer.device, home))

    @contextlib.contextmanager
    def lending(self, infos: Sequence[ParamInfo]) -> Iterator[None]:
        """Let the user hold private, whole copies as plain parameters. The lowest rank that changes one wins."""
        self.barrier("naught.gathered()")
        first = [info for info in infos if not info.lent]
        for info in infos:
            info.lent += 1
        try:
            for info in first:
                info.parameter.__class__ = torch.nn.Parameter
                with torch.inference_mode(False):
                    info.parameter.data = self._compute_weight(info)
            yield
            self._take_writes(first)
        finally:
            for info in infos:
                info.lent -= 1
            for info in first:
                self._unit_of[id(info.parameter)].take_back(info)
            self.backward.attach(first)

    def _compute_weight(self, info: ParamInfo) -> torch.Tensor:
        flat, policy = info.flat, self.resources.policy
        exact = policy.resident and not policy.quantizes_weights(flat.dtype)
        if flat.full is not None and exact and self.groups.mesh.data_only:
            return info.view(flat.full).clone()
        weight = full.assemble(info, full.reader(info, flat.weights), flat.dtype, self.resources.device)
        assert weight is not None
        return weight

    @torch.no_grad()
    def _take_writes(self, infos: Sequence[ParamInfo]) -> None:
        self.barrier("the end of naught.gathered()")
        mine: list[bool | None] = []
        for info in infos:
            now, before = info.parameter.detach(), self._compute_weight(info)
            fits = (now.shape, now.dtype, now.device) == (before.shape, before.dtype, before.device)
            mine.append(not torch.allclose(now, before, 0, 0, equal_nan=True) if fits else None)
        everyones = list(zip(*self.groups.world.control.all_gather_object(mine), strict=True))
        for info in (info for info, writes in zip(infos, everyones, strict=True) if None in writes):
            raise UsageError(
                f"{info.name} was given another shape, dtype or device inside naught.gathered, so nothing was written. "
                "Write with copy_, and resize a model before naught.shard."
            )
        written = {info: writes.index(True) for info, writes in zip(infos, everyones, strict=True) if any(writes)}
        for info, rank in written.items():
            full.scatter_from(info, info.parameter.detach(), rank, changes_only=True)
        self.changed(written)

    # What a parameter's guard asks for.

    def borrow(self, info: ParamInfo) -> torch.Tensor:
        unit = self._unit_of[id(info.parameter)]
        self.backward.notice()
        self.backward.residency.gather(unit)
        return unit.borrow(info)

    def saving(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self.resources.policy.resident else self.backward.residency.saving(False)

    def assign(self, info: ParamInfo, value: torch.Tensor) -> None:
        value = value.detach().to(master_dtype(info.flat.dtype), copy=type(value) is not torch.Tensor)
        value = value.expand(info.full_shape)
        self.barrier(f"a write to {info.name}")
        full.scatter_from(info, value)
        self.changed([info])

    def has_gradient(self, info: ParamInfo) -> bool:
        return self.grad_sync.tally(info).used

    def drop_gradient(self, info: ParamInfo, to_none: bool) -> None:
        if not self.closed:
            self.grad_sync.drop([info], to_none, one_of_many=True)

    def close(self) -> None:
        if self.closed:
            return
        self.forward.unwind()
        try:
            if not self.groups.control.failure:
                self.barrier("naught.close()")
                self.resources.finish_reductions()
        finally:
            self.closed = True
            self.groups.scheduler.dismiss(self._subjects)
            parts: list[Any] = [self.forward, self.backward, *(each.update for each in self.optimizers)]
            for part in filter(None, [*parts, *self._all_units, self.recompute, self.tensor, self.pipeline]):
                part.close()
            self.resources.close()
            self.groups.trace.write(wait=True)
