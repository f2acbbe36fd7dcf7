"""The bytes that a rank sends in a step, and its peak of memory, with and without expert parallelism. Linux only.

    python benchmarks/experts.py [--ranks 4] [--tokens 256 2048]

The model is the peer comparison's mixture: 64 experts, 2 of them active. docs/expert-parallelism.md has the results.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import naught

sys.path.insert(0, str(Path(__file__).with_name("peers")))
from worker import build_model, peak_bytes

SEQUENCE = 256


def measure(rank, ranks, folder, name, tokens, fields, results):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    model = build_model(name)
    optimizer = torch.optim.AdamW(model.parameters())
    naught.shard(model, optimizer, device="cpu", transport="collective", **fields)
    ids = torch.randint(8192, (tokens // SEQUENCE, SEQUENCE), generator=torch.Generator().manual_seed(rank))
    Path("/proc/self/clear_refs").write_text("5")  # the peak begins anew
    for _ in range(2):  # the second has the optimizer's state, and a predicted order
        before = naught.report(model).sent
        hidden = model.model(input_ids=ids).last_hidden_state
        naught.chunked_cross_entropy(hidden[:, :-1], model.lm_head, ids[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    totals = torch.tensor([naught.report(model).sent - before, peak_bytes()], dtype=torch.float64)
    dist.all_reduce(totals)
    if rank == 0:
        results.copy_(totals / ranks)
    naught.close(model)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--model", default="moe:4x256")
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 2048], help="of a rank, in 256s")
    args = parser.parse_args()
    print("| Tokens a rank | MB sent, stage 3 | Experts dealt | Ratio | Peak MB, stage 3 | Experts dealt |")
    print("|---|---|---|---|---|---|")
    for tokens in args.tokens:
        plain, dealt = torch.zeros(2, 2, dtype=torch.float64).share_memory_()
        for results, fields in (plain, {}), (dealt, {"expert_parallel": args.ranks}):
            with tempfile.TemporaryDirectory() as folder:
                job = args.ranks, folder, args.model, tokens, fields, results
                torch.multiprocessing.start_processes(measure, job, args.ranks, start_method="fork")
        sent = f"{plain[0] / 1e6:.0f} | {dealt[0] / 1e6:.0f} | {dealt[0] / plain[0]:.2f}"
        print(f"| {tokens:,} | {sent} | {plain[1] / 1e6:,.0f} | {dealt[1] / 1e6:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
