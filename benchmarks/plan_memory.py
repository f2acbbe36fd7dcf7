"""Predicted against measured memory.

    python benchmarks/plan_memory.py peaks [--only 0 5] [--json FILE]
    python benchmarks/plan_memory.py largest [--memory 800MB]

`peaks` trains 45 configurations. `largest` finds the deepest model that each stage trains on 4 ranks in a fixed peak,
beside DDP's. plan_jobs.py says how a peak is measured.
"""

import argparse
import functools
import json
from pathlib import Path

from plan_jobs import measure, space_of

from naught.planning.memory import needed, peak_memory
from naught.planning.states import model_states, on_device
from naught.sizes import byte_count, in_parameters

# The architecture, layers, width and vocabulary.
LLAMA, GPT2, DECODER = ("llama", 8, 512, 8192), ("gpt2", 6, 512, 32768), ("decoder", 4, 1024, 4096)
SENT, BF16 = {"transport": "collective"}, {"precision": "bf16"}
DISK = {"offload_optimizer": "disk"}
ALL_ON_DISK = {**DISK, "offload_parameters": "disk", "offload_activations": "disk", "recompute": True}
# The model, ranks, sequence, micro-batch and micro-batches, and the other settings.
CASES = [
    (LLAMA, 2, 256, 2, 1, {"stage": 0}),
    (LLAMA, 2, 256, 1, 2, {"stage": 1, **SENT}),
    (LLAMA, 2, 32, 1, 1, {"stage": 2, **BF16}),
    (LLAMA, 2, 256, 2, 1, {"stage": 3, **SENT}),
    (LLAMA, 2, 256, 3, 1, {"stage": 3}),
    (LLAMA, 2, 256, 3, 1, {"stage": 3, "recompute": True, **SENT}),
    (LLAMA, 2, 256, 1, 1, {"stage": 3, **ALL_ON_DISK}),
    (LLAMA, 2, 256, 3, 1, {"stage": 3, "tensor_parallel": 2}),
    (LLAMA, 4, 128, 1, 4, {"stage": 3, "pipeline_parallel": 2, **SENT}),
    (GPT2, 2, 256, 1, 1, {"stage": 0, **SENT}),
    (GPT2, 2, 256, 1, 1, {"stage": 1, "chunked": False}),
    (GPT2, 2, 256, 1, 1, {"stage": 2, **SENT}),
    (GPT2, 2, 32, 1, 1, {"stage": 3, **BF16, **SENT}),
    (GPT2, 2, 256, 2, 1, {"stage": 3, "recompute": 0.5}),
    (GPT2, 2, 256, 1, 1, {"stage": 2, **DISK}),
    (GPT2, 2, 256, 2, 1, {"stage": 1, "tensor_parallel": 2, "recompute": True, "partition_activations": True}),
    (("gpt2", 4, 384, 4096), 2, 256, 4, 1, {"stage": 3, "recompute": True}),
    (GPT2, 2, 128, 1, 4, {"stage": 1, "pipeline_parallel": 2}),
    (DECODER, 1, 256, 2, 1, {"stage": 0}),
    (DECODER, 2, 256, 1, 1, {"stage": 1, "optimizer": "sgd-momentum"}),
    (DECODER, 2, 16, 1, 2, {"stage": 2, **BF16, "grad_precision": "bf16", **SENT}),
    (DECODER, 4, 64, 1, 1, {"stage": 3, **SENT}),
    (DECODER, 2, 256, 1, 1, {"stage": 3, **DISK, **SENT}),
    (DECODER, 4, 128, 1, 1, {"stage": 3, "tensor_parallel": 2, **SENT}),
    (DECODER, 2, 128, 1, 4, {"stage": 2, "pipeline_parallel": 2, "recompute": True}),
]
# The allowances for the heap were set by the cases above, and not by these.
CASES += [
    *(
        (("llama", 6, 512, 4096), 2, 128, rows, passes, fields)
        for rows, passes, fields in [
            *((4, 1, {"stage": stage}) for stage in range(4)),
            (1, 4, {"stage": 1, **SENT}),
            (1, 4, {"stage": 2, **SENT}),
            (1, 4, {"stage": 3}),
            (2, 2, {"stage": 3, **SENT}),
            (4, 1, {"stage": 3, "recompute": True}),
            (4, 1, {"stage": 3, **DISK}),
            (8, 1, {"stage": 3, "tensor_parallel": 2}),
            (2, 4, {"stage": 3, "pipeline_parallel": 2}),
        ]
    ),
    *(
        (("gpt2", 4, 384, 4096), 2, 256, rows, passes, fields)
        for rows, passes, fields in [
            *((1, 4, {"stage": stage}) for stage in (0, 1, 3)),
            (2, 2, {"stage": 2}),
            (4, 1, {"stage": 3}),
            (1, 4, {"stage": 3, **SENT}),
            (2, 4, {"stage": 3, "tensor_parallel": 2}),
            (1, 8, {"stage": 1, "pipeline_parallel": 2}),
        ]
    ),
]


