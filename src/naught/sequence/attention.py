"""Trades a split of the sequence for a split of the heads around an attention kernel, as DeepSpeed's Ulysses does."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from naught import private
from naught.errors import UsageError
from naught.sequence.group import Route, SequenceGroup
from naught.sequence.tokens import shares


class Heads(NamedTuple):
    """The query heads that a kernel gets, of `total`, and how many of them share a key-value head."""

    start: int
    stop: int
    total: int
    groups: int

    def of(self, value: Any) -> Any:
        """Their share of a tensor that has an entry for each head, such as a bias or attention sinks."""
        if not isinstance(value, Tensor) or value.dim() not in (1, 4) or self.stop - self.start == self.total:
            return value
        dim = value.dim() // 4
        per_head = value.shape[dim] == self.total and (dim or value.is_floating_point())
        return value.narrow(dim, self.start, self.stop - self.start) if per_head else value


# It is given its heads, the query, key and value as (batch, heads, length, features), and the other arguments.
Kernel = Callable[[Heads, Tensor, Tensor, Tensor, tuple[Any, ...], dict[str, Any]], Tensor]


class Attending(Protocol):
    """What becomes of the attention calls of the block that is running."""

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, args: Any, kwargs: Any) -> Tensor: ...


_thread = threading.local()  # rounds run each micro-batch on a thread
_replays: dict[int, Attending | None] = {}  # by backward pass, for the block that a checkpoint may now run again


def current() -> Attending | None:
    if hasattr(_thread, "attending"):
        return _thread.attending
    task = private.backward_id()
    return None if task is None else _replays.get(task)


@contextlib.contextmanager
def attending(how: Attending | None) -> Iterator[None]:
    before = dict(vars(_thread))
    _thread.attending = how
    try:
        yield
    finally:
        del _thread.attending
        vars(_thread).update(before)


def follow_in_backward(how: Attending | None, first: Tensor, results: Sequence[Tensor]) -> None:
    """Make `how` current while backward is between a block's results and its first input."""

    def enter(_: Tensor) -> None:
        if (task := private.backward_id()) is not None:
            if task not in _replays:
                private.after_backward(functools.partial(_replays.__delitem__, task))
            _replays[task] = how

    def leave(_: Tensor) -> None:
        if (task := private.backward_id()) is not None and task in _replays and _replays[task] is how:
            _replays[task] = None

    for result in (each for each in results if each.grad_fn is not None):
        result.register_hook(enter)
    if first.grad_fn is not None:
        first.register_hook(leave)


class CutArgument(NamedTuple):
    """A block's argument with an entry for each token, such as positions or a mask."""

    part: Tensor
    whole: Tensor
    dim: int


