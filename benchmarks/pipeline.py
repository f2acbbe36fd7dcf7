"""Pipelines under ZeRO stages 1 to 3, beside data and tensor parallelism. docs/pipelines.md has the results.

python benchmarks/pipeline.py bytes      # 8 processes: peak memory and traffic, measured
python benchmarks/pipeline.py simulate   # step times at several link speeds; --draw FOLDER writes the timelines
python benchmarks/pipeline.py speed      # 2 processes, timed: torch.distributed.pipelining, and the simulator
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import naught
from naught.engine.lookup import engine_of
from naught.memory.pool import Pool
from naught.pipeline.drawing import draw
from naught.pipeline.schedule import make_schedule
from naught.pipeline.simulator import Chunk, Network, simulate
from naught.train.models.gpt import GPT, HEAD_SIZE, VOCABULARY

RANKS, LAYERS, BATCH = 8, 48, 32  # micro-batches in all: 16 for each of 2 data ranks


def piped(stage, schedule, chunks=1, **more):
    return {"stage": stage, "pipeline_parallel": 4, "schedule": schedule, "chunks": chunks, **more}


# Each has the fields of Config, and how many micro-batches it joins into one.
CASES = {
    "stage 1, 1F1B": (piped(1, "1f1b"), 1),
    "stage 1, interleaved, 3 chunks": (piped(1, "interleaved", 3), 1),
    "stage 2, naive": (piped(2, "1f1b", round_size=1), 1),
    "stage 3, naive": (piped(3, "1f1b", round_size=1), 1),
    **{f"stage {s}, rounds, {v} chunks": (piped(s, "rounds", v), 1) for v in (3, 4, 6) for s in (2, 3)},
    "stage 3, rounds of 8, 6 chunks": (piped(3, "rounds", 6, round_size=8), 1),
    "stage 2, no pipeline": ({"stage": 2}, 1),
    "stage 3, no pipeline": ({"stage": 3}, 1),
    "stage 2, no pipeline, one pass": ({"stage": 2}, 4),
    "stage 3, no pipeline, one pass": ({"stage": 3}, 4),
    "2 tensor x 4 pipeline, 3 chunks": (piped(1, "interleaved", 3, tensor_parallel=2), 1),
}


def cross_entropy(logits, ids):
    return F.cross_entropy(logits.flatten(0, 1).float(), ids.flatten())


def loss_fn(model, ids):
    return cross_entropy(model(ids), ids)


def table(heads, rows):
    for row in [heads, ["---"] * len(heads), *rows]:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def launch(job, size):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(join, (job, size, folder), size, start_method="fork")


def join(rank, job, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    job(rank)
    dist.destroy_process_group()


def price(fields, joined, layer, network, size=RANKS):
    """Simulate a case whose layers each cost `layer`. Tensor ranks wait for two all-reduces in each pass of a layer."""
    config = naught.Config(**fields)
    ranks, chunks, tensor = config.pipeline_parallel, config.chunks or 1, config.tensor_parallel
    data, layers = size // ranks // tensor, LAYERS // ranks // chunks
    name, round_size = (config.schedule, config.round_size) if ranks > 1 else ("1f1b", 1)
    schedule = make_schedule(name, ranks, chunks, BATCH * size // RANKS // data // joined, config.stage, round_size)
    waiting = 2 * (layer.output / network.data_speed + network.latency) * (tensor > 1)
    chunk = Chunk(
        forward=layers * (joined * layer.forward / tensor + waiting),
        backward=layers * (joined * layer.backward / tensor + waiting),
        units=layers,
        output=layer.output,
        **{kind: layers * getattr(layer, kind) / tensor for kind in ("weights", "gradients", "optimizer")},
    )
    return simulate(schedule, chunk, Network(**vars(network) | {"data_ranks": data}))


# Measured bytes.


class Saved:
    """Counts the memory that autograd keeps for backward, weights apart."""

    def __init__(self, weights):
        self.weights, self.users, self.now, self.most = weights, Counter(), 0, 0

    def count(self, storage, change):
        if (key := storage.data_ptr()) not in self.weights:
            self.now += storage.nbytes() * ((self.users[key] + change > 0) - (self.users[key] > 0))
            self.users[key] += change
            self.most = max(self.most, self.now)


class Kept:
    def __init__(self, saved, tensor):
        self.saved, self.tensor = saved, tensor.detach()
        saved.count(self.tensor.untyped_storage(), 1)

    def __del__(self):
        self.saved.count(self.tensor.untyped_storage(), -1)


def measure_case(fields, joined, width, length):
    """Return this rank's peak bytes of model states and of activations, and its bytes sent on each axis, in a step."""
    torch.manual_seed(0)
    with naught.deferred():
        model = GPT(LAYERS, width)
    optimizer = torch.optim.AdamW(model.parameters())
    naught.shard(model, optimizer, transport="collective", device="cpu", **fields)
    engine, pooled = engine_of(model), [0]
    saved = Saved({flat.exposed.untyped_storage().data_ptr() for flat in engine.states.flats if flat.policy.resident})

    def lend(pool, *arguments, real=Pool.lend):
        tensor = real(pool, *arguments)
        pooled.append(pool.nbytes)
        return tensor

    batches = torch.randint(VOCABULARY, (BATCH // naught.data_size(model) // joined, joined, length)).unbind()
    hooks = torch.autograd.graph.saved_tensors_hooks(partial(Kept, saved), lambda kept: kept.tensor)
    with mock.patch.object(Pool, "lend", lend), hooks:
        naught.forward_backward(model, loss_fn, batches)
    optimizer.step()
    report, comms = naught.report(model), engine.comms
    states = report.parameters + report.gradients + report.optimizer + max(pooled)
    sent = [each.sent for each in (comms.shard.transport, comms.pipeline, comms.tensor)]
    naught.close(model)
    return [states, saved.most, *sent]


def measure_bytes(options, rank):
    weights = 4 * sum(each.numel() for each in GPT(1, options.width).blocks.parameters())
    layer = Chunk(forward=1, backward=2, weights=weights, gradients=weights, optimizer=2 * weights)
    heads = ["MB", "model states", "activations", "sent: data", "pipeline", "tensor"]
    if rank == 0:
        table([*heads, "simulated: states", "sent: data", "bubble"], [])
    for name, (fields, joined) in CASES.items():
        if options.only in name:
            most = torch.tensor(measure_case(fields, joined, options.width, options.length))
            dist.all_reduce(most, dist.ReduceOp.MAX)
            priced = price(fields, joined, layer, Network())
            sizes = [*most.tolist(), priced.ranks[0].states, priced.ranks[0].data_sent]
            if rank == 0:
                print(f"| {name} | {' | '.join(f'{n / 1e6:.2f}' for n in sizes)} | {priced.bubble:.1%} |", flush=True)


# Simulated times.


def big_layer(options):
    """bf16 weights, fp32 gradients and Adam's states, at a sustained rate of arithmetic."""
    elements, tokens = 12 * options.width**2, options.length
    forward = (2 * elements * tokens + 2 * tokens**2 * options.width) / (options.teraflops * 1e12)
    sizes = {"weights": 2 * elements, "gradients": 4 * elements, "optimizer": 12 * elements}
    return Chunk(forward=forward, backward=2 * forward, output=2 * tokens * options.width, **sizes)


def at_speed(gigabytes):
    return Network(data_speed=gigabytes * 1e9, pipeline_speed=gigabytes * 1e9, latency=20e-6)


def simulate_times(options):
    layer, rows = big_layer(options), []
    for name, case in CASES.items():
        prices = [price(*case, layer, at_speed(speed), options.ranks) for speed in options.speeds]
        rows.append([name, f"{prices[0].ranks[0].states / 1e9:.1f}", *(f"{each.time:.2f}" for each in prices)])
    table(["seconds a step", "model states, GB", *(f"{speed:g} GB/s" for speed in options.speeds)], rows)
    if options.draw:
        files = {"1f1b": "stage 1, 1F1B", "naive": "stage 3, naive", "rounds": "stage 3, rounds, 3 chunks"}
        prices = {file: price(*CASES[name], layer, at_speed(25)) for file, name in files.items()}
        span = max(each.time for each in prices.values())
        for file, each in prices.items():
            title = f"{files[file]}: {each.time:.2f} s at 25 GB/s"
            Path(options.draw, f"pipeline-{file}.svg").write_text(draw(each, title, span))


# Two ranks, timed.


class Part(nn.Module):
    """A chunk of the GPT, rewritten as torch.distributed.pipelining wants it."""

    def __init__(self, gpt, index, count):
        super().__init__()
        each = len(gpt.blocks) // count
        self.before = gpt.embedding if index == 0 else nn.Identity()
        self.blocks = gpt.blocks[index * each : (index + 1) * each]
        self.after = nn.Sequential(gpt.norm, gpt.head) if index == count - 1 else nn.Identity()

    def forward(self, x):
        x = self.before(x)
        angles = torch.outer(torch.arange(x.shape[1]), 10_000 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))
        cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)
        for block in self.blocks:
            x = block(x, cos, sin, None)
        return self.after(x)


