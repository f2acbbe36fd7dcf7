"""The measurements of a calibration. Run as a program, it starts the ranks and prints their times as JSON."""

from __future__ import annotations

import json
import math
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn import functional

from naught import api, hardware
from naught.planning.transformer import Transformer
from naught.zero.policy import DTYPES

_ROUNDS = 7
_VOCABULARY = 256


class ProbeShape(NamedTuple):
    """The size of a probe's model and of its micro-batch."""

    layers: int
    width: int
    sequence: int
    rows: int = 1

    def build(self) -> Transformer:
        return Transformer(self.layers, self.width, _VOCABULARY, 4 * self.width)


class Probe(NamedTuple):
    """A step whose time depends mostly on one speed. Without `fields` it is a pass in plain PyTorch."""

    shape: ProbeShape
    fields: dict[str, Any] | None = None
    passes: int = 1


def probes_for(gpu: bool, ranks: int, disk: bool) -> dict[str, Probe]:
    """By the speed that each measures. A thin model shows overheads, and a wide one with few tokens shows traffic."""
    width, tokens = (2048, 16384) if gpu else (512, 512)
    thin, wide, sent = ProbeShape(8, 128, 4), ProbeShape(2, width, 16), {"transport": "collective"}
    probes = {
        "operator": Probe(thin),
        "matmul": Probe(ProbeShape(2, width, tokens // 4, 4), {"stage": 1}),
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


def update_probe(gpu: bool) -> Probe:
    """At stage 3 the optimizer's step sends nothing, so it can be timed by itself."""
    return Probe(probes_for(gpu, 1, False)["accumulate"].shape, {"stage": 3})


def least_seconds(works: Sequence[Callable[[], object]], device: torch.device, rounds: int) -> list[float]:
    """The least time of each function on the slowest rank. They take turns, so other load affects all alike."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        dist.barrier()
        return time.perf_counter()

    least = [math.inf] * len(works)
    for _ in range(rounds):
        for index, work in enumerate(works):
            start = now()
            work()
            least[index] = min(least[index], now() - start)
    return least


def _parts_of(probe: Probe, precision: Any, device: torch.device) -> list[Callable[[], object]]:
    """The passes of a step, and its update."""
    with device:
        model, tokens = probe.shape.build(), torch.ones(probe.shape.rows, probe.shape.sequence, dtype=torch.long)

    def loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
        return api.chunked_cross_entropy(model(tokens), model.head, tokens)

    if probe.fields is None:
        model.to(DTYPES[precision])
        return [lambda: loss(model, tokens).backward(), model.zero_grad]
    # Without a scale of 1, fp16 would skip its first steps.
    optimizer, scale = torch.optim.AdamW(model.parameters(), lr=0), {"loss_scale": 1.0} if precision == "fp16" else {}
    api.shard(model, optimizer, None, precision=precision, device=device, **scale, **probe.fields)

    def passes() -> None:
        api.forward_backward(model, loss, [tokens] * probe.passes)
        api.clip_grad_norm_(model, 1.0)

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()
        api.report(model)  # waits for the all-gathers of the updated weights

    return [passes, update]


def _measure(gpu: bool, ranks: int, disk: bool, precision: str, device: torch.device) -> dict[str, Any]:
    probes = {**probes_for(gpu, ranks, disk), "update": update_probe(gpu)}
    works = [part for probe in probes.values() for part in _parts_of(probe, precision, device)]
    heads, length, size = (32, 4096, 128) if gpu else (8, 256, 64)
    q = torch.randn(1, heads, length, size, dtype=DTYPES[precision], device=device, requires_grad=True)
    works.append(lambda: functional.scaled_dot_product_attention(q, q, q, is_causal=True).backward(q.detach()))
    x = torch.randn(2**26 if gpu else 2**19, dtype=q.dtype, device=device)
    works.append(lambda: all((functional.silu(x) * x + x).numel() for _ in range(10)))  # 8 tensors read or written
    # Matrix products are most of a real step, so their probe takes a second turn in each round.
    at = 2 * list(probes).index("matmul")
    *parts, attention, memory, passes, update = least_seconds(works + works[at : at + 2], device, _ROUNDS)
    parts[at : at + 2] = min(parts[at], passes), min(parts[at + 1], update)
    seconds = {name: sum(parts[2 * index : 2 * index + 2]) for index, name in enumerate(probes)}
    speeds = {"attention": 3.5 * 2 * q.numel() * length / attention, "memory": 80 * x.nbytes / memory}
    return {"seconds": seconds, "update": parts[-1], "speeds": speeds}


def _rank(rank: int, folder: str, gpu: bool, ranks: int, disk: bool, precision: str) -> None:
    device = torch.device("cuda", rank) if gpu else torch.device("cpu")
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
    if gpu:
        torch.cuda.set_device(device)
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(hardware.share_of_cores())
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    result = _measure(gpu, ranks, disk, precision, device)
    if rank == 0:
        print(json.dumps(result), flush=True)
    dist.barrier()


def _main(gpu: bool, ranks: int, disk: bool, precision: str) -> int:
    """Forks the ranks, to import torch only once. That is safe because this process has run no operator."""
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
