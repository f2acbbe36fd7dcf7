"""Runs compare.py's comparison for several workloads, and holds the results to naught's targets.

    python benchmarks/peers/suite.py --json runs/bench.json [WORKLOAD ...]

All of it takes about three hours on 2 cores. A workload that the JSON file has already is not measured again, so that
an interrupted run can go on. Delete the file for a new run.
"""

import json
from pathlib import Path

from compare import HEADER, at_least, compare, parser_with_turn_options, row
from jobs import BASELINE, Workload, native_precision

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
LARGE = "long", "360m"  # 24 GB hold only one system beside the baseline
SYSTEMS = [
    *("naught:3", "naught_collective:3", "fsdp2:3", "deepspeed:3"),
    *("naught:2", "naught_collective:2", "fsdp2:2", "deepspeed:2", "fairscale:2"),
    *("ddp:0", "naught:1", "naught_collective:1", "ddp:1", "deepspeed:1"),
]


def targets(workload, results):
    """Yield each of naught's systems with a ratio, and the most that it should be."""
    peers = {name: each for name, each in results.items() if not name.startswith("naught")}
    for name, own in results.items():
        if name in peers or not (same_stage := [peers[each] for each in peers if each[-2:] == name[-2:]]):
            continue
        rivals = same_stage if "collective" in name else peers.values()
        fastest, leanest = (min(each[key] for each in rivals) for key in ("ratio", "gigabytes"))
        if workload not in ("main", "narrow"):
            yield name, "time / the fastest peer's", own["ratio"] / fastest, 1
        elif "collective" not in name:
            yield name, f"time / {BASELINE}", own["ratio"], 1.15 if workload == "main" else 1.3
            if workload == "main" and name.endswith(":3"):
                yield name, "memory / the leanest peer's", own["gigabytes"] / leanest, 0.8
        elif workload == "main":
            yield name, "overhead / the fastest peer's", (own["ratio"] - 1) / (fastest - 1), 0.6
            yield name, "memory / the leanest peer's", own["gigabytes"] / leanest, 1
        elif fsdp2 := peers.get(f"fsdp2{name[-2:]}"):
            yield name, "overhead / FSDP2's", (own["ratio"] - 1) / (fsdp2["ratio"] - 1), 0.5


def main():
    parser = parser_with_turn_options(__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--systems", nargs="+", default=SYSTEMS, help="as compare.py takes them")
    parser.add_argument("--together", type=at_least(1), help="systems in memory beside the baseline (default: 1 or 2)")
    parser.add_argument("--json", type=Path, help="where the results are kept")
    args = parser.parse_args()
    for unknown in set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown!r}")

    kept = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    together = args.together
    for name in args.workloads or WORKLOADS:
        print(f"\n## {name}\n")
        if name in kept:
            print(HEADER, *(row(*each) for each in kept[name].items()), sep="\n")
        else:
            args.together = together or (1 if name in LARGE else 2)
            kept[name] = compare(args.systems, Workload(precision=native_precision(), **WORKLOADS[name]), args)
        if args.json:
            args.json.parent.mkdir(parents=True, exist_ok=True)
            args.json.write_text(json.dumps(kept))
        print()
        measured = {system: each for system, each in kept[name].items() if system in SYSTEMS and "ratio" in each}
        for system, what, ratio, most in targets(name, measured):
            print(f"{system:22}{what:31}{ratio:5.2f}  {'meets' if ratio <= most else 'MISSES'} {most}")


if __name__ == "__main__":
    main()
