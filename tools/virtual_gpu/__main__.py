"""Run a command on virtual GPUs, and print what each process did on them. Any fault makes the status nonzero."""

import argparse
import collections
import subprocess
import sys

from virtual_gpu import session

parser = argparse.ArgumentParser("python -m virtual_gpu", description=__doc__)
parser.add_argument("--gpus", type=int, default=2)
parser.add_argument("--dry", action="store_true", help="count kernels on large tensors, but do not run them")
parser.add_argument("command", nargs=argparse.REMAINDER)
arguments = parser.parse_args()
if not arguments.command:
    parser.error("name a command to run")

try:
    with session(arguments.gpus, arguments.dry) as run:
        status = subprocess.run(arguments.command, env=run.environment).returncode
except AssertionError as faults:
    status = str(faults)
for report in run.reports:
    counts = f"{len(report.launches)} launches, {len(report.collectives)} collectives, a peak of {report.peak} bytes"
    print(f"rank {report.rank} on GPU {list(report.contexts)}: {counts}, {len(report.host_waits)} host waits")
    for (op, where), count in collections.Counter((wait.op, wait.where) for wait in report.host_waits).most_common(8):
        print(f"{count:8} waits in {op} at {where}")
sys.exit(status)
