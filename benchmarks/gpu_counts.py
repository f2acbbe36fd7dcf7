"""Counts what one steady training step of a real-sized Llama asks of a GPU, under naught and FSDP2. It needs no GPU.

    python benchmarks/gpu_counts.py [--json FILE]
    python benchmarks/gpu_counts.py [FIELD=VALUE ...] --systems naught --models 8b --ranks 8 --where

One process plays one rank on torch's fake process group, on the virtual GPU, which skips large kernels. `plain` is the
model alone on one rank, so `added` is what a system launches beyond it, collectives included. Collectives per block are
the difference that one more block makes. Host time includes the virtual GPU's own, so it is given only as a ratio.
"""

import argparse
import collections
import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).resolve().parents[1] / "tools"))
os.environ["USE_HUB_KERNELS"] = "0"  # transformers would ask the hub for kernels

import virtual_gpu

virtual_gpu.install(gpus=8, dry=True)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from gpu_llama import MODELS, SYSTEMS, WARM_UP, Training, config_field, llama, predicted  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402

from naught.comm.control import ControlPlane  # noqa: E402

EXCHANGES = "exchange", "all_gather_bytes", "all_reduce"  # the methods of ControlPlane that are one exchange each
PLACES = 15  # shown for each phase


def training_of(system, size, tokens, fields, layers=None):
    model = llama(size, "meta")
    if layers is not None:
        del model.model.layers[layers:]
    model.to_empty(device="cuda").tie_weights()
    ids = torch.zeros(1, tokens, dtype=torch.long, device="cuda")
    # Given no mask, transformers reads the positions to choose one, which is a host wait that no system causes.
    mask = torch.zeros(1, 1, tokens, tokens, dtype=torch.bfloat16, device="cuda")
    training = Training(system, model, {"input_ids": ids, "labels": ids, "attention_mask": mask}, **fields)
    for _ in range(WARM_UP):
        training.step()
    return training


def host_seconds(training):
    start = time.process_time()
    training.step()
    seconds = time.process_time() - start
    virtual_gpu.drain()
    return seconds


def recorded(training):
    """Run one step. Return the recording of each phase, and the number of control exchanges."""
    phases, running, exchanges = {}, [], []

    def counted(method):
        def call(control, *args, **kwargs):
            exchanges.append(not running and control.size > 1)
            running.append(method)
            try:
                return method(control, *args, **kwargs)
            finally:
                running.pop()

        return call

    with mock.patch.multiple(ControlPlane, **{name: counted(getattr(ControlPlane, name)) for name in EXCHANGES}):
        virtual_gpu.watch()
        for name, phase in training.phases.items():
            with virtual_gpu.recording() as phases[name]:
                phase()
    return phases, sum(exchanges)


def collectives(phases):
    """The all-gathers of the forward pass and of the backward pass, and the reduce-scatters."""
    forward, backward = ([record.op for record in phases[name].collectives] for name in ("forward", "backward"))
    return {
        "forward_gathers": sum("allgather" in op for op in forward),
        "backward_gathers": sum("allgather" in op for op in backward),
        "reduce_scatters": sum("reduce_scatter" in op for op in backward),
    }


def places(recording):
    """The commonest launches and every host wait that come from naught or FSDP2, and not from the model."""
    own = [record for record in recording.launches + recording.collectives if not record.where.line.startswith("(")]
    lines = collections.Counter(f"{record.op} at {record.where.line}" for record in own).most_common(PLACES)
    waits = collections.Counter(f"HOST WAIT {record.op} at {record.where.line}" for record in recording.host_waits)
    return lines + waits.most_common()


