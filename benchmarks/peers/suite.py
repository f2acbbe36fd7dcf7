"""Run the workloads under naught and its peers, and hold the results to naught's targets. `make bench` runs this.

    python suite.py --json runs/bench.json --chart docs/images/peers.svg [WORKLOAD ...]

All of it takes about two hours on 2 cores. Results that the JSON file has already are not measured again, so delete
it for a new run.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from compare import measure, native_precision, show

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKLOADS = {
    "main": {"model": SMALL},
    "narrow": {"model": "llama:96x128"},
    "accumulate": {"model": SMALL, "accumulate": 4},
    "long": {"model": SMALL, "tokens": 1024},
    "gpt2": {"model": "openai-community/gpt2"},
    "360m": {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"},
    "lora": {"model": SMALL, "lora": 16},
}
SYSTEMS = [
    *("compute_only", "ddp:0"),
    *("naught:1", "naught_collective:1", "ddp:1", "deepspeed:1"),
    *("naught:2", "naught_collective:2", "fairscale:2", "fsdp2:2", "deepspeed:2"),
    *("naught:3", "naught_collective:3", "fsdp2:3", "deepspeed:3"),
]


def targets(workload: str, results: dict) -> Iterator[tuple[str, str, float, float]]:
    """Each of naught's systems, with a ratio and the most that it should be."""
    limit = results["compute_only"]["step"]
    peers = {name: each for name, each in results.items() if not name.startswith(("naught", "compute_only"))}
    for name, own in results.items():
        if not name.startswith("naught") or not (same := [peers[each] for each in peers if each[-2:] == name[-2:]]):
            continue
        rivals = same if "collective" in name else peers.values()
        fastest, leanest = (min(each[key] for each in rivals) for key in ("step", "gigabytes"))
        if workload not in ("main", "narrow"):
            yield name, "time / the fastest peer's", own["step"] / fastest, 1
        elif "collective" not in name:
            yield name, "time / compute_only", own["step"] / limit, 1.15 if workload == "main" else 1.3
            if workload == "main" and name.endswith(":3"):
                yield name, "memory / the leanest peer's", own["gigabytes"] / leanest, 0.8
        elif workload == "main":
            yield name, "overhead / the fastest peer's", (own["step"] - limit) / (fastest - limit), 0.6
            yield name, "memory / the leanest peer's", own["gigabytes"] / leanest, 1
        elif fsdp2 := peers.get(f"fsdp2{name[-2:]}"):
            yield name, "overhead / FSDP2's", (own["step"] - limit) / (fsdp2["step"] - limit), 0.5


def draw(results: dict, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.4), layout="constrained")
    colours = ["#0072b2" if name.startswith("naught") else "#999" for name in results]
    sides = figure.subplots(1, 2, sharey=True)
    for axes, key, label in zip(sides, ("step", "gigabytes"), ("seconds a step", "GB, all ranks"), strict=True):
        axes.bar_label(axes.barh(list(results), [each[key] for each in results.values()], color=colours), fmt=" %.2f")
        axes.set(xlabel=label, xmargin=0.16)
        axes.spines[["top", "right"]].set_visible(False)
    sides[0].invert_yaxis()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "naught"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--systems", nargs="+", default=SYSTEMS, help="beside compute_only")
    parser.add_argument("--warmup", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--json", type=Path, help="where the results are kept")
    parser.add_argument("--chart", type=Path, help="draw the main workload here")
    args = parser.parse_args()
    for unknown in set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown!r}")

    kept = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    for workload in args.workloads or WORKLOADS:
        job = {"precision": native_precision(), "tokens": 256, "accumulate": 1, "lora": 0} | WORKLOADS[workload]
        print(f"\n{workload}: {job}\n{'system':22}{'s/step':>8}{'GB':>7}{'first loss':>12}{'last loss':>11}")
        results = kept.setdefault(workload, {})
        for system in dict.fromkeys(["compute_only", *args.systems]):
            if "step" not in results.get(system, {}):
                results[system] = measure(system, job | {"warmup": args.warmup, "steps": args.steps}, 2, 1200)
                if args.json:
                    args.json.parent.mkdir(parents=True, exist_ok=True)
                    args.json.write_text(json.dumps(kept))
            show(system, results[system])
        measured = {name: results[name] for name in SYSTEMS if "step" in results.get(name, {})}
        for name, what, ratio, most in targets(workload, measured) if "compute_only" in measured else ():
            print(f"{name:22}{what:31}{ratio:5.2f}  {'meets' if ratio <= most else 'MISSES'} {most}")
        if workload == "main" and args.chart:
            draw(measured, args.chart)


if __name__ == "__main__":
    main()
