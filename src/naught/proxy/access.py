"""A model's side of Note [Proxies]: it hands out proxies, serves reads of them, and orders writes."""

from __future__ import annotations

import array
import contextlib
import itertools
import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from naught import private
from naught.comm.control import ControlPlane, name_ranks
from naught.errors import RankError, UsageError
from naught.proxy import dispatch as dispatch  # it registers the operators
from naught.proxy import grad_access
from naught.proxy.reductions import Reduction
from naught.proxy.sources import Address, CopySource, GradSource, SliceSource, TensorSource, WeightSource
from naught.proxy.tensor import Target, is_proxy, is_whole, make_proxy, source_of, target_of, view_like, whole_proxy
from naught.zero import full
from naught.zero.flat import ParamInfo
from naught.zero.forward import ForwardHooks
from naught.zero.guard import needs_all_tensor_ranks
from naught.zero.states import ModelStates


def _of_gradients(sources: Sequence[TensorSource]) -> list[ParamInfo]:
    return [source.info for source in sources if isinstance(source, GradSource)]


def _can_follow(proxy: Tensor, source: TensorSource, info: ParamInfo) -> bool:
    """Whether a proxy that is set as a weight's `.data`, and its views, can stand for that weight from then on."""
    fits = is_whole(proxy, source) and source.info.full_shape.numel() == info.full_shape.numel()
    return fits and isinstance(source, CopySource | SliceSource)


