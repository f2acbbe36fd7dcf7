"""Lightning's Fabric, sharded. Fabric starts the two ranks itself; torchrun works too.

python examples/lightning_fabric.py runs/fabric
"""

import sys

import lightning
import torch
from torch import nn

from naught.integrations.lightning import NaughtStrategy

fabric = lightning.Fabric(strategy=NaughtStrategy(stage=3), devices=torch.cuda.device_count() or 2)
fabric.launch()

torch.manual_seed(0)
with fabric.init_module():  # the weights are never whole on any rank
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-2))

data = torch.Generator().manual_seed(fabric.global_rank)
for step in range(61):
    x = fabric.to_device(torch.randn(32, 16, generator=data))
    loss = nn.functional.mse_loss(model(x), x[:, :4].sum(1, keepdim=True).tanh())
    fabric.backward(loss)
    fabric.clip_gradients(model, optimizer, max_norm=1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0:
        fabric.print(f"step {step:2}  loss {fabric.all_reduce(loss.detach()):.3f}")

fabric.save(sys.argv[1] if len(sys.argv) > 1 else "runs/fabric", {"model": model, "optimizer": optimizer, "step": step})