def count(system, size, ranks, args, layers=None):
    dist.init_process_group("fake", rank=3 % ranks, world_size=ranks, store=FakeStore())
    torch.cuda.set_device(0)
    virtual_gpu.watch(False)
    training = training_of(system, size, args.tokens, dict(args.fields) if system == "naught" else {}, layers)
    seconds = min((host_seconds(training) for _ in range(0 if layers else args.timed)), default=None)
    phases, exchanges = recorded(training)
    plans = args.plan and system == "naught" and not layers
    return {
        "launches": {name: len(each.launches) + len(each.collectives) for name, each in phases.items()},
        **collectives(phases),
        "host_waits": sum(len(each.host_waits) for each in phases.values()),
        "exchanges": exchanges,
        "host_seconds": seconds,
        "peak": max(each.peak for each in phases.values()),
        "planned_peak": predicted(size, training.batch, ranks, training.fields)["allocated"] if plans else None,
        "where": {name: places(each) for name, each in phases.items()},
    }


def forked(*arguments):
    """Each count has a process, and so a process group and a peak, of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(count, *arguments).result()


def cell(system, size, ranks, args):
    found = {"model": size, "ranks": ranks, "system": system, **forked(system, size, ranks, args)}
    if system != "plain":
        blocks = MODELS[size][3]
        fewer = forked(system, size, ranks, args, blocks // 4 + 1)
        keys = "forward_gathers", "backward_gathers", "reduce_scatters"
        found["per_block"] = {key: (found[key] - fewer[key]) / (blocks - blocks // 4 - 1) for key in keys}
    return found


def row(found, cells):
    def beside(system, ranks):
        return next((c for c in cells if (c["model"], c["ranks"], c["system"]) == (found["model"], ranks, system)), {})

    launches, plain, fsdp2 = sum(found["launches"].values()), beside("plain", 1), beside("fsdp2", found["ranks"])
    return {
        **{key: found[key] for key in ("model", "ranks", "system")},
        "launches": launches,
        "added": launches - sum(plain["launches"].values()) if plain else "-",
        "in update": found["launches"]["update"],
        "per block": "{:.3g} + {:.3g}, {:.3g}".format(*found["per_block"].values()) if "per_block" in found else "-",
        "host waits": found["host_waits"],
        "exchanges": found["exchanges"],
        "host time": f"{found['host_seconds'] / fsdp2['host_seconds']:.2f}" if fsdp2.get("host_seconds") else "-",
        "peak GB": f"{found['peak'] / 1e9:.2f}",
        "planned GB": f"{found['planned_peak'] / 1e9:.2f}" if found["planned_peak"] else "-",
    }


def print_table(rows):
    columns = [[key, *(str(each[key]) for each in rows)] for key in rows[0] if any(each[key] != "-" for each in rows)]
    for line in zip(*([text.rjust(max(map(len, column))) for text in column] for column in columns), strict=True):
        print("  ".join(line))
    print("Counted on the virtual GPU. per block: all-gathers in forward + in backward, and reduce-scatters.")
    print("exchanges: of the control plane, over gloo. host time: as a ratio to FSDP2's.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fields", nargs="*", type=config_field, metavar="FIELD=VALUE", help="of naught's Config")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["1b", "8b"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 512])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--timed", type=int, default=5, metavar="STEPS", help="whose least host time counts, or 0")
    parser.add_argument("--where", action="store_true", help="list the lines that launches and host waits come from")
    parser.add_argument("--plan", action="store_true", help="add the peak that the planner predicts for naught")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    runs = [("plain", 1)] * ("plain" in args.systems)
    runs += [(system, ranks) for ranks in args.ranks for system in args.systems if system != "plain"]
    cells = [cell(system, size, ranks, args) for size in args.models for system, ranks in runs]
    for found in cells * args.where:
        for phase, lines in found["where"].items():
            print("{system}, {model} on {ranks} ranks".format(**found) + f", {phase}: {found['launches'][phase]}")
            print("".join(f"{number:8} {line}\n" for line, number in lines), end="")
    print_table([row(found, cells) for found in cells])
    if args.json:
        args.json.write_text(json.dumps(cells, indent=1))


if __name__ == "__main__":
    main()
