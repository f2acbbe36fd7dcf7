"""Forks processes from a server that has done the slow imports once."""

import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
from multiprocessing import forkserver, resource_tracker
from pathlib import Path
from unittest import mock

import torch
import virtual_gpu
from forking import Forked, fork_ranks

from harness import skip_unless_in_ci

ALWAYS_PRELOADED = ["harness.workers", "naught.api", "torch._dynamo", "transformers.models.llama.modeling_llama"]
# Only if a collected test has imported their package, so that a run of a few tests starts quickly.
PRELOADED = [
    *("transformers.models.gpt2.modeling_gpt2", "peft.tuners", "accelerate.accelerator", "lightning.pytorch"),
    *("datasets.arrow_dataset", "trl.trainer.sft_trainer"),
]
context = multiprocessing.get_context("forkserver")
_servers = {}


def need_virtual_gpu():
    """Skip this test where the virtual GPU cannot run."""
    if reason := virtual_gpu.unavailable():
        skip_unless_in_ci(reason)


def _server(gpu):
    """The virtual GPU must be there before torch is imported, so it has a server of its own."""
    if gpu not in _servers:
        if gpu:
            need_virtual_gpu()
        resource_tracker.ensure_running()
        server = forkserver.ForkServer()
        wanted = [name for name in PRELOADED if name.partition(".")[0] in sys.modules]
        server.set_forkserver_preload(ALWAYS_PRELOADED + wanted)
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            if gpu:  # transformers would ask the hub for kernels
                os.environ.update(virtual_gpu.environment(), USE_HUB_KERNELS="0")
            server.ensure_running()
        _servers[gpu] = server
    return _servers[gpu]


def fork(function, *args, gpu=False):
    """Return a started process that calls `function(*args)`. With `gpu` it has 8 virtual GPUs."""
    process = context.Process(target=function, args=args)
    with mock.patch.object(forkserver, "connect_to_new_process", _server(gpu).connect_to_new_process):
        process.start()
    return process


def _run_command(command, environment, cwd, folder, timeout, pipe, prepare):
    if prepare is not None:
        prepare()
    gc.freeze()
    torch.set_num_threads(1)
    os.chdir(cwd)
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    fork_ranks()
    process = Forked(command, environment)
    try:
        pipe.send(process.wait(timeout))
    except subprocess.TimeoutExpired:
        process.terminate()  # so that a launcher ends its ranks
        pipe.send(None)


def run_python(*arguments, env=None, cwd=".", timeout=300, prepare=None):
    """Like `subprocess.run` of `python -m MODULE ...` or `python SCRIPT ...`, with the output captured as text.

    The process is forked, and so are any ranks that naught or torchrun starts in it, which saves seconds for each. It
    has torch and transformers imported already. With a `virtual_gpu.session`'s `env` it has the virtual GPU.
    `prepare` is called in the process that it is forked from.
    """
    command, environment = [sys.executable, *map(str, arguments)], dict(env or os.environ)
    gpus = int(environment.get(virtual_gpu.subprocesses.COUNT, 0))
    if gpus:
        environment.setdefault("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        fork(_run_command, command, environment, cwd, folder, timeout, theirs, prepare, gpu=gpus > 0).join()
        output = [Path(folder, name).read_text() for name in ("stdout", "stderr")]
    assert ours.poll(), f"the command could not be started:\n{output[1]}"
    if (status := ours.recv()) is None:
        raise subprocess.TimeoutExpired(command, timeout, *output)
    return subprocess.CompletedProcess(command, status, *output)
