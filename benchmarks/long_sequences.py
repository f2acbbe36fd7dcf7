"""Counts the GPU memory of an 8B Llama on long sequences. It needs no GPU.

    python benchmarks/long_sequences.py activations
    python benchmarks/long_sequences.py peak RANKS:TOKENS ... [--layers N]

`activations` gives the bytes that a rank keeps for backward for each token of the sequence, with 4 of the blocks, the
chunked loss and no recomputation. `peak` gives the most that torch's tensors take in the second step on one sequence,
with every block recomputed, and its input and all model states in CPU memory. The update is left out, since it would
really run.

One process plays one rank on torch's fake process group, on the virtual GPU, which skips large kernels and gives
attention the memory of a fused kernel. Everything computes in bf16.
"""

import argparse
import mmap
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from gpu_peaks import MAP_NORESERVE, OFFLOAD, FakeStore, dist, llama, naught, torch, virtual_gpu

from naught.sequence import probe
from naught.train.models.packed import knowing_rows

SHORT = 2**17  # tokens
LEAN = {**OFFLOAD, "recompute": True, "offload_activations": "cpu", "sequence_tile": 16384}


def sharded(ranks, layers, **fields):
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    torch.cuda.set_device(0)
    virtual_gpu.watch(False)
    model = llama("8b", "meta")
    del model.model.layers[layers:]
    optimizer = torch.optim.AdamW(model.to_empty(device="cuda").parameters())
    return naught.shard(model, optimizer, precision="bf16", sequence_parallel=ranks, **fields)


def sequence(tokens):
    return torch.zeros(1, tokens, dtype=torch.long, device="cuda")


def activations(ranks, tile):
    """The growth from one length to twice that, which leaves out what does not depend on the length."""
    model, _ = sharded(ranks, 4, sequence_tile=tile)
    kept = []
    for tokens in SHORT, SHORT, 2 * SHORT:
        ids = sequence(tokens)
        graph = naught.chunked_cross_entropy(model.model(input_ids=ids)[0], model.lm_head, ids)
        kept.append(torch.cuda.memory_allocated())
        del graph
        virtual_gpu.drain()
    return (kept[2] - kept[1]) / SHORT


def peak(ranks, tokens, layers):
    model, optimizer = sharded(ranks, layers, **LEAN)
    ids = sequence(tokens)
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.zero_grad()
        virtual_gpu.drain()
    return torch.cuda.max_memory_allocated(), naught.report(model).activations


def without_values(count, *args):
    """A dry run has no values to probe or to look for packed examples in, so it is told what a real one finds."""

    def verdict(name, module, call, like):
        return probe.Verdict(None, tileable=True)

    unreserved = mock.patch.object(mmap, "MAP_PRIVATE", mmap.MAP_PRIVATE | MAP_NORESERVE)
    with mock.patch.object(probe, "probe", verdict), knowing_rows(packed=False), unreserved:
        return count(*args)


def counted(count, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:  # a process group for each
        return pool.submit(without_values, count, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("activations")
    longest = commands.add_parser("peak")
    longest.add_argument("runs", nargs="+", metavar="RANKS:TOKENS")
    longest.add_argument("--layers", type=int, default=32, help="keep only so many blocks")
    args = parser.parse_args()
    if args.command == "peak":
        for ranks, tokens in (map(int, run.split(":")) for run in args.runs):
            most, saved = counted(peak, ranks, tokens, args.layers)
            print(
                f"{tokens} tokens on {ranks}: {most / 1e9:.1f} GB, and {saved / 1e9:.0f} GB of offloaded inputs",
                flush=True,
            )
    else:
        for name, tile in ("whole", 2 * SHORT), ("in tiles", 8192):
            kept = {ranks: counted(activations, ranks, tile) for ranks in (1, 2, 4, 8)}
            for ranks, each in kept.items():
                print(f"MLPs {name}, on {ranks}: {each / 1e3:.1f} kB, {kept[1] / each:.2f} times less than on 1")
    print("Counted on the virtual GPU.")


if __name__ == "__main__":
    main()
