"""How to materialize a tensor's storage later: a graph of immutable recipes.

A recipe that *streams* gives any range of its elements for about the cost of that range. Others are made in full.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from naught.weights.safetensors_file import SafetensorsFile

TILE = 1 << 20
SKIP = 1 << 14  # How many random numbers are drawn at a time when they are only to be dropped.
# Streaming recurses, and holds a tile for each level.
MAX_STREAM_DEPTH = 48
CPU = torch.device("cpu")


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """The bytes of a flat CPU tensor."""
    return tensor.view(torch.uint8).numpy().data


class Memo:
    """A cache for reads of ascending ranges. It keeps what this read or the one before it used."""

    def __init__(self) -> None:
        self._earlier: dict[Hashable, torch.Tensor] = {}
        self._now: dict[Hashable, torch.Tensor] = {}

    def get(self, key: Hashable, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        if key not in self._now:
            self._now[key] = self._earlier.pop(key) if key in self._earlier else make()
        return self._now[key]

    def next_read(self) -> None:
        self._earlier, self._now = self._now, {}


class Recipe:
    """The flat contents of one storage. Equal digests mean equal contents, also between processes."""

    def __init__(
        self, numel: int, dtype: torch.dtype, identity: object, inputs: Sequence["View"] = (), streams: bool = True
    ) -> None:
        self.numel, self.dtype, self.inputs = numel, dtype, tuple(inputs)
        self.depth: int = max((view.recipe.depth + 1 for view in inputs), default=0)
        self.streams: bool = streams and self.depth <= MAX_STREAM_DEPTH and all(view.streams for view in inputs)
        # Whether uninitialized memory may reach the result. Only making it tells whether it does.
        self.suspect: bool = any(view.recipe.suspect for view in inputs)
        self.digest = hashlib.sha256(repr((type(self).__name__, numel, dtype, identity, inputs)).encode()).hexdigest()

    def __repr__(self) -> str:
        return self.digest

    def read(self, start: int, stop: int, memo: Memo) -> torch.Tensor:
        """The elements [start, stop) of a recipe that streams, not to be written to."""
        raise NotImplementedError

    def make(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        """All elements of a recipe that does not stream, given the whole storage of each input."""
        raise NotImplementedError

    def overwrites(self) -> Sequence["Recipe"]:
        """The inputs that `make` writes to."""
        return ()

    def view(self, start: int = 0, stop: int | None = None) -> "View":
        return View(self, self.dtype, ((self.numel if stop is None else stop) - start,), (1,), start)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of a storage lie from a view's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@dataclass(frozen=True)
class View:
    """A tensor: strides over a recipe."""

    recipe: Recipe
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def contiguous(self) -> bool:
        step = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size != 1 and stride != step:
                return self.numel == 0
            step *= size
        return True

    @property
    def streams(self) -> bool:
        """Rows that do not interleave can be read a few at a time; those of a transposed matrix cannot."""
        if not self.recipe.streams or self.dtype != self.recipe.dtype:
            return False
        return self.contiguous or extent(self.shape[1:], self.strides[1:]) <= self.strides[0]

    def of(self, storage: torch.Tensor) -> torch.Tensor:
        """This view of the recipe's whole contents."""
        return storage.view(self.dtype).as_strided(self.shape, self.strides, self.offset)

    def read(self, start: int, stop: int, memo: Memo) -> torch.Tensor:
        """The row-major elements [start, stop) of a view that streams, not to be written to."""
        if self.contiguous:
            return self.recipe.read(self.offset + start, self.offset + stop, memo)
        row = self.numel // self.shape[0]
        first, last = start // row, -(-stop // row)
        rows = replace(self, shape=(last - first, *self.shape[1:]), offset=self.offset + first * self.strides[0])

        def make() -> torch.Tensor:
            span = self.recipe.read(rows.offset, rows.offset + extent(rows.shape, rows.strides), memo)
            return span.as_strided(rows.shape, rows.strides).contiguous().view(-1)

        return memo.get(rows, make)[start - first * row : stop - first * row]

    def tiles(self, start: int, stop: int, memo: Memo) -> Iterator[torch.Tensor]:
        """`read` in tiles, which shrink with the depth of the graph, since each level holds one."""
        step = 2 * TILE // max(1, self.recipe.depth)
        for begin in range(start, stop, step):
            memo.next_read()
            yield self.read(begin, min(begin + step, stop), memo)