def job_of(model, ranks, sequence, rows, passes, fields):
    together = fields.get("tensor_parallel", 1) * fields.get("pipeline_parallel", 1)
    return {
        "model": model,
        "ranks": ranks,
        "sequence": sequence,
        "rows": rows,
        "batch_size": rows * passes * ranks // together,
        **fields,
    }


def setting_of(job):
    space = space_of(**job)
    return space.setting(space.fixed)


def described(job):
    fields = " ".join(f"{key}={value}" for key, value in job.items() if key not in ("model", "sequence", "batch_size"))
    return "{} {}x{}: ".format(*job["model"]) + fields


def peaks(only, file):
    """With `file`, measurements that it holds are used again, and new ones are added to it."""
    kept = json.loads(file.read_text()) if file and file.exists() else {}
    print("peak MB: predicted, measured, error; as a part of what training added to the process; of model states")
    errors, wrong = [], 0
    for index in only or range(len(CASES)):
        job = job_of(*CASES[index])
        if described(job) not in kept:
            kept[described(job)] = measure(**job)
            if file:
                file.write_text(json.dumps(kept))
        setting, measured = setting_of(job), kept[described(job)]
        peak, states = peak_memory(setting).peak, max(map(on_device, model_states(setting)))
        grown = (peak - measured["peak"]) / measured["grown"]
        errors.append((peak / measured["peak"] - 1, grown, (states or 1) / (measured["states"] or 1) - 1))
        wrong += needed(peak) < measured["peak"]
        shown = " ".join(f"{error:+7.1%}" for error in errors[-1])
        print(f"{index:2} {peak / 1e6:6.0f} {measured['peak'] / 1e6:6.0f} {shown}  {described(job)}", flush=True)
    for name, column in zip(("peak", "of what training added", "model states"), zip(*errors, strict=True), strict=True):
        mean = sum(map(abs, column)) / len(column)
        print(f"{name}: from {min(column):+.2%} to {max(column):+.2%}, {mean:.2%} on average")
    print(f"Said to fit, at any size of memory, though it does not: {wrong} of {len(errors)}")


def deepest(holds, guess):
    """The most layers for which `holds`, which is true up to some number, starting from a guess."""
    low, high, step = 0, None, 1
    while high is None or high - low > 1:
        low, high = (guess, high) if holds(guess) else (low, guess)
        if high is None or not low:
            guess, step = (low + step if high is None else max(1, high - step)), 2 * step
        else:
            guess = (low + high) // 2
    return low


def largest(memory, systems):
    def job(layers, fields):
        return job_of(("decoder", layers, 512, 1024), 4, 32, 1, 1, fields)

    @functools.cache
    def planned(layers, stage):
        return setting_of(job(layers, {"stage": stage, **SENT}))

    def size(layers):
        return in_parameters(planned(layers, 0).workload.size) if layers else "none"

    for name in systems:
        stage = 0 if name == "ddp" else int(name)
        fields = {"system": "ddp"} if name == "ddp" else {"stage": stage, **SENT}
        fits, predicted = (
            deepest(lambda layers, s=stage, room=room: room(peak_memory(planned(layers, s)).peak) <= memory, 8)
            for room in (needed, float)
        )
        measured = deepest(lambda n, f=fields: measure(steps=2, **job(n, f))["peak"] <= memory, predicted or 1)
        told = "" if name == "ddp" else f", predicted {size(predicted)}, said to fit {size(fits)}"
        print(f"{name}: trains {size(measured)} ({measured} layers){told}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["peaks", "largest"])
    parser.add_argument("--only", nargs="+", help="the numbers of cases, or for `largest` stages and ddp")
    parser.add_argument("--json", type=Path, help="keep measurements here, and take those that it has")
    parser.add_argument("--memory", default="800MB")
    args = parser.parse_args()
    if args.what == "peaks":
        peaks([int(each) for each in args.only or ()], args.json)
    else:
        largest(byte_count(args.memory, "--memory"), args.only or ["ddp", "0", "1", "2", "3"])


if __name__ == "__main__":
    main()
