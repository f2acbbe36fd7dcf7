"""Fills in what a CPU build of torch lacks under `torch.cuda`, so that torch's own Python code runs on it."""

import ctypes
import functools
import itertools
import os
import types
import uuid

import torch
from torch import cuda

from virtual_gpu import generators, library
from virtual_gpu.records import MAX_GPUS

MEMORY = 81079 * 2**20
_CUDA = 1  # c10::DeviceType::CUDA
_uuids: list[uuid.UUID] = []  # of the machine's GPUs
_visible: list[uuid.UUID] = []


def count_visible() -> int:
    """As CUDA does, follow CUDA_VISIBLE_DEVICES up to its first unknown entry, and only until initialization."""
    if not cuda._initialized:
        known = {name: each for index, each in enumerate(_uuids) for name in (str(index), f"GPU-{each}")}
        asked = os.environ.get("CUDA_VISIBLE_DEVICES")
        found = _uuids if asked is None else (known.get(name.strip()) for name in asked.split(","))
        _visible[:] = itertools.takewhile(bool, found)
        library.set_gpus(len(_visible))
    return len(_visible)


def _initialize() -> None:
    if not count_visible():
        raise RuntimeError("No CUDA GPUs are available")
    cuda.default_generators = generators.GENERATORS[: len(_visible)]


def _properties(device: object = None) -> types.SimpleNamespace:
    cuda._lazy_init()
    if not 0 <= (index := cuda._get_device_index(device, optional=True)) < len(_visible):
        raise AssertionError("Invalid device id")
    sizes = {"major": 9, "minor": 0, "total_memory": MEMORY, "multi_processor_count": 132}
    sizes |= {"clock_rate": 1980000, "memory_clock_rate": 2619000, "memory_bus_width": 5120}
    return types.SimpleNamespace(name="NVIDIA H100 80GB HBM3", uuid=_visible[index], **sizes)


def _set_device(index: int, opens_context: bool = True) -> None:
    """Since CUDA 12, cudaSetDevice opens a context. torch avoids that only where it restores a device."""
    cuda._lazy_init()
    if not 0 <= index < len(_visible):
        raise RuntimeError("CUDA error: invalid device ordinal")
    library.set_device(index, opens_context)


def _exchange_device(index: int, opens_context: bool = True) -> int:
    if index < 0:
        return -1
    if (before := library.device()) != index:
        _set_device(index, opens_context)
    return before


def _set_stream(stream_id: int, device_index: int, device_type: int) -> None:
    _exchange_device(device_index)
    library.set_stream(device_index, ctypes.c_int64(stream_id))


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **existing):
        if existing:
            return super().__new__(cls, **existing)
        cuda._lazy_init()
        device = torch.device("cuda", cuda._get_device_index(device, optional=True))
        return super().__new__(cls, device, priority=priority)

    def __init__(self, *args, **kwargs):
        pass

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def __init__(self, *args, **kwargs):
        pass

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 0.0


def _host_register(pointer: int, nbytes: int = 0, flags: int = 0) -> int:
    """With no bytes it unregisters."""
    library.pin(ctypes.c_void_p(pointer), ctypes.c_size_t(nbytes))
    return 0


def _resize_storage(storage: torch.UntypedStorage, nbytes: int, on_cpu=torch.UntypedStorage.resize_):
    (torch.ops.vgpu.resize_storage if storage.is_cuda else on_cpu)(storage, nbytes)
    return storage


def _new_storage(cls: type, *args: object, **options: object) -> torch.UntypedStorage:
    if options.get("device") is not None and torch.device(options["device"]).type == "cuda":
        return torch.empty(args or 0, dtype=torch.uint8, device=options["device"]).untyped_storage()
    return torch._C.StorageBase.__new__(cls, *args, **options)


def install(gpus: int) -> None:
    if not 1 <= gpus <= MAX_GPUS:
        raise ValueError(f"There can be 1 to {MAX_GPUS} virtual GPUs, not {gpus}.")
    _uuids[:] = [uuid.uuid5(uuid.NAMESPACE_OID, f"virtual GPU {index}") for index in range(gpus)]
    count_visible()
    library.on_random_kernel(generators.around_random_kernel)
    # torch.compile hashes what it finds in torch._C, and a ctypes function has no hash: hence the lambdas.
    vars(torch._C).update(
        _cuda_getDeviceCount=count_visible,
        _cuda_init=_initialize,
        _cuda_getDevice=lambda: library.device(),
        _cuda_setDevice=_set_device,
        _cuda_getCurrentStream=lambda index: (library.stream(index), index, _CUDA),
        _cuda_getDefaultStream=lambda index: (0, index, _CUDA),
        _cuda_getCurrentRawStream=lambda index: library.stream(index),
        _cuda_setStream=_set_stream,
        _cuda_synchronize=lambda: library.synchronize(),
        _cuda_emptyCache=lambda: None,
        _cuda_getArchFlags=lambda: None,
    )
    runtime = {"cudaHostRegister": _host_register, "cudaHostUnregister": _host_register}
    vars(cuda).update(
        Stream=Stream,
        Event=Event,
        _cudart=types.SimpleNamespace(cudaError=types.SimpleNamespace(success=0), **runtime),
        _exchange_device=_exchange_device,
        _maybe_exchange_device=functools.partial(_exchange_device, opens_context=False),
        _device_count_nvml=lambda: -1,
        get_device_properties=_properties,
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda including_emulation=True: True,
        memory_allocated=lambda device=None: library.allocated(),
        max_memory_allocated=lambda device=None: library.peak(),
        memory_reserved=lambda device=None: library.allocated(),
        max_memory_reserved=lambda device=None: library.peak(),
        reset_peak_memory_stats=lambda device=None: library.reset_peak(),
        mem_get_info=lambda device=None: (MEMORY - library.allocated(), MEMORY),
    )
    cuda.nccl.version = lambda: (2, 28, 0)
    torch.UntypedStorage.__new__ = _new_storage
    torch.UntypedStorage.resize_ = _resize_storage
