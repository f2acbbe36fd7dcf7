"""Disk offload: a model larger than memory, memory against depth, and the step against the disk's own speed.

    python benchmarks/offload.py large --folder FOLDER
    python benchmarks/offload.py depth --folder FOLDER
    python benchmarks/offload.py speed --folder FOLDER [--accumulate N] [--deepspeed PYTHON]

Every run is one rank that trains all the weights of a Llama with AdamW and clipping. No file is left in FOLDER.
"""

import argparse
import contextlib
import itertools
import mmap
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from isolated import in_own_process, kernel_count, serve_job

LR = 1e-4
ON_DISK = {"offload_optimizer": "disk", "offload_parameters": "disk"}
EVERYTHING = {**ON_DISK, "offload_activations": "disk", "recompute": True}


def llama(layers, width, vocabulary):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def with_naught(shape, precision, fields, folder, stack, accumulate):
    import torch

    import naught

    with naught.deferred():
        model = llama(*shape)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
    where = {"offload_folder": folder} if "disk" in fields.values() else {}
    rounds = {"round_size": accumulate} if fields else {}
    naught.shard(model, optimizer, precision=precision, device="cpu", **fields, **where, **rounds)
    stack.callback(naught.close, model)

    def loss_of(model, tokens):
        hidden = model.model(tokens).last_hidden_state
        return naught.chunked_cross_entropy(hidden[:, :-1], model.lm_head, tokens[:, 1:])

    def step(micro_batches):
        loss = naught.forward_backward(model, loss_of, micro_batches)
        naught.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return model, step


def with_deepspeed(shape, precision, fields, folder, stack, accumulate):
    """ZeRO-Infinity with its own CPU Adam, which it compiles at first use, and its pipelined swapping."""
    os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    import deepspeed
    import torch

    path = stack.enter_context(tempfile.TemporaryDirectory(dir=folder))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    nvme = {"device": "nvme", "nvme_path": path}
    zero = {"stage": 3, "sub_group_size": 2e7, "reduce_bucket_size": 1e7, "stage3_prefetch_bucket_size": 1e7}
    zero |= {"stage3_max_live_parameters": 5e7, "stage3_max_reuse_distance": 0}
    zero["offload_optimizer"] = {**nvme, "pipeline_read": True, "pipeline_write": True, "buffer_count": 12}
    if "offload_parameters" in fields:
        zero["offload_param"] = {**nvme, "buffer_size": 1e7, "buffer_count": 32, "max_in_cpu": 0}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulate,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": precision == "bf16"},
        "optimizer": {"type": "AdamW", "params": {"lr": LR, "weight_decay": 0.01}},
        "zero_optimization": zero,
        "aio": {"block_size": 2**22, "queue_depth": 8, "intra_op_parallelism": 2},
    }
    model = llama(*shape)
    engine, *_ = deepspeed.initialize(model=model, config=config)

    def step(micro_batches):
        losses = []
        for tokens in micro_batches:
            loss = engine(tokens, labels=tokens).loss
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
        return statistics.mean(losses)

    return model, step


def train(shape, precision, fields, folder, batches, system="naught", accumulate=1):
    """Take a step on `accumulate` micro-batches of each of the given shapes.

    An update that overlaps the next forward pass counts in that step, so a step is typical from the third on.
    """
    import torch

    torch.manual_seed(0)
    steps = []
    with contextlib.ExitStack() as stack:
        _, step = globals()[f"with_{system}"](shape, precision, fields, folder, stack, accumulate)
        generator = torch.Generator().manual_seed(0)
        for batch in batches:
            tokens = list(torch.randint(64, (accumulate, *batch), generator=generator))
            before = time.perf_counter(), kernel_count("io", "read_bytes"), kernel_count("io", "write_bytes")
            loss = step(tokens)
            after = time.perf_counter(), kernel_count("io", "read_bytes"), kernel_count("io", "write_bytes")
            seconds, read, written = (late - early for late, early in zip(after, before, strict=True))
            steps.append({"loss": loss, "seconds": seconds, "read": read, "written": written})
    return {"steps": steps, "peak": kernel_count("status", "VmHWM") * 1024}