def untied(options):
    torch.manual_seed(0)
    model = GPT(options.layers, options.width)
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    return model


def own_parts(options, rank, chunks):
    gpt = untied(options)
    return {index: Part(gpt, index, 2 * chunks) for index in range(rank, 2 * chunks, 2)}


def with_torch(options, rank, ids, chunks, kind):
    from torch.distributed import pipelining

    parts = own_parts(options, rank, chunks)
    stages = [pipelining.PipelineStage(part, i, 2 * chunks, torch.device("cpu")) for i, part in parts.items()]
    schedule = getattr(pipelining, kind)(stages if chunks > 1 else stages[0], options.micro_batches, cross_entropy)
    optimizer = torch.optim.AdamW(nn.ModuleList(parts.values()).parameters(), fused=True)
    return optimizer, partial(schedule.step, *[ids] * (rank == 0), target=ids if rank else None, return_outputs=False)


def with_naught(options, ids, **fields):
    model = untied(options)
    optimizer = torch.optim.AdamW(model.parameters())
    naught.shard(model, optimizer, pipeline_parallel=2, device="cpu", **fields)
    return optimizer, partial(naught.forward_backward, model, loss_fn, ids.chunk(options.micro_batches))


def time_parts(parts, ids, width):
    """The seconds of each chunk's forward and backward pass, in plain PyTorch."""
    times = {}
    for index, part in parts.items():
        x = torch.randn(*ids.shape, width, requires_grad=True) if index else ids
        start = time.perf_counter()
        y = part(x)
        y = y if isinstance(part.after, nn.Identity) else cross_entropy(y, ids)
        middle = time.perf_counter()
        y.backward(torch.ones_like(y))
        times[index] = middle - start, time.perf_counter() - middle
    return times


