"""A virtual GPU, which runs the CUDA path on a CPU build of torch and reports what a real GPU could get wrong.

README.md beside this file says how to use it. Importing this package does not import torch.
"""

import os
import sys

from virtual_gpu import library
from virtual_gpu.build import unavailable
from virtual_gpu.records import Record, Recording, contexts, drain, recording, take_faults, watch
from virtual_gpu.subprocesses import Session, environment, session

__all__ = [
    "Record",
    "Recording",
    "Session",
    "contexts",
    "drain",
    "environment",
    "install",
    "installed",
    "recording",
    "session",
    "take_faults",
    "unavailable",
    "watch",
]


def install(gpus: int = 8, dry: bool = False) -> None:
    """Give this process `gpus` virtual GPUs. With `dry`, kernels on large tensors are counted but not run."""
    if installed():
        raise RuntimeError("This process has the virtual GPU already.")
    if "torch" in sys.modules:
        raise RuntimeError("Install the virtual GPU before importing torch, which looks for CUDA only once.")
    library.load(dry)
    from virtual_gpu import bitsandbytes_backend, cuda, nccl, operators

    cuda.install(gpus)
    nccl.install()
    operators.install(dry)
    bitsandbytes_backend.install(dry)
    watch()
    os.register_at_fork(after_in_child=cuda.count_visible)


def installed() -> bool:
    return library.loaded()
