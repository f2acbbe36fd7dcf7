"""Counts the hops, sockets and bytes of the control plane among real processes, and times an exchange.

    python benchmarks/control_plane.py [--ranks 2 8 32 64] [--repeats 200]

The ranks are forked on this host, and connect as those of a GPU job do: the default gloo group connects lazily, and
NCCL's own sockets are not counted. Each figure is the largest of any rank. The times compare an exchange with gloo's
all-to-all of the same message, and mean something only with a core for each rank.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from unittest import mock

import psutil
import torch
import torch.distributed as dist

from naught.comm import frames
from naught.comm.backend import gloo_connections
from naught.comm.groups import join

MESSAGE, LONG, SUMMAND = b"x" * 100, 100_000, 2000


def median_microseconds(works, repeats):
    """The works take turns, so that they meet the same load."""
    times = {name: [] for name in works}
    for _ in range(repeats):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    return {f"{name}, us": round(1e6 * statistics.median(each)) for name, each in times.items()}


def measure(rank, size, folder, repeats):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    before = len(psutil.Process().net_connections("all"))
    with gloo_connections(lazy=True):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    world = join(300)
    world.background_control()
    control, figures = world.control, {"sockets": len(psutil.Process().net_connections("all")) - before}
    with mock.patch.object(frames.Incoming, "wait", autospec=True, side_effect=frames.Incoming.wait) as waits:
        control.exchange(MESSAGE)
    figures["receives in an exchange"] = waits.call_count
    summand = torch.ones(SUMMAND, dtype=torch.float64)
    for name, work in {
        "a short message": lambda: control.exchange(MESSAGE),
        f"a sum of {SUMMAND}": lambda: control.exchange(MESSAGE, summand),
        "100 KB, the same on all ranks": lambda: control.exchange(b"x" * LONG),
        "100 KB from each to rank 0": lambda: control.gather_object(f"{rank:{LONG}}"),
    }.items():
        start = control.sent
        work()
        figures[f"bytes sent for {name}"] = control.sent - start
    outgoing, incoming = (torch.zeros(size * len(MESSAGE), dtype=torch.uint8) for _ in range(2))
    works = {
        "exchange": lambda: control.exchange(MESSAGE),
        "gloo's all-to-all": lambda: dist.all_to_all_single(incoming, outgoing),
        "exchange with a sum": lambda: control.exchange(MESSAGE, summand),
        "gloo's all-reduce": lambda: dist.all_reduce(summand.clone()),
    }
    figures |= median_microseconds(works, repeats) if repeats else {}
    return control.all_gather_object(figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8, 32, 64])
    parser.add_argument("--repeats", type=int, default=200, help="of each timed call; 0 only counts")
    options, columns = parser.parse_args(), {}
    for size in options.ranks:
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("fork").Pool(size) as pool:
            tasks = [(rank, size, folder, options.repeats) for rank in range(size)]
            ranks = pool.starmap(measure, tasks, chunksize=1)[0]
        columns[size] = {name: max(each[name] for each in ranks) for name in ranks[0]}
    print(f"{'ranks':46}" + "".join(f"{size:>12}" for size in columns))
    for name in columns[options.ranks[0]]:
        print(f"{name:46}" + "".join(f"{column[name]:>12,}" for column in columns.values()))


if __name__ == "__main__":
    main()
