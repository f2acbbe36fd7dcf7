"""What naught's own planning and bookkeeping cost as the model and the job grow.

    python benchmarks/scaling.py [--round-size N]

One process plays rank 0 on torch's fake process group, where nothing is sent and every other rank seems to
do what this one does. The layers are tiny, so the processor time is that of the bookkeeping.
"""

import argparse
import cProfile
import gc
import itertools
import pstats
import statistics
import sys
import time
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from isolated import in_own_process, serve_job
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import naught
from naught.pipeline.micro_batches import MicroBatches


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def calls(work):
    """Python's function calls: unlike time, they owe nothing to caches or the garbage collector.

    They are those of this thread and, in a round, of the micro-batches' threads.
    """
    profiles, run_one = [cProfile.Profile()], MicroBatches.run_one

    def profiled(*arguments):
        if sys.version_info >= (3, 12):  # one profile sees all threads
            return run_one(*arguments)
        profiles.append(profile := cProfile.Profile())
        return profile.runcall(run_one, *arguments)

    with mock.patch.object(MicroBatches, "run_one", profiled), profiles[0]:
        work()
    return pstats.Stats(*profiles).total_calls


def measure(layers, ranks, round_size):
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)

    def sharding(layers):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(96, 96), nn.LayerNorm(96)) for _ in range(layers)))
        return partial(naught.shard, model, torch.optim.AdamW(model.parameters()), round_size=round_size)

    def step():
        if round_size > 1:
            naught.forward_backward(model, lambda model, x: model(x).sum(), [torch.ones(1, 96)] * round_size)
        else:
            model(torch.ones(1, 96)).sum().backward()
        naught.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    naught.close(sharding(2)()[0])  # the first call imports and joins
    shard_calls, shard = calls(sharding(layers)), sharding(layers)
    gc.collect()
    shard_seconds, (model, optimizer) = seconds(shard), shard.args
    step_seconds = statistics.median([seconds(step) for _ in range(6)][2:])
    assert not naught.report(model).skipped
    return shard_seconds, shard_calls, step_seconds, calls(step)


serve_job(measure)
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--round-size", type=int, default=1, help="a step is one round of this many micro-batches")
parser.add_argument("--layers", type=int, nargs="+", default=[100, 1000])
parser.add_argument("--ranks", type=int, nargs="+", default=[2, 1024])
args = parser.parse_args()
print(f"{'layers':>7}{'ranks':>7}{'shard: s':>10}{'calls':>12}{'step: s':>10}{'calls':>12}")
for ranks, layers in itertools.product(args.ranks, args.layers):
    figures = in_own_process(__file__, {"layers": layers, "ranks": ranks, "round_size": args.round_size})
    print("{:7}{:7}{:10.3f}{:12,}{:10.3f}{:12,}".format(layers, ranks, *figures), flush=True)
