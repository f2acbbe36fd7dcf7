"""What `state_precision` does to 300 steps of AdamW on a small GPT, beside another seed and bitsandbytes' AdamW8bit.

    python benchmarks/state_precision.py

One process trains on the bytes of Python's standard library, with the same batches in every run.
"""

import statistics
import sysconfig
from pathlib import Path

import bitsandbytes
import torch

import naught
from naught.train.models.gpt import GPT

STEPS, ROWS, SEQUENCE, WINDOW = 300, 8, 32, 50
RUNS = {
    "fp32": ("fp32", 0),
    "bf16": ("bf16", 0),
    "int8": ("int8", 0),
    "bitsandbytes": (None, 0),
    "fp32, seed 1": ("fp32", 1),
}


def losses(text, precision, seed):
    torch.manual_seed(seed)
    model, batches = GPT(2, 64), torch.Generator().manual_seed(0)
    kind = torch.optim.AdamW if precision else bitsandbytes.optim.AdamW8bit
    optimizer = kind(model.parameters(), lr=3e-3, betas=(0.9, 0.999), weight_decay=0.01)
    if precision:
        naught.shard(model, optimizer, state_precision=precision, stage=0, device="cpu")
    for _ in range(STEPS):
        tokens = text[torch.randint(len(text) - SEQUENCE, (ROWS, 1), generator=batches) + torch.arange(SEQUENCE + 1)]
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()
    if precision:
        naught.close(model)


def main():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
    text = torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in files)), dtype=torch.uint8).long()
    starts = range(0, STEPS, WINDOW)
    print(f"{'mean loss of steps':20}" + "".join(f"{f'{start + 1}-{start + WINDOW}':>9}" for start in starts))
    for name, run in RUNS.items():
        curve = list(losses(text, *run))
        print(f"{name:20}" + "".join(f"{statistics.fmean(curve[at : at + WINDOW]):9.4f}" for at in starts), flush=True)


if __name__ == "__main__":
    main()