@dataclass(eq=False)
class SplitCall:
    """One call of a block on this rank's part of the sequences."""

    group: SequenceGroup
    block: str
    batch: int
    lengths: Sequence[int]  # of each rank's part
    arguments: list[CutArgument] = field(default_factory=list)

    @property
    def length(self) -> int:
        return self.lengths[self.group.rank]

    def cut(self, whole: Tensor, dim: int) -> Tensor:
        return whole.narrow(dim, sum(self.lengths[: self.group.rank]), self.length)

    def _uncut(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        for each in (each for each in self.arguments if value is each.part):
            return each.whole
        for each in (each for each in self.arguments if value.shape == each.part.shape):  # a copy, or made from it
            what = f"an argument of shape {tuple(each.whole.shape)} to the attention of {self.block}"
            return self.group.all_gather(what, value.movedim(each.dim, 0), self.lengths).movedim(0, each.dim)
        return value

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, args: Any, kwargs: Any) -> Tensor:
        check_layout(self.block, self.batch, self.length, query, key, value)
        group, total, whole = self.group, query.shape[1], sum(self.lengths)
        what = f"the attention of {self.block}, for {self.batch} x {whole} tokens"
        counts = shares(total, group.size)
        spans = [range(*pair) for pair in itertools.pairwise([0, *itertools.accumulate(counts)])]
        # Ranks whose query heads share a key-value head each get a copy of it.
        needed = [[head * key.shape[1] // total for head in span] for span in spans]
        distinct = [sorted(set(each)) for each in needed]
        inputs = [(query, [list(span) for span in spans]), (key, distinct), (value, distinct)]
        routes = [self._route([len(each) for each in heads]) for _, heads in inputs]
        arrived = group.exchange(what, [_rows(tensor, heads) for tensor, heads in inputs], routes)
        query, key, value = (self._joined(rows, route) for rows, route in zip(arrived, routes, strict=True))
        del arrived
        mine, kept = needed[group.rank], distinct[group.rank]
        if len({mine.count(head) for head in kept}) > 1:  # its query heads do not form equal groups
            key, value = (torch.stack([each[:, kept.index(head)] for head in mine], 1) for each in (key, value))
        heads = Heads(spans[group.rank].start, spans[group.rank].stop, total, len(mine) // max(1, key.shape[1]))
        args, kwargs = private.tree_map(lambda each: heads.of(self._uncut(each)), (args, kwargs))
        shape = (self.batch, len(mine), whole, value.shape[3])
        if mine:
            with attending(None):
                output = kernel(heads, query, key, value, args, kwargs)
        else:  # there are more ranks than heads. Its backward must still reach the all-to-all
            output = (query.sum() + key.sum() + value.sum()).expand(shape)
        if not isinstance(output, Tensor) or output.shape != shape:
            raise UsageError(
                f"The attention of {self.block} must return one tensor of shape {shape}, for (batch, heads, length, "
                "features). It is given only some of the heads, so take their number from the query's shape."
            )
        device = output.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
        pieces = output.to(dtype).transpose(0, 1).split(list(self.lengths), 2)
        back = Route(routes[0].received, routes[0].sent)
        (rows,) = group.exchange(f"the result of {what}", [torch.cat([each.flatten(0, 2) for each in pieces])], [back])
        return rows.view(total, self.batch, self.length, -1).transpose(0, 1)

    def _route(self, heads: Sequence[int]) -> Route:
        mine = heads[self.group.rank] * self.batch
        return Route([each * self.batch * self.length for each in heads], [mine * each for each in self.lengths])

    def _joined(self, rows: Tensor, route: Route) -> Tensor:
        heads = len(rows) // (self.batch * sum(self.lengths))
        pieces = zip(rows.split(list(route.received)), self.lengths, strict=True)
        return torch.cat([each.view(heads, self.batch, n, rows.shape[1]).transpose(0, 1) for each, n in pieces], 2)


def _rows(tensor: Tensor, heads: Sequence[Sequence[int]]) -> Tensor:
    """Each rank's heads, one rank after the other, with a row for each head and token."""
    order, by_head = [head for each in heads for head in each], tensor.transpose(0, 1)
    if order != list(range(len(by_head))):
        single = by_head.unbind()
        by_head = torch.stack([single[head] for head in order])
    return by_head.flatten(0, 2)


def check_layout(block: str, batch: int, length: int, *tensors: Tensor) -> None:
    query, key, value = tensors
    fits = all(each.dim() == 4 and (each.shape[0], each.shape[2]) == (batch, length) for each in tensors)
    if not fits or key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
        raise UsageError(
            f"sequence_parallel cannot split {block}: its attention must get a query, key and value of shape "
            f"({batch}, heads, {length}, features) for an input of shape ({batch}, {length}, ...), but got "
            f"{', '.join(str(tuple(each.shape)) for each in tensors)}. Only self-attention can be split, in blocks "
            "that have the batch first. Change that, or leave sequence_parallel at 1."
        )


_engines: set[object] = set()  # without any, a call is one that torch.compile can trace


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    _engines.add(token := object())
    try:
        yield
    finally:
        _engines.discard(token)


def sequence_attention(
    attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Return `attention(query, key, value, *args, **kwargs)`, which `sequence_parallel` runs on whole sequences.

    The three tensors and the result are (batch, heads, length, features). Under `sequence_parallel`, `attention` gets
    some of the heads, and any argument that the block was given for each token, such as a mask, whole.
    """
    if not _engines:
        return attention(query, key, value, *args, **kwargs)
    return _attend(attention, query, key, value, args, kwargs)


@torch.compiler.disable
def _attend(attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, args: Any, kwargs: Any) -> Any:
    if (how := current()) is None:
        return attention(query, key, value, *args, **kwargs)
    return how.attend(
        lambda _, q, k, v, args, kwargs: attention(q, k, v, *args, **kwargs), query, key, value, args, kwargs
    )
