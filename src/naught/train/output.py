"""The folder of a run: its settings, tokens, metrics, checkpoints and exported model."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from naught.checkpoint.format.folder import claimed, sync
from naught.errors import CheckpointError, ConfigError

RECORD_VERSION = 2
COMPANIONS = "companions"  # In a checkpoint: the tokenizer and the like, which `naught export` copies.
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|adapter_(model\.safetensors|config\.json)")


def unused_folder() -> str:
    """Return the name of a new folder under runs/."""
    return next(name for number in itertools.count(1) if not os.path.lexists(name := f"runs/run-{number}"))


def bytes_under(folder: Path) -> int:
    """Return the bytes written so far under a folder that others are writing to."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                status = os.stat(os.path.join(parent, name))
                total += min(status.st_size, 512 * status.st_blocks)
    return total


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_unless_edited(path: Path, text: str, comment: str) -> bool:
    """Write a file that ends in a `comment` with its checksum. One that the user wrote or changed stays as it is."""

    def signed(body: bytes) -> bytes:
        return (
            body + (comment.format(f"Written by naught train: {hashlib.sha256(body).hexdigest()[:12]}") + "\n").encode()
        )

    if path.exists() and (old := path.read_bytes()) != signed(old[: old.rfind(b"\n", 0, -1) + 1]):
        return False
    path.write_bytes(signed(text.encode(errors="replace")))
    return True


class Output:
    """The paths in a run folder, and atomic changes to them."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.record = self.folder / "run.json"
        self.config = self.folder / "run.yaml"
        self.tokens = self.folder / "tokens"
        self.eval_tokens = self.folder / "eval-tokens"
        self.trackers = self.folder / "trackers.json"
        self.metrics = self.folder / "metrics.jsonl"
        self.plot = self.folder / "loss.svg"
        self.tensorboard = self.folder / "tensorboard"
        self.checkpoints = self.folder / "checkpoints"
        self.model = self.folder / "model"
        self.adapter = self.folder / "adapter"  # Where `model` holds the merged weights.
        # Whatever is being written lies here, and is renamed when it is complete.
        self.unfinished = self.folder / ".unfinished"
        self.unfinished_eval = self.folder / ".unfinished-eval"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Create the folder and keep other jobs out of it. Folders that stay empty are removed again."""
        created = [folder for folder in (self.folder, *self.folder.parents) if not os.path.lexists(folder)]
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(claimed(self.folder))
            except (CheckpointError, OSError) as error:
                reason = "it is a file" if self.folder.is_file() else "another job is writing to it"
                reason = getattr(error, "strerror", reason)
                raise ConfigError(f"--output {self.folder} cannot be used: {reason}. Choose another.") from None
            try:
                self.discard_unfinished()
                yield
            finally:
                with contextlib.suppress(OSError):
                    self.discard_unfinished()
                    for folder in created:
                        folder.rmdir()

    def discard_unfinished(self) -> None:
        _remove(self.unfinished)
        _remove(self.unfinished_eval)

    def results(self) -> list[Path]:
        """Return what an earlier run left here that a new one would replace."""
        files = [self.metrics] if self.metrics.is_file() and self.metrics.stat().st_size else []
        others = self.checkpoints, self.model, self.adapter, self.plot
        return files + [path for path in others if path.is_file() or any(path.glob("*"))]

    def clear(self) -> None:
        for path in [*self.results(), self.trackers, *self.tensorboard.glob("events.out.tfevents.*")]:
            _remove(path)

    def read_record(self) -> dict[str, Any] | None:
        """Return what `write_record` wrote, or None if no run was started here."""
        try:
            record = json.loads(self.record.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            raise CheckpointError(f"{self.record} is damaged: {error}. Choose another --output.") from None
        if not isinstance(record, dict) or record.get("naught_train") != RECORD_VERSION:
            raise CheckpointError(f"{self.record} is not from this version of naught train. Choose another --output.")
        return record

    def write_record(self, record: Mapping[str, Any]) -> None:
        self.unfinished.write_text(json.dumps({"naught_train": RECORD_VERSION, **record}, indent=2) + "\n")
        self.finish(self.record)

    def finish_export(self, target: Path) -> None:
        """Move the files that are `unfinished` into `target`. Earlier weights go, and the user's own files stay."""
        if not target.is_dir():
            return self.finish(target)
        for path in target.iterdir():
            if _WEIGHTS.fullmatch(path.name):  # First, so that old and new shards never mix.
                path.unlink()
        for path in sorted(path for path in self.unfinished.rglob("*") if path.is_file()):
            (moved := target / path.relative_to(self.unfinished)).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, moved)
        sync(target)
        _remove(self.unfinished)

    def finish(self, target: Path, unfinished: Path | None = None) -> None:
        """Put what is `unfinished` in the place of `target`."""
        target.parent.mkdir(exist_ok=True)
        replaced = self.folder / ".replaced"
        _remove(replaced)
        if target.is_dir():
            target.rename(replaced)
        (unfinished or self.unfinished).replace(target)
        # The new name must be on the disk before the caller deletes an older checkpoint.
        sync(target.parent)
        _remove(replaced)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06}"

    def saved_steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def prune(self, keep: int, best: int | None = None) -> None:
        for step in set(self.saved_steps()[:-keep]) - {best}:
            # Renamed first, so that a crash leaves no half-deleted checkpoint under a good name.
            _remove(self.checkpoint(step).rename(self.unfinished))

    def rewind_metrics(self, step: int) -> None:
        """Drop the lines after `step`, which a resumed run writes again."""
        with self.metrics.open("a+b") as file:
            file.seek(0)
            end = 0
            for line in file:
                try:
                    if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        break
                except (ValueError, KeyError, TypeError):
                    break
                end += len(line)
            file.truncate(end)

    def append_metrics(self, values: Mapping[str, float]) -> None:
        # JSON has no NaN.
        line = json.dumps({name: value if math.isfinite(value) else None for name, value in values.items()})
        with self.metrics.open("a") as file:
            file.write(line + "\n")
