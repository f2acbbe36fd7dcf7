"""Runs this rank's experts on the tokens that have arrived, as the rank that sent them would have."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from naught import private
from naught.comm.plan import Handle
from naught.errors import UsageError
from naught.experts.plan import ExpertSet
from naught.patching import Patches
from naught.zero.flat import tp_shard_of
from naught.zero.residency import Residency
from naught.zero.states import ModelStates

_COUNT = re.compile(r"(n|num)_\w*experts")  # the attributes that say how many experts a module has
_ADAPTER_STATE = ("_disable_adapters", "_active_adapter", "scaling")  # what peft switches between passes


class CallState(NamedTuple):
    """All that a call depends on besides its tokens and the weights, as plain data.

    The rank that runs the experts may be anywhere: in a barrier, in an evaluation, or in a pass without adapters.
    """

    member: int | None  # the expert that is called, where the model calls them one by one
    row: list[int]  # the shape of one token
    dtype: str
    autocast: str | None
    training: bool
    adapters: list[list[Any]]
    trainable: list[bool]  # for each parameter
    seed: int | None  # for experts with dropout. It differs by rank, so that a second run has the same tokens


class ExpertGraph:
    """The autograd graph of one run, without the memory of its input and output."""

    def __init__(self, rows: Tensor, output: Tensor) -> None:
        self.input = get_gradient_edge(rows)
        self.output = get_gradient_edge(output) if output.requires_grad else None
        rows.data = rows.new_empty(()).expand(rows.shape)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class LocalExperts:
    """This rank's part of a set of experts, which is a unit of its own."""

    def __init__(self, experts: ExpertSet, states: ModelStates) -> None:
        self._experts, self._states, self._device = experts, states, states.policy.device
        self._rank = states.comms.groups.position.data % len(experts.ranges)
        self.own = experts.ranges[self._rank]
        self.infos = [states.infos[id(parameter)] for parameter in experts.parameters]
        self.unit = states.unit_of(self.infos[0])
        # The model's own would request a gather, release other units, and take a served backward pass for this rank's.
        self._residency = Residency(lambda: None, 0)
        self._forwards: dict[nn.Module, Callable[..., Tensor]] = {each: each.forward for each in experts.modules}
        self._modules = [inner for module in experts.modules for inner in module.modules()]
        self._adapters = [each for each in self._modules if hasattr(type(each), "adapter_layer_names")]
        self._dropouts = [each for each in self._modules if "Dropout" in type(each).__name__]

    def state_of_call(self, hidden: Tensor, member: int | None) -> CallState:
        kind, training = self._device.type, self._modules[0].training
        random = training and any(getattr(each, "p", 1) for each in self._dropouts)
        with private.unguarded():
            trainable = [info.parameter.requires_grad for info in self.infos]
        return CallState(
            member=member,
            row=list(hidden.shape[1:]),
            dtype=dtype_name(hidden.dtype),
            autocast=dtype_name(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None,
            training=training,
            adapters=[[getattr(each, name, None) for name in _ADAPTER_STATE] for each in self._adapters],
            trainable=trainable,
            seed=int(torch.randint(2**62, (), device="cpu")) + self._rank if random else None,
        )

    @contextlib.contextmanager
    def bound(self, weights: Handle | None) -> Iterator[None]:
        """Make this rank's experts plain parameters, whatever autograd mode the thread is in."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(private.without_dispatch_modes())  # a selective checkpoint's would cache others' tokens
            threads = torch.autograd.is_multithreading_enabled()  # which a round turns off, and the next line on
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.autograd.set_multithreading_enabled(threads))
            self.unit.receive(weights)
            self._residency.gather(self.unit)
            stack.callback(self._residency.release_idle)
            self.unit.bind()
            stack.callback(self.unit.unbind)
            for info in (info for info in self.infos if info.lent):  # naught.gathered has made it whole
                whole = private.get_data(info.parameter)
                stack.callback(private.set_data, info.parameter, whole)
                private.set_data(info.parameter, tp_shard_of(whole, info.split))
            yield

    @contextlib.contextmanager
    def as_called(self, state: CallState) -> Iterator[None]:
        with Patches() as patches:
            if self._modules[0].training != state.training:
                for module in self._modules:
                    patches.replace(module, "training", state.training)
            for module, values in zip(self._adapters, state.adapters, strict=True):
                for name, value in zip(_ADAPTER_STATE, values, strict=True):
                    if getattr(module, name, None) != value:
                        patches.replace(module, name, value)
            for info, trainable in zip(self.infos, state.trainable, strict=True):
                if info.parameter.requires_grad != trainable:
                    patches.callback(info.parameter.requires_grad_, not trainable)
                    info.parameter.requires_grad_(trainable)
            yield

    def run(
        self, rows: Tensor, counts: Sequence[Sequence[int]], state: CallState, recording: bool
    ) -> tuple[Tensor | None, ExpertGraph | None]:
        """`counts` has each sender's rows for each of this rank's experts. Without work there is no output."""
        if not self.own.size or not (len(rows) or self._experts.members):
            return None, None
        rows = rows.detach().requires_grad_(recording and rows.is_floating_point())
        autocast = getattr(torch, state.autocast) if state.autocast else None
        with (
            torch.set_grad_enabled(recording),
            torch.autocast(self._device.type, autocast, enabled=autocast is not None, cache_enabled=False),
            self._residency.saving_alone(),
            self._seeded(state),
        ):
            output = self._call(rows.view_as(rows), counts)
        if not isinstance(output, Tensor) or output.shape[:1] != rows.shape[:1]:
            raise UsageError(
                f"An expert in {self._experts.name} must return one tensor with a row for each token. "
                "Leave expert_parallel out."
            )
        return output.detach(), ExpertGraph(rows, output) if rows.requires_grad else None

    def _call(self, rows: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        experts, (start, stop) = self._experts, self.own
        if experts.module is None:
            return self._forwards[experts.members[start]](rows)
        numbers = torch.arange(start, stop, device="cpu") - (0 if experts.members else start)
        chosen = numbers.repeat(len(counts)).repeat_interleave(torch.tensor(counts, device="cpu").view(-1))
        with Patches() as patches:
            for member in (*experts.members[:start], *experts.members[stop:]):
                patches.replace(member, "forward", torch.zeros_like)  # no token has chosen it
            for module in () if experts.members else self._modules:
                for name in [name for name in vars(module) if _COUNT.fullmatch(name)]:
                    if getattr(module, name) == experts.count:
                        patches.replace(module, name, self.own.size)
                for name, buffer in module.named_buffers(recurse=False):
                    if buffer.shape[:1] == (experts.count,):  # it has a row for each expert, as the parameters do
                        patches.callback(setattr, module, name, buffer)
                        setattr(module, name, buffer[start:stop])
            chosen = chosen.to(self._device, non_blocking=True).view(-1, 1)
            return self._forwards[experts.module](rows, chosen, rows.new_ones(len(rows), 1))

    @contextlib.contextmanager
    def _seeded(self, state: CallState) -> Iterator[None]:
        on_gpu = self._device.type == "cuda"
        generator = torch.cuda.default_generators[self._device.index] if on_gpu else torch.default_generator
        before = generator.get_state()
        if state.seed is not None:
            generator.manual_seed(state.seed + self._rank * 2**32)
        try:
            yield
        finally:
            if state.seed is not None:
                generator.set_state(before)
        if not torch.equal(generator.get_state(), before):
            raise UsageError(
                f"An expert in {self._experts.name} draws random numbers, which another rank could not draw again in "
                "backward. Use an nn.Dropout module for that, or leave expert_parallel out."
            )

    def backward(self, graph: ExpertGraph, gradient: Tensor, wanted: Sequence[bool], scale: float) -> Tensor | None:
        """Add the gradients of the `wanted` parameters, which are at `scale`. Return that of the rows."""
        if graph.output is None:
            return None
        infos = [info for info, wants in zip(self.infos, wanted, strict=True) if wants and info.span.size]
        inputs: list[GradientEdge] = [graph.input, *(get_gradient_edge(info.parameter) for info in infos)]
        of_rows, *of_weights = torch.autograd.grad(graph.output, inputs, gradient, retain_graph=True, allow_unused=True)
        for info, values in zip(infos, of_weights, strict=True):
            if values is not None:
                self._states.grad_sync.add(info, values, scale)
        return of_rows

    def end_backward(self, wanted: Sequence[bool], own: bool) -> None:
        """A rank that has sent tokens will request the reduction, even if its own experts got none."""
        for flat in dict.fromkeys(info.flat for info, wants in zip(self.infos, wanted, strict=True) if wants):
            buffer = self._states.grad_sync.buffers[flat]
            if flat.policy.accumulates_locally:
                buffer.accumulate()
            if own:
                buffer.mark_unsent()
