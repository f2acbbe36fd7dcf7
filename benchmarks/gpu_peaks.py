"""Counts the peak GPU memory of large Llamas on small cards, under naught and FSDP2. It needs no GPU.

    python benchmarks/gpu_peaks.py [RUN ...] [--tokens N] [--layers N]

One process plays one rank on torch's fake process group, on the virtual GPU, which skips large kernels. A peak is that
of torch's tensors in a steady step, with one sequence for each rank, bf16, and every block recomputed. An update on the
CPU is left out, since it would really run.
"""

import argparse
import mmap
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

sys.path.append(str(Path(__file__).resolve().parents[1] / "tools"))
os.environ["USE_HUB_KERNELS"] = "0"  # transformers would ask the hub for kernels

import virtual_gpu

virtual_gpu.install(gpus=2, dry=True)

import bitsandbytes  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from gpu_llama import OFFLOAD, WARM_UP, llama  # noqa: E402
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402
from transformers import BitsAndBytesConfig  # noqa: E402
from transformers.integrations.bitsandbytes import replace_with_bnb_linear  # noqa: E402

import naught  # noqa: E402
from naught.planning.language import with_lora  # noqa: E402
from naught.weights.quantizing import quantize_base  # noqa: E402

LORA = 16
MAP_NORESERVE = 0x4000  # Linux then maps more than the machine has. A dry run never touches it


class Run(NamedTuple):
    model: str
    ranks: int
    qlora: bool
    fields: dict | None  # of naught's Config, or None for FSDP2
    chunked: bool = False  # whether the loss is naught.chunked_cross_entropy, or the model's own
    offload: bool = False  # FSDP2's CPUOffloadPolicy


RUNS = {
    "qlora": Run("70b", 2, True, {}),
    "qlora-lean": Run("70b", 2, True, {"offload_activations": "cpu", "offload_optimizer": "cpu"}, chunked=True),
    "qlora-offload": Run("70b", 2, True, {"offload_parameters": "cpu"}, chunked=True),
    "qlora-fsdp2": Run("70b", 2, True, None),
    "qlora-fsdp2-offload": Run("70b", 2, True, None, offload=True),
    "full": Run("8b", 1, False, OFFLOAD),
    "full-fsdp2": Run("8b", 1, False, None, offload=True),
}


def under_naught(model, run):
    if run.qlora:
        quantize_base(model.bfloat16(), "nf4")
        with_lora(model, LORA)
    optimizer = torch.optim.AdamW(model.to_empty(device="cuda").parameters())
    with mock.patch.object(mmap, "MAP_PRIVATE", mmap.MAP_PRIVATE | MAP_NORESERVE):
        naught.shard(model, optimizer, precision="bf16", recompute=True, **run.fields)
    return optimizer


def under_fsdp2(model, run):
    """QLoRA as its recipes have it: bf16 throughout, with the 4-bit values stored as bf16."""
    if run.qlora:
        settings = {"quant_type": "nf4", "quant_storage": torch.bfloat16, "compute_dtype": torch.bfloat16}
        settings = {f"bnb_4bit_{name}": value for name, value in settings.items()}
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True, **settings)
        replace_with_bnb_linear(model, ["lm_head"], config).is_loaded_in_4bit = True
        layers = {module: module.weight for module in model.modules() if isinstance(module, bitsandbytes.nn.Linear4bit)}
        with_lora(model, LORA)
        for layer in layers:
            del layer.weight
        model.bfloat16().to_empty(device="cuda")
        for layer, like in layers.items():
            matrix = torch.empty(like.shape, dtype=torch.bfloat16, device="cuda")
            layer.weight = bitsandbytes.nn.Params4bit(matrix, **vars(like)).to("cuda")
    model.activation_checkpointing_enable()
    mesh = dist.device_mesh.init_device_mesh("cuda", (run.ranks,))
    placement = CPUOffloadPolicy(pin_memory=False) if run.offload else OffloadPolicy()
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in [*model.model.layers, model.model.embed_tokens, model.lm_head, model]:
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=placement)
    if not run.qlora:
        model.to_empty(device="cpu").model.rotary_emb.cuda()
    return torch.optim.AdamW(parameter for parameter in model.parameters() if parameter.requires_grad)


def count(run, tokens, layers):
    dist.init_process_group("fake", rank=0, world_size=run.ranks, store=FakeStore())
    torch.cuda.set_device(0)
    virtual_gpu.watch(False)
    model = llama(run.model, "meta")
    del model.model.layers[layers or len(model.model.layers) :]
    parameters = model.num_parameters()
    optimizer = (under_fsdp2 if run.fields is None else under_naught)(model, run)
    updates = not run.offload and "offload_optimizer" not in (run.fields or {})
    ids = torch.zeros(1, tokens, dtype=torch.long, device="cuda")
    for _ in range(WARM_UP):
        torch.cuda.reset_peak_memory_stats()
        if run.chunked:
            naught.chunked_cross_entropy(model.model(input_ids=ids)[0], model.lm_head, ids).backward()
        else:
            model(input_ids=ids, labels=ids).loss.backward()
        if updates:
            optimizer.step()
        optimizer.zero_grad()
        virtual_gpu.drain()
    weights = None if run.fields is None else run.ranks * naught.report(model).parameters / parameters
    return torch.cuda.max_memory_allocated(), weights


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"of {', '.join(RUNS)} (default: all)")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--layers", type=int, help="keep only so many blocks")
    args = parser.parse_args()
    for name in args.runs or RUNS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:  # a process group for each
            peak, weights = pool.submit(count, RUNS[name], args.tokens, args.layers).result()
        held = "" if weights is None else f", weights of {weights:.3f} bytes a parameter over all ranks"
        print(f"{name:20} {RUNS[name].model} on {RUNS[name].ranks}: a peak of {peak / 1e9:.2f} GB{held}", flush=True)
    print("Counted on the virtual GPU.")


if __name__ == "__main__":
    main()
