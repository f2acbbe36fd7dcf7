"""One chunk's pass over one micro-batch: the user's `loss_fn`, skipping the modules of all other chunks.

A chunk sends the next one the structure and shapes of each leaf module's result so far, and those arguments of the next
leaf module that depend on weights. See Note [Placeholders].
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from naught import private
from naught.activations.store import version
from naught.errors import UsageError
from naught.pipeline.cut import Cut
from naught.pipeline.links import Message, describe
from naught.pipeline.placeholders import Placeholder, Tracker, cannot_pipeline
from naught.sequence.tensor import made_whole
from naught.zero.guard import tensors_in
from naught.zero.scopes import Scope

_SAMPLE = 4096  # elements of a tensor that go into its digest
_SAME_DATA = (
    "Choose the data by naught.data_rank(model), not by the process's rank, and take it from the micro-batch: "
    "every chunk calls loss_fn for itself."
)


class _EndOfChunk(Exception):
    """Leaves `loss_fn` at the end of a chunk. It is no BaseException, for which torch skips `always_call` hooks."""


class _Received(torch.autograd.Function):
    """Gives a received tensor a `grad_fn`, so that a block may change it in place, and collects its gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, values: list[Tensor], gradients: dict[int, Tensor], index: int) -> Tensor:
        ctx.gradients, ctx.index = gradients, index
        ctx.set_materialize_grads(False)
        return values[index].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if gradient is not None:
            earlier = ctx.gradients.get(ctx.index)
            ctx.gradients[ctx.index] = gradient if earlier is None else earlier + gradient
        return None, None, None, None


def check_loss(loss: Any) -> Tensor:
    """Return the loss as a scalar that is wide enough to be scaled."""
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise UsageError(
            f"loss_fn must return one number as a tensor, but returned {got}. For a transformers model, pass `labels` "
            "and return `.loss`."
        )
    return loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))


