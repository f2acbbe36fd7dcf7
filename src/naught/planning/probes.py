"""The measurements of a calibration. Run as a program, it starts the ranks and prints their times as JSON."""

from __future__ import annotations

import json
import multiprocessing
import multiprocessing.connection
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn import functional

from naught import api, hardware
from naught.planning.transformer import Transformer
from naught.zero.policy import DTYPES

_REPEATS = 5
_VOCABULARY = 256


class Shape(NamedTuple):
    layers: int
    width: int
    sequence: int

    def build(self) -> Transformer:
        return Transformer(self.layers, self.width, _VOCABULARY, 4 * self.width)


class Probe(NamedTuple):
    """A step whose time depends on one speed above all. Without `fields` it is a pass in plain PyTorch."""

    shape: Shape
    fields: dict[str, Any] | None = None
    passes: int = 1


def probes_for(gpu: bool, ranks: int, disk: bool) -> dict[str, Probe]:
    """By the speed that each tells. A thin model is all overhead, and a wide one with few tokens all traffic."""
    width, tokens = (4096, 4096) if gpu else (512, 512)
    thin, wide, sent = Shape(16, 128, 4), Shape(3, width, 4), {"transport": "collective"}
    probes = {
        "operator": Probe(thin),
        "matmul": Probe(Shape(2, width, tokens)),
        "memory": Probe(wide),
        "unit": Probe(thin, {"stage": 1}, 3),
        "accumulate": Probe(wide, {"stage": 1}, 4),
    }
    if ranks > 1:
        probes["latency"] = Probe(thin, {"stage": 3, **sent})
        probes["reduce"] = Probe(wide, {"stage": 2, **sent}, 2)
        probes["gather"] = Probe(wide, {"stage": 3, **sent}, 2)
        probes |= {} if gpu else {"shared_reduce": Probe(wide, {"stage": 3}, 2)}
    if ranks % 2 == 0:
        probes["sum"] = Probe(thin, {"tensor_parallel": 2})
        probes["handover"] = Probe(thin, {"pipeline_parallel": 2, "chunks": 2}, 4)
    if gpu:
        probes["host"] = Probe(wide, {"offload_parameters": "cpu"}, 2)
        probes["host_update"] = Probe(wide, {"offload_optimizer": "cpu"})
    if disk:
        probes["disk"] = Probe(wide, {"offload_optimizer": "disk", "offload_folder": "."})
    return probes


def _timed(work: Callable[[], object], device: torch.device, before: Callable[[], object] = tuple) -> float:
    """The median time until the last rank is done. The first run warms up."""
    seconds = []
    for _ in range(1 + _REPEATS):
        before()
        marks = []
        for action in tuple, work:
            action()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            dist.barrier()
            marks.append(time.perf_counter())
        seconds.append(marks[1] - marks[0])
    return statistics.median(seconds[1:])


def _measure(probe: Probe, precision: Any, device: torch.device) -> dict[str, float]:
    with device:
        model, tokens = probe.shape.build(), torch.ones(1, probe.shape.sequence, dtype=torch.long)

    def loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
        return api.chunked_cross_entropy(model(tokens), model.head, tokens)

    if probe.fields is None:
        model.to(DTYPES[precision])
        return {"step": _timed(lambda: loss(model, tokens).backward(), device, model.zero_grad)}
    # Without a scale of 1, fp16 would skip its first steps.
    optimizer, scale = torch.optim.AdamW(model.parameters(), lr=0), {"loss_scale": 1.0} if precision == "fp16" else {}
    api.shard(model, optimizer, None, precision=precision, device=device, **scale, **probe.fields)
    updates = []

    def step() -> None:
        api.forward_backward(model, loss, [tokens] * probe.passes)
        api.clip_grad_norm_(model, 1.0)
        start = time.perf_counter()
        optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        updates.append(time.perf_counter() - start)
        optimizer.zero_grad()

    seconds = _timed(step, device)
    api.close(model)
    return {"step": seconds, "update": statistics.median(updates[1:])}


def _attention_speed(precision: str, device: torch.device) -> float:
    heads, length, size = (32, 4096, 128) if device.type == "cuda" else (8, 512, 64)
    q = torch.randn(1, heads, length, size, dtype=DTYPES[precision], device=device, requires_grad=True)
    seconds = _timed(lambda: functional.scaled_dot_product_attention(q, q, q, is_causal=True).backward(q), device)
    return 3.5 * 2 * q.numel() * length / seconds


def _rank(rank: int, folder: str, gpu: bool, ranks: int, disk: bool, precision: str) -> None:
    device = torch.device("cuda", rank) if gpu else torch.device("cpu")
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
    if gpu:
        torch.cuda.set_device(device)
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(hardware.share_of_cores())
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    found = {name: _measure(probe, precision, device) for name, probe in probes_for(gpu, ranks, disk).items()}
    update = _measure(Probe(probes_for(gpu, ranks, disk)["memory"].shape, {"stage": 3}), precision, device)["update"]
    times = {name: each["step"] for name, each in found.items()}
    result = {"seconds": times, "update": update, "attention": _attention_speed(precision, device)}
    if rank == 0:
        print(json.dumps(result), flush=True)
    dist.barrier()


def _main(gpu: bool, ranks: int, disk: bool, precision: str) -> int:
    """Nothing has computed in this process, so it can fork, and the ranks need not each import torch."""
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        arguments = folder, gpu, ranks, disk, precision
        workers = [context.Process(target=_rank, args=(rank, *arguments), daemon=True) for rank in range(ranks)]
        for worker in workers:
            worker.start()
        while (busy := [each.sentinel for each in workers if each.is_alive()]) and not any(w.exitcode for w in workers):
            multiprocessing.connection.wait(busy)
        return int(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    sys.exit(_main(*json.loads(sys.argv[1])))
