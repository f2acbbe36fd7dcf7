"""What naught's own planning and bookkeeping cost as the model and the job grow.

    python benchmarks/scaling.py

One process plays rank 0 on torch's fake process group, where nothing is sent and every other rank seems to
do what this one does. The layers are tiny, so the processor time is that of the bookkeeping.
"""

import cProfile
import gc
import pstats
import statistics
import time
from functools import partial

import torch
import torch.distributed as dist
from isolated import in_own_process, serve_job
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import naught


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def calls(work):
    """Python's function calls on this thread: unlike time, they owe nothing to caches or the garbage collector."""
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


def measure(layers, ranks):
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)

    def sharding(layers):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(96, 96), nn.LayerNorm(96)) for _ in range(layers)))
        return partial(naught.shard, model, torch.optim.AdamW(model.parameters()))

    def step():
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
print(f"{'layers':>7}{'ranks':>7}{'shard: s':>10}{'calls':>12}{'step: s':>10}{'calls':>12}")
for layers, ranks in (100, 2), (1000, 2), (100, 1024), (1000, 1024):
    figures = in_own_process(__file__, {"layers": layers, "ranks": ranks})
    print("{:7}{:7}{:10.3f}{:12,}{:10.3f}{:12,}".format(layers, ranks, *figures), flush=True)
