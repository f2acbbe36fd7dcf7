"""One rank of test_hosts.py's job in network namespaces. It checks itself against the oracle, and watches the link."""

import json
import os
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
sys.path.insert(1, str(Path(__file__).resolve().parents[2] / "tools"))

import torch.distributed as dist
from harness.models import Stack, regression, sgd
from harness.oracle import OneProcess, OneRank, assert_same, draw, play, training
from two_hosts import INTERFACE

import naught
from naught.engine.lookup import engine_of


def sent():
    dist.barrier()
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if INTERFACE in line)
    dist.barrier()
    return int(line.partition(":")[2].split()[8])


rank, loop = int(os.environ["RANK"]), training(Stack, sgd, regression, clip=0.5)
seen, own = play(loop, OneRank(rank, 4, {}))
wanted, wanted_own = play(loop, OneProcess(4))
assert_same([(seen, own)], (wanted, {rank: wanted_own[rank]}))

model = Stack(4, 400)
optimizer, nbytes = sgd(model), sum(each.nbytes for each in model.parameters())
naught.shard(model, optimizer)
for step in range(2):
    before = sent()
    regression(model, draw(rank, step)).backward()
    optimizer.step()
    optimizer.zero_grad()
result = {"models_on_the_link": (sent() - before) / nbytes, "transport": engine_of(model).comms.shard.transport.name}
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(result))
naught.close(model)
