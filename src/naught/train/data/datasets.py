"""Reads records through the `datasets` library: from the hub, or from a folder that `save_to_disk` wrote."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from naught.errors import ConfigError, require
from naught.train.data import files, tables
from naught.train.data.records import Record, Schema

_ON_HUB = re.compile(rf"{files.HUB}(?P<name>[^:@]+)(:(?P<config>[^@]+))?(@(?P<split>.+))?")


def read(source: str, splits: Sequence[str], schema: Schema, note: Callable[[str], None]) -> Iterator[Record]:
    """Yield the rows of a data set. Of several splits, the first of `splits` that it has is read."""
    dataset = _open(source)
    if isinstance(dataset, dict):
        how = f"{source}@" if source.startswith(files.HUB) else f"{source.rstrip('/')}/"
        split = next((name for name in splits if name in dataset), None)
        if split is None and len(dataset) > 1:
            raise ConfigError(
                f"{source} has the splits {', '.join(dataset)}, and none is named {' or '.join(splits)}. Choose one, "
                f"as in {how}{next(iter(dataset))}."
            )
        split = split or next(iter(dataset))
        if split not in splits and split == "train":
            raise ConfigError(f"{source} has only its split {split}. To use that here, give {how}{split}.")
        if others := [name for name in dataset if name != split]:
            note(f"Of {source}, the split {split} is read here, and not {', '.join(others)}.")
        source, dataset = how + split, dataset[split]
    layout = dataset.data.schema
    dataset = dataset.with_format(None).select_columns(tables.columns_to_read(source, layout, schema))
    for number, row in enumerate(dataset, 1):
        yield Record(f"{source}, row {number}", tables.with_short_floats(row, layout))


def _open(source: str) -> Any:
    datasets = require("datasets", "datasets", f"The data set {source}")
    if source.startswith(files.HUB) and not _ON_HUB.fullmatch(source):
        raise ConfigError(f"{source} is not of the form {files.HUB}NAME[:CONFIG][@SPLIT].")
    try:
        if hub := _ON_HUB.fullmatch(source):
            return datasets.load_dataset(hub["name"], hub["config"], split=hub["split"])
        return datasets.load_from_disk(source)
    except Exception as error:  # datasets raises a dozen classes here.
        # Its advice for a missing configuration is a call of `load_dataset`.
        reason, _, example = " ".join(str(error).split()).partition(" Example of usage:")
        reason = reason[:400] or type(error).__name__
        if hub and (config := re.search(r", '([^']+)'\)", example)):
            reason += f". Give one, as in {files.HUB}{hub['name']}:{config[1]}."
        raise ConfigError(f"The data set {source} cannot be loaded: {reason}") from error
