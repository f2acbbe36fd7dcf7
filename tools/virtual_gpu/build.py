"""Compiles `native/` on demand, into a cache that all checkouts and processes share."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock

SOURCES = Path(__file__).with_name("native")
FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC"]


def torch_folder() -> Path:
    """Found without importing torch, which must come after the library."""
    return Path(importlib.util.find_spec("torch").origin).parent


def unavailable() -> str | None:
    """The reason why the virtual GPU cannot run here, if there is one."""
    if sys.platform != "linux":
        return "the virtual GPU needs Linux"
    if any((torch_folder() / "lib" / name).exists() for name in ("libtorch_cuda.so", "libtorch_hip.so")):
        return "the virtual GPU needs a CPU build of torch"
    if not _cached().exists() and not shutil.which("g++"):
        return "the virtual GPU needs g++"
    return None


def _cached() -> Path:
    digest = hashlib.sha256(" ".join(FLAGS).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "naught" / "virtual-gpu"
    return cache / f"torch-{importlib.metadata.version('torch')}-{digest.hexdigest()[:16]}.so"


def built() -> Path:
    """The library for this torch and these sources. The first caller compiles it, and the others wait."""
    if reason := unavailable():
        raise RuntimeError(reason)
    if not (target := _cached()).exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(target.with_suffix(".lock")):
            if not target.exists():
                _compile(target)
    return target


def _compile(target: Path) -> None:
    torch, partial = torch_folder(), target.with_suffix(".partial")
    command = ["g++", *FLAGS, str(SOURCES / "library.cpp"), "-o", str(partial), f"-I{torch / 'include'}"]
    done = subprocess.run([*command, f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The virtual GPU does not compile against {torch}:\n{done.stderr}")
    partial.rename(target)
