"""The tokens of a job: those that its output folder has from the same data, or new ones."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from naught.console.progress import Meter, Progress, counted
from naught.errors import ConfigError
from naught.train.data import files, reading
from naught.train.data.tokens import Tokens
from naught.train.models.language import LanguageModel
from naught.train.options import Options
from naught.train.output import Output

LONGEST_EXAMPLE = 2048  # Unless --sequence says otherwise.
READING_FLAGS = ("data", "encoding", "data_format", "columns", "skip_bad_records", "chat_template")


@dataclass(frozen=True)
class Corpus:
    """Tokenized data, with a record of what it was made from."""

    read: reading.ReadResult
    sources: Mapping[str, Any]  # All that the tokens depend on.

    @classmethod
    def kept(cls, output: Output, record: Mapping[str, Any] | None) -> Corpus | None:
        """Return the tokens of an earlier run, if they are complete."""
        if record is None or not (tokens := Tokens(**record["tokens"])).exist_in(output.tokens):
            return None
        return cls(reading.ReadResult(tokens, None, None, record["warnings"]), record["sources"])


def corpus_for(
    options: Options, model: LanguageModel, output: Output, kept: Corpus | None, progress: Progress
) -> Corpus:
    """Return `kept` if nothing has changed since. New tokens are left in the output's `unfinished`."""
    found = files.find(options.data, options.output) if options.data else files.DataFiles(files.standard_library(), [])
    longest = options.sequence or min(model.shape.context or LONGEST_EXAMPLE, LONGEST_EXAMPLE)
    sources = {
        "files": _stamps(found.files),
        "settings": repr([getattr(options, name) or None for name in READING_FLAGS[1:-1]]),
        "tokenizer": model.tokenizer.fingerprint(),
        "longest": longest,
    }
    if found.others:
        examples = ", ".join(found.others[:3]) + ", ..." * (len(found.others) > 3)
        progress.say(
            f"warning: Not read, as empty or not named like data: {counted(len(found.others), 'file')} ({examples})."
        )
    if kept is None or sources["files"] is None or sources != kept.sources:
        folder = None if options.dry_run else output.unfinished
        with progress.task("Tokenizing", Meter(sum(map(files.size_of, found.files)))) as meter:
            kept = Corpus(reading.read(found.files, options, model.tokenizer, longest, folder, meter.advance), sources)
    if (largest := kept.read.tokens.largest) >= model.shape.vocabulary:
        raise ConfigError(
            f"The tokenizer of {options.model} gives token {largest}, but the model embeds only "
            f"{model.shape.vocabulary}. Use the tokenizer that the model was trained with."
        )
    for warning in kept.read.warnings:
        progress.say(f"warning: {warning}")
    return kept


def _stamps(paths: list[str]) -> list[Any] | None:
    """Return what changes when a file does, or None if one of them is a pipe."""
    if not all(map(os.path.isfile, paths)):
        return None
    return [[os.path.abspath(path), os.path.getsize(path), os.stat(path).st_mtime_ns] for path in paths]
