"""Holds the plan's peak memory against the virtual GPU's, for Llamas of 1B to 70B parameters. It needs no GPU.

    python benchmarks/plan_gpu_peaks.py [RUN ...] [--counts FILE]

One process plays one rank on torch's fake process group, on the virtual GPU, which skips large kernels. Both figures
are the peak of torch's tensors in a steady step, so neither has the CUDA context or fragmentation. An update on the CPU
is left out, since it would really run.
"""

import argparse
import json
import mmap
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from gpu_peaks import MAP_NORESERVE, virtual_gpu  # first, since it installs the virtual GPU

# isort: split
import torch
import torch.distributed as dist
from gpu_llama import OFFLOAD, WARM_UP, llama
from torch.testing._internal.distributed.fake_pg import FakeStore

import naught
from naught.planning.hosts import machine_of
from naught.planning.language import language_workload, with_lora
from naught.planning.memory import peak_memory
from naught.planning.setting import Setting
from naught.train.models.packed import knowing_rows
from naught.weights.quantizing import quantize_base


class Run(NamedTuple):
    model: str
    ranks: int
    tokens: int
    fields: dict  # of naught's Config, which has bf16 unless these say otherwise
    rows: int = 1
    passes: int = 1
    lora: int | None = None
    base: str | None = None  # the precision of LoRA's frozen weights
    chunked: bool = True  # whether the loss is naught.chunked_cross_entropy, or the model's own

    @property
    def config(self):
        return naught.Config(**{"precision": "bf16", **self.fields})


AGAIN = {"recompute": True}
RUNS = {
    "1b-alone": Run("1b", 1, 2048, {}, rows=2),
    "1b-stage0": Run("1b", 8, 2048, {"stage": 0}, rows=4, chunked=False),
    "1b-fp32": Run("1b", 8, 1024, {"precision": "fp32"}, rows=2),
    "1b-many": Run("1b", 256, 4096, AGAIN),
    "3b-stage1": Run("3b", 8, 2048, {"stage": 1}, passes=2),
    "3b-stage2": Run("3b", 8, 4096, {"stage": 2, "recompute": 0.5}, chunked=False),
    "3b-int8-state": Run("3b", 1, 1024, {**AGAIN, "state_precision": "int8", "grad_precision": "bf16"}),
    "3b-rounds": Run("3b", 8, 2048, {**AGAIN, "round_size": 4}, passes=4),
    "8b": Run("8b", 8, 4096, {}),
    "8b-long": Run("8b", 8, 16384, AGAIN),
    "8b-keep-fp32": Run("8b", 16, 2048, {**AGAIN, "keep_fp32": ["lm_head", "LlamaRMSNorm"]}),
    "8b-tensor": Run("8b", 16, 4096, {"tensor_parallel": 4}, rows=2),
    "8b-offload": Run("8b", 1, 2048, AGAIN | OFFLOAD),
    "8b-lora": Run("8b", 1, 2048, {}, lora=16),
    "8b-qlora": Run("8b", 1, 4096, AGAIN, lora=16, base="nf4"),
    "8b-replicas": Run("8b", 64, 2048, {**AGAIN, "replicas": 4, "keep_gathered": 4e9}, rows=2, passes=2),
    "70b": Run("70b", 64, 4096, AGAIN),
    "70b-tensor": Run("70b", 256, 8192, {**AGAIN, "tensor_parallel": 8, "partition_activations": True}, rows=2),
    "70b-offload": Run("70b", 8, 8192, {**AGAIN, "offload_optimizer": "cpu", "offload_activations": "cpu"}),
    "70b-qlora": Run("70b", 2, 2048, AGAIN, lora=16, base="nf4"),
    "1b-lora": Run("1b", 4, 8192, {"stage": 2}, lora=64, chunked=False),
    "1b-fp16": Run("1b", 2, 512, {"precision": "fp16", "stage": 1, "state_precision": "bf16"}, rows=8),
    "3b-tensor": Run("3b", 4, 2048, {**AGAIN, "tensor_parallel": 2, "stage": 2}, rows=4, passes=2),
    "3b-offload": Run("3b", 2, 4096, {"recompute": 0.5, "offload_optimizer": "cpu", "stage": 2}),
    "8b-rounds": Run("8b", 4, 1024, {**AGAIN, **OFFLOAD, "round_size": 3}, rows=2, passes=3),
    "8b-fp4": Run("8b", 2, 1024, {}, rows=2, lora=8, base="fp4", chunked=False),
    "8b-many": Run("8b", 512, 8192, AGAIN, chunked=False),
    "70b-lora": Run("70b", 8, 4096, AGAIN, lora=32),
    "1b-sequence": Run("1b", 4, 16384, {"sequence_parallel": 4}),
    "1b-tiles": Run("1b", 1, 16384, {**AGAIN, "sequence_tile": 2048}),
    "8b-sequence": Run("8b", 16, 2**18, {**AGAIN, "sequence_parallel": 16, "sequence_tile": 4096}),
    "8b-million": Run("8b", 8, 2**20, {**AGAIN, "sequence_parallel": 8, "offload_activations": "cpu"}),
}