def materialize(wanted: Sequence[Recipe]) -> list[torch.Tensor]:
    """Compute full storages, which the caller owns, and free each intermediate one after its last use.

    It does not recurse, because a loop over a matrix's rows makes a chain as long as the matrix.
    """
    uses = Counter(wanted)
    unseen = list(uses)
    while unseen:
        for needed in _needs(unseen.pop()):
            if not uses[needed]:
                unseen.append(needed)
            uses[needed] += 1

    made: dict[Recipe, torch.Tensor] = {}
    stack = list(wanted)
    while stack:
        recipe = stack[-1]
        needs = _needs(recipe)
        if recipe in made or not uses[recipe]:
            stack.pop()
        elif missing := [needed for needed in needs if needed not in made]:
            # The deepest first, so that the inputs of a long chain's steps are not all held at once.
            stack += sorted(missing, key=lambda needed: needed.depth)
        else:
            uses.subtract(needs)
            storages = {needed: made[needed] if uses[needed] else made.pop(needed) for needed in set(needs)}
            storages.update({needed: storages[needed].clone() for needed in recipe.overwrites() if uses[needed]})
            made[recipe] = _streamed(recipe) if recipe.streams else recipe.make([storages[needed] for needed in needs])
            del storages
    return [made[recipe] for recipe in wanted]


def _needs(recipe: Recipe) -> list[Recipe]:
    return [] if recipe.streams else [view.recipe for view in recipe.inputs]


def _streamed(recipe: Recipe) -> torch.Tensor:
    storage, start = torch.empty(recipe.numel, dtype=recipe.dtype, device=CPU), 0
    for tile in recipe.view().tiles(0, recipe.numel, Memo()):
        storage[start : start + len(tile)] = tile
        start += len(tile)
    return storage


class Reader:
    """Reads a view in ascending ranges. It holds what the next range may need, until its last element is read."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.forget()

    def forget(self) -> None:
        self._memo = Memo()
        self._whole: torch.Tensor | None = None

    def read(self, start: int, stop: int) -> torch.Tensor:
        view = self.view
        if start == stop:
            return torch.empty(0, dtype=view.dtype, device=CPU)
        if view.streams:
            tiles = list(view.tiles(start, stop, self._memo))
            found = tiles[0] if len(tiles) == 1 else torch.cat(tiles)
        else:
            if self._whole is None:
                self._whole = view.of(materialize([view.recipe])[0]).contiguous().view(-1)
            found = self._whole[start:stop]
        if stop == view.numel:
            self.forget()
        return found

    def tiles(self) -> Iterator[torch.Tensor]:
        for start in range(0, self.view.numel, TILE):
            yield self.read(start, min(start + TILE, self.view.numel))


class Filled(Recipe):
    """One value everywhere."""

    def __init__(self, numel: int, dtype: torch.dtype, value: Any) -> None:
        super().__init__(numel, dtype, value)
        self._element = torch.full((1,), value, dtype=dtype, device=CPU)

    def read(self, start: int, stop: int, memo: Memo) -> torch.Tensor:
        return self._element.expand(stop - start).clone(memory_format=torch.contiguous_format)


class Uninitialized(Filled):
    """What `torch.empty` gives. It reads as NaN, which marks whatever is computed from it."""

    def __init__(self, numel: int, dtype: torch.dtype) -> None:
        super().__init__(numel, dtype, math.nan if dtype.is_floating_point or dtype.is_complex else 0)
        self.suspect = numel > 0


class Given(Recipe):
    """A copy of an ordinary tensor, as it was when it was used."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._data = torch.empty(tensor.numel(), dtype=tensor.dtype, device=CPU)
        self._data.view(tensor.shape).copy_(tensor.detach())
        super().__init__(tensor.numel(), tensor.dtype, hashlib.sha256(as_bytes(self._data)).digest())

    def read(self, start: int, stop: int, memo: Memo) -> torch.Tensor:
        return self._data[start:stop]


