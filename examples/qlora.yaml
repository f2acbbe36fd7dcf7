# QLoRA: trains adapters on a 7B model whose own weights are frozen in 4 bits. It needs pip install ".[qlora]".
#   naught train --config examples/qlora.yaml --data chats.jsonl
model: Qwen/Qwen2.5-7B-Instruct
base_precision: nf4
lora: 16
lora_alpha: 32
lora_dropout: 0.05
merge: true # OUTPUT/model is then a whole model, and OUTPUT/adapter the adapter

data: chats.jsonl
pack: true
sequence: 2048

epochs: 2
batch_size: 8
micro_batch: 1
lr: 2e-4
recompute: true

eval_every: 50
keep_best: true
output: runs/qlora
