"""Rounds on one pipeline rank: several micro-batches run through a unit before the next.

Note [Rounds]
Each micro-batch's call is a coroutine, which makes its own forward and backward pass through the engine's usual hooks.
It pauses when it is about to gather a unit that does not have the turn, or has finished that unit's gradient. Once
all have paused, the finished gradients are reduced, and the next unit gets the turn. So a round requests the
collectives of one micro-batch, in the same order, and is predicted and prefetched like one. No schedule has to know
the model's path, and ranks may have different numbers of rounds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from naught import private
from naught.engine.engine import Engine
from naught.errors import UsageError
from naught.pipeline.coroutine import Coroutine, RandomStreams, Work, thread_settings
from naught.pipeline.isolation import Attributes, parameter_uses
from naught.pipeline.micro_batches import MicroBatches
from naught.pipeline.schedule import rounds_of
from naught.zero.flat import ParamInfo
from naught.zero.gradient import GradBuffer
from naught.zero.guard import find_info
from naught.zero.loss_scale import LossScaler
from naught.zero.unit import Unit


class Rounds:
    """The executor of a model with `round_size` and no pipeline."""

    def __init__(self, engine: Engine, size: int) -> None:
        self.engine, self.size = engine, size
        self.names: dict[nn.Module, str] = {}
        self.parents: set[nn.Module] = set()  # the modules whose forward spans several units
        self._units_seen = 0
        self._coroutines: list[Coroutine] = []
        self._round: _Round | None = None

    def run(self, loss_fn: Callable[[Any], Any], batches: Sequence[Any], others: Sequence[Engine] = ()) -> Tensor:
        """`others` are further models that the loss trains. Those with rounds take the same turns."""
        micro_batches = MicroBatches([*others, self.engine], loss_fn, batches)
        calls = [partial(micro_batches.run_one, batch, self.before_backward) for batch in batches]
        self.interleave(calls, others)
        return micro_batches.mean_loss()

    def interleave(self, calls: Sequence[Work], others: Sequence[Engine] = ()) -> None:
        """Run the calls in rounds. Each calls `before_backward` ahead of any backward pass that it makes."""
        if self._round is not None:
            raise UsageError("naught.forward_backward was called inside its own loss_fn. Call the model there.")
        models = [self, *(each.pipeline for each in others if isinstance(each.pipeline, Rounds))]
        # The calls' own blocks of this kind end in any order, so each must find the scale that it restores.
        with LossScaler.applied(LossScaler.common([each.states.scaler for each in (self.engine, *others)])):
            for members in filter(None, rounds_of(len(calls), 1, min(each.size for each in models))):
                self._coroutines += [Coroutine() for _ in members[len(self._coroutines) :]]
                self._round = _Round(models, self._coroutines[: len(members)])
                try:
                    self._round.play([calls[index] for index in members])
                finally:
                    self._round = None

    def look_at_model(self) -> None:
        """Find its modules, if it is new or has grown."""
        engine = self.engine
        if self._units_seen != len(engine.states.units):
            self._units_seen, hooked = len(engine.states.units), engine.forward.needs
            self.names = {m: name for prefix, root in engine.roots for name, m in root.named_modules(None, prefix)}
            self.parents = {each for each in self.names if any(m in hooked for m in each.modules() if m is not each)}

    def before_backward(self, loss: Tensor) -> None:
        """Check that a micro-batch's graph is its own, and have gradients outside the blocks accumulated as they come.

        In every micro-batch of the round, autograd would keep a tied head's gradient until the embedding's comes, and
        the embedding's while the micro-batch pauses in the hook that takes it.
        """
        if self._round is None:
            return
        for leaf, edges in parameter_uses(loss, self._round.running).items():
            info = find_info(private.leaf_of(leaf))
            if info is None or info.engine is not self.engine or self.engine.states.unit_of(info).is_block:
                continue
            with private.unguarded():
                # Hooks must see the sum, and a weight that has been frozen since the forward pass gets nothing.
                left = private.has_gradient_hooks(info.parameter) or not info.parameter.requires_grad
            for node, index in () if left else edges:
                if node.name() != "ToCopyBackward0":  # which autocast shares among the micro-batches
                    node.register_hook(partial(_accumulate, info, index))

    def close(self) -> None:
        while self._coroutines:
            self._coroutines.pop().close()


@torch.compiler.disable
def _accumulate(info: ParamInfo, index: int, gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Any, ...]:
    states = info.engine.states
    if (gradient := gradients[index]) is not None:
        states.grad_sync.add(info, gradient, states.scaler.scale_of_backward())
        states.grad_sync.buffers[info.flat].accumulate()
    return *gradients[:index], None, *gradients[index + 1 :]


@dataclass(eq=False)
class _MicroBatch:
    """One micro-batch of a round, and the unit for whose turn it waits."""

    index: int
    coroutine: Coroutine
    wants: Unit | None = None
    in_backward: bool = False


class _Round:
    """See Note [Rounds]."""

    def __init__(self, models: Sequence[Rounds], coroutines: Sequence[Coroutine]) -> None:
        self._engines = [each.engine for each in models]
        self._device = self._engines[0].device
        self._places = {unit: at for at, unit in enumerate(u for each in self._engines for u in each.states.units)}
        self._calls = [_MicroBatch(index, coroutine) for index, coroutine in enumerate(coroutines)]
        for each in models:
            each.look_at_model()
        names = {module: name for each in models for module, name in each.names.items()}
        self._attributes = Attributes(names, set().union(*(each.parents for each in models)), len(coroutines))
        self._complete: dict[GradBuffer, Engine] = {}  # since the turn began
        self._turn: Unit | None = None
        self.running = self._calls[0]

    def play(self, works: Sequence[Work]) -> None:
        settings = thread_settings(self._device)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._attributes.watching())
            for engine in self._engines:
                stack.enter_context(engine.states.one_pass(self._wait_for_turn, partial(self._on_complete, engine)))
            random = stack.enter_context(contextlib.closing(RandomStreams(self._device, len(works))))
            stack.callback(self._cancel)
            for call, work in zip(self._calls, works, strict=True):
                call.coroutine.begin(work, settings)
            ready = self._calls
            while ready:
                for call in ready:
                    self.running = call
                    self._attributes.resume(call.index)
                    with random.using(call.index):
                        call.coroutine.resume()
                while self._complete:
                    self._complete.pop(buffer := next(iter(self._complete))).states.grad_sync.reduce(buffer)
                ready = self._next_turn()

    def _next_turn(self) -> list[_MicroBatch]:
        """Give the turn to the nearest unit that is wanted, so that calls on different paths meet again."""
        waiting = {call: call.wants for call in self._calls if call.wants is not None}
        if not waiting:
            return []
        place = -1 if self._turn is None else self._places.get(self._turn, 0)

        def distance(call: _MicroBatch) -> tuple[bool, int]:
            ahead = self._places.get(waiting[call], 0) - place  # a unit may have been added in this round
            return call.in_backward, (-ahead if call.in_backward else ahead) % len(self._places)

        first = min(waiting, key=distance)
        self._turn = waiting[first]
        ready = [call for call, unit in waiting.items() if unit is self._turn]
        return ready[::-1] if first.in_backward else ready  # offloaded activations are prefetched last in, first out

    def _wait_for_turn(self, unit: Unit) -> None:
        call, engines = self.running, self._engines
        # A replay has swapped its block's buffers, which the other calls must not see.
        replaying = any(each.recompute is not None and each.recompute.replaying for each in engines)
        if unit is self._turn or replaying or not call.coroutine.is_current:
            return
        call.wants, call.in_backward = unit, private.backward_id() is not None
        with contextlib.ExitStack() as stack:
            for part in (part for each in engines for part in (each.forward, each.tensor) if part is not None):
                stack.enter_context(part.set_aside())
            stack.callback(setattr, call, "wants", None)
            call.coroutine.pause()

    def _on_complete(self, engine: Engine, buffer: GradBuffer) -> None:
        self._complete[buffer] = engine
        self._wait_for_turn(engine.states.unit_of(buffer.flat.infos[0]))

    def _cancel(self) -> None:
        """Unwind the calls that an error in another has left unfinished."""
        self.running.coroutine.wait()
        for call in self._calls:
            self.running = call
            while not call.coroutine.finished:
                call.coroutine.resume(cancel=True)
