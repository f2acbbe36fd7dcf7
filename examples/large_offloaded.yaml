# Trains all the weights of a 32B model on one host, with the weights and the optimizer's state on a local disk.
# Ask `naught plan` first how much memory and disk that takes, and how long a step is.
#   naught train --config examples/large_offloaded.yaml --data chats.jsonl --offload-folder /nvme/offload
model: Qwen/Qwen2.5-32B-Instruct
data: chats.jsonl
pack: true
sequence: 4096

epochs: 1
batch_size: 32
micro_batch: 1
lr: 1e-5

stage: 3
precision: bf16
recompute: true
offload_optimizer: disk
offload_parameters: disk
offload_activations: cpu

save_every: 100
keep: 1
resume: true # so that the same command goes on after an interruption
output: runs/large
