"""What naught's own planning and bookkeeping cost as the model and the job grow.

    python benchmarks/scaling.py

One process plays rank 0 on torch's fake process group, where no transfer takes any time and every other rank says
what this one says. The layers are tiny, so the processor time is that of the bookkeeping.
"""

import statistics
import time

import torch
import torch.distributed as dist
from isolated import in_own_process, serve_job
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import naught
from naught.comm import choice
from naught.comm.control import Control
from naught.comm.peers import Group
from naught.comm.transport import Transport


class Idle(Transport):
    """The transport that NCCL gets, less the copies with which the fake group imitates it."""

    def _gather(self, rows):
        pass

    def _deliver(self, box, out):
        pass


def measure(layers, ranks):
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    new_group = dist.new_group
    dist.new_group = lambda *args, **kwargs: new_group(*args, **kwargs | {"backend": "fake"})
    Control.swap = lambda control, message: [message] * control.size
    choice.Pairwise = Idle
    Group.set_timeout = lambda group, seconds: None

    def build(layers):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(96, 96), nn.LayerNorm(96)) for _ in range(layers)))
        optimizer, start = torch.optim.AdamW(model.parameters()), time.process_time()
        naught.shard(model, optimizer, transport="collective")
        return model, optimizer, time.process_time() - start

    naught.close(build(2)[0])  # the first call imports and joins
    model, optimizer, setup = build(layers)
    steps = []
    for _ in range(7):
        start = time.process_time()
        model(torch.ones(1, 96)).sum().backward()
        naught.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps.append(time.process_time() - start)
    assert not naught.report(model).skipped
    return setup, statistics.median(steps[2:])


serve_job(measure)
print(f"{'layers':>7}{'ranks':>7}{'shard, s':>10}{'step, s':>9}")
for layers, ranks in (100, 2), (1000, 2), (100, 1024), (1000, 1024):
    setup, step = in_own_process(__file__, {"layers": layers, "ranks": ranks})
    print(f"{layers:7}{ranks:7}{setup:10.3f}{step:9.3f}", flush=True)
