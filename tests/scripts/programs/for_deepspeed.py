"""A script for DeepSpeed's own launcher, with the imports and the final save that such scripts have."""

import argparse
import importlib.metadata

import deepspeed
import torch
from deepspeed.ops.adam import FusedAdam
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.add_argument("--output")
args = deepspeed.add_config_arguments(parser).parse_args()
device = deepspeed.get_accelerator().device_name(args.local_rank)
deepspeed.init_distributed()
assert importlib.metadata.version("deepspeed") == deepspeed.__version__

torch.manual_seed(0)
x = torch.randn(4, 2, 3, 7)
with deepspeed.zero.Init():
    model = torch.nn.Sequential(torch.nn.Linear(7, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))
engine, optimizer, _, _ = deepspeed.initialize(args, model, FusedAdam(model.parameters(), lr=0.1, eps=1e-2))
assert isinstance(optimizer, FusedAdam) and not isinstance(model, PipelineModule)
for batch in x[:, deepspeed.comm.get_rank()]:
    engine.zero_grad()
    engine.backward(engine(batch.to(device)).square().mean())
    engine.step()

state = {}
for name, weight in model.named_parameters():
    with deepspeed.zero.GatheredParameters([weight] if weight.ds_status == ZeroParamStatus.NOT_AVAILABLE else []):
        state[name] = weight.data.cpu()
if args.local_rank == 0:
    torch.save(state, args.output)
