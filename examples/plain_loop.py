"""Your own model, optimizer and loop, sharded.

python examples/plain_loop.py
torchrun --nproc-per-node 2 examples/plain_loop.py
"""

import torch
from torch import nn

import naught

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
model, optimizer = naught.shard(model, optimizer, stage=3)

rank = naught.data_rank(model)
data = torch.Generator().manual_seed(rank)  # each rank reads its own share of the data

for step in range(101):
    x = torch.randn(64, 16, generator=data)
    prediction = model(x)
    loss = nn.functional.mse_loss(prediction, x[:, :4].sum(1, keepdim=True).sin().to(prediction.device))
    loss.backward()
    naught.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and step % 25 == 0:
        print(f"step {step:3}  loss {loss.item():.3f}")

weights = naught.full_state_dict(model, rank=0)  # every rank makes the call
if rank == 0:
    print(f"{sum(tensor.numel() for tensor in weights.values())} parameters")
    print(naught.report(model))
