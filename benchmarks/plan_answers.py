"""The measurements behind the three answers in docs/training-memory.md.

    python benchmarks/plan_answers.py accuracy | speed | optimizers

`speed` needs an idle machine.
"""

import argparse
import inspect

import torch
import torch.distributed as dist
from plan_jobs import measure, on_ranks, race

import naught
from naught.train.models.gpt import GPT

SENT = {"transport": "collective"}
MODEL = "llama", 4, 512, 4096
STEPS, ROWS, LENGTH = 150, 8, 64
LEARNERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=5e-3),
    "sgd-momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.3, momentum=0.9),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=1.0),
}


def learn(ranks, optimizer="adamw", seed=0, parts=1, **fields):
    """The held-out loss of a small GPT on the source of argparse. Without `fields`, in plain PyTorch."""
    torch.set_num_threads(1)
    text = torch.tensor(list(inspect.getsource(argparse).encode()))
    windows = text[: len(text) // (LENGTH + 1) * (LENGTH + 1)].view(-1, LENGTH + 1)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    torch.manual_seed(seed)
    model = GPT(2, 64)
    stepper = LEARNERS[optimizer](model.parameters())
    if fields:
        naught.shard(model, stepper, **fields)

    def loss(rows):
        return torch.nn.functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1).float(), rows[:, 1:].flatten())

    for step in range(STEPS):
        for rows in windows[step * ROWS : (step + 1) * ROWS].chunk(ranks)[dist.get_rank()].chunk(parts):
            (loss(rows) / parts).backward()
        naught.clip_grad_norm_(model, 1.0) if fields else torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        stepper.step()
        stepper.zero_grad()
    with torch.no_grad():
        return {"loss": loss(windows[STEPS * ROWS :][:128]).item()}


def accuracy():
    runs = [{"ranks": 1}, {"ranks": 1, "parts": 2}, {"ranks": 1, "seed": 1}]
    runs += [{"ranks": 2, "stage": stage, **SENT} for stage in range(4)]
    runs += [{"ranks": 2, "stage": stage, "precision": "bf16", **SENT} for stage in (0, 3)]
    for run in runs:
        print(f"{on_ranks(learn, **run)['loss']:.6f}  {run}", flush=True)


def speed():
    """Every run takes the same step of 8 sequences, with all the cores."""
    alone = [{"system": "plain"}, {"stage": 3}]
    together = [{"system": "ddp"}, *({"stage": stage, **how} for how in ({}, SENT) for stage in (1, 3))]
    for ranks, runs in (1, alone), (2, together):
        seconds = on_ranks(race, ranks=ranks, runs=runs, rounds=7, model=MODEL, sequence=96, batch_size=8, rows=2)
        for run, each in zip(runs, seconds.values(), strict=True):
            print(f"{each:.2f} s on {ranks} ranks  {run}", flush=True)


def optimizers():
    for name in LEARNERS:
        loss = on_ranks(learn, ranks=1, optimizer=name)["loss"]
        for stage in 0, 3:
            job = {"model": MODEL, "sequence": 16, "batch_size": 2, "rows": 1, "steps": 2, "precision": "bf16"}
            found = measure(ranks=2, optimizer=name, stage=stage, **job, **SENT)
            memory = f"states {found['states'] / 1e6:.0f} MB, peak {found['peak'] / 1e6:.0f} MB"
            print(f"{name}, stage {stage}: {memory}; held-out loss of the small GPT {loss:.3f}", flush=True)


if __name__ == "__main__":
    questions = {each.__name__: each for each in (accuracy, speed, optimizers)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="+", choices=questions)
    for question in parser.parse_args().questions:
        questions[question]()
