"""Where each rank stands in data, pipeline and tensor parallelism, and what it holds of a tensor. Pure arithmetic.

Note [Mesh]
The ranks of one *tensor group* hold shards of the same layers and read the same data. Those of one *pipeline group*
hold different layers and read the same data. Those of one *shard group* hold the same parts of the same layers and
read different data: ZeRO shards among them, and knows of nothing else. *Replicas* are shard groups that hold the same
shards and read different data. A parameter's `Placement` says what the other axes do to it.

Two divisions lie inside a shard group, and ZeRO shards across both. A *sequence group* is `sequence` ranks in a row
that read the same data and each compute on a part of it. An *expert group* is `experts` ranks in a row that hold
different experts; ZeRO shards an expert among the ranks that have the same place in their expert groups.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from naught.config import Config
from naught.errors import ConfigError
from naught.layout import Span

Axis = Literal["data", "pipeline", "tensor", "replicas"]


class Position(NamedTuple):
    data: int
    pipeline: int
    tensor: int
    replicas: int = 0


@dataclass(frozen=True)
class Mesh:
    """Tensor ranks talk most, so they are adjacent. Pipeline ranks talk least, so they are farthest apart."""

    data: int = 1
    pipeline: int = 1
    tensor: int = 1
    replicas: int = 1
    sequence: int = 1
    experts: int = 1

    @staticmethod
    def configured(ranks: int, config: Config) -> Mesh:
        inside = config.sequence_parallel, config.expert_parallel
        return Mesh.of(ranks, config.pipeline_parallel, config.tensor_parallel, config.replicas, *inside)

    @staticmethod
    def of(ranks: int, pipeline: int, tensor: int, replicas: int = 1, sequence: int = 1, experts: int = 1) -> Mesh:
        if ranks % (pipeline * tensor):
            raise ConfigError(
                f"tensor_parallel={tensor} and pipeline_parallel={pipeline} need {pipeline * tensor} ranks or a "
                f"multiple of that, but the job has {ranks}. Start more ranks, or lower one of the two."
            )
        if (readers := ranks // (pipeline * tensor)) % replicas:
            raise ConfigError(
                f"replicas={replicas} does not divide the job's {readers} data-parallel ranks into equal shard groups. "
                f"Set it to a divisor of {readers}, such as the number of hosts."
            )
        data = readers // replicas
        for name, count in ("sequence_parallel", sequence), ("expert_parallel", experts):
            if data % count:
                raise ConfigError(
                    f"{name}={count} does not divide the {data} rank{'s' * (data > 1)} of a shard group, in this job "
                    f"of {ranks}. Start a multiple of {ranks // data * count} ranks, or set it to a divisor of {data}."
                )
        return Mesh(data, pipeline, tensor, replicas, sequence, experts)

    def __str__(self) -> str:
        replicas = f"{self.replicas} replicas x " * (self.replicas > 1)
        axes = [f"{replicas}{self.data} data x {self.pipeline} pipeline x {self.tensor} tensor"] * (not self.data_only)
        axes += [f"sequences over {self.sequence}"] * (self.sequence > 1)
        axes += [f"experts over {self.experts}"] * (self.experts > 1)
        return f"{self.size} ({', '.join(axes)})" if axes else str(self.size)

    @property
    def size(self) -> int:
        return self.replicas * self.data * self.pipeline * self.tensor

    @property
    def readers(self) -> int:
        """The shares of the data."""
        return self.data * self.replicas // self.sequence

    def reader(self, position: Position) -> int:
        return (position.replicas * self.data + position.data) // self.sequence

    @property
    def data_only(self) -> bool:
        return self.size == self.data

    def rank(self, position: Position) -> int:
        shard_group = position.pipeline * self.replicas + position.replicas
        return (shard_group * self.data + position.data) * self.tensor + position.tensor

    def position(self, rank: int) -> Position:
        rest, tensor = divmod(rank, self.tensor)
        shard_group, data = divmod(rest, self.data)
        pipeline, replica = divmod(shard_group, self.replicas)
        return Position(data, pipeline, tensor, replica)

    def group(self, axis: Axis, rank: int) -> list[int]:
        """The ranks that differ from `rank` along `axis` alone, in that axis's order."""
        position = self.position(rank)
        return [self.rank(position._replace(**{axis: index})) for index in range(getattr(self, axis))]

    def groups(self, axis: Axis) -> list[list[int]]:
        return [self.group(axis, rank) for rank in range(self.size) if getattr(self.position(rank), axis) == 0]

    def ranks_per_host(self, hosts: Sequence[str]) -> int:
        """The most ranks in a row that every shard group can count on sharing a host, given each rank's host."""
        runs = (itertools.groupby(hosts[rank] for rank in group) for group in self.groups("data"))
        return math.gcd(*(len(list(run)) for each in runs for _, run in each))

    def levels(self, each: int) -> tuple[list[list[int]], list[list[int]]]:
        """The shard groups cut into `each` ranks in a row, as of a host, and across those, by rail (Note [Rails])."""
        groups = self.groups("data")
        return (
            [group[first : first + each] for group in groups for first in range(0, self.data, each)],
            [group[rail::each] for group in groups for rail in range(each)],
        )