def time_transfer(rank, tensor):
    dist.barrier()
    start = time.perf_counter()
    for turn in range(20):
        (dist.send if turn % 2 == rank else dist.recv)(tensor, 1 - rank)
    return (time.perf_counter() - start) / 20


def measure_speed(options, rank):
    torch.manual_seed(0)
    ids = torch.randint(VOCABULARY, (options.micro_batches * options.rows, options.length))
    runs = {
        "torch, 1F1B": with_torch(options, rank, ids, 1, "Schedule1F1B"),
        "torch, interleaved, 2 chunks": with_torch(options, rank, ids, 2, "ScheduleInterleaved1F1B"),
        "torch, interleaved, 4 chunks": with_torch(options, rank, ids, 4, "ScheduleInterleaved1F1B"),
        "torch, zero bubble, 2 chunks": with_torch(options, rank, ids, 2, "ScheduleInterleavedZeroBubble"),
        "naught, 1F1B": with_naught(options, ids, stage=1),
        "naught, rounds, 2 chunks": with_naught(options, ids, chunks=2),
        "naught, rounds, 4 chunks": with_naught(options, ids, chunks=4),
    }
    simulated = {"naught, 1F1B": ("1f1b", 1), "naught, rounds, 2 chunks": ("rounds", 2)}
    parts = {name: own_parts(options, rank, chunks) for name, (_, chunks) in simulated.items()}
    passes, steps, samples = ({name: [] for name in runs} for _ in range(3))
    for _ in range(options.steps + 1):  # the runs take turns, so that a slow minute falls on all of them
        for name, (optimizer, run) in runs.items():
            dist.barrier()
            start = time.perf_counter()
            run()
            dist.barrier()
            passes[name].append(time.perf_counter() - start)
            optimizer.step()
            optimizer.zero_grad()
            dist.barrier()
            steps[name].append(time.perf_counter() - start)
            if name in parts:
                samples[name].append(time_parts(parts[name], ids[: options.rows], options.width))
    activation = torch.zeros(options.rows, options.length, options.width)
    network = Network(pipeline_speed=activation.nbytes / time_transfer(rank, activation))
    both = [None, None]
    dist.all_gather_object(both, samples)
    step = {name: statistics.median(times[1:]) for name, times in steps.items()}
    best, rows = min(seconds for name, seconds in step.items() if name.startswith("torch")), []
    for name in runs:
        measured = statistics.median(passes[name][1:])
        rows.append([name, f"{step[name]:.3f}", f"{best / step[name]:.2f}", f"{measured:.3f}", ""])
        if name in simulated:
            kind, chunks = simulated[name]
            costs = []
            for index in range(2 * chunks):
                times = zip(*(sample[index] for sample in both[index % 2][name][1:]), strict=True)
                forward, backward = map(statistics.median, times)
                costs.append(Chunk(forward=forward, backward=backward, output=activation.nbytes))
            predicted = simulate(make_schedule(kind, 2, chunks, options.micro_batches, 1), costs, network).time
            rows[-1][-1] = f"{predicted:.3f} ({predicted / measured - 1:+.0%})"
    if rank == 0:
        table(["", "step, s", "speed over torch's best", "passes, s", "simulated"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    defaults = {
        "bytes": {"width": 64, "length": 32, "only": ""},
        "simulate": {"width": 4096, "length": 2048, "teraflops": 400.0, "ranks": RANKS, "draw": ""},
        "speed": {"width": 256, "length": 128, "rows": 4, "layers": 8, "micro_batches": 8, "steps": 5},
    }
    for command, flags in defaults.items():
        each = commands.add_parser(command, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
        for name, value in flags.items():
            each.add_argument(f"--{name.replace('_', '-')}", type=type(value), default=value, help=" ")
    commands.choices["simulate"].add_argument("--speeds", type=float, nargs="+", default=[3, 12, 25, 50, 100, 400])
    options = parser.parse_args()
    torch.optim.SGD([nn.Parameter(torch.zeros(1))])  # its slow imports are then made once, before the ranks fork
    if options.command == "simulate":
        simulate_times(options)
    elif options.command == "bytes":
        launch(partial(measure_bytes, options), RANKS)
    else:
        launch(partial(measure_speed, options), 2)


if __name__ == "__main__":
    main()
