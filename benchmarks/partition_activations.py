"""What `partition_activations` saves. docs/tensor-parallelism.md has the results. Linux with glibc only.

    python benchmarks/partition_activations.py [--ranks 2 4]

`in memory` is what a rank still holds when the forward pass of the blocks has ended: the bytes that the allocator
handed out meanwhile, and the checkpoints that are not on the disk.
"""

import argparse
import tempfile

import torch
import torch.distributed as dist
from recompute import allocated

import naught
from naught.train.models.gpt import GPT, VOCABULARY

LAYERS, WIDTH, BATCH = 24, 128, (8, 128)
CASES = {
    "recompute": {},
    "partitioned": {"partition_activations": True},
    "offloaded": {"offload_activations": "disk"},
    "both": {"partition_activations": True, "offload_activations": "disk"},
}


def measure(rank, ranks, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    tokens = torch.randint(VOCABULARY, BATCH, generator=torch.Generator().manual_seed(0))
    for name, fields in CASES.items():
        on_disk = {"offload_folder": folder} if "offload_activations" in fields else {}
        model, _ = naught.shard(
            GPT(LAYERS, WIDTH), tensor_parallel=ranks, recompute=True, device="cpu", **fields, **on_disk
        )
        for _ in range(2):  # the first pass finds the size of the checkpoints' arena
            before, sent = allocated(), naught.report(model).sent
            hidden = model(tokens, logits=False)
            held = allocated() - before
            hidden.sum().backward()
            del hidden
        report = naught.report(model)
        held += report.activations - report.tiers["activations"].get("disk", 0)
        if rank == 0:
            figures = [report.activations, held, report.sent - sent]
            print(f"{ranks:5}  {name:12}" + "".join(f"{each / 1e6:13.2f}" for each in figures), flush=True)
        naught.close(model)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    sizes = parser.parse_args().ranks
    print(f"{'ranks':5}  {'MB':12}{'checkpoints':>13}{'in memory':>13}{'sent':>13}")
    for size in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.start_processes(measure, (size, scratch), size, start_method="fork")
