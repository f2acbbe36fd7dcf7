"""A loop for accelerate that asks for DeepSpeed if it is given a config, and takes the optimizer from that."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import DeepSpeedPlugin, DummyOptim

accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(sys.argv[2]) if sys.argv[2:] else None)
torch.manual_seed(0)
loader = torch.utils.data.DataLoader(torch.randn(16, 7), batch_size=4 // accelerator.num_processes)
model = torch.nn.Sequential(torch.nn.Linear(7, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))
plugin = accelerator.state.deepspeed_plugin
kind = DummyOptim if plugin is not None and "optimizer" in plugin.deepspeed_config else torch.optim.SGD
model, optimizer, loader = accelerator.prepare(model, kind(model.parameters(), lr=0.1), loader)
for batch in loader:
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
    optimizer.zero_grad()
accelerator.save_model(model, sys.argv[1])
