"""Forks processes from a server that has done the slow imports once."""

import multiprocessing
import os
import sys
from multiprocessing import forkserver, resource_tracker
from unittest import mock

import pytest
import virtual_gpu

PRELOADED = ["naught.api", "pytest", "transformers.models.llama.modeling_llama"]
context = multiprocessing.get_context("forkserver")
_servers = {}


def need_virtual_gpu():
    """Skip this test where the virtual GPU cannot run."""
    if reason := virtual_gpu.unavailable():
        pytest.skip(reason)


def _server(gpu):
    """The virtual GPU must be there before torch is imported, so it has a server of its own."""
    if gpu not in _servers:
        if gpu:
            need_virtual_gpu()
        resource_tracker.ensure_running()
        server = forkserver.ForkServer()
        server.set_forkserver_preload(PRELOADED)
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
