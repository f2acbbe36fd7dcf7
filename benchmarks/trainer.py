"""Time a step of transformers' Trainer, with naught or with DeepSpeed, beside naught's plain loop.

    torchrun --standalone --nproc-per-node 2 benchmarks/trainer.py naught
    torchrun --standalone --nproc-per-node 2 benchmarks/trainer.py deepspeed

A shared machine drifts by more than the difference that is sought. So the two take turns in the same processes, each
on its own copy of the model, and each step of the Trainer is set against the mean of the loop's steps around it.
The Trainer's step includes its data loader, its scheduler and a log line.
`make bench` installs DeepSpeed.
"""

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState
from peers import worker

from naught.integrations.transformers import Trainer, TrainingArguments


def deepspeed_config(stage):
    """As transformers' documentation recommends it. Both trainers read it."""
    sizes = ["reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"]
    batch = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    zero = {"stage": stage} | dict.fromkeys(sizes, "auto")
    return {"zero_optimization": zero, "bf16": {"enabled": "auto"}} | dict.fromkeys(batch, "auto")


def allow_deepspeed_on_cpus():
    """accelerate starts DeepSpeed only where it finds an accelerator."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=os.environ["LOCAL_WORLD_SIZE"])
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    dist.barrier()
    return time.perf_counter()


class TakeTurns(transformers.TrainerCallback):
    """After each step of the Trainer, makes the same step in the plain loop."""

    def __init__(self, step, batches):
        self.step, self.batches = step, batches
        self.trainer, self.loop, self.losses = [], [], []

    def on_train_begin(self, *_, **__):
        self.since = now()

    def on_step_end(self, args, state, control, **_):
        start = now()
        self.trainer.append(start - self.since)
        loss = self.step([self.batches[state.global_step - 1].to(args.device)])
        self.loop.append(now() - start)
        dist.all_reduce(loss)
        self.losses.append(loss.item() / dist.get_world_size())
        self.since = now()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("system", choices=["naught", "deepspeed"])
    parser.add_argument("--model", default="llama:12x512", help="a hub name, or llama:LAYERSxWIDTH")
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=256, help="tokens of each rank in a step")
    parser.add_argument("--warmup", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    ours, on_cpus = options.system == "naught", not torch.cuda.is_available()

    plain = worker.naught(worker.build_model(options.model), options.stage, bf16=False, accumulate=1)
    model, steps = worker.build_model(options.model), options.warmup + options.steps
    ids = torch.randint(512, (steps, dist.get_world_size(), options.tokens), generator=torch.Generator().manual_seed(0))
    turns = TakeTurns(plain, ids[:, dist.get_rank(), None])
    if on_cpus and not ours:
        allow_deepspeed_on_cpus()
    with tempfile.TemporaryDirectory() as folder:
        args = (TrainingArguments if ours else transformers.TrainingArguments)(
            folder,
            deepspeed=deepspeed_config(options.stage),
            max_steps=steps,
            per_device_train_batch_size=1,
            learning_rate=worker.LR,
            weight_decay=0.01,
            max_grad_norm=worker.CLIP,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            dataloader_pin_memory=not on_cpus,
        )
        data = [{"input_ids": row, "labels": row} for row in ids.flatten(0, 1)]
        trainer = (Trainer if ours else transformers.Trainer)(model, args, train_dataset=data, callbacks=[turns])
        trainer.train()

    if dist.get_rank() == 0:
        timed = range(options.warmup, steps)
        ratios = [turns.trainer[step] / statistics.mean(turns.loop[step - 1 : step + 1]) for step in timed]
        low, middle, high = statistics.quantiles(ratios, n=4)
        own, loop = (statistics.median(seconds[options.warmup :]) for seconds in (turns.trainer, turns.loop))
        print(f"{options.model}, stage {options.stage}, {args.world_size} ranks with {options.tokens} tokens each")
        print(f"Trainer with {options.system} {own:.3f} s, plain loop {loop:.3f} s")
        print(f"ratio {middle:.3f}, quartiles {low:.3f} and {high:.3f}")
        print(f"last loss: Trainer {trainer.state.log_history[-2]['loss']:.4f}, plain loop {turns.losses[-1]:.4f}")


if __name__ == "__main__":
    main()
