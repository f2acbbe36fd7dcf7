"""A model's weights and gradients on this rank, and the barriers at which all ranks may read or change them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch

from naught import private
from naught.activations.verification import Verifier
from naught.comm.plan import Exchangeable, Schedulable
from naught.comm.shared import Shared
from naught.errors import UsageError
from naught.zero import forward_writes, full
from naught.zero.communicators import Communicators
from naught.zero.flat import FlatBuffer, ParamInfo
from naught.zero.grad_sync import GradSync
from naught.zero.gradient import GradBuffer
from naught.zero.loss_scale import LossScaler
from naught.zero.residency import Residency
from naught.zero.stores import Stores
from naught.zero.unit import Unit, closed


class ModelStates:
    """`units` and `flats` are those that this rank holds. `infos` has every parameter by its id, wherever it lies."""

    def __init__(self, units: Sequence[Unit], comms: Communicators, stores: Stores) -> None:
        self.comms, self.stores, self.policy = comms, stores, comms.shard.policy
        self.all_units: list[Unit] = []
        self.units: list[Unit] = []
        self.flats: list[FlatBuffer] = []
        self.infos: dict[int, ParamInfo] = {}
        self._units: dict[FlatBuffer, Unit] = {}
        self._scheduled: list[Schedulable] = []
        # The engine's way to take on parameters that were added since. With True it looks even if it knows of none.
        self.follow_changes: Callable[[bool], None] = lambda _: None
        self.after_write: Callable[[Collection[ParamInfo]], None] = lambda _: None  # see Note [Kept views]
        self.scaler = LossScaler(self.policy.config)
        self.grad_sync = GradSync(comms, self.scaler)
        self.residency = Residency(self.track_backward, self.policy.config.keep_gathered)
        self.verifier = Verifier()
        self.closed = False
        self.exchanges = False  # whether a pass has all-to-alls, so that it needs the other ranks at every stage
        self.backward_passes = self.rounds = 0
        self._in_backward = self._in_round = False
        self.offloaded: list[list[torch.Tensor]] = []  # what `naught.offload_states` has moved to the CPU
        self.number = self.add(units)

    def add(self, units: Sequence[Unit]) -> int:
        """Take on units, the same on all ranks. Return their number in the scheduler."""
        here = [unit for unit in units if unit.here]
        flats = [flat for unit in here for flat in unit.flats]
        self.all_units += units
        self.units += here
        self.flats += flats
        self.infos |= {id(info.parameter): info for unit in units for info in unit.infos}
        self._units |= {flat: unit for unit in units for flat in unit.flats}
        self.grad_sync.add_units(units)
        scheduled: list[Schedulable] = [*here, *(self.grad_sync.buffers[flat] for flat in flats)]
        self._scheduled += scheduled
        return self.comms.shard.scheduler.register(scheduled)

    def add_exchanges(self, targets: Sequence[Exchangeable]) -> None:
        """Take on the all-to-alls of the model's passes, the same on all ranks."""
        self.exchanges = True
        self._scheduled += targets
        self.comms.shard.scheduler.add_targets(targets)

    def unit_of(self, info: ParamInfo) -> Unit:
        return self._units[info.flat]

    def check_open(self) -> None:
        if self.closed:
            raise closed("this model")

    def _check_on_device(self, what: str) -> None:
        if self.offloaded:
            raise UsageError(f"{what} needs the states that offload_states has moved. Call reload_states first.")

    def track_backward(self) -> None:
        """Notice the start of a backward pass. One that raised never ran its final callback, so its end too."""
        if self._in_round:
            return
        if private.backward_id() is None:
            self._in_backward = False
        elif not self._in_backward:
            self._check_on_device("A backward pass")
            self._in_backward = True
            self.backward_passes += 1
            self.grad_sync.begin_pass()
            private.after_backward(self._end_backward)

    @torch.compiler.disable
    def _end_backward(self) -> None:
        self._in_backward = False
        self.residency.end_pass()
        self.grad_sync.end_pass(self.exchanges)

    @contextlib.contextmanager
    def one_pass(
        self, wait_for_turn: Callable[[Unit], None], on_complete: Callable[[GradBuffer], None]
    ) -> Iterator[None]:
        """Count the backward passes of a round, which take turns in this block, as one."""
        self.backward_passes, self.rounds = self.backward_passes + 1, self.rounds + 1
        if training := torch.is_grad_enabled():
            self.grad_sync.begin_pass()
        self._in_round = True
        try:
            with self.residency.taking_turns(wait_for_turn), self.grad_sync.accumulating(on_complete):
                yield
        finally:
            self._in_round = False
        if training:
            self._end_backward()
        else:
            self.residency.end_pass()

    def barrier(self, call: str) -> None:
        """Serve this rank's shard until all ranks are in `call`."""
        self.check_open()
        with self.comms.waiting_for_all():
            agreement = self.comms.shard.scheduler.barrier(self._named(call), note=self._has_written)
        self._release_weights()
        if any(agreement.notes):
            self._keep_forward_writes()

    def finalize(self, call: str, step: bool = False, norms: bool = True, digest: int = 0) -> bool:
        """A barrier after which every gradient is reduced. `step` says that it ends a step's accumulation.

        Return whether all ranks gave the same `digest`.
        """
        self.check_open()
        if step:
            self._check_on_device(call)
        self.track_backward()
        self.follow_changes(False)
        self.verifier.start()
        with self.comms.waiting_for_all():
            notes = self.grad_sync.finalize(self._named(call), step, norms, 2 * digest + self._has_written)
        self._release_weights()
        if any(note % 2 for note in notes):
            self._keep_forward_writes()
        self.verifier.finish()
        return len({note // 2 for note in notes}) == 1

    @property
    def _has_written(self) -> bool:
        return any(unit.has_written for unit in self.units)

    def _keep_forward_writes(self) -> None:
        """See Note [Writes in a forward pass]."""
        infos, world = list(self.infos.values()), self.comms.world
        mine = [
            number for number, info in enumerate(infos) if info.written is not None and self.unit_of(info).has_written
        ]
        by_rank = list(enumerate(self.comms.groups.world.control.all_gather_object(mine)))
        writers = {number: rank for rank, numbers in reversed(by_rank) for number in numbers}
        for number, rank in sorted(writers.items()):
            info = infos[number]
            # A copy, since gloo lets go of a tensor late, and would seem to keep a view of the weight.
            value = info.flat.placeholder(info) if info.written is None else info.written.clone()
            full.scatter_from(world, info, value, rank, changes_only=True)
        for unit in self.units:
            unit.forget_writes()
        self.end_write([])  # no version changes, since a backward pass that is still to come sees the same values

    def before_read(self) -> None:
        """Finish what this rank has started on its shards, because another rank is about to read them."""
        self.grad_sync.wait()
        for flat in self.flats:
            flat.wait_all_gather()

    def zero_grad(self, infos: Iterable[ParamInfo], to_none: bool, one_of_many: bool = False) -> None:
        self.check_open()
        self.track_backward()
        self.grad_sync.zero(infos, to_none, one_of_many)

    def _named(self, call: str) -> str:
        """Tell this model's calls from another's, where a process has several."""
        return call if self.number == 1 else f"{call} (sharded model {self.number})"

    def _release_weights(self) -> None:
        """After a barrier the weights may be read or changed, so none may be in transit or kept gathered."""
        self.residency.release_idle()
        for unit in self.units:
            unit.wait_in_transit()

    def end_write(self, infos: Collection[ParamInfo], all_gathering: bool = False) -> None:
        """End a call that has written weights: no rank may read a shared copy before all have written their parts.

        `all_gathering` says that each flat buffer that changed has had its `start_all_gather`.
        """
        self.after_write(infos)
        with private.unguarded():
            forward_writes.check_views(self.infos.values())
            torch.autograd.graph.increment_version([info.parameter for info in infos])
            for info in infos:  # torch may count a write of the user's too, once it has returned
                info.version = private.version(info.parameter) if all_gathering else None
        for unit in self.units if all_gathering else ():
            unit.hide_in_transit()
        transport, policy = self.comms.shard.transport, self.policy
        waits_anyway = all_gathering and policy.hosts > 1
        if policy.one_copy and policy.ranks > 1 and not waits_anyway and isinstance(transport.intra_node, Shared):
            self.comms.groups.control.doing = self._named("the end of a write to the weights")
            transport.run(transport.intra_node.barrier)

    def close(self) -> None:
        self.closed = True
        self.offloaded.clear()
        self.comms.groups.scheduler.unregister(self._scheduled)
        self.residency.close()
        self.grad_sync.close()
        for unit in self.all_units:
            unit.close()
        self.comms.close()
        self.stores.close()
