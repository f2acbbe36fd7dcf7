"""The checks that measure: compute, links and disk."""

from __future__ import annotations

import contextlib
import shutil
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from naught.doctor.context import Context
from naught.doctor.findings import Finding
from naught.errors import NaughtError
from naught.memory.disk import DiskStore
from naught.memory.staging import on_page
from naught.sizes import in_bytes

_SECONDS = 0.2  # A measurement is long enough once it takes this long.
_LARGEST = 2**26  # bytes in one message
_BLOCK, _BLOCKS = 2**23, 32  # on the disk


def _timed(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def _spread(values: Sequence[float], show: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys([show(min(values)), show(max(values))]))


def compute(context: Context) -> Iterator[Finding]:
    width = 4096 if context.device.type == "cuda" else 512
    matrix = torch.randn(width, width, device=context.device)
    times: list[float] = []
    while len(times) < 3 or sum(times) < _SECONDS:
        times.append(_timed(lambda: matrix @ matrix, context.device))
    rates = context.groups.control.all_gather_object(2 * width**3 / min(times))
    yield Finding("ok", f"{_spread(rates, lambda rate: f'{rate / 1e9:,.0f}')} GFLOPS for each rank, in fp32")
    if rates[context.groups.rank] < statistics.median(rates) / 2:
        yield Finding("warning", "Less than half as fast as most ranks, which would all wait for it.")


def link(context: Context) -> Iterator[Finding]:
    """Each rank sends to the next, so that one stream enters each host and one leaves it."""
    control, hosts, rank = context.groups.control, context.hosts, context.groups.rank
    if control.size == 1:
        return
    group = context.groups.data_group(context.device)
    backend, nbytes, seconds = dist.get_backend(group), 2**16, [0.0]
    device = context.device if backend == "nccl" else torch.device("cpu")
    _send_to_next(context, group, nbytes, device)  # connects
    while nbytes < _LARGEST and max(seconds) < _SECONDS:
        nbytes *= 4
        seconds, intact = zip(*control.all_gather_object(_send_to_next(context, group, nbytes, device)), strict=True)  # type: ignore[assignment]
        if not intact[rank]:
            yield Finding("FAILED", f"What rank {(rank - 1) % control.size} sent has arrived altered.")
    for crossing, where in (False, "within a host"), (True, "between hosts"):
        rates = {to: nbytes / seconds[to] for to in range(control.size) if (hosts[to - 1] != hosts[to]) == crossing}
        if rates:
            yield Finding(
                "ok", f"{_spread([*rates.values()], lambda rate: f'{in_bytes(rate)}/s')} {where}, by {backend}"
            )
        if crossing and rank in rates and rates[rank] < statistics.median(rates.values()) / 2:
            yield Finding("warning", f"The link from {hosts[rank - 1]} is less than half as fast as most.")
    rounds = [_timed(lambda: control.all_gather_bytes(b"."), torch.device("cpu")) for _ in range(15)]
    yield Finding(
        "ok", f"{1e3 * max(control.all_gather_object(statistics.median(rounds))):.2f} ms for all ranks to agree"
    )


def _send_to_next(
    context: Context, group: dist.ProcessGroup | None, nbytes: int, device: torch.device
) -> tuple[float, bool]:
    """Return the seconds until the previous rank's message had arrived, and whether it was intact."""
    control = context.groups.control
    to, source = (control.rank + 1) % control.size, (control.rank - 1) % control.size
    outgoing = torch.arange(to, to + nbytes // 4, dtype=torch.int32, device=device)
    incoming = torch.zeros_like(outgoing)
    limit = [] if device.type == "cuda" else [timedelta(seconds=context.timeout)]  # NCCL follows the group's
    works: list[dist.Work] = []

    def receive() -> None:
        moves = [dist.P2POp(dist.irecv, incoming, source, group), dist.P2POp(dist.isend, outgoing, to, group)]
        works.extend(dist.batch_isend_irecv(moves))
        works.pop(0).wait(*limit)

    control.all_gather_bytes(b".")
    with control.watching():
        seconds = _timed(receive, device)
        for work in works:
            work.wait(*limit)
    return seconds, torch.equal(incoming, outgoing + (control.rank - to))


def disk(context: Context) -> Iterator[Finding]:
    yield from context.once_per_host(lambda: list(_disk(context.folder)))


def _disk(folder: Path) -> Iterator[Finding]:
    """Measure as offload would use it: through the same store, in a file without a name."""
    if not folder.is_dir():
        yield Finding("FAILED", f"{folder} is not a folder. Give --folder one that exists on every host.")
        return
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            store = DiskStore(folder)
        with contextlib.closing(store):
            free, cpu = shutil.disk_usage(folder).free, torch.device("cpu")
            written, read = on_page(_BLOCK).random_(), on_page(_BLOCK)
            blocks, writing = 0, 0.0
            while blocks < max(1, min(_BLOCKS, free // _BLOCK // 4)) and writing < 5 * _SECONDS:
                store.allocate(_BLOCK, torch.uint8)
                writing += _timed(partial(store.write, blocks * _BLOCK, written), cpu)
                blocks += 1
            reading = sum(_timed(partial(store.read, index * _BLOCK, read), cpu) for index in range(blocks))
    except NaughtError as error:
        yield Finding("FAILED", str(error).replace("offload_folder", "--folder"))
        return
    rates = f"writes {in_bytes(blocks * _BLOCK / writing)}/s and reads {in_bytes(blocks * _BLOCK / reading)}/s"
    cached = "" if store.direct else ", through the page cache, which may be far faster than the disk"
    yield Finding("ok", f"{folder} has {in_bytes(free)} free, {rates}{cached}")
    yield from (Finding("warning", str(each.message).replace("offload_folder", "--folder")) for each in caught)
    if not torch.equal(written, read):
        yield Finding("FAILED", f"What was written to {folder} came back altered.")
