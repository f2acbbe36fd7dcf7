"""Two hosts of one rank each, on a link so slow that a micro-batch's traffic takes as long as its compute.

    python benchmarks/peers/link.py [SYSTEM ...]

The hosts are network namespaces, and the systems take turns as in compare.py. For each stage the link is limited to the
ZeRO paper's traffic (2Ψ, or 3Ψ at stage 3, of which half crosses in each direction) divided by the time of
`compute_only`. Each timed step directly follows an untimed one, since transfers may overlap the next forward pass.
"""

import contextlib
import re
import sys

from compare import HEADER, parser_with_turn_options, row, take_turns
from jobs import BASELINE, ROOT, Job, Workload, native_precision

sys.path.insert(0, str(ROOT / "tools"))
from two_hosts import INTERFACE, two_hosts

SYSTEMS = [
    *("naught:3", "naught:3:keep_gathered=100000000", "naught:3:quantize=True", "fsdp2:3", "deepspeed:3"),
    *("naught:2", "fsdp2:2", "deepspeed:2"),
]
FRAMING = 1.045  # TCP's headers count against the limit


def main():
    parser = parser_with_turn_options(__doc__)
    parser.add_argument("systems", nargs="*", default=SYSTEMS, metavar="SYSTEM", help="as compare.py takes them")
    parser.add_argument("--model", default="llama:16x256")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--accumulate", type=int, default=1, help="micro-batches in a step")
    args = parser.parse_args()
    workload = Workload(args.model, native_precision(), args.tokens, args.accumulate)

    with two_hosts() as hosts, contextlib.closing(Job(BASELINE, workload, args.patience)) as baseline:

        def place(rank, ranks):
            return hosts.on(rank, "env", f"GLOO_SOCKET_IFNAME={INTERFACE}", "LOCAL_RANK=0", "LOCAL_WORLD_SIZE=1")

        warm = [baseline.step() for _ in range(args.warmup + 2)][-2:]
        half = warm[0]["parameters"] * (2 if workload.precision == "bf16" else 4) / 2
        by_traffic = {}
        for system in args.systems:
            by_traffic.setdefault(3 if re.match(r"\w+:3", system) else 2, []).append(system)
        for passes, systems in by_traffic.items():
            rate = half * passes * args.accumulate / min(step["seconds"] for step in warm)
            hosts.limit(rate * FRAMING)
            print(f"\n{workload}; {rate / 1e6:.0f} MB/s; {args.steps} steps after {args.warmup}\n\n{HEADER}")
            with contextlib.ExitStack() as stack:
                jobs = {
                    system: stack.enter_context(contextlib.closing(Job(system, workload, args.patience, place)))
                    for system in systems
                }
                for system, result in take_turns(baseline, jobs, args.warmup, args.steps, lead_in=True):
                    print(row(system, result), flush=True)


if __name__ == "__main__":
    main()
