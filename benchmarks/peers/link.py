"""Two hosts of one rank each, on a link so slow that a step's traffic takes as long as its compute.

    python link.py [SYSTEM ...]

The hosts are network namespaces. For each stage the link is limited to the paper's traffic (2Ψ, or 3Ψ at stage 3, of
which half crosses in each direction) divided by the time of `compute_only`. Every system of that stage gets that link.
"""

import argparse
import sys
from pathlib import Path

from compare import free_port, measure, native_precision

sys.path.insert(0, str(Path(__file__).parents[2] / "tools"))
from two_hosts import two_hosts

SYSTEMS = [
    *("naught:3", "naught_keeping:3", "naught_quantized:3", "fsdp2:3", "deepspeed:3"),
    *("naught:2", "fsdp2:2", "deepspeed:2"),
]
FRAMING = 1.045  # TCP's headers count against the limit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("systems", nargs="*", default=SYSTEMS)
    parser.add_argument("--model", default="llama:16x256")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    job = {"model": args.model, "tokens": args.tokens, "steps": args.steps, "precision": native_precision()}
    job |= {"accumulate": 1, "lora": 0, "warmup": 2}

    compute = measure("compute_only", job, 2, 600)
    half = compute["parameters"] * (2 if job["precision"] == "bf16" else 4) / 2
    print(f"{args.model}, {job['precision']}: compute_only takes {compute['step']:.3f} s")
    print(f"{'system':22}{'MB/s':>6}{'s/step':>8}{'x compute':>11}{'MB a step':>11}")
    with two_hosts() as hosts:

        def launchers(ranks: int, arguments: list[str]) -> list[list[str]]:
            port = free_port()
            return [hosts.torchrun(host, sys.executable, 1, *arguments, port=port) for host in (0, 1)]

        for system in args.systems:
            rate = half * (3 if system.endswith(":3") else 2) / compute["step"]
            hosts.limit(rate * FRAMING)
            before = hosts.sent(1)  # host 0 also sends the first weights
            result = measure(system, job, 2, 600, launchers)
            if "error" in result:
                print(f"{system:22} failed: {result['error']}", flush=True)
                continue
            sent = (hosts.sent(1) - before) / FRAMING / (job["warmup"] + job["steps"])
            row = f"{rate / 1e6:6.0f}{result['step']:8.3f}{result['step'] / compute['step']:11.2f}{sent / 1e6:11.0f}"
            print(f"{system:22}{row}", flush=True)


if __name__ == "__main__":
    main()
