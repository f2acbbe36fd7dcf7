"""Trains a Llama with random weights on one GPU, and prints its step time and memory as JSON.

    python benchmarks/gpu_llama.py {plain,fsdp2,naught} {tiny,small,1b,3b,8b,70b} [--offload] [FIELD=VALUE ...]

All systems compute in bf16, clip the gradients and run AdamW. FSDP2 and naught keep fp32 masters and reduce in fp32;
`plain` is the model alone, with bf16 weights. For naught, the planner's prediction stands beside the measurement.
"""

import argparse
import ast
import contextlib
import json
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import naught

SYSTEMS = "plain", "fsdp2", "naught"
SHAPE = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
MODELS = {
    "tiny": (512, 64, 128, 2, 8),
    "small": (32768, 1024, 3584, 6, 16),
    "1b": (128256, 2048, 8192, 16, 32),
    "3b": (128256, 3072, 8192, 28, 24),
    "8b": (128256, 4096, 14336, 32, 32),
    "70b": (128256, 8192, 28672, 80, 64),
}
TIED = "tiny", "1b", "3b"  # whose head is their embedding
OFFLOAD = {"offload_optimizer": "cpu", "offload_parameters": "cpu"}  # what FSDP2's CPUOffloadPolicy does
WARM_UP = 3  # steps, in which naught learns the order of the units


def llama(size, device):
    shape = dict(zip(SHAPE, MODELS[size], strict=True))
    config = LlamaConfig(**shape, num_key_value_heads=8, tie_word_embeddings=size in TIED, use_cache=False)
    with torch.device(device):
        return LlamaForCausalLM(config)


def config_field(word):
    """Read FIELD=VALUE. A value that is no Python literal is a string."""
    name, value = word.split("=", 1)
    with contextlib.suppress(ValueError, SyntaxError):
        value = ast.literal_eval(value)
    return name, value


class Training:
    """A model under one system, with the phases of its step. `fields` are those of naught's Config."""

    def __init__(self, system, model, batch, offload=False, **fields):
        self.system, self.model, self.batch, self.loss = system, model, batch, None
        self.fields = {"precision": "bf16", **(OFFLOAD if offload else {}), **fields}
        if system == "fsdp2":
            mesh = dist.device_mesh.init_device_mesh("cuda", (dist.get_world_size(),))
            precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            placement = CPUOffloadPolicy() if offload else OffloadPolicy()
            for module in [*model.model.layers, model]:
                fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=placement)
        elif system == "plain":
            model.bfloat16()
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=None if system == "naught" else True)
        if system == "naught":
            naught.shard(model, self.optimizer, **self.fields)
        self.phases = {"forward": self.forward, "backward": self.backward, "update": self.update}

    def forward(self):
        self.loss = self.model(**self.batch).loss

    def backward(self):
        self.loss.backward()
        self.loss = self.loss.detach()

    def update(self):
        if self.system == "naught":
            naught.clip_grad_norm_(self.model, 1.0)
        else:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self):
        for phase in self.phases.values():
            phase()


def predicted(size, batch, ranks, fields):
    """The planner's figures for this run on `ranks` GPUs like this one. `allocated` is the peak of torch's tensors."""
    sample = {name: torch.zeros_like(value, device="cpu") for name, value in batch.items()}
    plan = naught.plan(llama(size, "meta"), sample, device="cuda", devices=ranks, **fields)
    estimate = plan.stages[fields.get("stage", 3)]
    memory = estimate.memory
    return {"seconds": estimate.seconds, "allocated": memory.peak - memory.runtime, "used": memory.peak}


def measured(training, steps):
    """`used` is all that the GPU has given out, with the CUDA context and the allocator's cache."""
    losses, seconds = [], []
    for step in range(WARM_UP + steps):
        if step == WARM_UP:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        training.step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        losses.append(training.loss.item())
    free, total = torch.cuda.mem_get_info()
    memory = {"allocated": torch.cuda.max_memory_allocated(), "used": total - free}
    return {"seconds": statistics.median(seconds[WARM_UP:]), **memory, "each_step": seconds, "losses": losses}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("fields", nargs="*", type=config_field, metavar="FIELD=VALUE", help="of naught's Config")
    parser.add_argument("--offload", action="store_true", help="keep weights, gradients and optimizer on the CPU")
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--sequence", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=5, help="that are timed")
    args = parser.parse_intermixed_args()
    if (args.fields and args.system != "naught") or (args.offload and args.system == "plain"):
        parser.error("fields are for naught, and --offload is for naught and fsdp2")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(0)
    dist.init_process_group("cpu:gloo,cuda:nccl", rank=0, world_size=1, store=dist.HashStore())
    torch.manual_seed(0)
    model = llama(args.model, "cuda")
    tokens = torch.randint(model.config.vocab_size, (args.rows, args.sequence)).cuda()
    training = Training(args.system, model, {"input_ids": tokens, "labels": tokens}, args.offload, **dict(args.fields))
    torch.cuda.empty_cache()  # of the unsharded weights
    result = {"parameters": model.num_parameters(), "tokens": tokens.numel(), **measured(training, args.steps)}
    print(json.dumps(result), flush=True)  # now, so that a failure of the planner does not lose it
    if args.system == "naught":
        print(json.dumps(result | {"predicted": predicted(args.model, training.batch, 1, training.fields)}), flush=True)
        naught.close(model)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