def model_of(run):
    model = llama(run.model, "meta").to(torch.float32 if run.lora is None else torch.bfloat16)
    if run.base:
        quantize_base(model, run.base)
    return with_lora(model, run.lora) if run.lora else model


def counted(run):
    dist.init_process_group("fake", rank=0, world_size=run.ranks, store=FakeStore())
    torch.cuda.set_device(0)
    virtual_gpu.watch(False)
    model = model_of(run).to_empty(device="cuda")
    model.tie_weights()
    optimizer = torch.optim.AdamW(model.parameters())
    with mock.patch.object(mmap, "MAP_PRIVATE", mmap.MAP_PRIVATE | MAP_NORESERVE), knowing_rows(packed=False):
        naught.shard(model, optimizer, run.config)

        def loss(model, ids):
            if run.chunked:
                return naught.chunked_cross_entropy(model.model(input_ids=ids)[0], model.lm_head, labels)
            return model(input_ids=ids, labels=ids).loss

        labels = torch.zeros(run.rows, run.tokens, dtype=torch.long)
        batches = [labels.cuda()] * run.passes
        for _ in range(WARM_UP):
            torch.cuda.reset_peak_memory_stats()
            naught.forward_backward(model, loss, batches)
            if not run.config.offload_optimizer:
                optimizer.step()
            optimizer.zero_grad()
            virtual_gpu.drain()
    return torch.cuda.max_memory_allocated()


def planned(run):
    config = run.config
    workload = language_workload(model_of(run), run.tokens, "adamw", config, True, run.chunked)
    machine = machine_of("h100", True, run.ranks, per_host=run.ranks)  # the fake group has one host
    batch_size = run.rows * run.passes * run.ranks // config.ranks_per_batch
    memory = peak_memory(Setting(workload, machine, config, batch_size, run.rows))
    return memory.peak - memory.runtime


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"of {', '.join(RUNS)} (default: all)")
    parser.add_argument("--counts", type=Path, help="a JSON file that keeps the counts, to try another plan quickly")
    args = parser.parse_args()
    counts = json.loads(args.counts.read_text()) if args.counts and args.counts.exists() else {}
    errors = []
    for name in args.runs or RUNS:
        if name not in counts:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:  # a process group for each
                counts[name] = pool.submit(counted, RUNS[name]).result()
            if args.counts:
                args.counts.write_text(json.dumps(counts, indent=1))
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            plan = pool.submit(planned, RUNS[name]).result()
        errors.append(plan / counts[name] - 1)
        print(f"{name:16} {counts[name] / 1e9:6.2f} GB, planned {plan / 1e9:6.2f} GB, {errors[-1]:+.1%}", flush=True)
    near = sum(abs(error) <= 0.05 for error in errors)
    print(f"{near} of {len(errors)} within 5%, {min(errors):+.1%} to {max(errors):+.1%}. Counted on the virtual GPU.")


if __name__ == "__main__":
    main()