class TensorAccess:
    def __init__(self, states: ModelStates, forward: ForwardHooks) -> None:
        self._states, self._forward, self._comms = states, forward, states.comms
        self._weights: dict[ParamInfo, WeightSource] = {}
        self._placeholders: dict[ParamInfo, Tensor] = {}
        self._views: weakref.WeakValueDictionary[ParamInfo, Target] = weakref.WeakValueDictionary()
        self._gradients: dict[ParamInfo, tuple[int, Tensor]] = {}  # with their generations
        self._slices: weakref.WeakValueDictionary[int, SliceSource] = weakref.WeakValueDictionary()
        self._next_slices = itertools.count()
        self._numbers: dict[ParamInfo, int] = {}
        self._changed: dict[ParamInfo, bool] = {}  # written weights, and whether their copies are out of date
        self._request, self._answer = b"", None
        self._grads = grad_access.GradAccess(states, self)
        self.lockstep = False
        self.weight_writes = 0
        # What the optimizers add: sources by the first entry of their address, and requests by their name.
        self.finders: dict[str, Callable[..., TensorSource]] = {}
        self.services: dict[str, Callable[..., Any]] = {
            "read": self._read,
            "reduce": self._reduce,
            grad_access.SERVICE: self._grads.serve,
        }
        self._comms.shard.scheduler.add_service(states.number, self)

    @property
    def computing(self) -> bool:
        """Whether the model is being run, so that a weight is wanted in the compute dtype."""
        in_pass = self._forward.running or private.backward_id() is not None or self._states.grad_sync.pipelined
        return in_pass or private.in_custom_function() or torch.compiler.is_compiling()

    # Proxies

    def _weight(self, info: ParamInfo) -> WeightSource:
        if (source := self._weights.get(info)) is None:
            source = self._weights[info] = WeightSource(info)
        return source

    def placeholder(self, info: ParamInfo) -> Tensor:
        """The data of a released parameter."""
        if (placeholder := self._placeholders.get(info)) is None:
            placeholder = whole_proxy(Target(self._weight(info)), info.flat.dtype, info.shape)
            self._placeholders[info] = placeholder
        return placeholder

    def weight(self, info: ParamInfo, wide: bool, like: Tensor | None = None) -> Tensor:
        """A proxy of a weight, or of the view of it that `like` is. `wide` gives it the dtype that the user chose."""
        if (target := self._views.get(info)) is None:
            target = self._views[info] = Target(self._weight(info))
        dtype = target.source.dtype if self.lockstep else info.wide_dtype if wide else info.flat.dtype
        if like is None:
            return whole_proxy(target, dtype)
        with torch.inference_mode(False):
            elements = torch.empty(info.full_shape.numel(), dtype=dtype, device="meta")
            return make_proxy(
                target, elements.as_strided(like.shape, like.stride(), like.storage_offset()), info.flat.device
            )

    def proxy_of_copy(self, info: ParamInfo, values: Tensor) -> Tensor:
        return whole_proxy(Target(CopySource(info, values.detach().contiguous())), values.dtype, values.shape)

    def sharded_copy(self, info: ParamInfo, values: Tensor) -> Tensor:
        """A proxy of a plain tensor that has as many elements as the parameter. All ranks call it."""
        own = self._weight(info).slice_of(values.detach()).clone()
        return whole_proxy(Target(SliceSource(info, own)), values.dtype, values.shape)

    is_proxy = staticmethod(is_proxy)

    def gradient(self, info: ParamInfo) -> Tensor | None:
        """`parameter.grad`. Whether there is one may depend on the other ranks."""
        if (state := self._grads.state_of(info)) is None:
            return None
        generation, proxy = self._gradients.get(info, (None, None))
        if generation != state.generation:
            source = GradSource(info)
            self._gradients[info] = state.generation, (proxy := whole_proxy(Target(source), source.dtype))
        return proxy

    def set_gradient(self, info: ParamInfo, value: Tensor | None) -> None:
        grad_sync, old = self._states.grad_sync, self._gradients.get(info, (None, None))[1]
        target = target_of(old)
        current = target is not None and self._gradients[info][0] == grad_sync.state(info).generation
        if value is not None and current and target_of(value) is target and is_whole(value, source_of(value)):
            return
        if value is not None and value.shape != info.full_shape:
            raise UsageError(
                f"{info.name} has the shape {tuple(info.full_shape)}, but its new gradient {tuple(value.shape)}."
            )
        if self.lockstep and current and target is not None:  # the optimizer may go on using the old one
            target.source = SliceSource(info, target.source.load())
        if value is None:
            if not self._states.closed:
                self._states.zero_grad([info], to_none=True, one_of_many=True)
            return
        with self.writing(f"setting the gradient of {info.name}", gradients=True):
            source = GradSource(info)
            source.store(self._slice_like(source, value))
            grad_sync.renew(info)

    def _slice_like(self, source: TensorSource, value: Tensor) -> Tensor:
        """This rank's slice of a value for `source`. All ranks call it."""
        if (target := target_of(value)) is not None:
            other = target.source
            other.check()
            if other.whole() is None and is_whole(value, other) and other.layout == source.layout:
                return other.load()
            value = view_like(self.read(other, together=True), value)
        return source.slice_of(value.detach().to_dense())

    def set_data(self, proxy: Tensor, value: Tensor) -> bool:
        """`proxy.data = value`, if the proxy is a parameter's gradient. Return whether it is."""
        source = source_of(proxy)
        if not isinstance(source, GradSource) or self._gradients[source.info][1] is not proxy:
            return False
        self.set_gradient(source.info, value)
        private.set_data(proxy, self.gradient(source.info))
        self._gradients[source.info] = self._gradients[source.info][0], proxy
        return True

    def set_weight(self, info: ParamInfo, value: Tensor) -> None:
        """`parameter.data = value`. As in torch, earlier views keep the old values, and `value` follows the new."""
        source = self._weight(info)
        if (target := target_of(value)) is not None and target.source is source and is_whole(value, source):
            return
        if (
            value.shape != info.full_shape
            or value.device != info.flat.device
            or value.dtype not in (info.flat.dtype, info.given_dtype, source.dtype)
        ):
            raise UsageError(
                f"The sharded parameter {info.name} cannot be given another shape, dtype or device. Choose device and "
                "precision in naught.shard, and resize a model before it."
            )
        earlier = self._views.pop(info, None)
        info.engine.assigned.forget(info)
        if self.lockstep:
            old = SliceSource(info, source.load())  # on all ranks, since they number these alike
            if earlier is not None:
                earlier.source = old
        elif earlier is not None and not source.spans_job:
            earlier.source = CopySource(info, self.read(source))
        with self.writing(f"setting the data of {info.name}", gradients=False):
            if not self.lockstep and source.spans_job:
                values = self.read(source, together=True)
                if earlier is not None:
                    earlier.source = CopySource(info, values)
            if self.lockstep or is_proxy(value):
                source.store(self._slice_like(source, value))
            else:
                self.scatter(info, value, changes_only=value.dtype != source.dtype)
        if target is not None and _can_follow(value, target.source, info):
            target.source, self._views[info] = source, target
        else:
            info.engine.assigned.note(info, value)

    def add_slices(self, source: SliceSource) -> int:
        self._slices[number := next(self._next_slices)] = source
        return number

    # Writes

    @contextlib.contextmanager
    def writing(self, call: str, gradients: bool) -> Iterator[None]:
        """A block that all ranks enter together, to change tensors."""
        if self.lockstep:
            yield
            return
        if gradients:
            self._grads.before_write(call)
        else:
            self._states.barrier(call)
        try:
            yield
        finally:
            self._end_writes()

    @contextlib.contextmanager
    def in_lockstep(self, on: bool = True) -> Iterator[None]:
        """A block in which all ranks run the same code, after a barrier. Or, without `on`, a pause in such a block."""
        before, self.lockstep = self.lockstep, on
        try:
            if before and not on:
                self._end_writes()
            yield
        finally:
            self.lockstep = before
        if on and not before:
            self._end_writes()

    def begin_write(self, info: ParamInfo, slices: bool = True) -> None:
        """All ranks are about to write a weight. With `slices`, each writes only what it owns."""
        if info.wide_dtype != info.flat.dtype:
            info.flat.unfreeze()  # small steps, as of a momentum teacher, would be lost in rounding
        self._changed[info] = slices
        self.weight_writes += 1

    def scatter(self, info: ParamInfo, values: Tensor, changes_only: bool = False) -> None:
        """Make rank 0's plain `values` the weight."""
        self.begin_write(info, slices=False)
        values = values.detach().to(info.flat.dtype if changes_only else self._weight(info).dtype)
        full.scatter_from(self._comms.world, info, values.reshape(info.full_shape), changes_only=changes_only)

    def _end_writes(self) -> None:
        changed, self._changed = self._changed, {}
        if not changed or self._comms.groups.control.failure:
            return
        stale = [info for info, slices in changed.items() if slices and info.flat.here]
        for flat in dict.fromkeys(info.flat for info in stale):
            members = [info for info in stale if info.flat is flat]
            if 2 * sum(info.span.size for info in members) >= flat.layout.full.size:
                flat.start_all_gather()
                flat.wait_all_gather()
            else:
                for info in members:
                    full.refresh_copies(info)
        self._states.end_write(changed)
        for info in stale:
            if info.flat.full is not None and not info.flat.policy.resident:  # its unit is running
                info.view(info.flat.full).copy_(self.read(self._weight(info)))

    # Reads

    def compute_weight(self, source: WeightSource) -> Tensor:
        """The whole weight that a pass computes with. It must not be written."""
        info = source.info
        if (own := source.whole()) is not None:
            return own
        if info.placement.expert and info.flat.here:
            return self._ask_for(source).to(info.flat.dtype)
        if info.split:
            raise needs_all_tensor_ranks("This operation", info)
        self._states.track_backward()
        self._states.residency.gather(self._states.unit_of(info))
        return info.compute_weight()

    def _is_at_hand(self, source: TensorSource) -> bool:
        """Whether the gathered weights are as precise as any."""
        flat = source.info.flat
        exact = flat.precise.dtype == flat.dtype and not flat.policy.quantizes_weights(flat.dtype)
        return (
            isinstance(source, WeightSource)
            and not source.info.placement.expert
            and (exact or source.info.written is not None)
        )

    def read(self, source: TensorSource, together: bool = False, dtype: torch.dtype | None = None) -> Tensor:
        """The whole tensor. Given `dtype`, it is only for reading, and need not be more precise than that."""
        if (own := source.whole()) is not None:
            return own
        if together:
            return self._assemble(source, True, wanted=True)
        if isinstance(source, WeightSource):
            if source.spans_job or dtype is source.info.flat.dtype or self._is_at_hand(source):
                weight = self.compute_weight(source)
                return weight.to(source.dtype, copy=True) if dtype is None else weight
        elif isinstance(source, GradSource):
            self._grads.before_read([source.info])
        return self._ask_for(source)

    def read_weight(self, info: ParamInfo, device: torch.device) -> Tensor:
        """A new, whole tensor at master precision. One rank may ask for it alone, but see `CollectiveScheduler.ask`."""
        source = self._weight(info)
        source.check()
        if source.whole() is None and (info.placement.tensor_split or info.placement.mesh.pipeline > 1):
            return self.ask("read", f"a read of {info.name}", True, source.address, True).to(device)
        return self.read(source).to(device, source.dtype, copy=source.whole() is not None)

    def _ask_for(self, source: TensorSource) -> Tensor:
        flat = source.info.flat
        if not (source.spans_job or source.info.split) and source.owner is None and flat.owned == flat.layout.full:
            self._states.before_read()
            return self._assemble(source, False, wanted=True)
        return self.ask("read", f"a read of {source.name}", source.spans_job, source.address, source.spans_job)

    def reduces_on_slices(self, source: TensorSource) -> bool:
        """Whether that is better than a read of the whole, which may cost nothing or be refused."""
        if not isinstance(source, WeightSource):
            return source.whole() is None
        free = source.info.flat.policy.resident and self._is_at_hand(source)
        return not (free or source.spans_job or source.info.lent or source.info.written is not None or self.computing)

    def reduce(self, reduction: Reduction, sources: Sequence[TensorSource], together: bool) -> list[float]:
        grad_sync = self._states.grad_sync
        gradients = _of_gradients(sources)
        if gradients and not together:
            self._grads.before_read(gradients)
        if reduction == Reduction("norm") and len(gradients) == len(sources) and grad_sync.has_norms(gradients):
            return [grad_sync.state(info).squared_norm ** 0.5 for info in gradients]
        if together:
            return self._combine(reduction, sources, True)
        job = any(source.spans_job for source in sources)
        call = f"the {reduction.kind} of {sources[0].name}"
        return self.ask("reduce", call, job, reduction, [source.address for source in sources], job)

    def ask(self, service: str, call: str, job: bool, *arguments: Any) -> Any:
        """Have all ranks of the shard group, or with `job` of the job, run a service. Return this rank's result."""
        self._states.check_open()
        self._request = json.dumps([service, *arguments]).encode()
        try:
            with self._comms.waiting_for_all() if job else contextlib.nullcontext():
                self._comms.shard.scheduler.ask(self._states.number, self._request, call, job)
            return self._answer
        finally:
            self._request, self._answer = b"", None

    def serve(self, request: bytes) -> None:
        """The scheduler calls it on every rank, in one order."""
        service, *arguments = json.loads(request)
        wanted = request == self._request
        with torch.no_grad():
            self._states.before_read()
            answer = self.services[service](wanted, *arguments)
        if wanted:
            self._answer = answer

    def number_of(self, info: ParamInfo) -> int:
        if info not in self._numbers:
            self._numbers = {each: number for number, each in enumerate(self._states.infos.values())}
        return self._numbers[info]

    def info_of(self, number: int) -> ParamInfo:
        return next(itertools.islice(self._states.infos.values(), number, None))

    def _find(self, address: Address) -> TensorSource:
        kind, number, *rest = address
        if kind == "slices":
            if (source := self._slices.get(number)) is None:
                error = RankError(
                    "Another rank reads optimizer state that this rank has dropped. Drop it on all ranks."
                )
                self._comms.groups.control.abort(error)
                raise error
            return source
        info = self.info_of(number)
        return {"weight": self._weight, "gradient": GradSource, **self.finders}[kind](info, *rest)

    def _read(self, wanted: bool, address: Address, job: bool) -> Tensor | None:
        self._grads.before_serving(wanted, _of_gradients([source := self._find(address)]), job)
        return self._assemble(source, job, wanted)

    def _reduce(self, wanted: bool, reduction: list[Any], addresses: list[Address], job: bool) -> list[float]:
        sources = [self._find(address) for address in addresses]
        self._grads.before_serving(wanted, _of_gradients(sources), job)
        return self._combine(Reduction(*reduction), sources, job)

    def _assemble(self, source: TensorSource, job: bool, wanted: bool) -> Any:
        if self.lockstep:
            self._exchange(self._comms.groups.world.control, f"a read of {source.name}")
        arguments = source.info, source.read, source.dtype, self._comms.device if wanted else None, source.owner
        return full.assemble(self._comms, *arguments) if job else full.from_shard_group(*arguments)

    def _combine(self, reduction: Reduction, sources: Sequence[TensorSource], job: bool) -> list[float]:
        partials = []
        for source in sources:
            info = source.info
            spare = source.owner is None and info.flat.policy.config.stage == 0 and info.flat.group.rank > 0
            counts = not spare and (info.placement.counts or not job)
            nothing = torch.empty(0, device=info.flat.policy.update_device)
            partials.append(reduction.partial(source.load() if counts else nothing))
        groups = self._comms.groups
        call = f"the {reduction.kind} of {sources[0].name}"
        rows = self._exchange((groups.world if job else groups).control, call, torch.stack(partials).tolist())
        sizes = [source.info.full_shape.numel() for source in sources]
        return reduction.combine(torch.tensor(rows, dtype=torch.float64, device="cpu"), sizes)

    def _exchange(self, control: ControlPlane, call: str, numbers: Sequence[float] = ()) -> list[list[float]]:
        """Every rank's numbers. It also checks that the ranks are still in lockstep."""
        control.doing, head = call, call.encode() + b"\0"
        messages = control.all_gather_bytes(head + array.array("d", numbers).tobytes())
        if others := [rank for rank, message in enumerate(messages) if not message.startswith(head)]:
            raise RankError(
                f"This rank is in {call}, but not {name_ranks(others)}. An optimizer must do the same on every rank, "
                "since naught spreads its update over them: use its single-device form."
            )
        return [array.array("d", message[len(head) :]).tolist() for message in messages]

    def close(self) -> None:
        self._gradients.clear()
