"""Runs "nccl" process groups, and gloo's collectives on GPU tensors, as gloo on CPU aliases of the same memory.

A collective blocks the host until it is over. As under NCCL, it counts as one launch on the current stream or, if it is
asynchronous, on a stream of the group's own, which `Work.wait` makes the current stream follow.
"""

import contextlib
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map

from virtual_gpu import point_to_point

OPERATORS = [
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "gather_", "scatter_", "barrier"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "alltoall_", "alltoall_base_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "send", "recv_"),
]
POINT_TO_POINT = {"send": point_to_point.send, "recv_": point_to_point.receive}
# Straight to the CPU's kernel, so that whoever intercepts collectives sees each once.
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_registrations = torch.library.Library("c10d", "IMPL")  # they last as long as this object
_on_cpu: dict[str, tuple[dist.ProcessGroup, dist.ProcessGroup]] = {}
_streams: dict[tuple[str, torch.device], torch.Stream] = {}


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    class Options:
        pass

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, timeout=options._timeout)


def _backend(group: dist.ProcessGroup) -> str:
    config = dist.get_backend_config(group)
    return next((name for name in ("nccl", "fake") if name in config), "gloo")


def _cpu_group(group: dist.ProcessGroup, device: torch.device, check_gpus: bool) -> dist.ProcessGroup:
    """A group that serves CPU tensors with the gloo backend that `group` has for CUDA."""
    if _on_cpu.get(group.group_name, (None,))[0] is not group:  # names come again after destroy_process_group
        twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
        twin._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, group._get_backend(device))
        if check_gpus:
            _refuse_shared_gpus(twin, device)
        _on_cpu[group.group_name] = group, twin
    return _on_cpu[group.group_name][1]


def _refuse_shared_gpus(group: dist.ProcessGroup, device: torch.device) -> None:
    own = torch.tensor([torch.cuda.get_device_properties(device).uuid.node], device="cpu")
    gpus = torch.empty(group.size(), dtype=own.dtype, device="cpu")
    _run_on_gloo(torch.ops.c10d._allgather_base_.default, (gpus, own), group, ())
    if len(set(gpus.tolist())) < group.size():
        raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected")


def _work(device: torch.device) -> torch.ScriptObject:
    """Its `wait` makes the waiting stream follow all that the current stream has been given so far."""
    future = torch.futures.Future(devices=[device])
    future.set_result(torch.empty(0, device=device))
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def _launch(name: str, group: dist.ProcessGroup, reads: list, writes: list, asynchronous: bool) -> torch.ScriptObject:
    device = (reads + writes)[0].device
    if asynchronous:
        if (key := (group.group_name, device)) not in _streams:
            _streams[key] = torch.Stream(device)
        _streams[key].wait_stream(torch.accelerator.current_stream(device.index))
        for tensor in reads + writes:  # NCCL's group keeps them from being used again too early
            tensor.record_stream(_streams[key])
    with _streams[key] if asynchronous else contextlib.nullcontext():
        torch.ops.vgpu.launch_collective(name, reads, writes)
        return _work(device)


def _run_on_gloo(operator: Callable, buffers: tuple, group: dist.ProcessGroup, options: tuple) -> None:
    outputs, *inputs = tree_map(torch.ops.vgpu.on_cpu, buffers)
    if "_base_" in operator.name() and "alltoall" not in operator.name():  # NCCL takes any shapes
        outputs, inputs = outputs.view(-1), [inputs[0].view(-1)]
    inputs = tree_map(torch.clone, inputs)  # NCCL allows them to lie within the outputs
    result = operator.redispatch(_CPU_KEYS, outputs, *inputs, group.boxed(), *options)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


def _kernel(name: str) -> Callable:
    operator = getattr(torch.ops.c10d, name).default
    arguments = [argument.name for argument in operator._schema.arguments]
    at = arguments.index("process_group")

    def run(*args):
        buffers, group, options = args[:at], dist.ProcessGroup.unbox(args[at]), args[at + 1 :]
        backend, tensors = _backend(group), tree_leaves(buffers)
        if backend == "gloo" and name in POINT_TO_POINT:
            raise RuntimeError("gloo cannot send or receive a GPU's memory: writev: Bad address")
        if not all(tensor.is_cuda and tensor.is_contiguous() for tensor in tensors):
            raise ValueError("Tensors must be CUDA, dense and contiguous")
        writes = [] if name == "send" else tree_leaves(buffers[0])
        asynchronous = dict(zip(arguments, args, strict=False)).get("async_op", True)
        work = _launch(f"{backend} {name}", group, tensors[len(writes) :], writes, asynchronous)
        if backend != "fake":
            twin = _cpu_group(group, tensors[0].device, backend == "nccl" and name not in POINT_TO_POINT)
            if name in POINT_TO_POINT:
                POINT_TO_POINT[name](twin, *tensors, peer=options[0])
            else:
                _run_on_gloo(operator, buffers, twin, options)
        return (buffers[0], work) if len(operator._schema.returns) == 2 else work

    return run


def install() -> None:
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._NCCL_AVAILABLE, c10d.default_pg_nccl_timeout = True, c10d.default_pg_timeout
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about each kernel that is overridden
        for name in OPERATORS:
            _registrations.impl(name, _kernel(name), "CUDA", allow_override=True)
