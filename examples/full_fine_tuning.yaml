# Trains all the weights of a small chat model, on every GPU of this host or else on the CPU.
#   naught train --config examples/full_fine_tuning.yaml --data chats.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: chats.jsonl
pack: true
sequence: 2048

epochs: 2
batch_size: 8
lr: 5e-5
auto: true # chooses the ZeRO stage, the micro-batch and recomputation

eval_every: 50
keep_best: true
output: runs/full
