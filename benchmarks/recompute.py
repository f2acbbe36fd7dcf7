"""Activation memory and step time with and without `recompute`, and the loss with and without the whole logits.

    python benchmarks/recompute.py [--model NAME] [--sequence 2048] [--precision bf16] [--logits] [--cpu-time]

Activation memory is measured from outside naught: the bytes that the allocator hands out during the
forward pass of the blocks and still has out at its end, plus the arena of checkpoints. Linux with glibc only.
"""

import argparse
import ctypes
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from isolated import in_own_process, kernel_count, serve_job


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "used", "g", "h")]


def allocated():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    info = mallinfo()
    return info.mapped + info.used


def train(name, sequence, precision, steps, cpu_time, recompute, chunked):
    import torch

    import naught

    clock = time.process_time if cpu_time else time.perf_counter
    if cpu_time:
        torch.set_num_threads(1)
    model = naught.from_pretrained(name).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    naught.shard(model, optimizer, precision=precision, device="cpu", recompute=recompute)
    generator, seconds, losses = torch.Generator().manual_seed(0), [], []
    for length in [16] + [sequence] * steps:
        tokens = torch.randint(1000, (1, length), generator=generator)
        start, before = clock(), allocated()
        hidden = model.base_model(tokens, use_cache=False).last_hidden_state[0, :-1]
        activations = allocated() - before + naught.report(model).activations
        head, labels = model.get_output_embeddings(), tokens[0, 1:]
        if chunked:
            loss = naught.chunked_cross_entropy(hidden, head, labels)
        else:
            loss = torch.nn.functional.cross_entropy(head(hidden).float(), labels)
        loss.backward()
        naught.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(clock() - start)
        losses.append(loss.item())
        del hidden, loss
    peak = kernel_count("status", "VmHWM") * 1024
    return {"seconds": statistics.median(seconds[1:]), "activations": activations, "peak": peak, "loss": losses[-1]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sequence", type=int, default=2048)
    parser.add_argument("--precision", default="bf16", choices=["fp32", "bf16"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--logits", action="store_true", help="also run the plain loss on the whole logits")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine: one thread each, side by side")
    args = parser.parse_args()
    job = {"name": args.model, "sequence": args.sequence, "precision": args.precision, "steps": args.steps}
    cases = {"chunked": (False, True), "recompute": (True, True)} | (
        {"whole logits": (False, False)} if args.logits else {}
    )
    jobs = [job | {"cpu_time": args.cpu_time, "recompute": case[0], "chunked": case[1]} for case in cases.values()]
    with ThreadPoolExecutor(len(jobs) if args.cpu_time else 1) as pool:
        results = dict(zip(cases, pool.map(lambda job: in_own_process(__file__, job), jobs), strict=True))
    for title, result in results.items():
        memory = f"activations {result['activations'] / 1e6:.0f} MB, peak resident {result['peak'] / 1e9:.2f} GB"
        print(f"{title}: {result['seconds']:.2f} s, {memory}, last loss {result['loss']:.5f}", flush=True)
    kept, recomputed = results["chunked"], results["recompute"]
    print(
        f"recompute cuts activations {kept['activations'] / recomputed['activations']:.1f} times, "
        f"for {recomputed['seconds'] / kept['seconds']:.2f} x the step time"
    )


if __name__ == "__main__":
    serve_job(train)
    main()
