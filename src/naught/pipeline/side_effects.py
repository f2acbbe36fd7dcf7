"""Keeps generators and buffers right though every chunk runs the code between the leaf modules again.

Generators: a chunk tells the next what state they had after each leaf module, so all chunks draw the same numbers.
Buffers: each chunk has its own copy of those outside the leaf modules, so each copy sees a micro-batch once.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from naught import private
from naught.activations import generators
from naught.engine.engine import Engine
from naught.pipeline.cut import Cut
from naught.pipeline.links import Message
from naught.zero import full


def _outside_leaves(root: nn.Module, cut: Cut) -> list[nn.Module]:
    inside = {module for leaf in cut.leaf_modules for module in leaf.module.modules()}
    return [module for module in root.modules() if module not in inside]


class SharedGenerators:
    """The generators from which several chunks may draw. One that a single leaf module owns needs no care."""

    def __init__(self, root: nn.Module, cut: Cut) -> None:
        owners = Counter(id(each) for leaf in cut.leaf_modules for each in generators.owned_by(leaf.module.modules()))
        owners.update(2 * [id(each) for each in generators.owned_by(_outside_leaves(root, cut))])
        self._all = [*generators.GLOBAL, *(g for g in generators.owned_by(root.modules()) if owners[id(g)] > 1)]
        self._changes: list[list[Any]] = []  # each is the count of leaf modules so far, a generator's number, its state
        self._borrowed: dict[int, Any] = {}  # this rank's own states of the generators that an earlier chunk has used
        self._start: list[Any] = []
        self._latest: list[Any] = []
        self._skipped = 0

    @contextlib.contextmanager
    def following(self, incoming: Message | None) -> Iterator[None]:
        """The context of one pass. The caller has seeded the global generators for the micro-batch."""
        self._changes = [] if incoming is None else list(incoming.note["generators"])
        self._skipped = 0 if incoming is None else len(incoming.note["calls"])
        self._start = [generators.state_of(each) for each in self._all]
        self._latest = list(self._start)
        self._borrowed = {index: self._start[index] for _, index, _ in self._changes if index >= len(generators.GLOBAL)}
        try:
            yield
        finally:
            for index in range(len(generators.GLOBAL), len(self._all)):
                if index in self._borrowed:
                    generators.set_state(self._all[index], self._borrowed[index])
                elif generators.state_of(self._all[index]) != self._start[index]:
                    self._changes.append([0, index, self._start[index]])

    def after(self, leaves: int) -> None:
        """`leaves` modules have been skipped or run."""
        if leaves <= self._skipped:
            for _, index, state in (change for change in self._changes if change[0] == leaves):
                generators.set_state(self._all[index], state)
                self._latest[index] = generators.state_of(self._all[index])
            return
        for index, state in enumerate(map(generators.state_of, self._all)):
            if state != self._latest[index]:
                self._changes.append([leaves, index, state])
                self._latest[index] = state

    def take_over(self, seed: int) -> None:
        """Leave the streams of an earlier chunk, which will draw their next numbers for the next micro-batch."""
        for index in self._borrowed:
            generators.seed(self._all[index], hash((seed, index, self._skipped)))

    def tell(self, outgoing: Message | None) -> None:
        if outgoing is not None:
            outgoing.note["generators"] = self._changes


class ChunkBuffers:
    """The saved buffers outside the leaf modules, such as a weightless batch norm's, during one `forward_backward`."""

    def __init__(self, root: nn.Module, cut: Cut) -> None:
        self._originals: dict[tuple[nn.Module, str], Tensor] = {
            (module, name): buffer
            for module in _outside_leaves(root, cut)
            for name, buffer in module.named_buffers(recurse=False)
            if private.is_persistent(module, name) and _is_plain(buffer)
        }
        self._copies: dict[int, list[Tensor]] = {}

    @contextlib.contextmanager
    def of_chunk(self, chunk: int) -> Iterator[None]:
        if chunk not in self._copies:
            self._copies[chunk] = [buffer.clone() for buffer in self._originals.values()]
        for (module, name), copy in zip(self._originals, self._copies[chunk], strict=True):
            setattr(module, name, copy)
        try:
            yield
        finally:
            self._copies[chunk] = [getattr(module, name) for module, name in self._originals]
            for (module, name), buffer in self._originals.items():
                setattr(module, name, buffer)

    def merge(self, engine: Engine) -> None:
        """Give all ranks each buffer from the last chunk that changed it, which has run the most of the model."""
        if not self._originals:
            return
        mine = [
            max((chunk for chunk, copies in self._copies.items() if _changed(copies[index], buffer)), default=-1)
            for index, buffer in enumerate(self._originals.values())
        ]
        by_rank = engine.groups.pipeline.control.all_gather_object(mine)
        for index, buffer in enumerate(self._originals.values()):
            chunk, rank = max((chunks[index], rank) for rank, chunks in enumerate(by_rank))
            if chunk >= 0:
                value = self._copies[chunk][index].to(buffer.dtype) if chunk in self._copies else buffer
                buffer.copy_(full.broadcast(engine.comms.pipeline, value, buffer.device, rank))


def _is_plain(buffer: object) -> bool:
    return type(buffer) is Tensor and buffer.layout is torch.strided and not buffer.requires_grad


def _changed(copy: Tensor, original: Tensor) -> bool:
    """A placeholder has no value, and an earlier chunk has the real one."""
    return type(copy) is Tensor and copy.shape == original.shape and not torch.equal(copy, original)
