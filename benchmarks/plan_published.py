"""Compares the plan's simulated throughput with runs that other systems have published. No run is naught's.

published_runs.csv has 16-bit runs of dense models from these pages on GitHub:

    llm-foundry   mosaicml/llm-foundry, scripts/train/benchmarking/README.md at 8c8dd48
    megatron      NVIDIA/Megatron-LM, images/model_table.png at d98e8a6
    fms-fsdp      foundation-model-stack/fms-fsdp, README.md at 0d31998 and, compiled, at 5a296af
    torchtitan    pytorch/torchtitan, benchmarks/ at b5bcd76
    automodel     NVIDIA-NeMo/Automodel, docs/performance-summary.mdx at 36044ad, and examples/llm_benchmark
    torchtune     pytorch/torchtune, README.md

Megatron gives TFLOPS and no micro-batch: tokens are worked out from its operations with causal attention, and a
micro-batch of 1 is assumed. Selective recomputation counts as half of the blocks, and fused kernels as compiled ones.
torchtune's LoRA ranks are assumed, and so is its recomputation on the RTX 4090.

A row's role is one of:

    fitted        the efficiencies in `planning/machines.py` are fitted to these, and `--fit` does that again
    other size    llm-foundry's other model sizes
    seen          not fitted, but the time model was changed after a look at its error
    held out      first predicted once the time model was final
"""

import argparse
import csv
import dataclasses
import functools
import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from naught.config import Config
from naught.planning.hosts import machine_of
from naught.planning.language import language_workload, with_lora
from naught.planning.machines import AMPERE, HOPPER, KNOWN
from naught.planning.setting import Setting
from naught.planning.timing import Step
from naught.planning.transformer import transformer_of
from naught.weights.quantizing import quantize_base

SHAPE = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
LLAMAS = {  # the shape, and the key-value heads
    "llama2-7b": (32000, 4096, 11008, 32, 32, 32),
    "llama2-13b": (32000, 5120, 13824, 40, 40, 40),
    "llama2-34b": (32000, 8192, 22016, 48, 64, 8),
    "llama2-70b": (32000, 8192, 28672, 80, 64, 8),
    "llama3-3b": (128256, 3072, 8192, 28, 24, 8),
    "llama3-8b": (128256, 4096, 14336, 32, 32, 8),
    "llama3-70b": (128256, 8192, 28672, 80, 64, 8),
    "qwen2.5-7b": (152064, 3584, 18944, 28, 28, 4),
    "qwen2.5-32b": (152064, 5120, 27648, 64, 40, 8),
}


class System(NamedTuple):
    """What a system does in all its runs."""

    attention: str  # the nearest of the plan's kernels
    grad_precision: str
    networks: dict = {}  # noqa: RUF012 out of each host, by device, where it is not the usual one
    fused_accumulation: bool = False  # its matrix products add into the fp32 gradient, which naught's cannot


SYSTEMS = {
    "llm-foundry": System("sdpa", "bf16"),
    "megatron": System("flash_attention_3", "fp32", fused_accumulation=True),
    "fms-fsdp": System("flash_attention_2", "bf16", {"a100": "400Gb/s", "h100": "800Gb/s"}),
    "torchtitan": System("flash_attention_2", "fp32"),
    "automodel": System("flash_attention_2", "fp32"),
    "torchtune": System("flash_attention_2", "bf16"),
}


def published():
    def value(cell):
        return int(cell) if cell.isdigit() else float(cell) if cell.replace(".", "").isdigit() else cell

    with Path(__file__).with_name("published_runs.csv").open() as file:
        return [{key: value(cell) for key, cell in row.items()} for row in csv.DictReader(file)]


@functools.cache
def workload(name, layers, width, vocabulary, sequence, lora, base, compiled, async_tensor, chunked):
    if name:
        config = LlamaConfig(**dict(zip((*SHAPE, "num_key_value_heads"), LLAMAS[name], strict=True)))
        with torch.device("meta"):
            model = LlamaForCausalLM(config)
    else:
        model = transformer_of(layers=layers, width=width, vocabulary=vocabulary)
    if base:
        quantize_base(model, base)
    model = with_lora(model, lora) if lora else model
    traced = language_workload(model, sequence, "adamw", Config(precision="bf16"), True, bool(chunked))
    if compiled:
        traced.assume_compiled()
    for segment in traced.segments if async_tensor else ():  # the transfers run beside the products, unlike naught's
        segment.summed[:] = segment.sums[:] = 0
    return traced


def ratio(run, efficiency=None):
    """The predicted throughput over the published one."""
    system, sheet = SYSTEMS[run["system"]], KNOWN[run["device"]]
    speeds = sheet._replace(efficiency=efficiency or sheet.efficiency).speeds(True, system.attention)
    speeds = dataclasses.replace(speeds, accumulate=math.inf) if system.fused_accumulation else speeds
    machine = machine_of(run["device"], True, run["devices"], network=system.networks.get(run["device"]))
    mesh = {"tensor_parallel": run["tensor"], "pipeline_parallel": run["pipeline"], "replicas": run["replicas"]}
    precisions = {"precision": "bf16", "grad_precision": system.grad_precision}
    config = Config(stage=run["stage"], recompute=run["recompute"], **precisions, **mesh)
    model = "model", "layers", "width", "vocabulary", "sequence", "lora", "base", "compiled", "async_tensor", "chunked"
    traced = workload(*map(run.get, model))
    step = Step(Setting(traced, machine.replace(speeds=speeds), config, run["batch_size"], run["micro_batch"])).timing()
    return run["batch_size"] * run["sequence"] / step.seconds / run["devices"] / run["tokens_per_second_per_gpu"]


def fit(runs, best):
    """Least squares on the logarithms, by descent on a grid of whole percents."""

    @functools.cache
    def error(efficiency):
        return sum(math.log(ratio(run, efficiency)) ** 2 for run in runs)

    while True:
        steps = [(0, 0), (0.01, 0), (-0.01, 0), (0, 0.01), (0, -0.01)]
        near = [best._replace(matmul=round(best[0] + a, 2), attention=round(best[1] + b, 2)) for a, b in steps]
        if (found := min(near, key=error)) == best:
            return best
        best = found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("systems", nargs="*", metavar="SYSTEM", help="(default: all)")
    parser.add_argument("--fit", action="store_true", help="fit the efficiencies anew, and judge those")
    parser.add_argument("--rows", action="store_true", help="print each run's error")
    args, fitted, groups = parser.parse_args(), {}, defaultdict(list)
    for start in (AMPERE, HOPPER) if args.fit else ():
        runs = [run for run in published() if run["role"] == "fitted" and KNOWN[run["device"]].efficiency == start]
        fitted[start] = fit(runs, start)
        print(f"{start} becomes {fitted[start]}")
    for run in (run for run in published() if run["system"] in (args.systems or SYSTEMS)):
        error = ratio(run, fitted.get(KNOWN[run["device"]].efficiency)) - 1
        groups[run["role"], run["system"], run["device"].partition("-")[0]].append(error)
        if args.rows:
            print(f"{error:+4.0%}", *(cell for cell in run.values() if cell != ""), flush=True)
    for key, errors in sorted(groups.items()):
        near = sum(abs(error) <= 0.2 for error in errors)
        print(f"{', '.join(key):32} {near:3} of {len(errors):3} within 20%, {min(errors):+.0%} to {max(errors):+.0%}")


if __name__ == "__main__":
    main()
