"""Keeps the inputs of checkpointed units from forward to backward, in one reused arena of any tier."""

from __future__ import annotations

import bisect
import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.utils.weak import WeakIdKeyDictionary

from naught import private, streams
from naught.errors import NaughtError
from naught.layout import Span
from naught.memory.staging import ceil_block
from naught.memory.store import Access, Store, Stored, read_into, walk, windows_of
from naught.streams import DONE, Pending, Stream


def version(tensor: torch.Tensor) -> int:
    """Count a tensor's in-place writes. One made in inference mode has no count, and cannot be written outside it."""
    return 0 if tensor.is_inference() else private.version(tensor)


def span(tensor: torch.Tensor) -> int:
    """Return the elements from a tensor's first to its last in memory."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


class _Segment:
    """A stored tensor of bytes, allocated in ranges. First fit, since pipelines free in another order than a stack."""

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self.taken: list[tuple[int, int]] = []

    def take(self, nbytes: int) -> tuple[int, int] | None:
        start = 0
        for first, last in [*self.taken, (self.stored.numel, 0)]:
            if first - start >= nbytes:
                bisect.insort(self.taken, (start, start + nbytes))
                return start, start + nbytes
            start = last
        return None


@dataclass(eq=False)
class SavedActivation:
    """A copy of a tensor, strides included: recomputation must run the same kernels. Its range is freed with it."""

    stored: Stored
    start: int
    stop: int
    like: torch.Tensor  # on the meta device
    fetched: Callable[[], torch.Tensor | None] = lambda: None


class ActivationStore:
    """The arena grows by segments while a first step finds its size, and is then reallocated as one."""

    def __init__(
        self,
        open_store: Callable[[], Store],
        device: torch.device,
        abort: Callable[[Exception], None] = lambda _: None,
    ) -> None:
        """`abort` is called when the store fails, so that other ranks need not wait for this one."""
        self._open_store, self._device, self._abort = open_store, device, abort
        self.store = open_store()
        self._segments: list[_Segment] = []
        self._freed: collections.deque[tuple[_Segment, tuple[int, int]]] = collections.deque()
        self._known = WeakIdKeyDictionary()
        self._stream: Stream | None = None if self.store.tier == "device" else streams.open_stream(device)
        self._ahead: tuple[Pending, list[torch.Tensor]] = DONE, []
        self._used = 0
        self.most = 0  # the most bytes that were ever used at once

    @property
    def used(self) -> int:
        """The bytes of the checkpoints that await a backward."""
        self._collect()
        return self._used

    def accepts(self, tensor: torch.Tensor) -> bool:
        """Weights, subclasses and slices with wide gaps are better left where they are."""
        return (
            type(tensor) is torch.Tensor
            and tensor.device == self._device
            and tensor.layout == torch.strided
            and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
            and 0 < span(tensor) <= 2 * tensor.numel()
        )

    def keep(self, tensor: torch.Tensor) -> SavedActivation:
        """Copy `tensor` into the arena, once however many units take it, as they all take a mask."""
        self._drop_ahead()
        then, known = self._known.get(tensor, (None, lambda: None))
        checkpoint = known()
        if checkpoint is not None and then == version(tensor):
            return checkpoint
        source = _bytes(tensor.detach())
        with self._watched():
            segment, room = self._take(ceil_block(len(source)))  # so that a disk need not read the neighbours
        like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        checkpoint = SavedActivation(segment.stored, *room, like)
        # Queued, since the collector may run this in the middle of `take`.
        weakref.finalize(checkpoint, self._freed.append, (segment, room))
        self._known[tensor] = version(tensor), weakref.ref(checkpoint)
        # Through windows, which write behind: a direct copy would hold up the stream that computes.
        tiles = windows_of(Span(*room), torch.uint8, self._device)
        accesses = ([Access(segment.stored, *tile, read=False, write=True)] for tile in tiles)
        with self._watched():
            for (window,), tile in zip(walk(accesses, self._device), tiles, strict=True):
                part = source[tile.within(Span(*room))]
                window[: len(part)].copy_(part)
        return checkpoint

    def fetch(
        self,
        checkpoints: Sequence[SavedActivation],
        upcoming: Sequence[SavedActivation],
        later: Sequence[SavedActivation] = (),
    ) -> list[torch.Tensor]:
        """Return the tensors of `checkpoints`, to be read only. Prefetch `upcoming`, and announce `later`."""
        self._ahead[0].wait()
        tensors, missing = self._targets(checkpoints)
        self._read(missing)
        self._drop_ahead()
        if self._stream is not None:
            ahead, missing = self._targets(upcoming)
            self._ahead = self._stream.submit(lambda: self._read(missing), [target for _, target in missing]), ahead
        # A CPU prefetches on a thread. A GPU's prefetch is launched from this one, and must find the bytes in memory.
        with self._watched():
            for each in later if self._device.type != "cpu" else ():
                if each.fetched() is None:
                    each.stored.read_ahead(each.start, each.stop, self._device)
        return tensors

    def _targets(
        self, checkpoints: Sequence[SavedActivation]
    ) -> tuple[list[torch.Tensor], list[tuple[SavedActivation, torch.Tensor]]]:
        tensors, missing = [], []
        for checkpoint in checkpoints:
            tensor, like = checkpoint.fetched(), checkpoint.like
            if tensor is None:
                tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=self._device)
                checkpoint.fetched = weakref.ref(tensor)
                missing.append((checkpoint, _bytes(tensor)))
            tensors.append(tensor)
        return tensors, missing

    def _read(self, targets: list[tuple[SavedActivation, torch.Tensor]]) -> None:
        with self._watched():
            for checkpoint, target in targets:
                read_into(target, checkpoint.stored, checkpoint.start)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except NaughtError as error:
            self._abort(error)
            raise

    def _drop_ahead(self) -> None:
        (pending, _), self._ahead = self._ahead, (DONE, [])
        pending.wait()

    def _collect(self) -> None:
        while self._freed:
            segment, room = self._freed.popleft()
            segment.taken.remove(room)
            self._used -= room[1] - room[0]

    def _take(self, nbytes: int) -> tuple[_Segment, tuple[int, int]]:
        self._collect()
        if len(self._segments) > 1 and not any(segment.taken for segment in self._segments):
            self._merge()
        for segment in self._segments:
            if room := segment.take(nbytes):
                self._used += nbytes
                self.most = max(self.most, self._used)
                return segment, room
        self._segments.append(_Segment(self.store.allocate(nbytes, torch.uint8)))
        return self._take(nbytes)

    def _merge(self) -> None:
        nbytes = sum(segment.stored.numel for segment in self._segments)
        self._segments.clear()
        self.store.close()
        self.store = self._open_store()
        self._segments.append(_Segment(self.store.allocate(nbytes, torch.uint8)))

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._ahead, self.most = (DONE, []), 0
        self._segments.clear()
        self.store.close()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((span(tensor),), (1,)).view(torch.uint8)
