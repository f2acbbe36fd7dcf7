"""A script that was written for DeepSpeed. Only its import has changed.

torchrun --nproc-per-node 2 examples/deepspeed_script.py --deepspeed_config examples/deepspeed_config.json

With `--checkpoints FOLDER` it saves after each epoch, and a second run goes on from there.
"""

import argparse

import torch
from torch import nn

import naught.integrations.deepspeed as deepspeed  # was: import deepspeed

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--checkpoints")
parser.add_argument("--local_rank", type=int, default=-1)
args = deepspeed.add_config_arguments(parser).parse_args()

deepspeed.init_distributed()
torch.manual_seed(0)
inputs = torch.randn(1024, 16)
data = torch.utils.data.TensorDataset(inputs, inputs[:, :4].sum(1, keepdim=True).tanh())
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))

engine, optimizer, loader, scheduler = deepspeed.initialize(
    args=args, model=model, model_parameters=model.parameters(), training_data=data
)

first = 0
if args.checkpoints:
    path, state = engine.load_checkpoint(args.checkpoints)
    first = state["epochs"] if path else 0

for epoch in range(first, args.epochs):
    loader.data_sampler.set_epoch(epoch)
    for x, y in loader:
        loss = nn.functional.mse_loss(engine(x.to(engine.device)), y.to(engine.device))
        engine.backward(loss)
        engine.step()
    if torch.distributed.get_rank() == 0:
        print(f"epoch {epoch}  step {engine.global_steps}  lr {engine.get_lr()[0]:.5f}  loss {loss.item():.4f}")
    if args.checkpoints:
        engine.save_checkpoint(args.checkpoints, client_state={"epochs": epoch + 1})
