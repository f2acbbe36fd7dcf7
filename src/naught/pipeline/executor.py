"""Runs a schedule on the engine's gather, release and reduce.

Note [Pipeline order]
The ranks of a shard group follow one list of actions, whatever their data do: one with fewer micro-batches idles
through the rest. So a collective waits only for ranks at the same action, and a schedule that cannot deadlock on one
pipeline cannot on several.
"""

from __future__ import annotations

import contextlib
import random
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from naught import private
from naught.comm.plan import Op, Schedulable
from naught.comm.prediction import LONGEST
from naught.engine.engine import Engine
from naught.errors import UsageError
from naught.patching import Patches
from naught.pipeline.cut import Cut
from naught.pipeline.links import Link, Message, expect_schedule
from naught.pipeline.micro_batches import MicroBatches
from naught.pipeline.passes import Pass
from naught.pipeline.placeholders import Tracker
from naught.pipeline.schedule import Action, Do, Schedule, make_schedule
from naught.pipeline.side_effects import ChunkBuffers, SharedGenerators
from naught.zero.gradient import GradBuffer
from naught.zero.scopes import Scope
from naught.zero.unit import Unit


class Pipeline:
    """This rank's chunks of a model, and its links to the ranks beside it."""

    def __init__(self, engine: Engine, cut: Cut) -> None:
        self.engine, self.cut = engine, cut
        group = engine.groups.pipeline
        self.links = {
            do: Link(group, step, engine.comms.pipeline, engine.device, ring=cut.chunks > 1)
            for do, step in ((Do.FORWARD, 1), (Do.BACKWARD, -1))
        }
        self.units = {chunk: self._units_of(chunk) for chunk in range(group.rank, cut.last + 1, cut.ranks)}
        self._usable = {c: {id(s.parameter) for unit in units for s in unit.infos} for c, units in self.units.items()}
        self.current: Pass | None = None
        self._running = False
        self._patches = Patches()
        for module in dict.fromkeys([engine.roots[0][1], *(scope.module for scope in cut.scopes)]):
            self._patches.add_hooks(module.register_forward_pre_hook(self._refuse_direct_call, prepend=True))

    def _units_of(self, chunk: int) -> list[Unit]:
        """A parent of leaf modules runs in every chunk, so its own parameters serve all chunks on their rank."""
        cut, leaves = self.cut, {leaf.module for leaf in self.cut.leaf_modules}
        scopes = [scope for scope in cut.scopes if scope.module not in leaves or chunk in cut.chunks_of[scope.module]]
        units = {id(info.parameter): unit for unit in self.engine.states.units for info in unit.infos}
        return list(dict.fromkeys(units[id(p)] for scope in scopes for p in scope.parameters if id(p) in units))

    def _refuse_direct_call(self, module: nn.Module, args: Any) -> None:
        if not self._running and not all(self.engine.states.infos[id(each)].lent for each in module.parameters()):
            raise UsageError(
                f"With pipeline_parallel={self.cut.ranks} no rank has the whole model, so its {type(module).__name__} "
                "cannot be called directly. Use naught.forward_backward(model, loss_fn, micro_batches), under "
                "torch.no_grad() to evaluate."
            )

    def tracker(self, chunk: int) -> Tracker:
        def elsewhere(parameter: Tensor) -> str | None:
            info = self.engine.states.infos.get(id(parameter))
            return None if info is None or id(parameter) in self._usable[chunk] else f"the parameter {info.name}"

        return Tracker(elsewhere)

    def run(self, loss_fn: Callable[[Any], Any], batches: Sequence[Any]) -> Tensor:
        engine, config, line = self.engine, self.engine.config, self.engine.groups.pipeline.control
        if self._running:
            raise UsageError("naught.forward_backward was called inside its own loss_fn. Call the model there.")
        training = torch.is_grad_enabled()
        most = engine.comms.shard.scheduler.drain("naught.forward_backward()", len(batches))
        if engine.tensor is not None:
            engine.tensor.agree()  # on the seed that is drawn next
        facts = line.all_gather_object([len(batches), training, int(torch.randint(2**62, (), device="cpu"))])
        if any(each[:2] != facts[0][:2] for each in facts):
            story = ", ".join(f"{count} to {'train on' if learns else 'evaluate'}" for count, learns, _ in facts)
            raise UsageError(
                f"The ranks of one pipeline must get the same micro-batches, but they have {story}. "
                "Choose the data by naught.data_rank(model), not by the process's rank."
            )
        cut = self.cut
        schedule = make_schedule(cut.schedule, cut.ranks, cut.chunks, most, config.stage, config.round_size, training)
        try:
            # Inference tensors do not count their writes, which a pass has to see.
            with torch.inference_mode(False), torch.set_grad_enabled(training), self._taking_calls():
                run = _Run(self, schedule, MicroBatches([engine], loss_fn, batches), facts[0][2])
                outcome = run.play()
        except BaseException as error:
            line.abort(error if isinstance(error, Exception) else RuntimeError(type(error).__name__))
            raise
        outcomes = line.all_gather_object(outcome)
        for refusal in (each["refusal"] for each in outcomes if each["refusal"]):
            raise run.error or UsageError(refusal)
        loss, dtype = outcomes[-1]["loss"]
        return torch.tensor(loss, dtype=getattr(torch, dtype), device=engine.device)

    @contextlib.contextmanager
    def _taking_calls(self) -> Iterator[None]:
        @torch.compiler.disable
        def call(leaf: Scope, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return run(*args, **kwargs) if self.current is None else self.current.call(leaf, run, args, kwargs)

        with contextlib.ExitStack() as stack:
            for leaf in self.cut.leaf_modules:
                stack.enter_context(private.around_calls(leaf.module, partial(call, leaf)))
            devices = [self.engine.device] * (self.engine.device.type == "cuda")
            stack.enter_context(torch.random.fork_rng(devices))
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.callback(setattr, self, "_running", False)
            self._running = True
            yield

    def close(self) -> None:
        self._patches.close()
        for link in self.links.values():
            link.close()


class _Run:
    """One call of `forward_backward` on this rank."""

    def __init__(self, pipeline: Pipeline, schedule: Schedule, micro_batches: MicroBatches, seed: int) -> None:
        self._pipeline, self._schedule, self._micro_batches = pipeline, schedule, micro_batches
        self._engine = engine = pipeline.engine
        self._seed = seed
        self._generators = SharedGenerators(engine.roots[0][1], pipeline.cut)
        self._buffers = ChunkBuffers(engine.roots[0][1], pipeline.cut)
        self._actions = schedule.actions[engine.groups.pipeline.rank]
        self._passes: dict[tuple[int, int], Pass] = {}
        self._refusal: str | None = None  # from then on, passes only tell their neighbours so
        self.error: UsageError | None = None  # the refusal with its traceback, on the rank that raised it
        self._reduces = engine.states.grad_sync.begin_pipeline(schedule.training)
        self._targets = self._targets_of_actions()
        self._ahead: deque[tuple[Schedulable, Op]] = deque(
            (target, Op.ALL_GATHER_IN_TURN if isinstance(target, Unit) else Op.REDUCE_SCATTER_ACCUMULATED)
            for action, targets in zip(self._actions, self._targets, strict=True)
            if action.do is not Do.RELEASE
            for target in targets
        )
        self._reductions = Counter(target for target, op in self._ahead if not op.gathers)  # that are still to come
        self._due: deque[GradBuffer] = deque()  # to be reduced after this backward pass at the latest
        self._complete: set[GradBuffer] = set()

    def _targets_of_actions(self) -> list[list[Any]]:
        """The units that each action gathers or releases, or the gradients that it reduces."""
        found: list[list[Any]] = []
        holders: Counter[Unit] = Counter()
        for index, (do, chunk, _) in enumerate(self._actions):
            units = [unit for unit in self._pipeline.units[chunk] if do is Do.REDUCE or not unit.expert]
            if do is Do.REDUCE and self._reduces and not self._schedule.naive:
                flats = [f for unit in units for f in unit.flats if any(s.parameter.requires_grad for s in f.infos)]
                found.append([self._engine.states.grad_sync.buffers[flat] for flat in reversed(flats)])
            elif do is Do.GATHER and not self._schedule.naive:
                use = next(each for each in self._actions[index:] if each.computes and each.chunk == chunk)
                new = [unit for unit in units if not holders[unit] and not unit.resident]
                found.append(new if use.do is Do.FORWARD else new[::-1])
                holders.update(units)
            elif do is Do.RELEASE and not self._schedule.naive:
                holders.subtract(units)
                found.append([unit for unit in units if not holders[unit]])
            else:
                found.append([])
        return found

    def play(self) -> dict[str, Any]:
        engine, links = self._engine, self._pipeline.links
        residency, grad_sync, scheduler = engine.states.residency, engine.states.grad_sync, engine.groups.scheduler
        expect_schedule(links, self._schedule, engine.groups.pipeline.rank, len(self._micro_batches.batches))
        residency.release_idle()
        on_complete = None if self._schedule.naive else self._on_complete  # the engine's own hooks are the naive way
        with grad_sync.pipelining(on_complete), self._micro_batches.scaled():
            for index, action in enumerate(self._actions):
                if action.do is Do.GATHER:
                    for unit in self._targets[index]:
                        residency.hold(unit, self._following())
                elif action.do is Do.RELEASE:
                    for unit in self._targets[index]:
                        residency.let_go(unit)
                elif action.do is Do.REDUCE:
                    self._reduce(everything=True)
                else:
                    if index + 1 < len(self._actions) and self._actions[index + 1].do is Do.REDUCE:
                        self._due, self._complete = deque(self._targets[index + 1]), set()
                    if self._has(action):
                        self._compute(action)
                    if self._schedule.naive:
                        residency.release_idle()
                    # A rank without this micro-batch must serve the all-to-alls before it waits for a neighbour.
                    if self._schedule.naive or engine.states.exchanges:
                        scheduler.drain("the end of a pass")
        residency.release_idle()
        if self._reduces:
            grad_sync.flush()
        for link in links.values():
            link.finish()
        scheduler.drain("the end of naught.forward_backward()")
        self._buffers.merge(engine)
        loss = self._micro_batches.mean_loss()
        return {"refusal": self._refusal, "loss": [loss.item(), str(loss.dtype).removeprefix("torch.")]}

    def _has(self, action: Action) -> bool:
        return action.micro_batch < len(self._micro_batches.batches)

    def _following(self) -> list[tuple[Schedulable, Op]]:
        """Take the next operation off the list, and return those after it."""
        self._ahead.popleft()
        if self._engine.states.exchanges:  # the schedule does not know the all-to-alls in between
            return []
        return [each for each, _ in zip(self._ahead, range(LONGEST), strict=False)]

    def _on_complete(self, gradient: GradBuffer) -> None:
        self._complete.add(gradient)
        self._reduce(everything=False)

    def _reduce(self, everything: bool) -> None:
        while self._due and (everything or self._due[0] in self._complete):
            buffer, then = self._due.popleft(), self._following()
            self._reductions[buffer] -= 1
            buffer.reduce_scatter(Op.REDUCE_SCATTER_ACCUMULATED, last=not self._reductions[buffer], then=then)

    def _compute(self, action: Action) -> None:
        link = self._pipeline.links[action.do]
        self._engine.groups.control.doing = f"the {action} in naught.forward_backward()"
        incoming = link.receive() if self._schedule.source(action) else None
        if incoming is not None:
            self._refusal = self._refusal or incoming.note.get("refusal")
        outgoing = None
        if self._refusal is None:
            try:
                outgoing = (self._forward if action.do is Do.FORWARD else self._backward)(action, incoming)
            except UsageError as error:
                self._refusal, self.error = str(error), error
                self._passes.clear()
        if self._schedule.target(action):
            outgoing = outgoing or Message({"refusal": self._refusal})
            link.send(outgoing.note, outgoing.tensors)

    def _forward(self, action: Action, incoming: Message | None) -> Message | None:
        pipeline, (_, chunk, micro_batch) = self._pipeline, action
        random.seed(hash((self._seed, micro_batch)))
        np.random.seed(hash((self._seed, micro_batch)) % 2**32)
        reseed = partial(self._reseed, micro_batch)
        take_over = partial(self._generators.take_over, hash((self._seed, micro_batch)))
        one = Pass(pipeline.cut, chunk, pipeline.tracker(chunk), self._engine.device, reseed, take_over)
        pipeline.current = one
        try:
            with self._generators.following(incoming), self._buffers.of_chunk(chunk):
                outgoing = one.forward(self._micro_batches.loss_fn, self._micro_batches.batches[micro_batch], incoming)
        finally:
            pipeline.current = None
        self._generators.tell(outgoing)
        if self._schedule.training:
            self._passes[chunk, micro_batch] = one
        if one.loss is not None:
            self._micro_batches.record(one.loss)
        return outgoing

    def _backward(self, action: Action, incoming: Message | None) -> Message:
        one = self._passes.pop((action.chunk, action.micro_batch))
        return one.backward(incoming, self._micro_batches.weight)

    def _reseed(self, micro_batch: int, leaves: int) -> None:
        seed, device = hash((self._seed, micro_batch, leaves)) % 2**63, self._engine.device
        self._generators.after(leaves)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
