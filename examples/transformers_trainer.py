"""transformers' Trainer, sharded: a small Llama learns to count.

python examples/transformers_trainer.py runs/trainer
torchrun --nproc-per-node 2 examples/transformers_trainer.py runs/trainer
"""

import sys

from transformers import LlamaConfig, LlamaForCausalLM, set_seed

import naught
from naught.integrations.transformers import Trainer, TrainingArguments

args = TrainingArguments(
    output_dir=sys.argv[1] if len(sys.argv) > 1 else "runs/trainer",
    max_steps=30,
    learning_rate=1e-2,
    per_device_train_batch_size=4,
    logging_steps=10,
    save_steps=15,
    save_total_limit=1,
)
set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes))  # or: naught.from_pretrained(name)
runs = [[(start + step) % 50 for step in range(16)] for start in range(200)]
data = [{"input_ids": ids, "labels": ids} for ids in runs]

trainer = Trainer(model, args, train_dataset=data, naught=naught.Config(stage=3))  # or: naught="ds_config.json"
trainer.train()
trainer.save_model()  # every rank makes the call
