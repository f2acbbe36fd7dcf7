"""Compares the plan's simulated throughput with runs that other systems have published. No run is naught's.

published_runs.csv has the 16-bit runs of MosaicML's llm-foundry (scripts/train/benchmarking/README.md at 8c8dd48) and
those of NVIDIA's Megatron-LM (images/model_table.png at d98e8a6). Megatron gives TFLOPS and no micro-batch: tokens are
worked out from its operations with causal attention, and a micro-batch of 1 is assumed.

The efficiencies in `planning/machines.py` are fitted to every other model size of llm-foundry, and `--fit` does that
again. The other sizes and all of Megatron's runs are held out.
"""

import argparse
import csv
import dataclasses
import functools
import math
from collections import defaultdict
from pathlib import Path

from naught.config import Config
from naught.planning.hosts import machine_of
from naught.planning.language import language_workload
from naught.planning.machines import AMPERE, HOPPER, KNOWN, Efficiency
from naught.planning.setting import Setting
from naught.planning.timing import Step
from naught.planning.transformer import transformer_of


def published():
    with Path(__file__).with_name("published_runs.csv").open() as file:
        return [
            {key: int(cell) if cell.isdigit() else cell for key, cell in row.items()} for row in csv.DictReader(file)
        ]


@functools.cache
def workload(layers, width, vocabulary, sequence):
    model = transformer_of(layers=layers, width=width, vocabulary=vocabulary)
    return language_workload(model, sequence, "adamw", Config(precision="bf16"), True)


def ratio(run, efficiency=None):
    """The predicted throughput over the published one."""
    machine = machine_of(run["device"], True, run["devices"])
    if efficiency:
        machine = machine.replace(speeds=KNOWN[run["device"]]._replace(efficiency=efficiency).speeds(True))
    mesh = {"tensor_parallel": run["tensor"], "pipeline_parallel": run["pipeline"]}
    config = Config(stage=run["stage"], precision="bf16", recompute=bool(run["recompute"]), **mesh)
    if run["system"] == "llm-foundry":
        config = dataclasses.replace(config, grad_precision="bf16")
    traced = workload(run["layers"], run["width"], run["vocabulary"], run["sequence"])
    seconds = Step(Setting(traced, machine, config, run["batch_size"], run["micro_batch"])).timing().seconds
    return run["batch_size"] * run["sequence"] / seconds / run["devices"] / run["tokens_per_second_per_gpu"]


def fit(runs, best):
    """Least squares on the logarithms, by descent on a grid of whole percents."""

    @functools.cache
    def error(efficiency):
        return sum(math.log(ratio(run, efficiency)) ** 2 for run in runs)

    while True:
        steps = [(0, 0), (0.01, 0), (-0.01, 0), (0, 0.01), (0, -0.01)]
        near = (Efficiency(round(best.matmul + a, 2), round(best.attention + b, 2)) for a, b in steps)
        if (found := min(near, key=error)) == best:
            return best
        best = found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="fit the efficiencies anew, and judge those")
    runs, fitted, groups = published(), {}, defaultdict(list)
    for start in (AMPERE, HOPPER) if parser.parse_args().fit else ():
        fitted[start] = fit([run for run in runs if run["fitted"] and KNOWN[run["device"]].efficiency == start], start)
        print(f"{start} becomes {fitted[start]}")
    for run in runs:
        key = "fitted" if run["fitted"] else "held out", run["system"], run["device"][:4]
        groups[key].append(ratio(run, fitted.get(KNOWN[run["device"]].efficiency)) - 1)
    for key, errors in sorted(groups.items()):
        near = sum(abs(error) <= 0.2 for error in errors)
        print(f"{', '.join(key):30} {near:3} of {len(errors):3} within 20%, {min(errors):+.0%} to {max(errors):+.0%}")


if __name__ == "__main__":
    main()
