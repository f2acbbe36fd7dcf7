"""A ZeRO-3 loop with gradient accumulation, bf16 and checkpoints. Run it again, on any number of ranks, and it resumes.

torchrun --nproc-per-node 2 examples/resume.py runs/tutorial 40
python examples/resume.py runs/tutorial 60
"""

import sys
from pathlib import Path

import torch
from torch import nn

import naught

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
BATCH_SIZE, MICRO_BATCH = 128, 16

torch.manual_seed(0)
with naught.deferred():  # allocates no weights: each rank will create only its own shard
    blocks = [nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU()) for _ in range(4)]
    model = nn.Sequential(nn.Linear(16, 64), *blocks, nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
model, optimizer = naught.shard(model, optimizer, stage=3, precision="bf16", recompute=True)
rank, ranks = naught.data_rank(model), naught.data_size(model)

step = 0
if (folder / "checkpoint" / "naught-checkpoint.json").exists():
    step = naught.load(folder / "checkpoint", model, optimizer)["step"]


def loss_fn(model, x):
    prediction = model(x).float()
    return nn.functional.mse_loss(prediction, x[:, :4].sum(1, keepdim=True).to(prediction.device))


while step < steps:
    batch = torch.randn(BATCH_SIZE, 16, generator=torch.Generator().manual_seed(step))
    loss = naught.forward_backward(model, loss_fn, batch.chunk(ranks)[rank].split(MICRO_BATCH))
    naught.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    if step % 20 == 0:
        naught.save(folder / "checkpoint", model, optimizer, extra={"step": step})  # on every rank
        if rank == 0:
            print(f"step {step:3}  loss {loss.item():.3f}  saved by {ranks} rank(s)")

naught.export(folder / "model", model)
