"""What collective scheduling costs, as a share of a steady step under ZeRO-3.

    torchrun --nproc-per-node 2 benchmarks/agreement.py [MODEL]

The cost is a step's negotiations, each at the time that one takes between ranks that arrive together, plus the
processor time of the scheduler's bookkeeping. Waiting for a slower rank is left out, as the collective would wait too.
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import naught
from naught.comm.control import ControlPlane
from naught.comm.plan import PlanEntry
from naught.comm.scheduler import CollectiveScheduler
from naught.engine.lookup import engine_of
from naught.hardware import has_native_bf16
from naught.zero.grad_sync import GradSync

spent = {"scheduler": 0.0, "callees": 0.0}


def charge(owner, name, account):
    real = getattr(owner, name)

    def timed(*args, **kwargs):
        start = time.thread_time()
        try:
            return real(*args, **kwargs)
        finally:
            spent[account] += time.thread_time() - start

    setattr(owner, name, timed)


for method in "request", "end_pass", "confirm_barriers", "_end_step":
    charge(CollectiveScheduler, method, "scheduler")
for owner, method in (PlanEntry, "start"), (ControlPlane, "exchange"), (GradSync, "_use_and_norms"):
    charge(owner, method, "callees")

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, use_cache=False).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
naught.shard(model, optimizer, stage=3, transport="collective", precision="bf16" if has_native_bf16("cpu") else "fp32")
scheduler, steps = engine_of(model).groups.scheduler, []
for _ in range(7):
    ids = torch.randint(512, (1, 256))
    before, start = scheduler.negotiations, time.perf_counter()
    spent.update(scheduler=0, callees=0)
    model(input_ids=ids, labels=ids).loss.backward()
    naught.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    steps.append((time.perf_counter() - start, scheduler.negotiations - before, spent["scheduler"] - spent["callees"]))
seconds, negotiations, bookkeeping = map(statistics.median, zip(*steps[4:], strict=True))

dist.barrier()
start = time.perf_counter()
for _ in range(200):
    scheduler.barrier("the benchmark")
each = (time.perf_counter() - start) / 200
if dist.get_rank() == 0:
    cost = negotiations * each + bookkeeping
    print(f"{negotiations} negotiations of {each * 1e3:.2f} ms and {bookkeeping * 1e3:.1f} ms of bookkeeping")
    print(f"{cost / seconds:.2%} of a step of {seconds:.2f} s")
