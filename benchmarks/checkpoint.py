"""Time and memory of save, load and export, beside plain files and FSDP2 with torch.distributed.checkpoint.

    python benchmarks/checkpoint.py [--layers 16] [--ranks 2] [--folder /fast/disk]

A Llama of 502M parameters with AdamW in fp32 writes 6 GB. Needs Linux, transformers, 12 GB of memory and 9 GB of disk.
"""

import argparse
import contextlib
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from isolated import kernel_count
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import naught

PIECE = 2**24  # bytes in one plain read or write


def noise(tensor):
    """Fill a tensor quickly, with values that a disk cannot compress."""
    pool = torch.randn(2**20) / 50
    for part in tensor.detach().view(-1).split(len(pool)):
        part.copy_(pool[: len(part)])
    return tensor


def skeleton(options):
    sizes = {"hidden_size": options.width, "intermediate_size": options.width * 8 // 3, "vocab_size": 16000}
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(num_hidden_layers=options.layers, num_attention_heads=12, **sizes))


def llama(options):
    model = skeleton(options).to_empty(device="cpu")
    for tensor in [*model.parameters(), *model.buffers()]:
        noise(tensor)
    return model


def step(model, optimizer):
    ids = torch.randint(16000, (1, 8))
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@contextlib.contextmanager
def measuring(results, name):
    """Note the seconds until the last rank is done, the peak of resident memory, and how far it rose."""
    Path("/proc/self/clear_refs").write_text("5")
    before = kernel_count("status", "VmRSS")
    dist.barrier()
    start = time.perf_counter()
    yield
    dist.barrier()
    seconds, peak = time.perf_counter() - start, kernel_count("status", "VmHWM")
    results[name] = {"seconds": seconds, "peak": peak * 1024, "rise": (peak - before) * 1024}


def measure_files(results, folder, write, read):
    """The median seconds and the most memory of three rounds, each in an empty folder."""
    rounds = [{}, {}, {}]
    for found in rounds:
        if dist.get_rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            os.sync()
        with measuring(found, "save"):
            write()
        paths = [path for path in folder.rglob("*") if path.is_file()]
        nbytes = sum(path.stat().st_size for path in paths)
        for path in paths:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for name in "load", "load from the page cache":
            with measuring(found, name):
                read()
    for name in rounds[0]:
        seconds = sorted(found[name]["seconds"] for found in rounds)
        results[name] = {key: max(found[name][key] for found in rounds) for key in ("peak", "rise")}
        results[name] |= {"seconds": seconds[1], "least": seconds[0], "most": seconds[2], "bytes": nbytes}


def with_naught(options, folder, results):
    model = llama(options)
    model, optimizer = naught.shard(model, torch.optim.AdamW(model.parameters()), device="cpu")
    with measuring(results, "step"):
        step(model, optimizer)
    arguments = folder / "checkpoint", model, optimizer
    measure_files(results, arguments[0], lambda: naught.save(*arguments), lambda: naught.load(*arguments))
    with measuring(results, "export"):
        naught.export(folder / "export", model)
    if options.background:
        with measuring(results, "wait for a save in the background"):
            saving = naught.save(*arguments, background=True)
        saving.wait()


def resumed(options, folder, results):
    with measuring(results, "from_pretrained, shard and load in a new process"):
        model = naught.from_pretrained(folder / "export")
        model, optimizer = naught.shard(model, torch.optim.AdamW(model.parameters()), device="cpu")
        naught.load(folder / "checkpoint", model, optimizer)


def with_fsdp2(options, folder, results):
    model, mesh = llama(options), dist.init_device_mesh("cpu", (options.ranks,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    step(model, optimizer)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def read():
        dcp.load(loaded := state(), checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])

    def write():
        dcp.save(state(), storage_writer=dcp.FileSystemWriter(folder, thread_count=options.threads))

    measure_files(results, folder, write, read)


def plainly(options, folder, results):
    """Each rank writes one file from memory with an fsync, and reads it into memory that it has touched."""
    memory = noise(torch.empty(options.nbytes // options.ranks // 4)).view(torch.uint8)
    path, pieces = folder / str(dist.get_rank()), [piece.numpy() for piece in memory.split(PIECE)]

    def write():
        with path.open("wb", buffering=0) as file:
            assert sum(map(file.write, pieces)) == len(memory)
            os.fsync(file.fileno())

    def read():
        with path.open("rb", buffering=0) as file:
            assert sum(map(file.readinto, pieces)) == len(memory)

    measure_files(results, folder, write, read)


def rank_of(rank, job, options, folder, meeting):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // options.ranks))
    dist.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=options.ranks)
    job(options, folder, results := {})
    Path(meeting, f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


def run(job, options, folder):
    """Run a job in new processes, and return the worst of each figure over the ranks."""
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.start_processes(
            rank_of, (job, options, folder, meeting), options.ranks, start_method="fork"
        )
        ranks = [json.loads(path.read_text()) for path in Path(meeting).glob("*.json")]
    return {name: {key: max(rank[name][key] for rank in ranks) for key in row} for name, row in ranks[0].items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--width", type=int, default=1536)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--threads", type=int, default=2, help="of torch.distributed.checkpoint's writer")
    parser.add_argument("--background", action="store_true", help="also measure a save in the background")
    parser.add_argument("--folder", help="on the disk to measure (default: the folder for temporary files)")
    options = parser.parse_args()
    model = skeleton(options)
    parameters, unit = (sum(p.numel() for p in module.parameters()) for module in (model, model.model.layers[0]))
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        folder = Path(scratch, "files")
        ours = run(with_naught, options, folder) | run(resumed, options, folder)
        options.nbytes, others = ours["save"]["bytes"], []
        for job in plainly, with_fsdp2:
            shutil.rmtree(folder)
            os.sync()
            others.append(run(job, options, folder))
    plain, fsdp2 = others

    print(
        f"{parameters / 1e6:.0f}M parameters on {options.ranks} ranks; a checkpoint has {options.nbytes / 1e9:.2f} GB"
    )
    print(f"{'seconds: median (range)':26}{'naught':>20}{'plain':>20}{'FSDP2':>20}{'/ plain':>9}{'/ FSDP2':>9}")
    for name in plain:
        rows = [each[name] for each in (ours, plain, fsdp2)]
        times = "".join("{seconds:.2f} ({least:.2f}-{most:.2f})".format(**row).rjust(20) for row in rows)
        print(f"{name:26}{times}" + "".join(f"{rows[0]['seconds'] / row['seconds']:9.2f}" for row in rows[1:]))
    steady = ours.pop("step")["peak"]
    print(
        f"\nA training step peaks at {steady / 1e6:.0f} MB a rank; 2 units + 256 MB are {8 * unit / 1e6 + 256:.0f} MB"
    )
    print(f"{'naught':50}{'seconds':>8}{'MB above that peak':>20}{'MB above its start':>20}")
    for name, row in ours.items():
        print(f"{name:50}{row['seconds']:8.2f}{max(0, row['peak'] - steady) / 1e6:20.0f}{row['rise'] / 1e6:20.0f}")


if __name__ == "__main__":
    main()
