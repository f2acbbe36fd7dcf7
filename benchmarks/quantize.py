"""What `quantize` does to 300 steps of `naught train`: the built-in GPT on 2 ranks, with the same seed and batches.

    python benchmarks/quantize.py [more flags of naught train]

The last row is the exact run with another seed, to show how much of a difference is chance.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

RUNS = {
    "exact": [],
    "weights": ["--quantize", "weights"],
    "gradients": ["--quantize", "gradients"],
    "both": ["--quantize"],
    "exact, seed 1": ["--seed", "1"],
}
COMMON = ["--ranks", "2", "--transport", "collective", "--steps", "300", "--batch-size", "4", "--sequence", "64"]


def losses(flags):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "naught", "train", "--output", f"{folder}/run", *COMMON, *flags, *sys.argv[1:]]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        rows = map(json.loads, Path(folder, "run", "metrics.jsonl").read_text().splitlines())
        return [row["loss"] for row in rows if "loss" in row]


print(f"{'mean loss of steps':20}" + "".join(f"{f'{start + 1}-{start + 50}':>9}" for start in range(0, 300, 50)))
for name, flags in RUNS.items():
    curve = losses(flags)
    means = (statistics.fmean(curve[start : start + 50]) for start in range(0, 300, 50))
    print(f"{name:20}" + "".join(f"{mean:9.4f}" for mean in means), flush=True)
