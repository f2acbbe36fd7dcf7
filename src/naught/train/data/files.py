"""Finds the files that --data names, and the format of each."""

from __future__ import annotations

import glob
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from naught import textfile
from naught.errors import ConfigError

HUB = "hf:"  # Begins the name of a data set on the Hugging Face hub.
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
# What lies beside the data in a downloaded data set.
_ABOUT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)(\..*)?", re.I)


class DataFiles(NamedTuple):
    files: list[str]
    others: list[str]  # In the folders, and not read.


def suffix_of(path: str) -> str:
    """Return the extension in lower case, or the one before it if the file is compressed."""
    stem, suffix = os.path.splitext(path.lower())
    return os.path.splitext(stem)[1] if suffix in textfile.COMPRESSED_SUFFIXES else suffix


def format_of(path: str) -> str | None:
    """Return the format that a file's name gives, if it gives one."""
    return _FORMATS.get(suffix_of(path))


def is_dataset(name: str) -> bool:
    """Whether `name` is read through `datasets`: it is on the hub, or a folder that `save_to_disk` wrote."""
    markers = (os.path.join(name, marker) for marker in ("state.json", "dataset_info.json"))
    return name.startswith(HUB) or has_splits(name) or all(map(os.path.isfile, markers))


def has_splits(name: str) -> bool:
    """Whether `name` is a data set of which a split is still to be chosen."""
    return "@" not in name if name.startswith(HUB) else os.path.isfile(os.path.join(name, "dataset_dict.json"))


def find(names: Sequence[str], output: str | None = None) -> DataFiles:
    """Return the files for paths, folders and patterns, in an order that does not depend on the file system."""
    found = DataFiles([], [])
    for name in map(os.path.expanduser, names):
        if is_dataset(name):
            found.files.append(name)
        elif os.path.isdir(name):
            found.files.extend(_in_folder(name, output, found.others))
        elif not os.path.lexists(name) and re.search(r"[*?[]", name):
            found.files.extend(_matching(name, output, found.others))
        elif not os.path.lexists(name) and re.fullmatch(r"[\w-]+/[\w-]+", name):
            raise ConfigError(f"There is no file {name}. For the data set of that name on the hub, give {HUB}{name}.")
        else:
            size_of(name)
            found.files.append(name)
    return found


def _matching(pattern: str, output: str | None, others: list[str]) -> list[str]:
    matches = sorted(glob.glob(pattern, recursive=True))
    if not matches:
        raise ConfigError(f"--data {pattern} matches no file. Check the pattern.")
    files: list[str] = []
    for path in matches:
        if not os.path.isdir(path):
            (files if size_of(path) else others).append(path)
        elif "**" not in pattern:  # That reaches the folder's files by itself.
            files += _in_folder(path, output, others)
    if not files:
        raise ConfigError(f"--data {pattern} matches only folders and empty files. Check the pattern.")
    return files


def _in_folder(folder: str, output: str | None, others: list[str]) -> list[str]:
    files: list[str] = []
    for path in _walk(folder, output):
        is_data = format_of(path) and not _ABOUT_DATA.fullmatch(os.path.basename(path)) and size_of(path)
        (files if is_data or is_dataset(path) else others).append(path)
    if not files:
        raise ConfigError(
            f"--data {folder} holds no file with data that ends in {', '.join(_FORMATS)}. Name other files by a "
            f"pattern in quotes, as in '{os.path.join(folder, '**', '*.py')}'."
        )
    return files


def _walk(folder: str, output: str | None) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise textfile.unreadable(error.filename, error)

    seen = {os.path.realpath(output)} - {os.path.realpath(folder)} if output else set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        # A link may lead in a circle, and the folder of a run holds JSON that is no data.
        if os.path.realpath(parent) in seen or {"run.json", "metrics.jsonl"} <= set(names):
            folders.clear()
            continue
        seen.add(os.path.realpath(parent))
        if is_dataset(parent):
            folders.clear()
            yield parent
            continue
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        yield from (os.path.join(parent, name) for name in sorted(names) if not name.startswith("."))


def size_of(path: str) -> int:
    """Return the bytes in a data file (0 for a pipe or a data set), or say why it is not one."""
    try:
        return 0 if is_dataset(path) else os.stat(path).st_size
    except OSError as error:
        raise textfile.unreadable(path, error) from None


def standard_library() -> list[str]:
    """Return text files that every machine has: the top-level modules of Python's standard library."""
    files = sorted(str(path) for path in Path(sysconfig.get_path("stdlib")).glob("*.py") if path.stat().st_size)
    if not files:
        raise ConfigError("This Python comes without the source of its standard library. Name text files with --data.")
    return files
