"""A loop for accelerate, sharded. Only the import of Accelerator differs.

python examples/accelerate_loop.py runs/accelerate
torchrun --nproc-per-node 2 examples/accelerate_loop.py runs/accelerate
accelerate launch --config_file fsdp.yaml examples/accelerate_loop.py runs/accelerate
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from naught.integrations.accelerate import Accelerator

output = sys.argv[1] if len(sys.argv) > 1 else "runs/accelerate"
accelerator = Accelerator(gradient_accumulation_steps=2)  # or: Accelerator(naught=naught.Config(stage=2))

torch.manual_seed(0)
x = torch.randn(1024, 16)
loader = DataLoader(TensorDataset(x, x[:, :4].sum(1, keepdim=True).tanh()), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for epoch in range(4):
    losses = []
    for inputs, targets in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(inputs), targets)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.detach())
    accelerator.print(f"epoch {epoch}  loss {accelerator.gather(torch.stack(losses)).mean():.3f}")
    accelerator.save_state(f"{output}/state")

accelerator.save_model(model, f"{output}/model")  # every rank makes the call
