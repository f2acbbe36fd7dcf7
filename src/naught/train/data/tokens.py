"""The folder of tokens: what it holds, and how it is written and mapped."""

from __future__ import annotations

import array
import contextlib
import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from naught.train.data.tokenizer import Marked


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """Running text, which is cut into sequences anywhere, and examples, each of which is one sequence."""

    dtype: str
    digest: str
    largest: int
    text: int  # Tokens of running text.
    examples: int
    in_examples: int  # Their tokens,
    in_answers: int  # and how many of those count in the loss.
    longest: int  # The positions that the longest example takes.
    files: int
    records: Mapping[str, int]  # By kind.
    continued: bool  # Whether the first example is a prompt that its answer simply follows.

    @property
    def count(self) -> int:
        return self.text + self.in_examples

    def windows(self, length: int) -> int:
        """Return the number of sequences in which every token of the text but the first is a label exactly once."""
        return math.ceil(max(self.text - 1, 0) / length)

    def sequences(self, length: int) -> int:
        return self.windows(length) + self.examples

    def arrays(self) -> dict[str, tuple[np.dtype, int]]:
        """Return the dtype and the length of each file. `ends` has the place after each example's last token."""
        lengths = {"text": self.text, "examples": self.in_examples, "answers": self.in_examples, "ends": self.examples}
        return {name: (dtype, lengths[name]) for name, dtype in _dtypes(np.dtype(self.dtype)).items()}

    def exist_in(self, folder: Path) -> bool:
        sizes = {_path(folder, name): dtype.itemsize * length for name, (dtype, length) in self.arrays().items()}
        return all(path.is_file() and path.stat().st_size == size for path, size in sizes.items())

    def lengths(self, folder: Path) -> np.ndarray:
        """Return the positions that each example takes."""
        return np.diff(self.mapped(folder)["ends"], prepend=0) - 1

    def mapped(self, folder: Path) -> dict[str, np.ndarray]:
        return {
            name: np.memmap(_path(folder, name), dtype, "r", shape=(length,)) if length else np.empty(0, dtype)
            for name, (dtype, length) in self.arrays().items()
        }


def _dtypes(token: np.dtype) -> dict[str, np.dtype]:
    return {"text": token, "examples": token, "answers": np.dtype(bool), "ends": np.dtype("<i8")}


def _path(folder: Path, name: str) -> Path:
    return folder / f"{name}.bin"


class Writer(contextlib.ExitStack):
    """Appends to the files of a new folder. Without a folder it only counts."""

    def __init__(self, folder: Path | None, vocabulary: int) -> None:
        super().__init__()
        self._dtypes = _dtypes(np.min_scalar_type(vocabulary - 1).newbyteorder("<"))
        if folder is not None:
            folder.mkdir()
        paths = {name: Path(os.devnull) if folder is None else _path(folder, name) for name in self._dtypes}
        self._files = {name: self.enter_context(path.open("wb")) for name, path in paths.items()}
        self._digests = {name: hashlib.sha256() for name in self._dtypes}
        self._lengths = dict.fromkeys(self._dtypes, 0)
        self._largest = self._in_answers = self._longest = 0
        self._positions = array.array("q")

    def _write(self, name: str, values: Sequence[int] | np.ndarray) -> np.ndarray:
        written = np.ascontiguousarray(values, dtype=self._dtypes[name])
        self._files[name].write(written.data)
        self._digests[name].update(written.data)
        self._lengths[name] += len(written)
        return written

    def add_text(self, tokens: Sequence[int]) -> None:
        self._largest = max(self._largest, int(self._write("text", tokens).max(initial=0)))

    def add_example(self, example: Marked) -> None:
        self._largest = max(self._largest, int(self._write("examples", example.tokens).max()))
        self._in_answers += int(self._write("answers", example.answers).sum())
        self._write("ends", [self._lengths["examples"]])
        self._longest = max(self._longest, len(example.tokens) - 1)
        self._positions.append(len(example.tokens) - 1)

    def lengths(self) -> np.ndarray:
        return np.asarray(self._positions, dtype=np.int64)

    def tokens(self, files: int, records: Mapping[str, int], continued: bool) -> Tokens:
        return Tokens(
            dtype=self._dtypes["text"].str,
            digest=hashlib.sha256(b"".join(digest.digest() for digest in self._digests.values())).hexdigest(),
            largest=self._largest,
            text=self._lengths["text"],
            examples=self._lengths["ends"],
            in_examples=self._lengths["examples"],
            in_answers=self._in_answers,
            longest=self._longest,
            files=files,
            records=dict(records),
            continued=continued,
        )
