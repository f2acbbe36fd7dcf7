"""Reads and encodes the manifest, the JSON file that indexes a checkpoint. docs/checkpoints.md describes the format."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from naught.checkpoint.format.files import damaged
from naught.errors import CheckpointError

NAME = "naught-checkpoint.json"
VERSION = 1
MAX_BYTES = 2**31
DATA_FOLDER = re.compile(r"naught-[0-9a-f]{16}")
DATA_FILE = re.compile(r"rank-\d{5,}\.safetensors")

Manifest = dict[str, Any]


def _canonical(contents: Manifest) -> str:
    return json.dumps(contents, separators=(",", ":"), allow_nan=False)


def sealed(contents: Manifest) -> bytes:
    text = _canonical(contents)
    digest = hashlib.sha256(text.encode()).hexdigest()
    return f'{{"format":"naught","version":{VERSION},"sha256":"{digest}","contents":{text}}}'.encode()


def read(folder: Path) -> tuple[Manifest, int]:
    """Return the contents of a folder's manifest, and its format version."""
    path = folder / NAME
    try:
        if path.stat().st_size > MAX_BYTES:
            raise damaged(path, f"is above the limit of {MAX_BYTES:,} bytes")
        outer = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise _absent(folder) from None
    except (ValueError, RecursionError):
        raise damaged(path, "is truncated or altered: it is not valid JSON") from None
    match outer:
        case {"format": "naught", "version": int(version)} if version > VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, but this release of naught reads up to version {VERSION}. "
                "Upgrade naught."
            )
        case {"format": "naught", "version": 1 as version, "sha256": str(digest), "contents": dict(contents)}:
            try:
                if hashlib.sha256(_canonical(contents).encode()).hexdigest() == digest:
                    return contents, version
            except (ValueError, RecursionError):
                pass
            raise damaged(path, "was altered: it does not match its checksum")
    raise damaged(path, "was altered: it is not the manifest of a checkpoint")


def _absent(folder: Path) -> CheckpointError:
    if not folder.is_dir():
        problem = "is a file, but a checkpoint is a folder" if folder.exists() else "does not exist"
        return CheckpointError(f"{folder} {problem}. Give the folder that naught.save wrote.")
    inner = sorted(path.parent for depth in ("*", "*/*") for path in folder.glob(f"{depth}/{NAME}"))
    if any(DATA_FOLDER.fullmatch(path.name) for path in folder.iterdir()):
        advice = "Its first save did not finish, or the file was deleted."
    elif inner:
        advice = f"Did you mean {inner[-1]}?"
    elif any(folder.glob("*.safetensors")):
        advice = "It holds weights alone: read them with naught.from_pretrained, or safetensors and load_state_dict."
    else:
        advice = "Give the folder that naught.save wrote."
    return CheckpointError(f"{folder} holds no checkpoint: {NAME} is missing. {advice}")
