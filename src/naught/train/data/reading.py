"""Streams the data files through the tokenizer into a folder of tokens, and accounts for every record."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from naught import textfile
from naught.console.progress import counted
from naught.errors import ConfigError
from naught.train.data import datasets, files, jsonfile, tables, text
from naught.train.data.chat import Chats
from naught.train.data.records import BadRecord, Chat, NothingToLearn, Record, Schema
from naught.train.data.tokenizer import Example, Marked, Tokenizer
from naught.train.data.tokens import Tokens, Writer
from naught.train.options import Options

_CHARACTERS_AT_ONCE = 1 << 19  # A fast tokenizer spreads a list of texts over the cores.
_CHARACTERS_IN_A_TOKEN = 64  # No text averages more, so what lies beyond that many per position is never tokenized.
_PLACES_SHOWN = 5
_PARTS_SHOWN = 20
_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


class Preview(NamedTuple):
    """The start of the data, to show to the user."""

    place: str
    marked: Marked


@dataclass(frozen=True)
class ReadResult:
    """The tokens that were written, with previews and warnings for the user."""

    tokens: Tokens
    first_text: Preview | None
    first_example: Preview | None
    warnings: Sequence[str]
    lengths: np.ndarray  # The positions that each example takes.


class _ProblemCount:
    """Counts the records with one kind of problem, and keeps the first few."""

    def __init__(self) -> None:
        self.count, self._latest = 0, ""
        self.first: list[str] = []

    def add(self, place: str) -> None:
        if place != self._latest:
            self.count, self._latest = self.count + 1, place
            self.first = [*self.first, place][:_PLACES_SHOWN]

    def __str__(self) -> str:
        return counted(self.count, "record") + f" ({'the first: ' * (self.count > 1)}{self.first[0]})"


def read(
    paths: Sequence[str],
    options: Options,
    tokenizer: Tokenizer,
    longest: int,
    folder: Path | None,
    advance: Callable[[int], None] = lambda count: None,
    splits: Sequence[str] = ("train",),
) -> ReadResult:
    """Tokenize `paths` into a new `folder`, cutting examples to `longest` positions. `advance` counts bytes read."""
    with Writer(folder, tokenizer.size) as writer:
        reading = _CorpusReader(options, tokenizer, longest, writer, advance)
        for path in paths:
            reading.add_file(path, splits)
        return reading.finish(len(paths))


class _CorpusReader:
    """Tokenizes records and text in batches, writes the tokens, and counts what is skipped or cut."""

    def __init__(
        self, options: Options, tokenizer: Tokenizer, longest: int, writer: Writer, advance: Callable[[int], None]
    ) -> None:
        self._options, self._tokenizer, self._longest = options, tokenizer, longest
        self._writer, self._advance = writer, advance
        self._schema, self._chats = Schema(options.named_columns()), Chats(tokenizer)
        self._after_record = tokenizer.closing or tokenizer.encode([tokenizer.end])[0]
        self._special = re.compile("|".join(map(re.escape, tokenizer.specials)) or "(?!)")
        # What waits for the tokenizer. Among the pieces of text stand the tokens that open and close each text.
        self._pieces: list[tuple[str, str | Sequence[int]]] = []
        self._examples: list[tuple[str, Example]] = []
        self._waiting = 0
        self._kinds: Counter[str] = Counter()
        self._bad, self._cut, self._unanswered, self._with_specials = (
            _ProblemCount(),
            _ProblemCount(),
            _ProblemCount(),
            _ProblemCount(),
        )
        self._notes: list[str] = []
        self._unseen: defaultdict[str, _ProblemCount] = defaultdict(_ProblemCount)  # By what happens to which part.
        self._as_text = _ProblemCount()
        self._first_text: Preview | None = None
        self._first_example: Preview | None = None
        self._continued: bool | None = None
        self._turns = False

    def add_file(self, path: str, splits: Sequence[str]) -> None:
        if files.is_dataset(path):
            return self._add_records(path, datasets.read(path, splits, self._schema, self._notes.append))
        kind = self._options.data_format or files.format_of(path)
        if kind == "parquet":
            return self._add_records(path, tables.read_parquet(path, self._schema, self._advance))
        advice = ", or name its encoding, as in --encoding cp1252"
        stream = textfile.stream(path, self._options.encoding, otherwise=advice, advance=self._advance)
        start = next(stream)
        while not start.strip() and len(start) < _CHARACTERS_AT_ONCE:
            if (piece := next(stream, None)) is None:
                raise ConfigError(f"The data file {path} is empty. Fill it, or leave it out of --data.")
            start += piece
        stream, like_json = itertools.chain([start], stream), _LIKE_JSON.match(start)
        if kind == "json" or (like_json and not kind and not files.suffix_of(path)):  # A pipe has no extension.
            return self._add_records(path, jsonfile.read(path, stream))
        if kind in ("csv", "tsv"):
            rows = tables.read_csv(path, stream, self._schema, self._notes.append, quoted=kind == "csv")
            return self._add_records(path, rows)
        if like_json and not self._options.data_format:
            self._notes.append(f"{path} is read as plain text. If it holds JSON records, add --data-format json.")
        self._add_text(path, stream, self._tokenizer.closing)

    def _add_records(self, path: str, records: Iterator[Record]) -> None:
        place = None
        for place, value in records:
            try:
                meaning, unread = self._schema.read(value)
                if isinstance(meaning, Chat):
                    self._add_chat(place, meaning)
                else:
                    self._add_text(place, [meaning], self._after_record)
                self._kinds[meaning.kind if isinstance(meaning, Chat) else "text"] += 1
                for part in unread:
                    self._unseen[f"Not read: {part}"].add(place)
            except BadRecord as error:
                if not self._options.skip_bad_records and not isinstance(error, NothingToLearn):
                    advice = "Fix the record, or leave such records out with --skip-bad-records."
                    raise ConfigError(f"{place}: {error}. {advice}") from None
                self._bad.add(f"{place}: {error}")
        if place is None:
            raise ConfigError(f"The data file {path} holds no records. Fill it, or leave it out of --data.")

    def _add_text(self, place: str, stream: Iterable[str], closing: Sequence[int]) -> None:
        self._pieces.append((place, self._tokenizer.opening))
        for piece in text.pieces(stream):
            self._pieces.append((place, piece))
            self._wait(len(piece))
        self._pieces.append((place, closing))

    def _add_chat(self, place: str, chat: Chat) -> None:
        most = _CHARACTERS_IN_A_TOKEN * (self._longest + 1)
        # All are laid out before any is kept, so that a record is either read or left out.
        dropped: list[str] = []
        shown = self._chats.with_tools_as_text(chat)
        examples = [Example(e.text[:most], e.answers) for e in self._chats.examples(shown, most, dropped.append)]
        if shown is not chat:
            self._as_text.add(place)
        for part in dropped:
            self._unseen[f"The chat template leaves out {part}, in whole or in part"].add(place)
        if any(self._special.search(message["content"]) for message in chat.messages):
            self._with_specials.add(place)
        self._turns |= not chat.continues
        if self._continued is None:
            self._continued = chat.continues
        for example in examples:
            self._examples.append((place, example))
            self._wait(len(example.text))

    def _wait(self, characters: int) -> None:
        self._waiting += characters
        if self._waiting >= _CHARACTERS_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        texts = [piece for _, piece in self._pieces if isinstance(piece, str)]
        encoded = iter(self._tokenizer.encode(texts) if texts else ())
        for place, piece in self._pieces:
            tokens = next(encoded) if isinstance(piece, str) else piece
            self._writer.add_text(tokens)
            if self._first_text is None and isinstance(piece, str):
                shown = np.asarray([*self._tokenizer.opening, *tokens], dtype=np.int64)
                self._first_text = Preview(place, Marked(shown, np.ones(len(shown), dtype=bool)))
        marked = self._tokenizer.mark([example for _, example in self._examples]) if self._examples else ()
        for (place, example), each in zip(self._examples, marked, strict=True):
            self._keep(place, each, whole=example.answers[-1][1] <= len(example.text))
        self._pieces, self._examples, self._waiting = [], [], 0

    def _keep(self, place: str, marked: Marked, whole: bool) -> None:
        opening, kept = self._chats.opening, self._longest + 1
        tokens = np.concatenate([np.asarray(opening, dtype=np.int64), marked.tokens])
        answers = np.concatenate([np.zeros(len(opening), dtype=bool), marked.answers])
        answers[:1] = False  # Nothing comes before the first token to predict it from.
        if not answers[:kept].any():
            self._unanswered.add(place)
            return
        if answers[kept:].any() or not whole:
            self._cut.add(place)
        example = Marked(tokens[:kept], answers[:kept])
        self._writer.add_example(example)
        self._first_example = self._first_example or Preview(place, example)

    def finish(self, count: int) -> ReadResult:
        self._flush()
        tokens = self._writer.tokens(count, self._kinds, bool(self._continued))
        warnings = list(self._warnings())
        if self._options.columns and not self._kinds and not self._bad.count:
            raise ConfigError("--columns is for records, but --data names plain text alone. Leave --columns out.")
        if not tokens.sequences(1):
            cause = " ".join(warnings) or "It is a single token. Give more text."
            raise ConfigError(f"The data leaves nothing to predict. {cause}")
        return ReadResult(tokens, self._first_text, self._first_example, warnings, self._writer.lengths())

    def _warnings(self) -> Iterator[str]:
        options = self._options
        if self._turns and self._tokenizer.template is None and options.model and not options.chat_template:
            yield (
                f"{options.model} has no chat template, so turns are written as 'User: ...' and 'Assistant: ...'. "
                "Prompt the trained model in that way, or give --chat-template FILE."
            )
        yield from self._notes[:_PLACES_SHOWN]
        if len(self._notes) > _PLACES_SHOWN:
            yield f"The like holds for {counted(len(self._notes) - _PLACES_SHOWN, 'more file')}."
        if self._as_text.count:
            yield (
                f"The chat template has no place for tools or their calls, so they are written into the messages as "
                f"JSON, in {self._as_text}. Prompt the trained model in that way, or give --chat-template FILE."
            )
        unseen = list(self._unseen.items())
        yield from (f"{what}, in {where}." for what, where in unseen[:_PARTS_SHOWN])
        if rest := unseen[_PARTS_SHOWN:]:
            yield f"The like holds for {counted(len(rest), 'more part')}, from {rest[0][1].first[0]} on."
        yield from (f"Left out {each}." for each in self._bad.first)
        if self._bad.count > _PLACES_SHOWN:
            yield f"Left out {counted(self._bad.count, 'record')} in all."
        sequence = f"a sequence of {self._longest:,} tokens"
        if self._cut.count:
            yield f"An answer is cut short by the end of {sequence} in {self._cut}. Raise --sequence to keep it whole."
        if self._unanswered.count:
            yield f"An answer that begins beyond {sequence} is left out in {self._unanswered}. Raise --sequence."
        if self._with_specials.count:
            yield f"A special token is spelt out in {self._with_specials}. It is read as that token."
