"""How the ranks that a launcher has started find each other.

Note [Stale keys]
torchrun keeps one store for all the starts of a job, so after a restart a rank could read the address of a peer that is
dead. Its count of restarts is no help: that differs between hosts, and ignores hosts that come and go. So the ranks
agree on a new key prefix at each start: each posts a random request, and rank 0 replies to it with the prefix.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from naught.comm.backend import default_backend, gloo_connections
from naught.comm.control import name_ranks
from naught.errors import RankError

_POLL_SECONDS = 0.01
_ADVICE = "Look at the output of the others. If they are only slow to start, raise `timeout`."


def start_group(timeout: float) -> None:
    """Start the default process group from the launcher's environment."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = unused_part(launchers_store(timeout), timeout)
    try:
        backend = default_backend(dist.PrefixStore("backend", store), size)
    except dist.DistError as error:
        raise _left(timeout) from error
    # Beside NCCL, gloo may never be used, and a socket for each other rank would reach `ulimit -n` in a large job.
    with gloo_connections(lazy=True) if "nccl" in backend else contextlib.nullcontext():
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout))


def launchers_store(timeout: float) -> dist.Store:
    """Connect to the store that the environment names. It may hold the keys of an earlier start."""
    if os.environ.get("LOCAL_WORLD_SIZE", "1") == os.environ["WORLD_SIZE"]:
        # Left to themselves, gloo and NCCL listen on an address that other hosts can reach.
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
        for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
            os.environ.setdefault(variable, loopback)
    try:
        return next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))[0]
    except dist.DistError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise RankError(
            f"The ranks could not meet at {address} ({str(error).splitlines()[0]}). Check that every rank has "
            "started, and that all hosts can reach that address."
        ) from error


def unused_part(store: dist.Store, seconds: float) -> dist.Store:
    """Wait for all ranks, and return the same empty part of `store` on each. See Note [Stale keys]."""
    rank, ticket = int(os.environ["RANK"]), uuid.uuid4().hex
    store.set_timeout(timedelta(seconds=seconds))
    store, missing = dist.PrefixStore("naught", store), list(range(1, int(os.environ["WORLD_SIZE"])))
    try:
        if rank > 0:
            store.set(f"request/{rank}", ticket)
            part = dist.PrefixStore(store.get(f"reply/{ticket}").decode(), store)
            part.set(f"joined/{rank}", "yes")
            part.wait(["all joined"])  # or rank 0 could take this rank's next request for this one
            return part
        part, deadline = dist.PrefixStore(ticket, store), time.monotonic() + seconds
        while missing := [other for other in missing if not part.check([f"joined/{other}"])]:
            if time.monotonic() > deadline:
                raise RankError(f"No answer in {seconds:g} s: {name_ranks(missing)} did not join the job. {_ADVICE}")
            for other in missing:
                if store.check([f"request/{other}"]):
                    store.set(f"reply/{store.get(f'request/{other}').decode()}", ticket)
            time.sleep(_POLL_SECONDS)
        part.set("all joined", "yes")
        return part
    except dist.DistError as error:
        raise _left(seconds) from error


def _left(seconds: float) -> RankError:
    return RankError(f"Some rank left, or did not join the job in {seconds:g} s. {_ADVICE}")