class Box(NamedTuple):
    """A span of a row-major tensor that is seen as a matrix, and the columns of it that one tensor shard has."""

    span: Span
    rows: int
    columns: list[slice]


@dataclass(frozen=True)
class Split:
    """The shard that `rank`, of a tensor group or an expert group, has of a tensor of `shape` that is cut along `dim`.

    Each of `sections` equal parts of that dimension (queries, keys and values in one matrix) is cut by itself.
    A shard keeps its elements in the order that they have in the whole, so a span of one is a span of the other.
    """

    shape: tuple[int, ...]
    dim: int
    ranks: int
    rank: int = 0
    sections: int = 1
    axis: Literal["tensor", "experts"] = "tensor"
    owner: int | None = None  # the rank that has all of it, as of one expert in a list

    @property
    def ranges(self) -> list[Span]:
        """The shard's indices along `dim`. Where the ranks do not divide them, the first ranks have one more."""
        length = self.shape[self.dim] // self.sections
        if self.owner is not None:
            return [Span(0, length * (self.rank == self.owner))]
        each, extra = divmod(length, self.ranks)
        start, stop = (rank * each + min(rank, extra) for rank in (self.rank, self.rank + 1))
        return [Span(start, stop).shifted(section * length) for section in range(self.sections)]

    @property
    def tp_shard_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.dim], sum(each.size for each in self.ranges), *self.shape[self.dim + 1 :])

    @property
    def room(self) -> int:
        """Its elements in a flat buffer. Tensor ranks need one layout, so each has room for the largest shard."""
        return math.prod((self.of_rank(0) if self.axis == "tensor" else self).tp_shard_shape)

    def of_rank(self, rank: int) -> Split:
        return dataclasses.replace(self, rank=rank)

    @property
    def _row(self) -> int:
        return math.prod(self.shape[self.dim :])

    @property
    def _runs(self) -> list[Span]:
        inner = math.prod(self.shape[self.dim + 1 :])
        return [Span(each.start * inner, each.stop * inner) for each in self.ranges]

    def local(self, span: Span) -> Span:
        """Where the shard's part of a span of the full tensor lies in the shard."""

        def before(index: int) -> int:
            rows, rest = divmod(index, self._row)
            return sum(rows * run.size + (run & Span(0, rest)).size for run in self._runs)

        return Span(before(span.start), before(span.stop))

    def boxes(self, span: Span) -> list[Box]:
        """Cover a span of the whole, in order, with at most three matrices."""
        row = self._row
        head = min(span.stop, -(-span.start // row) * row)
        tail = max(head, span.stop // row * row)
        boxes = []
        for part in Span(span.start, head), Span(head, tail), Span(tail, span.stop):
            if part.size:
                columns = Span(0, min(row, part.size)).shifted(part.start % row)
                mine = [(run & columns).within(columns) for run in self._runs]
                boxes.append(Box(part, part.size // columns.size, mine))
        return boxes


@dataclass(frozen=True)
class Placement:
    """What the mesh does to one parameter, as the rank at `position` sees it.

    Note [Copies]
    Tensor ranks all have a copy of a parameter that is not split, and each of its `homes` has one. A copy's gradient
    is only that copy's part. So when gradients are finalized, each is multiplied by `gain` and the copies are averaged,
    which is harmless to repeat, and leaves them the same to the last bit. Replicas are averaged with them.
    """

    mesh: Mesh
    position: Position
    homes: tuple[int, ...]  # the pipeline ranks that hold it, ascending
    split: Split | None = None

    @property
    def here(self) -> bool:
        return self.position.pipeline in self.homes

    @property
    def replicated(self) -> bool:
        """Whether other tensor ranks have the same elements."""
        return not self.tensor_split and self.mesh.tensor > 1

    @property
    def tensor_split(self) -> bool:
        return self.split is not None and self.split.axis == "tensor"

    @property
    def expert(self) -> bool:
        """Whether it is dealt over an expert group."""
        return self.split is not None and self.split.axis == "experts"

    @property
    def first(self) -> bool:
        """Whether this is the copy that counts, of the first shard that has any elements."""
        return self.counts and (self.split is None or self.split.rank == (self.split.owner or 0))

    @property
    def counts(self) -> bool:
        """Whether this shard group's copy is the one that is counted in a norm, and saved."""
        _, pipeline, tensor, replica = self.position
        return pipeline == self.homes[0] and not (self.replicated and tensor) and not replica

    @property
    def gain(self) -> float:
        """The homes' parts add up. Each tensor rank runs backward from the whole loss, so a shard gets t of them."""
        return len(self.homes) / (self.mesh.tensor if self.tensor_split else 1)