class FromFile(Recipe):
    """A tensor of a safetensors file."""

    def __init__(self, file: SafetensorsFile, name: str) -> None:
        entry = file.entries[name]
        super().__init__(entry.numel, entry.dtype, (str(file.path), name, entry))
        self._file, self._name = file, name

    def read(self, start: int, stop: int, memo: Memo) -> torch.Tensor:
        return self._file.read(self._name, start, stop)


class Drawn(Recipe):
    """Random numbers from `normal_` or `uniform_`, and the generator's state at the start of each tile.

    Making one draws them all and drops them: nothing else moves the generator as the ordinary call does. Tiles give
    the numbers of one call if they are cut at multiples of 16, the block size of `normal_`, and none is shorter.
    """

    def __init__(
        self, numel: int, dtype: torch.dtype, method: str, args: Sequence[float], generator: torch.Generator
    ) -> None:
        self._method, self._args = method, tuple(args)
        self._bounds = _cuts(numel, TILE)
        self._states = []
        # Small, because what outlives a large buffer on the heap keeps the next one from reusing its place.
        scratch = torch.empty(min(numel, SKIP + 15), dtype=dtype, device=CPU)
        for start, stop in pairwise(self._bounds):
            self._states.append(generator.get_state())
            for begin, end in pairwise(_cuts(stop - start, SKIP)):
                getattr(scratch[: end - begin], method)(*args, generator=generator)
        super().__init__(numel, dtype, (method, self._args, hashlib.sha256(as_bytes(self._states[0])).digest()))

    def read(self, start: int, stop: int, memo: Memo) -> torch.Tensor:
        first, last = (min(position // TILE, len(self._states) - 1) for position in (start, stop - 1))
        parts = []
        for index in range(first, last + 1):
            begin = self._bounds[index]
            tile = memo.get((self, index), partial(self._draw, index))
            parts.append(tile[max(0, start - begin) : stop - begin])
        return _joined(parts)

    def _draw(self, index: int) -> torch.Tensor:
        generator = torch.Generator(CPU).set_state(self._states[index])
        tile = torch.empty(self._bounds[index + 1] - self._bounds[index], dtype=self.dtype, device=CPU)
        return getattr(tile, self._method)(*self._args, generator=generator)


def _cuts(numel: int, step: int) -> list[int]:
    return [*range(0, max(1, numel - 15), step), numel]


class Joined(Recipe):
    """Tensors side by side: each is cut into `rows` rows, and a row of the result holds one of each."""

    def __init__(self, parts: Sequence[View], rows: int = 1) -> None:
        parts = [part for part in parts if part.numel]
        super().__init__(sum(part.numel for part in parts), parts[0].dtype, rows, parts)
        self._rows = rows
        self._widths = [part.numel // rows for part in parts]

    def read(self, start: int, stop: int, memo: Memo) -> torch.Tensor:
        row = self.numel // self._rows
        found = []
        while start < stop:
            index, column = divmod(start, row)
            count = (stop - start) // row
            if column == 0 and count:
                blocks = [
                    part.read(index * width, (index + count) * width, memo).view(count, width)
                    for part, width in zip(self.inputs, self._widths, strict=True)
                ]
                found.append(torch.cat(blocks, dim=1).view(-1))
                start += count * row
                continue
            for part, width in zip(self.inputs, self._widths, strict=True):
                length = min(width - column, stop - start)
                if length > 0:
                    found.append(part.read(index * width + column, index * width + column + length, memo))
                    start += length
                column = max(0, column - width)
        return _joined(found)

    def make(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        blocks = [part.of(storage).reshape(self._rows, -1) for part, storage in zip(self.inputs, inputs, strict=True)]
        return torch.cat(blocks, dim=1).view(-1)


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