def parameters(layers, width, vocabulary):
    return layers * (4 * width**2 + 3 * width * (width * 11 // 4) + 2 * width) + 2 * vocabulary * width + width


def run(args, shape, fields, batches, **more):
    needed, free = 20 * parameters(*shape), shutil.disk_usage(args.folder).free
    if needed > free / 2:
        raise SystemExit(f"This run needs up to {needed / 1e9:.0f} GB, over half of the {free / 1e9:.0f} GB free.")
    python = {"python": args.deepspeed} if more.get("system") == "deepspeed" else {}
    job = {"shape": shape, "precision": args.precision, "fields": fields, "folder": args.folder, "batches": batches}
    return in_own_process(__file__, job | more, **python)


def typical(steps, key):
    return statistics.median(step[key] for step in steps)


def losses(result):
    return [step["loss"] for step in result["steps"]]


def large(args):
    small = [run(args, (4, 256, 4096), fields, [(1, 256)] * 4) for fields in ({}, EVERYTHING)]
    print("small model, in memory:", *losses(small[0]))
    print("small model, on disk:  ", *losses(small[1]))
    shape = (args.layers or 29, 2048, 32000)
    result = run(args, shape, EVERYTHING, [(1, 256)] * args.steps)
    print(f"{parameters(*shape) / 1e9:.2f}B parameters, {16 * parameters(*shape) / 1e9:.1f} GB of model states")
    for step in result["steps"]:
        moved = f"{step['read'] / 1e9:.1f} GB read, {step['written'] / 1e9:.1f} GB written"
        print(f"loss {step['loss']:.4f}, {step['seconds']:.1f} s, {moved}")
    print(f"peak resident memory {result['peak'] / 1e9:.2f} GB")


def depth(args):
    layers, figures = args.layers or 4, []
    for shape in ((layers, 512, 2048), (10 * layers, 512, 2048)):
        result = run(args, shape, EVERYTHING, [(1, 256)] * (args.steps + 2))
        figures.append((result["peak"] / 1e9, typical(result["steps"][2:], "seconds")))
        print(f"{shape[0]} layers, {parameters(*shape) / 1e6:.0f}M parameters: %.3f GB, %.2f s" % figures[-1])
    (memory, seconds), (deep_memory, deep_seconds) = figures
    print(f"memory grows by {deep_memory / memory - 1:.0%}, time by {deep_seconds / seconds:.1f} times")


def disk_seconds(folder, size, read, written, block=2**22):
    """The disk's time for these bytes: direct I/O on a written file of `size` bytes, at the best of two depths."""
    with tempfile.TemporaryDirectory(dir=folder) as path:
        file = os.open(os.path.join(path, "probe"), os.O_RDWR | os.O_CREAT | os.O_DIRECT)
        noise = os.urandom(block)

        def timed(verbs, threads):
            def work(share):
                buffer = mmap.mmap(-1, block, flags=mmap.MAP_PRIVATE)
                buffer.madvise(mmap.MADV_HUGEPAGE)
                buffer[:] = noise
                for verb, index in share:
                    verb(file, [buffer], index % (size // block) * block)

            start = time.perf_counter()
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(work, [verbs[first::threads] for first in range(threads)]))
            return time.perf_counter() - start

        os.posix_fallocate(file, 0, size)
        timed([(os.pwritev, index) for index in range(size // block)], 4)
        counts = {os.preadv: int(read // block), os.pwritev: int(written // block)}
        mixed = [(verb, index) for verb, count in counts.items() for index in range(count)]
        mixed.sort(key=lambda item: item[1] / counts[item[0]])
        seconds = min(timed(mixed, threads) for threads in (4, 8))
        os.close(file)
        return seconds


def speed(args):
    shape = (args.layers or 8, 1024, 4096)
    batches = [(1, 16)] * 2 + [(max(1, n // 256), min(n, 256)) for n in args.tokens for _ in range(args.steps)]
    print(f"{parameters(*shape) / 1e6:.0f}M parameters, {args.precision}, {args.accumulate} micro-batches a step")
    timed = partial(run, args, shape, batches=batches, accumulate=args.accumulate)
    results = {"in memory": timed({}), "on disk": timed(ON_DISK)}
    rounding = 0 if args.accumulate == 1 else 1e-2  # a round adds up its gradients in another order
    assert all(abs(ours - plain) <= rounding for ours, plain in zip(*map(losses, results.values()), strict=True))
    steps = results["on disk"]["steps"][2:]
    read, written = typical(steps, "read"), typical(steps, "written")
    disk = disk_seconds(args.folder, 16 * parameters(*shape), read, written)
    print(f"a step reads {read / 1e9:.2f} GB and writes {written / 1e9:.2f} GB; the disk alone takes {disk:.2f} s")
    if args.deepspeed:
        try:
            results["DeepSpeed on disk"] = timed(ON_DISK, system="deepspeed")
        except RuntimeError as error:
            print(f"DeepSpeed did not run: {error}")
    for (index, tokens), (name, result) in itertools.product(enumerate(args.tokens), results.items()):
        span = slice(2 + index * args.steps, 2 + (index + 1) * args.steps)
        seconds = typical(result["steps"][span], "seconds")
        bound = max(disk, typical(results["in memory"]["steps"][span], "seconds"))
        print(f"{tokens} tokens, {name}: {seconds:.2f} s, {seconds / bound:.2f} x the bound")
    print("peak resident memory:", ", ".join(f"{name} {each['peak'] / 1e9:.2f} GB" for name, each in results.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["large", "depth", "speed"])
    parser.add_argument("--folder", default=".", help="an existing folder on the disk to measure")
    parser.add_argument("--precision", default="bf16", choices=["fp32", "bf16"])
    parser.add_argument("--layers", type=int)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 512, 4096], help="in a micro-batch, for speed")
    parser.add_argument("--accumulate", type=int, default=1, help="micro-batches in a step and round, for speed")
    parser.add_argument("--deepspeed", metavar="PYTHON", help="a Python that has DeepSpeed, for speed")
    args = parser.parse_args()
    globals()[args.case](args)


if __name__ == "__main__":
    serve_job(train)
    main()
