"""Times torch's `clip_grad_norm_` beside naught's, on the same sharded Llama. The two take turns, one step each.

    torchrun --standalone --nproc-per-node 2 benchmarks/clipping.py [--layers 30] [--width 576] [--tokens 128]

A call's time is that of the rank which came to it last, since the others' includes waiting. Each figure is a median.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import naught

CLIPS = {
    "naught": naught.clip_grad_norm_,
    "torch": lambda model, most: torch.nn.utils.clip_grad_norm_(model.parameters(), most),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"layers": 30, "width": 576, "tokens": 128, "stage": 3, "steps": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    sizes = {"hidden_size": options.width, "intermediate_size": options.width * 8 // 3, "vocab_size": 4096}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=options.layers, num_attention_heads=4, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    naught.shard(model, optimizer, stage=options.stage, transport="collective", device="cpu")
    ids = torch.randint(4096, (1, options.tokens), generator=torch.Generator().manual_seed(dist.get_rank()))
    seconds = torch.zeros(options.steps + 2, len(CLIPS), 2, dtype=torch.float64)
    for row in seconds:
        for times, clip in zip(row, CLIPS.values(), strict=True):
            start = time.perf_counter()
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            before = time.perf_counter()
            clip(model, 0.1)
            times[0] = time.perf_counter() - before
            optimizer.step()
            optimizer.zero_grad()
            times[1] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MIN)
    if dist.get_rank() == 0:
        calls, steps = ([statistics.median(each) for each in part.tolist()] for part in seconds[2:].permute(2, 1, 0))
        for name, call, step in zip(CLIPS, calls, steps, strict=True):
            print(f"{name:7} clips in {1e3 * call:6.2f} ms, in a step of {1e3 * step:.0f} ms")
        count = len(list(model.parameters()))
        print(f"torch's costs {(calls[1] - calls[0]) / steps[0]:.2%} of a step more, for {count} parameters")
    naught.close(model)


if __name__ == "__main__":
    main()
