"""What it costs that the ranks agree on each collective, as a share of a step.

    torchrun --nproc-per-node 2 benchmarks/agreement.py

The cost is a step's rounds, each at the time that one takes between ranks that arrive together, plus the processor
time of the conductor's own bookkeeping. Waiting for a slower rank is not in it: the collective would wait as well.
"""

import statistics
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import naught
from naught.comm.scheduler import CollectiveScheduler, _Entry
from naught.engine.lookup import engine_of
from naught.hardware import has_native_bf16

spent = {"scheduler": 0.0, "transfers": 0.0}


def charge(owner, name, account):
    real = getattr(owner, name)

    def timed(*args, **kwargs):
        start = time.thread_time()
        try:
            return real(*args, **kwargs)
        finally:
            spent[account] += time.thread_time() - start

    setattr(owner, name, timed)


charge(CollectiveScheduler, "request", "scheduler")
charge(CollectiveScheduler, "_wait", "scheduler")
charge(_Entry, "start", "transfers")

model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", use_cache=False).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
naught.shard(model, optimizer, stage=3, transport="collective", precision="bf16" if has_native_bf16("cpu") else "fp32")
scheduler, steps = engine_of(model).groups.scheduler, []
for _ in range(5):
    ids = torch.randint(512, (1, 256))
    rounds, start = scheduler.rounds, time.perf_counter()
    spent.update(scheduler=0, transfers=0)
    model(input_ids=ids, labels=ids).loss.backward()
    naught.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    steps.append((time.perf_counter() - start, scheduler.rounds - rounds, spent["scheduler"] - spent["transfers"]))
seconds, rounds, bookkeeping = map(statistics.median, zip(*steps[2:], strict=True))

dist.barrier()
start = time.perf_counter()
for _ in range(200):
    scheduler.barrier("a round")
each = (time.perf_counter() - start) / 200
if dist.get_rank() == 0:
    cost = rounds * each + bookkeeping
    print(f"{rounds} rounds of {each * 1e3:.2f} ms and {bookkeeping * 1e3:.1f} ms of bookkeeping")
    print(f"{cost / seconds:.2%} of a step of {seconds:.2f} s")
