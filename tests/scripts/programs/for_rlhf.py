"""A script in the manner of DeepSpeed-Chat: it announces its config to transformers, loads, resizes and initializes."""

import sys

import deepspeed
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.deepspeed import HfDeepSpeedConfig

config = {"train_batch_size": 4, "zero_optimization": {"stage": 3}, "gradient_clipping": 0}
deepspeed.init_distributed()
models = [AutoModelForCausalLM.from_pretrained(sys.argv[1])]
with deepspeed.zero.Init():
    models.append(AutoModelForCausalLM.from_pretrained(sys.argv[1]))
announcement = HfDeepSpeedConfig(config)
torch.manual_seed(0)
models.append(model := AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="auto"))
model.resize_token_embeddings(40)
if (rank := torch.distributed.get_rank()) == 0:
    print(*(type(each.model.norm.weight).__name__ for each in models))

engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config)
ids = torch.arange(40, device=engine.device).view(2, 2, 10)[rank]
engine.backward(engine(ids, labels=ids).loss)
engine.step()
engine.save_16bit_model(sys.argv[2])
