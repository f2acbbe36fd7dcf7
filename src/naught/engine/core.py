"""The engine: the units, gradients and optimizers of one `shard` call, and the calls that all ranks make on them."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from naught import private
from naught.comm.choice import open_transport
from naught.comm.conductor import Subject
from naught.comm.peers import Peers
from naught.engine import building, methods, offload
from naught.engine.admission import Order
from naught.errors import NaughtWarning, UsageError
from naught.hardware import has_native_bf16
from naught.layout import Span
from naught.memory.arena import trim_heap
from naught.optim.scale import Scale
from naught.optim.sharded import ShardedOptimizer
from naught.tensor.parallel import TensorParallel
from naught.zero import guard, whole
from naught.zero.backward import Backward
from naught.zero.flat import Slot, piece_of
from naught.zero.forward import Forward
from naught.zero.ledger import Ledger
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
    """`units` and `flats` are those that this rank holds. `slots` has every parameter, on other pipeline ranks too."""

    def __init__(self, order: Order, peers: Peers) -> None:
        self.config, self.peers, self.roots = order.config, peers, order.roots
        self.closed = False
        self.skipped = 0
        self.pipeline: Any = None  # what runs the model, if it is cut
        transport, hosts = open_transport(order.config.transport, peers, order.device)
        policy = Policy(order.config, peers.size, order.device, transport.shares_weights, hosts)
        offload.check_disk(order, policy, peers)
        self.resources = resources = Resources(policy, peers, transport)
        self.scale = Scale.of(order.config)
        self._all_units = building.lay_out(order, resources)
        self.units = [unit for unit in self._all_units if unit.here]
        self.homes = order.homes
        self.flats = [flat for unit in self.units for flat in unit.flats]
        self.slots = {id(slot.parameter): slot for unit in self._all_units for slot in unit.slots}
        self._unit_of = {id(slot.parameter): unit for unit in self._all_units for slot in unit.slots}
        self.backward = Backward(self.units, resources)
        self.forward = Forward(resources, self.backward)
        self.ledger = Ledger(list(self.slots.values()), self.backward, resources)
        self._verdict: tuple[int, Slot | None] = (0, None)  # a settlement, and a non-finite gradient in it
        self._subjects: list[Subject] = [*self.units, *self.backward.gradients.values()]
        for subject in self._subjects:
            peers.conductor.enroll(subject)
        peers.everyone.engines += 1
        self._number = peers.everyone.engines
        for remark in _remarks(policy):
            warnings.warn(remark, NaughtWarning, stacklevel=1)
        try:
            self._take_over(order)
        except Exception as error:
            peers.control.give_up(error)
            raise
        self.meet("the end of naught.shard()")
        for each in resources.transports:
            each.sent = 0

    def _take_over(self, order: Order) -> None:
        resources, roots = self.resources, [root for _, root in order.roots]
        earlier = {slot: grad for slot in self.slots.values() if (grad := slot.parameter.grad) is not None}
        building.allocate(self.flats, resources)
        if order.optimizers:
            building.reserve_gradients(self.flats, resources)
        for slot in self.slots.values():
            slot.host = self
            guard.register(slot)
        with torch.no_grad():
            for unit in self._all_units:
                building.load(unit, order)
            building.load_buffers(order, resources)
        trim_heap()
        self.backward.attach(self.slots.values())
        self.forward.attach(roots, order.scopes, self._unit_of)
        self.tensor = TensorParallel(order.plan, roots, order.scopes, self.slots, resources) if order.plan else None
        self.recompute = offload.start_recompute(order, self.forward, self._unit_of, resources)
        methods.install(roots, self.slots, self.ledger)
        self.optimizers = [ShardedOptimizer(optimizer, kind, self) for optimizer, kind in order.optimizers]
        for optimizer in self.optimizers:
            for flat in dict.fromkeys(
                slot.flat for slot in optimizer.groups() if slot.flat.trainable and slot.flat.here
            ):
                self.backward.gradients[flat].allocate()
        for slot, grad in earlier.items():
            if slot.flat.here:
                grad = piece_of(grad, slot.split).to(resources.device, slot.flat.dtype)
                self.backward.add(slot, grad, slot.placement.gain)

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
        everyone = self.peers.everyone
        outer, everyone.loss_scale = everyone.loss_scale, scale
        try:
            yield
        finally:
            everyone.loss_scale = outer

    def check_open(self) -> None:
        if self.closed:
            raise closed("this model")

    def _named(self, call: str) -> str:
        """Tell this engine's calls from another's, where a process has several."""
        return call if self._number == 1 else f"{call} (sharded model {self._number})"

    def meet(self, call: str) -> None:
        """Serve this rank's shard until all ranks are in `call`."""
        self.check_open()
        self.resources.conductor.meet(self._named(call))
        self._come_to_rest()

    def settle(self, call: str) -> None:
        """Meet, with every gradient reduced."""
        self.check_open()
        self.ledger.settle(self._named(call))
        self._come_to_rest()

    def _come_to_rest(self) -> None:
        """After a meeting the weights may be read or changed, so none may be on their way or kept gathered."""
        self.backward.residency.release_idle()
        for flat in self.flats:
            flat.await_copy()

    def step(self, optimizer: ShardedOptimizer) -> None:
        with self.peers.trace.span("step", type(optimizer.optimizer).__name__):
            self._step(optimizer)
        self.peers.trace.write()

    def _step(self, optimizer: ShardedOptimizer) -> None:
        self.forward.unwind()
        groups = optimizer.groups()
        index = self.optimizers.index(optimizer)
        self.settle(f"optimizer[{index}].step()" if len(self.optimizers) > 1 else "optimizer.step()")
        self.backward.stepped()
        groups = {slot: group for slot, group in groups.items() if self.ledger.tally(slot).used}
        if not groups or self._must_skip(groups):
            return
        if lent := [slot.name for slot in groups if slot.lent]:
            raise UsageError(f"optimizer.step() would change {lent[0]} inside naught.gathered. End the block first.")
        try:
            optimizer.apply(groups)
        except Exception as error:
            self.peers.control.give_up(error)
            raise
        self.changed(groups)

    def _must_skip(self, slots: Iterable[Slot]) -> bool:
        """Whether a gradient is not finite. All optimizers of one engine skip together, and it counts once."""
        if self._verdict[0] == self.ledger.settlements:
            return self._verdict[1] is not None and (
                self._verdict[1] not in slots or self._non_finite(slots) is not None
            )
        culprit = self._non_finite(slot for optimizer in self.optimizers for slot in optimizer.groups())
        self._verdict = self.ledger.settlements, culprit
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

    def _non_finite(self, slots: Iterable[Slot]) -> Slot | None:
        return next((slot for slot in slots if not math.isfinite(self.ledger.tally(slot).square)), None)

    def changed(self, slots: Iterable[Slot]) -> None:
        """End a call that has written weights: no rank may read a shared copy before all have written theirs."""
        with private.unguarded():
            torch.autograd.graph.increment_version([slot.parameter for slot in slots])
        if self.resources.policy.one_copy and self.peers.size > 1:
            self.peers.conductor.meet_shard_group(self._named("the end of a write to the weights"))

    def full_weight(self, slot: Slot, device: torch.device | None) -> torch.Tensor | None:
        """A whole parameter at master precision. The ranks must have met."""
        precise = slot.flat.precise
        # Another pipeline rank does not know whether there is a master.
        dtype = precise.dtype if self.peers.mesh.pipeline == 1 else master_dtype(slot.flat.dtype)
        return whole.assemble(slot, whole.reader(slot, precise), dtype, device)

    def full_gradient(self, slot: Slot) -> torch.Tensor | None:
        """A parameter's whole gradient, which must be settled."""

        def read(span: Span, out: torch.Tensor) -> None:
            self.backward.gradients[slot.flat].read(slot, span, out)

        used = self.has_gradient(slot)
        return whole.assemble(slot, read, master_dtype(slot.flat.dtype), self.resources.device) if used else None

    def share_buffers(self) -> None:
        """Give a pipeline's ranks each saved buffer from the one that runs its module. The ranks must have met."""
        for _, root in self.roots if self.peers.pipeline.size > 1 else ():
            saved = {id(value) for value in root.state_dict(keep_vars=True).values()}
            for module in root.modules():
                for buffer in module.buffers(recurse=False):
                    if id(buffer) in saved and id(module) in self.homes and buffer.layout is torch.strided:
                        home = min(self.homes[id(module)])
                        buffer.data.copy_(whole.first_ranks(self.resources.pipeline, buffer, buffer.device, home))

    @contextlib.contextmanager
    def lending(self, slots: Sequence[Slot]) -> Iterator[None]:
        """Let the user hold private, whole copies as plain parameters. The lowest rank that changes one wins."""
        self.meet("naught.gathered()")
        first = [slot for slot in slots if not slot.lent]
        for slot in slots:
            slot.lent += 1
        try:
            for slot in first:
                slot.parameter.__class__ = torch.nn.Parameter
                with torch.inference_mode(False):
                    slot.parameter.data = self._compute_weight(slot)
            yield
            self._take_writes(first)
        finally:
            for slot in slots:
                slot.lent -= 1
            for slot in first:
                self._unit_of[id(slot.parameter)].take_back(slot)
            self.backward.attach(first)

    def _compute_weight(self, slot: Slot) -> torch.Tensor:
        flat, policy = slot.flat, self.resources.policy
        exact = policy.resident and not policy.rounds_weights(flat.dtype)
        if flat.whole is not None and exact and self.peers.mesh.data_only:
            return slot.view(flat.whole).clone()
        weight = whole.assemble(slot, whole.reader(slot, flat.weights), flat.dtype, self.resources.device)
        assert weight is not None
        return weight

    @torch.no_grad()
    def _take_writes(self, slots: Sequence[Slot]) -> None:
        self.meet("the end of naught.gathered()")
        mine: list[bool | None] = []
        for slot in slots:
            now, before = slot.parameter.detach(), self._compute_weight(slot)
            fits = (now.shape, now.dtype, now.device) == (before.shape, before.dtype, before.device)
            mine.append(not torch.allclose(now, before, 0, 0, equal_nan=True) if fits else None)
        everyones = list(zip(*self.peers.everyone.control.share(mine), strict=True))
        for slot in (slot for slot, writes in zip(slots, everyones, strict=True) if None in writes):
            raise UsageError(
                f"{slot.name} was given another shape, dtype or device inside naught.gathered, so nothing was written. "
                "Write with copy_, and resize a model before naught.shard."
            )
        written = {slot: writes.index(True) for slot, writes in zip(slots, everyones, strict=True) if any(writes)}
        for slot, rank in written.items():
            whole.deal(slot, slot.parameter.detach(), rank, changes_only=True)
        self.changed(written)

    # What a parameter's guard asks for.

    def borrow(self, slot: Slot) -> torch.Tensor:
        unit = self._unit_of[id(slot.parameter)]
        self.backward.notice()
        self.backward.residency.gather(unit)
        return unit.borrow(slot)

    def saving(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self.resources.policy.resident else self.backward.residency.saving(False)

    def assign(self, slot: Slot, value: torch.Tensor) -> None:
        value = value.detach().to(master_dtype(slot.flat.dtype), copy=type(value) is not torch.Tensor)
        value = value.expand(slot.whole_shape)
        self.meet(f"a write to {slot.name}")
        whole.deal(slot, value)
        self.changed([slot])

    def has_gradient(self, slot: Slot) -> bool:
        return self.ledger.tally(slot).used

    def drop_gradient(self, slot: Slot, to_none: bool) -> None:
        if not self.closed:
            self.ledger.drop([slot], to_none, one_of_many=True)

    def close(self) -> None:
        if self.closed:
            return
        self.forward.unwind()
        try:
            if not self.peers.control.failure:
                self.meet("naught.close()")
                self.resources.finish_reductions()
        finally:
            self.closed = True
            self.peers.conductor.dismiss(self._subjects)
            parts: list[Any] = [self.forward, self.backward, *(each.update for each in self.optimizers)]
            for part in filter(None, [*parts, *self._all_units, self.recompute, self.tensor, self.pipeline]):
                part.close()
            self.resources.close()
            self.peers.trace.write(wait=True)
