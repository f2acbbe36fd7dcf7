"""Activation checkpointing: recomputes units in backward instead of keeping their activations.

torch's checkpoint drops what autograd saves and restores the random state and autocast. This module adds the rest of
what makes the replay equal the first run, with no side effect: the inputs, the arguments' state, buffers, attributes
and other generators. A replay that differs all the same is an error.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from naught.activations.arguments import copied
from naught.activations.generators import KINDS, is_generator
from naught.activations.snapshot import Snapshot
from naught.activations.store import ActivationStore, SavedActivation, span, version
from naught.activations.verification import Samples, Verifier
from naught.errors import UsageError
from naught.patching import Patches

SMALL_BUFFER = 2**16  # elements
CACHE_KEYWORDS = ("use_cache", "cache", "past_key_values", "cache_params", "position_ids")

Scope = Callable[[nn.Module], AbstractContextManager[Any]]


class Partitioner(Protocol):
    """Splits a unit's first input among the tensor-parallel ranks, which all have it, so that each saves a shard."""

    def suits(self, unit: nn.Module, numel: int) -> bool: ...

    def cut(self, flat: Tensor) -> Tensor: ...

    def join(self, shard: Tensor, numel: int) -> Tensor: ...


def chosen(units: Sequence[nn.Module], fraction: float) -> list[nn.Module]:
    """Return the first of the units. Backward has freed the others' activations before it replays these."""
    return list(units[: math.ceil(round(fraction * len(units), 6))])


class Recompute:
    """Replaces the `forward` of each of `units`, inside its hooks, which therefore run once.

    `scope(unit)` is entered around both runs. It must be re-entrant, and make the unit's weights readable.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        units: Sequence[nn.Module],
        checkpoints: ActivationStore,
        device: torch.device,
        scope: Scope = contextlib.nullcontext,
        partition: Partitioner | None = None,
        verifier: Verifier | None = None,
    ) -> None:
        self.checkpoints = checkpoints
        self._scope, self._partition, self._verifier = scope, partition, verifier or Verifier()
        self._marker = torch.empty(0, device=device)  # tells torch whose random state to keep
        self._latest: Callable[[], _Call | None] = lambda: None
        self.replaying = False
        self._patches = Patches()
        self._scripted = {u for u in units if any(isinstance(each, torch.jit.ScriptModule) for each in u.modules())}
        for unit in units:
            self._wrap(unit)
        recomputed = set(units)
        for module in dict.fromkeys(module for model in models for module in model.modules()):
            if _fills_a_cache(module) and any(inner in recomputed for inner in module.modules() if inner is not module):
                self._patches.add_hooks(module.register_forward_pre_hook(_without_cache, with_kwargs=True))

    def _wrap(self, unit: nn.Module) -> None:
        original = unit.forward
        traceable = self.checkpoints.store.tier == "device" and next(unit.buffers(), None) is None
        traceable &= self._partition is None

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return original(*args, **kwargs)
            if torch.compiler.is_compiling() and traceable and _is_plain((*args, *kwargs.values())):
                # The compiler recomputes inside its own graph. It cannot replay buffers or mutable arguments.
                return checkpoint(functools.partial(original, **kwargs), *args, use_reentrant=False)
            return self._run(unit, original, args, kwargs)

        self._patches.replace(unit, "forward", forward)

    @torch.compiler.disable
    def _run(self, unit: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call = _Call(unit, (args, kwargs), self.checkpoints, self._latest, self._partition)
        first = [(args, kwargs)]
        like = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        samples = Samples(type(unit).__name__, self._verifier, like)
        # TorchScript optimizes its graph between runs, and turns the exception that stops a replay into its own.
        scripted = unit in self._scripted

        def run(_: Tensor) -> Any:
            with (
                samples.recording(first=bool(first)),
                self._scope(unit),
                contextlib.nullcontext(first.pop()) if first else self._replay(call) as (args, kwargs),
                torch.jit.optimized_execution(False) if scripted else contextlib.nullcontext(),
            ):
                return forward(*args, **kwargs)

        self._latest = weakref.ref(call)
        with set_checkpoint_early_stop(False) if scripted else contextlib.nullcontext():
            output = checkpoint(run, self._marker, use_reentrant=False)
        call.finish()
        return output

    @contextlib.contextmanager
    def _replay(self, call: _Call) -> Iterator[Any]:
        outer, self.replaying = self.replaying, True
        try:
            with call.replay() as arguments:
                yield arguments
        finally:
            self.replaying = outer

    def close(self) -> None:
        self._patches.close()
        self.checkpoints.close()


@dataclass(eq=False)
class _Input:
    """A tensor among a call's arguments. `tensor` is released after the first run if there is a checkpoint."""

    tensor: Tensor | None
    checkpoint: SavedActivation | None
    version: int
    requires_grad: bool
    overwritten: bool = False
    whole: Tensor | None = None  # on the meta device, if the checkpoint is this rank's shard of it


