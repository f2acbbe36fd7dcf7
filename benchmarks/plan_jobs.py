"""Trains small language models on fresh CPU ranks and reads their memory and time, for the benchmarks of the planner.

A rank's peak is the kernel's high-water mark of its resident memory, so it counts the process itself and the holes in
its heap. Pages that ranks share are split evenly among them. Ranks are forked to save their imports, so the pages of
libraries are counted as a process that has started afresh has them. Linux only.
"""

import contextlib
import functools
import multiprocessing
import os
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from isolated import kernel_count

import naught
from naught import hardware
from naught.planning.hosts import machine_of
from naught.planning.language import head_of, language_workload
from naught.planning.probes import least_seconds
from naught.planning.search import Space
from naught.planning.transformer import Transformer

OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=1e-4),
    "sgd-momentum": lambda parameters: torch.optim.SGD(parameters, lr=1e-3, momentum=0.9),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=1e-3),
}
CLASSES = transformers.LlamaForCausalLM, transformers.GPT2LMHeadModel  # imported before the ranks fork


def build(architecture, layers, width, vocabulary):
    heads = width // 64
    if architecture == "decoder":
        return Transformer(layers, width, vocabulary, 4 * width, heads)
    if architecture == "gpt2":
        return CLASSES[1](
            transformers.GPT2Config(
                n_layer=layers, n_embd=width, n_head=heads, vocab_size=vocabulary, bos_token_id=0, eos_token_id=0
            )
        )
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 11 * width // 4}
    heads = {"num_attention_heads": heads, "num_key_value_heads": heads // 2}
    return CLASSES[0](transformers.LlamaConfig(**sizes, **heads, vocab_size=vocabulary))


def loss_of(model, tokens, chunked=True):
    hidden = model(tokens) if isinstance(model, Transformer) else model.base_model(tokens, use_cache=False)[0]
    if chunked:
        return naught.chunked_cross_entropy(hidden, head_of(model), tokens)
    return torch.nn.functional.cross_entropy(head_of(model)(hidden).float().flatten(0, 1), tokens.flatten())


def space_of(model, sequence, ranks, batch_size, rows=None, optimizer="adamw", chunked=True, machine=None, **fields):
    """What `naught plan` would search for such a job."""
    with torch.device("meta"):
        skeleton = build(*model)
    config = naught.Config(precision=fields.get("precision"))
    workload = language_workload(skeleton, sequence, optimizer, config, gpu=False, chunked=chunked)
    return Space(workload, machine or machine_of("cpu", False, ranks), fields, batch_size, rows)


def resident(key="VmHWM"):
    """Each rank's mark counts all the shared pages that it has touched, which Pss_Shmem splits."""
    shared = kernel_count("status", "RssShmem") - kernel_count("smaps_rollup", "Pss_Shmem")
    return 1024 * (kernel_count("status", key) - shared)


def _libraries():
    """The pages of mapped files, most of which a forked process has yet to touch."""
    return 1024 * kernel_count("status", "RssFile")


def prepare(model, sequence, ranks, batch_size, rows, optimizer="adamw", chunked=True, system="naught", **fields):
    """Return this rank's step. `system` may also be "ddp", or "plain" for one process by itself."""
    torch.manual_seed(0)
    with naught.deferred() if system == "naught" else contextlib.nullcontext():
        module = build(*model).train()
    stepper = OPTIMIZERS[optimizer](module.parameters())
    share = batch_size // ranks * fields.get("tensor_parallel", 1) * fields.get("pipeline_parallel", 1)
    batches = list(torch.randint(model[3], (share, sequence)).split(rows))
    if system == "naught":
        naught.shard(module, stepper, device="cpu", **fields)
    else:
        stepper.param_groups[0]["fused"] = True
        run = _Loss(module, chunked)
        run = torch.nn.parallel.DistributedDataParallel(run, gradient_as_bucket_view=True) if system == "ddp" else run

    def step():
        if system == "naught":
            naught.forward_backward(module, lambda each, tokens: loss_of(each, tokens, chunked), batches)
            naught.clip_grad_norm_(module, 1.0)
        else:
            for tokens in batches:
                with run.no_sync() if system == "ddp" and tokens is not batches[-1] else contextlib.nullcontext():
                    (run(tokens) / len(batches)).backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        stepper.step()
        stepper.zero_grad()
        return naught.report(module) if system == "naught" else None  # which waits for all that is being sent

    return step


def train(steps=3, **job):
    """One rank's memory after a few steps."""
    idle = resident("VmRSS") - _libraries()
    step = prepare(**job)
    report = [step() for _ in range(steps)][-1]
    dist.barrier()
    found = {"grown": resident() - _libraries() - idle, "peak": resident(), "libraries": _libraries()}
    if report is not None:
        found["states"] = sum(report.tiers[kind].get("device", 0) for kind in ("parameters", "gradients", "optimizer"))
        found["buffers"] = report.buffers
    dist.barrier()
    return found


def race(runs, rounds, **job):
    """The least time of a step for each of `runs`, which add to `job`, by its index. They take turns."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        folders = [{"offload_folder": folder} if "disk" in run.values() else {} for run in runs]
        steps = [prepare(**job, **run, **more) for run, more in zip(runs, folders, strict=True)]
        return dict(enumerate(least_seconds(steps, torch.device("cpu"), rounds)))


class _Loss(torch.nn.Module):
    def __init__(self, model, chunked):
        super().__init__()
        self.model, self.chunked = model, chunked

    def forward(self, tokens):
        return loss_of(self.model, tokens, self.chunked)


def _rank(rank, ranks, folder, results, function, job):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(ranks))
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", naught.NaughtWarning)  # that bf16 is slow here
    torch.set_num_threads(hardware.share_of_cores())
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    results.put(function(**job))


def on_ranks(function, start="forkserver", **job):
    """Return the most that any of `job["ranks"]` new processes reports under each key."""
    context = multiprocessing.get_context(start)
    multiprocessing.set_forkserver_preload(["plan_jobs", "naught.api", "torch._dynamo"])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    results, ranks = context.SimpleQueue(), job["ranks"]
    with tempfile.TemporaryDirectory(dir=".") as folder:
        job |= {"offload_folder": folder} if "disk" in job.values() else {}
        arguments = ranks, os.path.abspath(folder), results, function, job
        workers = [context.Process(target=_rank, args=(rank, *arguments)) for rank in range(ranks)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    if any(worker.exitcode for worker in workers):
        raise RuntimeError(f"{job} failed.")
    found = [results.get() for _ in workers]
    return {key: max(each[key] for each in found) for key in found[0]}


@functools.cache
def fresh_libraries():
    tiny = {"model": ("llama", 2, 128, 256), "sequence": 64, "batch_size": 1, "rows": 1, "steps": 2}
    return on_ranks(train, "spawn", ranks=1, **tiny)["libraries"]


def measure(**job):
    """The memory of `train(**job)`."""
    found = on_ranks(train, **job)
    return found | {"peak": found["peak"] - found["libraries"] + fresh_libraries()}
