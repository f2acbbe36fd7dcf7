"""The tokens of a job: those that its output folder has from the same data, or new ones."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from naught.console.progress import Meter, Progress, counted
from naught.errors import ConfigError
from naught.train.data import files, reading
from naught.train.data.tokens import Tokens
from naught.train.models.language import LanguageModel
from naught.train.options import Options

LONGEST_EXAMPLE = 2048  # Unless --sequence says otherwise.
READING_FLAGS = ("data", "encoding", "data_format", "columns", "skip_bad_records", "chat_template")
_READER_VERSION = 2  # Raised when the same files would give other tokens or warnings.


@dataclass(frozen=True)
class Corpus:
    """Tokenized data, with a record of what it was made from."""

    read: reading.ReadResult
    sources: Mapping[str, Any]  # All that the tokens depend on.

    @classmethod
    def kept(cls, folder: Path, record: Mapping[str, Any] | None) -> Corpus | None:
        """Return the tokens of an earlier run, if they are complete."""
        if record is None or not (tokens := Tokens(**record["tokens"])).exist_in(folder):
            return None
        return cls(
            reading.ReadResult(tokens, None, None, record["warnings"], tokens.lengths(folder)), record["sources"]
        )

    def record(self) -> dict[str, Any]:
        return {"sources": self.sources, "tokens": dataclasses.asdict(self.read.tokens), "warnings": self.read.warnings}


def longest_example(options: Options, model: LanguageModel) -> int:
    return options.sequence or min(model.shape.context or LONGEST_EXAMPLE, LONGEST_EXAMPLE)


def corpus_for(
    options: Options,
    model: LanguageModel,
    folder: Path,
    kept: Corpus | None,
    progress: Progress,
    held_out: bool = False,
) -> Corpus:
    """Return `kept` if nothing has changed since, or else write new tokens of --data or --eval-data to `folder`."""
    found = _files(options, held_out)
    longest, splits = longest_example(options, model), ("validation", "test") if held_out else ("train",)
    sources = {
        "files": _stamps(found.files),
        "settings": repr([getattr(options, name) or None for name in READING_FLAGS[1:-1]]),
        "tokenizer": model.tokenizer.fingerprint(),
        "longest": longest,
        # A run goes on with the tokens that it began with, whichever release made them.
        "reader": kept.sources.get("reader") if kept and options.resume else _READER_VERSION,
    }
    if found.others:
        examples = ", ".join(found.others[:3]) + ", ..." * (len(found.others) > 3)
        progress.say(
            f"warning: Not read, as empty or not named like data: {counted(len(found.others), 'file')} ({examples})."
        )
    if kept is None or sources["files"] is None or sources != {"reader": None, **kept.sources}:
        with progress.task("Tokenizing", Meter(sum(map(files.size_of, found.files)))) as meter:
            into = None if options.dry_run else folder
            read = reading.read(found.files, options, model.tokenizer, longest, into, meter.advance, splits)
        kept = Corpus(read, {**sources, "reader": _READER_VERSION})
    if (largest := kept.read.tokens.largest) >= model.shape.vocabulary:
        raise ConfigError(
            f"The tokenizer of {options.model} gives token {largest}, but the model embeds only "
            f"{model.shape.vocabulary}. Use the tokenizer that the model was trained with."
        )
    for warning in kept.read.warnings:
        progress.say(f"warning: {warning}")
    return kept


def _files(options: Options, held_out: bool) -> files.DataFiles:
    if held_out:
        return files.find(options.eval_data, options.output)
    found = files.find(options.data, options.output) if options.data else files.DataFiles(files.standard_library(), [])
    measured = {os.path.realpath(path) for path in files.find(options.eval_data, options.output).files}
    for path in found.files:
        if os.path.realpath(path) in measured and not files.has_splits(path):
            raise ConfigError(
                f"{path} is in both --data and --eval-data, so it would be trained on. Take it out of one."
            )
    return found


def _stamps(sources: list[str]) -> list[Any] | None:
    """Return what changes when a file does, or None if one of them is a pipe or on the hub."""
    paths = [
        path
        for source in sources
        for path in (sorted(map(str, Path(source).rglob("*.arrow"))) if os.path.isdir(source) else [source])
    ]
    if not all(map(os.path.isfile, paths)):
        return None
    return [[os.path.abspath(path), os.path.getsize(path), os.stat(path).st_mtime_ns] for path in paths]
