"""`naught.save`: each rank writes its shards to a file of its own, and rank 0 commits the manifest."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from naught.checkpoint import background
from naught.checkpoint.background import Saving
from naught.checkpoint.contents import Contents, merge
from naught.checkpoint.format import boxes, files, folder
from naught.checkpoint.state.shards import CPU, Piece
from naught.checkpoint.state.stateful import Stateful
from naught.comm.control import ControlPlane
from naught.memory.arena import aligned, zeroed


def save(
    where: folder.Folder, model: Any, optimizer: Any, extra: Any, in_background: bool, frozen: bool = True
) -> Saving | None:
    path = folder.path_of(where)
    options = ["background=True"] * bool(in_background) + ["frozen=False"] * (not frozen)
    stateful = Stateful(model, optimizer, f"naught.save({', '.join(options)})")
    control = stateful.control
    failed = f"Could not save to {path} (a checkpoint that was there is unharmed)"
    stateful.run_on_all_ranks(background.finish, failed)
    writer = _Writer(path, Contents(stateful, extra, failed, frozen), failed)
    try:
        data = stateful.run_on_all_ranks(writer.claim if stateful.rank == 0 else str, failed)[0]
        stateful.run_on_all_ranks(partial(writer.begin, data, stateful.rank, copy=in_background), failed)
        if in_background:
            control = stateful.engines[0].groups.world.background_control() if stateful.engines else control
    except BaseException:
        writer.close()
        raise
    if in_background:
        return Saving(partial(writer.finish, control))
    writer.finish(control)
    return None


class _Writer:
    """One rank's part of a save: `claim` on rank 0, then `begin` and `finish` on all ranks."""

    def __init__(self, path: Path, contents: Contents, failed: str) -> None:
        self._path, self._failed, self._record = path, failed, contents.record
        self._pieces = sorted(contents.pieces, key=lambda piece: (not piece.on_disk, -piece.dtype.itemsize))
        self._cleanup = contextlib.ExitStack()

    def claim(self) -> str:
        return self._cleanup.enter_context(folder.new_data_folder(self._path))

    def begin(self, data: str, rank: int, copy: bool) -> None:
        """Start this rank's file. With `copy`, snapshot all that `finish` writes, so training can go on."""
        self._data, entries = data, {}
        for piece in self._pieces:
            pieces = self._record["tensors"][piece.key]["pieces"]
            entry = f"{piece.key}[{','.join(f'{start}:{stop}' for start, stop in piece.box)}]"
            pieces.append([rank, entry, piece.box])
            entries[entry] = piece.dtype, boxes.sizes(piece.box)
        folder.check_shared(self._path / data)
        self._file = files.CheckedFile(self._path / data / f"rank-{rank:05}.safetensors")
        self._cleanup.callback(self._file.close)
        self._rest: Iterable[memoryview] = _bytes(self._pieces)
        self._file.append([files.header_of(entries)[0]])
        if copy:
            # State that is offloaded to disk may not fit in memory, so it is written now instead of copied.
            self._file.append(_bytes(piece for piece in self._pieces if piece.on_disk))
            self._rest = _copied([piece for piece in self._pieces if not piece.on_disk])
        self._pieces = []

    def finish(self, control: ControlPlane) -> None:
        try:
            control.run_on_all_ranks(self._write, self._failed)
            records = control.gather_object(self._record)
            control.run_on_all_ranks(partial(self._commit, records) if control.rank == 0 else str, self._failed)
        finally:
            self.close()

    def _write(self) -> None:
        self._file.append(self._rest)
        self._rest = ()
        self._record["files"] = [self._file.finish()]

    def _commit(self, records: list[dict[str, Any]]) -> None:
        contents: dict[str, Any] = {"data": self._data} | merge(records)
        for entry in contents["files"]:
            files.check_size(self._path / self._data / entry["name"], entry)
        folder.commit(self._path, contents)
        self.close()

    def close(self) -> None:
        self._rest = ()
        self._cleanup.close()


def _bytes(pieces: Iterable[Piece]) -> Iterator[memoryview]:
    return (files.bytes_of(values) for piece in pieces for _, values in piece.chunks())


def _copied(pieces: list[Piece]) -> list[memoryview]:
    starts = list(itertools.accumulate((aligned(piece.nbytes) for piece in pieces), initial=0))
    memory, copies = zeroed(starts[-1], CPU), []
    for piece, start in zip(pieces, starts, strict=False):
        for _, values in piece.chunks():
            copy: torch.Tensor = memory[start : start + values.nbytes]
            copy.view(values.dtype).view(values.shape).copy_(values)
            copies.append(copy.numpy().data)
            start += values.nbytes
    return copies