class _Call:
    """The inputs and state of one call of a unit. Autograd's graph owns it, so it is freed with the graph."""

    def __init__(
        self,
        unit: nn.Module,
        arguments: Any,
        checkpoints: ActivationStore,
        previous: Callable[[], _Call | None],
        partition: Partitioner | None,
    ) -> None:
        self._partition = partition
        self._unit, self._checkpoints, self._previous = unit, checkpoints, previous
        self._inputs: list[_Input] = []
        self._generators: list[Any] = []
        self._arguments = copied(arguments, self._note, (Tensor, *KINDS))
        self._snapshot = Snapshot(unit, self._generators)
        self._weights = [(name, weight, version(weight)) for name, weight in unit.named_parameters()]
        self._buffers = [
            (module, name, _Input(buffer, None, version(buffer), False), buffer.detach().clone())
            for module in unit.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        ]
        self._before: dict[tuple[nn.Module, str], Tensor] = {}

    def _note(self, tensor: Any) -> Any:
        if is_generator(tensor):
            self._generators.append(tensor)
        if isinstance(tensor, nn.Parameter) or not isinstance(tensor, Tensor):
            return tensor
        each, partition = _Input(tensor, None, version(tensor), tensor.requires_grad), self._partition
        if self._checkpoints.accepts(tensor):
            if partition is not None and not self._inputs and partition.suits(self._unit, span(tensor)):
                each.whole = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
                tensor = partition.cut(tensor.detach().as_strided((span(tensor),), (1,)))
            each.checkpoint = self._checkpoints.keep(tensor)
        self._inputs.append(each)
        return each

    def finish(self) -> None:
        """Record what the first run changed in place, and release the rest."""
        for each in self._inputs:
            if each.checkpoint is not None:
                each.overwritten = _changed(each)
                each.tensor = None
        for module, name, each, before in self._buffers:
            # Batch norm's kernel writes its statistics without a new version, so small buffers are always kept.
            if before.numel() <= SMALL_BUFFER or _changed(each) or getattr(module, name) is not each.tensor:
                self._before[module, name] = before
        self._buffers = []
        self._snapshot.finish()

    @property
    def kept(self) -> list[SavedActivation]:
        return [each.checkpoint for each in self._inputs if each.checkpoint is not None]

    @contextlib.contextmanager
    def replay(self) -> Iterator[Any]:
        """Restore the unit's state from before the first run, and yield that run's arguments."""
        for name in (name for name, weight, then in self._weights if version(weight) != then):
            raise UsageError(
                f"recompute needs {name} of a {type(self._unit).__name__} as it was in the forward pass, but a step or "
                "a write has changed it since. Call backward before optimizer.step(), or run the forward pass again."
            )
        previous = self._previous()
        earlier = None if previous is None else previous._previous()
        tensors = self._checkpoints.fetch(self.kept, previous.kept if previous else [], earlier.kept if earlier else [])
        fetched = dict(zip(self.kept, tensors, strict=True))
        with self._snapshot.restored(), contextlib.ExitStack() as undo:
            for module in self._unit.modules():
                for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                    undo.callback(setattr, module, name, buffer)
                    before = self._before.get((module, name), buffer)
                    setattr(module, name, before.detach().clone().requires_grad_(buffer.requires_grad))
            yield copied(self._arguments, lambda each: self._restored(each, fetched), (_Input, *KINDS))

    def _restored(self, each: Any, fetched: dict[SavedActivation, Tensor]) -> Any:
        if not isinstance(each, _Input):
            return each
        if each.checkpoint is not None:
            tensor = fetched[each.checkpoint]
            if (whole := each.whole) is not None and self._partition is not None:
                tensor = self._partition.join(tensor, span(whole)).as_strided(whole.shape, whole.stride())
            tensor = tensor.detach().requires_grad_(each.requires_grad)
            return tensor.clone() if each.overwritten else tensor
        if _changed(each):
            raise UsageError(
                f"recompute cannot run a {type(self._unit).__name__} again, because one of its inputs has been changed "
                "in place since. Pass the unit a clone of that input, or leave recompute off."
            )
        assert each.tensor is not None
        return each.tensor


def _changed(each: _Input) -> bool:
    assert each.tensor is not None
    return version(each.tensor) != each.version


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_plain(item) for item in value)
    return value is None or isinstance(value, (Tensor, bool, int, float, str))


def _fills_a_cache(module: nn.Module) -> bool:
    wants = getattr(getattr(module, "config", None), "use_cache", False)
    return bool(wants) and "use_cache" in inspect.signature(module.forward).parameters


def _without_cache(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A transformers model fills a key-value cache by default even in training, which would keep two activations per
    layer. With `position_ids` it is left on: turning it off changes how packed sequences are masked."""
    asked = len(args) > 1 or any(kwargs.get(key) is not None for key in CACHE_KEYWORDS)
    if module.training and torch.is_grad_enabled() and not asked:
        return args, {**kwargs, "use_cache": False}
    return None
