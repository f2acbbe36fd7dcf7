"""Predicted against measured step times after a calibration, and the plan's top pick against the fastest measured.

    python benchmarks/plan_time.py [--only llama gpt2] [--json FILE]

It runs 2 CPU ranks, and needs an idle machine. The configurations take turns, and each counts with its fastest step.
"""

import argparse
import dataclasses
import json
import time
from pathlib import Path

from plan_jobs import on_ranks, race, space_of

from naught.planning.calibration import calibrate
from naught.planning.hosts import machine_of
from naught.planning.result import changed_fields
from naught.planning.search import estimate

RANKS, ROUNDS, SENT = 2, 6, {"transport": "collective"}
# The job, each rank's memory, and the micro-batches and fields to try beside the top pick.
SCENARIOS = {
    "llama": (
        {"model": ("llama", 3, 512, 4096), "sequence": 96, "batch_size": 8},
        "4GB",
        [
            (4, {"stage": 0}),
            (4, {"stage": 1}),
            (1, {"stage": 1, **SENT}),
            (4, {"stage": 2}),
            (1, {"stage": 2, **SENT}),
            (1, {"stage": 3}),
            (4, {"stage": 3}),
            (2, {"stage": 3, **SENT}),
            (4, {"stage": 3, "recompute": True}),
            (4, {"stage": 3, "offload_optimizer": "disk"}),
            (8, {"stage": 3, "tensor_parallel": 2}),
            (2, {"stage": 3, "pipeline_parallel": 2}),
        ],
    ),
    "gpt2": (
        {"model": ("gpt2", 2, 384, 4096), "sequence": 192, "batch_size": 8},
        "750MB",
        [
            (1, {"stage": 0}),
            (1, {"stage": 1}),
            (2, {"stage": 2}),
            (1, {"stage": 3}),
            (4, {"stage": 3}),
            (1, {"stage": 3, **SENT}),
            (4, {"stage": 3, "recompute": True}),
            (2, {"stage": 3, "tensor_parallel": 2}),
            (1, {"stage": 1, "pipeline_parallel": 2}),
        ],
    ),
}


def compare(name, speeds, record):
    job, memory, cases = SCENARIOS[name]
    machine = machine_of("cpu", False, RANKS, memory=memory).replace(speeds=speeds, calibrated=True)
    space = space_of(ranks=RANKS, machine=machine, **job)
    [best] = space.fastest(1)
    pick = best.micro_batch, changed_fields(best.config)
    cases = [pick, *(case for case in cases if case != pick)]
    measured = on_ranks(
        race, ranks=RANKS, runs=[{"rows": rows, **fields} for rows, fields in cases], rounds=ROUNDS, **job
    )
    errors, fitting = [], []
    for (rows, fields), seconds in zip(cases, measured.values(), strict=True):
        predicted = estimate(space.setting(fields, rows))
        record.append({"scenario": name, "rows": rows, "fields": fields, "seconds": seconds})
        errors.append(predicted.seconds / seconds - 1)
        fitting += [seconds] * predicted.fits
        times = f"{predicted.seconds:5.2f} s predicted, {seconds:5.2f} measured, {errors[-1]:+6.1%}"
        print(f"{name}: {times}; fits: {predicted.fits}; micro-batch {rows}, {fields}", flush=True)
    print(f"{name}: errors from {min(errors):+.1%} to {max(errors):+.1%}")
    print(f"{name}: the top pick takes {fitting[0] / min(fitting):.3f} times the fastest that fits in {memory}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--json", type=Path, help="write the speeds and the measurements here")
    args = parser.parse_args()
    start = time.perf_counter()
    speeds = calibrate(machine_of("cpu", False, RANKS), "fp32")
    print(f"calibrated in {time.perf_counter() - start:.0f} s: {speeds}", flush=True)
    record = []
    for name in args.only:
        compare(name, speeds, record)
        if args.json:
            args.json.write_text(json.dumps({"speeds": dataclasses.asdict(speeds), "runs": record}))


if __name__ == "__main__":
    main()