def _digest(value: Any) -> int:
    """A checksum of a value's tensors. Of GPU tensors only the shapes count, since a read would make the host wait."""
    digest = 0
    for tensor in tensors_in(dict(value) if isinstance(value, Mapping) else value):
        digest = zlib.crc32(str(describe(tensor)).encode(), digest)
        if type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided and tensor.numel():
            sample = tensor.detach().reshape(-1)[:: -(-tensor.numel() // _SAMPLE)]
            copy = torch.empty(len(sample), dtype=sample.dtype, device="cpu").copy_(sample)
            digest = zlib.crc32(copy.view(torch.uint8).numpy().tobytes(), digest)
    return digest


def _outline(value: Any, kept: Mapping[int, int], made: list[Tensor]) -> Any:
    """A module's result as JSON. `kept` has the places of its unchanged arguments. New tensors go into `made`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if id(value) in kept:
        return ["argument", kept[id(value)]]
    if isinstance(value, Tensor):
        made.append(value)
        return ["tensor", *describe(value)]
    kind = [type(value).__module__, type(value).__qualname__]
    if dataclasses.is_dataclass(value):
        items = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        items = dict(zip(value._fields, value, strict=True))
    elif isinstance(value, dict) and all(isinstance(key, str) for key in value):
        items, kind = value, ["builtins", "dict"]
    elif type(value) in (tuple, list):
        return [type(value).__name__, [_outline(item, kept, made) for item in value]]
    else:
        return ["other", kind[1]]
    return ["fields", *kind, {name: _outline(item, kept, made) for name, item in items.items()}]


def _attributes(module: nn.Module) -> dict[tuple[str, str], Tensor]:
    return {
        (path, name): value
        for path, inner in module.named_modules()
        for name, value in private.own_attributes(inner).items()
        if isinstance(value, Tensor)
    }


class Pass:
    """The forward and backward pass of one chunk over one micro-batch.

    `reseed(n)` sets the random state after the n-th leaf module, so that all chunks draw the same between modules.
    `take_over()` comes before the first leaf module that no earlier chunk has run.
    """

    def __init__(
        self,
        cut: Cut,
        chunk: int,
        tracker: Tracker,
        device: torch.device,
        reseed: Callable[[int], None],
        take_over: Callable[[], None],
    ) -> None:
        self._take_over = take_over
        self._cut, self._chunk, self._tracker, self._device, self._reseed = cut, chunk, tracker, device, reseed
        self._calls: list[dict[str, Any]] = []  # a record of each leaf module's call so far
        self._upstream: dict[str, Any] = {"calls": [], "arguments": []}
        self._received: list[Tensor] = []
        self._latest: list[tuple[Tensor, int]] = []  # the last module's results, with their versions
        self._digests: list[int] = []
        self._inside = False
        self._undo = contextlib.ExitStack()
        self._edges: list[GradientEdge | None] = []
        self._gradients: dict[int, Tensor] = {}
        self._outgoing: Message | None = None
        self.loss: Tensor | None = None

    def forward(self, run: Callable[[Any], Any], batch: Any, incoming: Message | None) -> Message | None:
        """Return what the next chunk needs. The last chunk has the `loss` instead."""
        tracker, self._training = self._tracker, torch.is_grad_enabled()
        if incoming is not None:
            self._upstream, anchor = incoming.note, torch.empty(0, requires_grad=True)
            self._received = [
                _Received.apply(anchor, incoming.tensors, self._gradients, index) if each["requires_grad"] else tensor
                for index, (each, tensor) in enumerate(zip(self._upstream["arguments"], incoming.tensors, strict=True))
            ]
            tracker.mark(self._received, True)
        self._check_same_data(batch, "their micro-batches")
        self._reseed(0)
        loss = None
        with self._undo, contextlib.suppress(_EndOfChunk), tracker:
            loss = run(batch)
        if tracker.refusal is not None:
            raise tracker.refusal
        outgoing, self._outgoing, self._received, self._latest = self._outgoing, None, [], []
        tracker.given.clear()
        if outgoing is None:
            if self._chunk < self._cut.last:
                first = next(
                    each.name for each in self._cut.leaf_modules if min(self._cut.chunks_of[each.module]) > self._chunk
                )
                fix = "Call the model in loss_fn, and its blocks as `block(x)`, not as `block.forward(x)`."
                raise cannot_pipeline(f"loss_fn returned without calling {first} or any block after it", fix)
            tracker.require(tensors_in(loss), "the loss")
            self.loss = check_loss(loss)
        return outgoing

    def backward(self, incoming: Message | None, factor: float) -> Message:
        """Take the gradients of what was sent, or `factor` times the loss. Return those of what was received."""
        if incoming is None:
            assert self.loss is not None
            (self.loss * factor).backward()
        elif incoming.tensors:
            roots: Any = [self._edges[index] for index in incoming.note["of"]]
            torch.autograd.backward(roots, incoming.tensors)
        return Message({"of": list(self._gradients)}, list(self._gradients.values()))

    def _check_same_data(self, value: Any, what: str) -> None:
        self._digests.append(_digest(value))
        if self._chunk and self._digests != self._upstream["digests"][: len(self._digests)]:
            self._tracker.refusal = UsageError(f"The ranks of one pipeline differ in {what}. {_SAME_DATA}")
            raise self._tracker.refusal

    def call(self, scope: Scope, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Intercept a call of a leaf module: skip it, run it, or end the chunk at it."""
        if self._inside:
            return run(*args, **kwargs)
        if self._outgoing is not None:
            raise _EndOfChunk
        with private.outside_of(self._tracker):
            if not self._calls:
                self._check_same_data(
                    [t for t in tensors_in((args, kwargs)) if self._tracker.is_data(t)], "the model's inputs"
                )
            if len(self._calls) < len(self._upstream["calls"]):
                result = self._skip(scope, args, kwargs)
            else:
                result = self._run_or_end(scope, run, args, kwargs)
            self._reseed(len(self._calls))
        return result

    def _skip(self, scope: Scope, args: Any, kwargs: Any) -> Any:
        tracker, record = self._tracker, self._upstream["calls"][len(self._calls)]
        if record["name"] != scope.name:
            tracker.refuse(f"one chunk called {record['name']} where the next called {scope.name}", _SAME_DATA)
        self._calls.append(record)
        arguments, origin = private.tree_leaves((args, kwargs)), f"the result of {scope.name}"
        tracker.mark([arguments[place] for place in record["written"]], origin)
        for path, name, outline in record["attributes"]:
            attributes = vars(scope.module.get_submodule(path))
            self._undo.callback(attributes.update, {name: attributes[name]} if name in attributes else {})
            self._undo.callback(attributes.pop, name, None)
            where = ".".join(filter(None, (scope.name, path, name)))
            attributes[name] = self._filled(outline, arguments, f"the attribute {where}", [], {})
        self._call_hooks(scope, args, kwargs, lambda: self._filled(record["result"], arguments, origin, [], {}))
        # Results that go straight into this chunk get their values now, before a checkpoint can save them.
        pairs = zip(self._upstream["arguments"], self._received, strict=True)
        ready = {each["result"]: value for each, value in pairs} if record is self._upstream["calls"][-1] else {}
        made: list[Tensor] = []
        result = self._filled(record["result"], arguments, origin, made, ready)
        self._latest = [(tensor, version(tensor)) for tensor in made]
        return result

    def _filled(self, outline: Any, arguments: list[Any], origin: str, made: list[Tensor], ready: Any) -> Any:
        fill = functools.partial(self._filled, arguments=arguments, origin=origin, made=made, ready=ready)
        match outline:
            case ["argument", place]:
                return arguments[place]
            case ["tensor", shape, dtype]:
                value = ready.get(len(made))
                if value is None:
                    value = self._tracker.placeholder(shape, getattr(torch, dtype), self._device, origin)
                made.append(value)
                return value
            case ["tuple" | "list" as kind, items]:
                return (tuple if kind == "tuple" else list)(map(fill, items))
            case ["fields", module, name, items]:
                kind = functools.reduce(
                    lambda at, part: getattr(at, part, None), name.split("."), sys.modules.get(module)
                )
                if not isinstance(kind, type):
                    fix = "Define the class at the top of a module, or return a tuple."
                    self._tracker.refuse(f"{origin} is a {name}, which other ranks cannot find", fix)
                return kind(**{key: fill(item) for key, item in items.items()})
            case ["other", name]:
                fix = "Return tensors and numbers, in tuples, lists, dicts or dataclasses."
                self._tracker.refuse(f"{origin} has a {name}, which cannot be sent to another rank", fix)
        return outline

    def _call_hooks(self, scope: Scope, args: Any, kwargs: Any, result: Callable[[], Any]) -> None:
        """A hook that collects results (hidden states) gets a placeholder, or its list would have silent gaps."""
        for hook, with_kwargs in private.forward_hooks(scope.module):
            if not getattr(getattr(hook, "func", hook), "__module__", "").startswith("naught."):
                blank = private.tree_map(lambda each: self._blank(each, scope), (args, kwargs))
                with contextlib.suppress(UsageError):  # it reads values, which it got in the chunk that ran the module
                    hook(scope.module, *blank[: 1 + with_kwargs], result())

    def _blank(self, value: Any, scope: Scope) -> Any:
        if not isinstance(value, Tensor) or isinstance(value, Placeholder):
            return value
        return self._tracker.placeholder(value.shape, value.dtype, value.device, f"an argument of {scope.name}")

    def _run_or_end(self, scope: Scope, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tracker, own_chunks = self._tracker, self._cut.chunks_of[scope.module]
        if len(self._calls) == len(self._upstream["calls"]):
            self._take_arguments(scope, private.tree_leaves((args, kwargs)))
            self._take_over()
        if tracker.given:
            args, kwargs = private.tree_map(lambda each: tracker.given.get(id(each), each), (args, kwargs))
        arguments = private.tree_leaves((args, kwargs))
        if max(own_chunks) < self._chunk:
            tracker.refuse(
                f"{scope.name} runs after {self._calls[-1]['name']}, but lies in an earlier chunk",
                "Define the modules in the order in which they run, and call the model once for each micro-batch.",
            )
        tracker.require([each for each in arguments if isinstance(each, Tensor)], scope.name)
        if self._chunk not in own_chunks:
            self._outgoing = self._message_for_next(scope, arguments)
            raise _EndOfChunk
        versions = {place: version(each) for place, each in enumerate(arguments) if isinstance(each, Tensor)}
        before = _attributes(scope.module) if self._chunk < self._cut.last else None
        self._inside = True
        try:
            result = run(*args, **kwargs)
        finally:
            self._inside = False
        if list(map(id, private.tree_leaves((args, kwargs)))) != list(map(id, arguments)):
            tracker.refuse(f"{scope.name} changes a list or dict among its arguments, which other chunks would not see")
        written = [place for place, then in versions.items() if version(arguments[place]) != then]
        kept = {id(each): place for place, each in enumerate(arguments) if place not in written}
        made: list[Tensor] = []
        call = {"name": scope.name, "result": _outline(result, kept, made), "written": written, "attributes": []}
        if before is not None:
            changed = [(key, value) for key, value in _attributes(scope.module).items() if before.get(key) is not value]
            call["attributes"] = [[*key, _outline(value, {}, [])] for key, value in changed]
        self._calls.append(call)
        tracker.mark([*made, *(arguments[place] for place in written)], True)
        self._latest = [(tensor, version(tensor)) for tensor in made]
        return result

    def _take_arguments(self, scope: Scope, arguments: list[Any]) -> None:
        """Swap each placeholder with its received tensor, since the caller may use it again: `x + block(x)`."""
        if self._chunk and (self._upstream["next"], self._upstream["count"]) != (scope.name, len(arguments)):
            reason = (
                f"one chunk called {self._upstream['next']} where the next called {scope.name}, or with other arguments"
            )
            self._tracker.refuse(reason, _SAME_DATA)
        for each, value in zip(self._upstream["arguments"], self._received, strict=True):
            argument = arguments[each["place"]]
            if not isinstance(argument, Tensor) or not (origin := self._tracker.missing(argument)):
                continue
            if isinstance(argument, nn.Parameter):
                self._tracker.given[id(argument)] = value
            else:
                private.exchange(argument, value)
                argument.__class__, value.__class__ = Tensor, Placeholder
                vars(value)["origin"] = origin

    def _message_for_next(self, scope: Scope, arguments: list[Any]) -> Message:
        results = {id(each): index for index, (each, then) in enumerate(self._latest) if version(each) == then}
        places = {id(each): place for place, each in enumerate(arguments) if isinstance(each, Tensor)}
        sent, notes = [], []
        for place in places.values():
            if not self._tracker.from_weights(tensor := arguments[place]):
                continue
            if self._training and tensor.requires_grad and not torch.is_grad_enabled():
                self._tracker.refuse(
                    f"{scope.name} is called with gradients off, as by a reentrant checkpoint",
                    "Set recompute=True, or give the checkpoint use_reentrant=False.",
                )
            tensor = made_whole(tensor)
            sent.append(tensor if type(tensor) is Tensor else tensor.clone())  # a weight may be released meanwhile
            result = results.get(id(arguments[place]))
            notes.append({"place": place, "result": result, "requires_grad": sent[-1].requires_grad})
        self._edges = [get_gradient_edge(each) if each.requires_grad else None for each in sent]
        note = {"calls": self._calls, "digests": self._digests, "next": scope.name, "count": len(arguments)}
        return Message(note | {"arguments": notes}, sent)
