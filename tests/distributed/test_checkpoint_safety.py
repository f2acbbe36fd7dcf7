"""Crashes, full disks, damaged files, wrong models and saves in the background: nothing is lost, nothing half done."""

import copy
import errno
import json
import multiprocessing
import os
import random
import shutil
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import models
from harness.forking import fork
from harness.oracle import draw
from torch import nn

import naught
from naught import CheckpointError
from naught.checkpoint import background
from naught.checkpoint.format import checksum, files, manifest

pytestmark = pytest.mark.filterwarnings("ignore:The save in the background failed")


def counting(**fields):
    """A model in which every weight and every momentum tells how many steps were taken."""
    model = nn.ParameterList(torch.zeros(shape) for shape in [(200, 300), (7,), (150, 11, 93)])
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=1)
    return naught.shard(model, optimizer, **fields) if fields else (model, optimizer)


def step(model, optimizer):
    sum(parameter.sum() for parameter in model).backward()
    optimizer.step()
    optimizer.zero_grad()


def saved_step(folder):
    """Load the folder, check that all of it is from one step, and return that."""
    model, optimizer = counting()
    count = naught.load(folder, model, optimizer)
    for parameter in model:
        assert (parameter == -count * (count + 1) / 2).all()
        assert (optimizer.state[parameter]["momentum_buffer"] == count).all()
    return count


def save_steps(folder, count):
    model, optimizer = counting()
    for _ in range(count):
        step(model, optimizer)
    naught.save(folder, model, optimizer, count)
    return model, optimizer


def names(folder):
    return sorted(path.name[:7] if path.is_dir() else path.name for path in folder.rglob("*"))


def join(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    return counting(stage=2, transport="collective")


def save_for_ever(rank, store, folder, in_background, pipe):
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115  (a survivor reports the other's death)
    model, optimizer = join(rank, store)
    count = naught.load(folder, model, optimizer)
    while True:
        pipe.send(count)
        step(model, optimizer)
        count += 1
        if saving := naught.save(folder, model, optimizer, count, in_background):
            saving.wait()


def test_after_each_of_50_kills_at_random_moments_the_last_finished_save_or_a_newer_one_loads(tmp_path):
    folder, chance, interrupted = tmp_path / "checkpoint", random.Random(0), 0
    save_steps(folder, 1)
    for kill in range(50):
        ours, theirs = multiprocessing.Pipe()
        arguments = tmp_path / f"store{kill}", folder, kill % 3 == 2, theirs
        ranks = [fork(save_for_ever, rank, *arguments) for rank in range(2)]
        try:
            heard, times = [], []
            while len(heard) < 4:  # both ranks have loaded, and saved once, which times a save
                assert ours.poll(60)
                heard.append(ours.recv())
                times.append(time.monotonic())
            time.sleep(chance.random() * 1.5 * (times[3] - times[1]))
            chance.choice(ranks).kill()
            time.sleep(chance.choice([0, 0.01]))
        finally:
            for process in ranks:
                process.kill()
                process.join()
        while ours.poll():
            heard.append(ours.recv())
        interrupted += names(folder).count("naught-") > 1
        assert saved_step(folder) in (max(heard), max(heard) + 1)
    assert interrupted >= 5, "the kills should land inside saves"
    save_steps(folder, 1)
    assert names(folder) == ["naught-", manifest.NAME, "rank-00000.safetensors"]


def test_the_folder_loads_as_it_stands_before_each_single_change_that_a_save_makes(tmp_path, monkeypatch):
    folder, stills, busy = tmp_path / "checkpoint", [], threading.Lock()
    model, optimizer = save_steps(folder, 1)
    step(model, optimizer)

    def watched(name, call):
        def change(*args, **kwargs):
            if busy.acquire(blocking=False):
                stills.append((name, shutil.copytree(folder, tmp_path / str(len(stills)))))
                busy.release()
            return call(*args, **kwargs)

        return change

    with monkeypatch.context() as patch:
        for name in "mkdir", "pwrite", "fsync", "replace", "rmdir":
            patch.setattr(os, name, watched(name, getattr(os, name)))
        patch.setattr(Path, "unlink", watched("unlink", Path.unlink))
        naught.save(folder, model, optimizer, 2)
    calls = [name for name, _ in stills]
    commit = calls.index("replace")
    assert [saved_step(still) for _, still in stills] == [1] * (commit + 1) + [2] * (len(stills) - commit - 1)
    # For a power cut: data, manifest and both folders are on the disk before the rename, and that before a delete.
    assert calls[commit - 5 :] == ["fsync", "pwrite", *["fsync"] * 3, "replace", "fsync", "unlink", "rmdir"]


def disk_with_room(nbytes, write=os.pwrite):
    room = [nbytes]

    def pwrite(descriptor, data, offset):
        if not room[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        count = write(descriptor, data[: room[0]], offset)
        room[0] -= count
        return count

    return pwrite


def test_a_full_disk_on_one_rank_raises_on_all_and_leaves_the_last_checkpoint_and_no_litter(ranks, tmp_path):
    def run(rank):
        model, optimizer = counting(stage=3, transport="collective")
        step(model, optimizer)
        naught.save(tmp_path, model, optimizer, 1)
        step(model, optimizer)
        before, size = names(tmp_path), next(tmp_path.glob("*/rank-00000.safetensors")).stat().st_size
        for full, room in (0, 0), (1, 0), (1, 100_000), (0, size + 10):  # the last ends in the manifest
            for in_background in False, True:
                with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError, match="No space left"):
                    patch.setattr(os, "pwrite", disk_with_room(room if rank == full else 10**9))
                    naught.save(tmp_path, model, optimizer, 2, in_background).wait()
                dist.barrier()
                assert names(tmp_path) == before and saved_step(tmp_path) == 1
        with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError, match="No space left"):
            patch.setattr(os, "pwrite", disk_with_room(1000 if rank else 10**9))
            naught.export(tmp_path, model)
        dist.barrier()
        assert names(tmp_path) == before
        naught.save(tmp_path, model, optimizer, 2)

    ranks(2).run(run)
    assert saved_step(tmp_path) == 2


def test_a_save_keeps_the_users_files_and_a_second_writer_out(tmp_path):
    model, optimizer = save_steps(tmp_path, 1)
    mine = ["checkpoint.json", "naught-notes/rank-00000.safetensors", f"{next(tmp_path.glob('*/rank*')).parent}/notes"]
    for path in (tmp_path / name for name in mine):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (tmp_path / manifest.NAME).write_text("{")
    naught.save(tmp_path, model, optimizer, 1)
    assert all((tmp_path / name).read_text() == "mine" for name in mine)
    assert names(tmp_path).count("rank-00000.safetensors") == 2
    with (
        naught.checkpoint.format.folder.claimed(tmp_path),
        pytest.raises(CheckpointError, match="Another process is writing"),
    ):
        naught.save(tmp_path, model, optimizer, 1)
    with pytest.raises(CheckpointError, match=r"checkpoint\.json is a file"):
        naught.save(tmp_path / "checkpoint.json", model)
    assert saved_step(tmp_path) == 1


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def resealed(data, /, **changes):
    return manifest.sealed(json.loads(data)["contents"] | changes)


DAMAGE = [
    ("rank-00001.safetensors", lambda data: data[:-1], "is truncated"),
    ("rank-00000.safetensors", lambda data: b"", "is truncated"),
    ("rank-00000.safetensors", lambda data: data + b"\0", "is too long"),
    ("rank-00001.safetensors", lambda data: flipped(data, 20), "was altered"),
    ("rank-00000.safetensors", lambda data: flipped(data, len(data) // 2), "was altered"),
    ("rank-00001.safetensors", lambda data: flipped(data, len(data) - 1), "was altered"),
    ("rank-00001.safetensors", None, "is missing"),
    (manifest.NAME, None, "is missing"),
    (manifest.NAME, lambda data: data[:-1], "is truncated"),
    (manifest.NAME, lambda data: b"[" * 10**5, "is truncated or altered"),
    (manifest.NAME, lambda data: b"{}", "was altered"),
    (manifest.NAME, lambda data: data.replace(b'["lr",1]', b'["lr",2]'), "was altered"),
    (manifest.NAME, lambda data: data.replace(b'"version":1', b'"version":2'), "has format version 2.*Upgrade"),
    (manifest.NAME, lambda data: resealed(data, data="../other"), "does not follow its format"),
    (manifest.NAME, lambda data: resealed(data, extra={"eval": ["1"]}), "does not follow its format"),
]


def test_damage_is_refused_by_name_on_every_rank_before_anything_changes(ranks, tmp_path):
    def save(rank):
        model, optimizer = counting(stage=3)
        step(model, optimizer)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(files, "BLOCK", checksum.MATRIX)
            naught.save(tmp_path / "good", model, optimizer, 1)

    def load(rank, cases):
        model, optimizer = counting(stage=1, transport="collective")
        for _ in range(2):
            step(model, optimizer)
        for index, message in enumerate(cases):
            with pytest.raises(CheckpointError, match=message):
                naught.load(tmp_path / str(index), model, optimizer)
        step(model, optimizer)
        naught.save(tmp_path / "after", model, optimizer, 3)

    ranks(2).run(save)
    for index, (name, change, _) in enumerate(DAMAGE):
        (path,) = shutil.copytree(tmp_path / "good", tmp_path / str(index)).rglob(name)
        path.unlink() if change is None else path.write_bytes(change(path.read_bytes()))
    for size in 2, 3:
        ranks(size).run(load, [f"{name} {message}" for name, _, message in DAMAGE])
        assert saved_step(tmp_path / "after") == 3
    path = tmp_path / "good" / manifest.NAME
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert saved_step(tmp_path / "good") == 1, "an editor's reformatting changes nothing"


def test_a_folder_that_is_no_checkpoint_is_told_apart(tmp_path):
    model, _ = save_steps(tmp_path / "run/checkpoints/step-1", 1)
    naught.export(tmp_path / "export", model)
    for name, message in [
        ("absent", "does not exist"),
        ("run", "Did you mean .*step-1"),
        ("export", "holds weights alone"),
        ("export/model.safetensors", "is a file"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            naught.load(tmp_path / name, model)


def test_a_different_model_or_optimizer_is_refused_by_name_before_anything_changes(tmp_path):
    def build(*more, width=3):
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, width), *more)

    def grouped(model, order=(0, 1)):
        parts = [model[0].parameters(), model[1:].parameters()]
        return torch.optim.SGD([{"params": parts[index]} for index in order], lr=0.1)

    tied, buffered, quantized = build(), build(), build()
    tied[1].weight = tied[0].weight
    buffered.register_buffer("count", torch.zeros(1))
    quantized[2].bias = nn.Parameter(torch.zeros(3, dtype=torch.int8), requires_grad=False)
    naught.save(tmp_path, saved := build(), grouped(saved))
    for model, optimizer, message in [
        (build(width=4), grouped, r"different model.*2\.weight has the shape \(3, 3\) there and \(4, 3\)"),
        (build(nn.Linear(3, 3)), grouped, r"it lacks the parameter 3\.weight, 3\.bias"),
        (build()[:2], grouped, r"the model lacks the parameter 2\.weight"),
        (buffered, grouped, "it lacks the buffer count"),
        (quantized, grouped, r"2\.bias is torch\.float32 there and torch\.int8"),
        (tied, models.sgd, r"1\.weight is tied to 0\.weight in the model"),
        (build(), models.adamw, "holds SGD, but naught.load got AdamW.*optimizer=None"),
        (build(), models.sgd, r"has 2 group\(s\)"),
        (build(), lambda model: grouped(model, (1, 0)), r"1\.weight in group 1 of SGD, not in group 0"),
    ]:
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(CheckpointError, match=message):
            naught.load(tmp_path, *naught.shard(model, optimizer(model)))
        torch.testing.assert_close(naught.full_state_dict(model), before, rtol=0, atol=0)
    with pytest.raises(CheckpointError, match=r"holds 1 model\(s\)"):
        naught.load(tmp_path, [build(), build()])
    naught.save(tmp_path, tied)
    with pytest.raises(CheckpointError, match=r"tied to 0\.weight in the checkpoint"):
        naught.load(tmp_path, build())
    with pytest.raises(CheckpointError, match="holds no optimizer"):
        naught.load(tmp_path, tied, models.sgd(tied))


def held_back(gate, write=os.pwrite):
    """A disk that takes the writes of a save in the background only once the gate is open."""

    def pwrite(*args):
        assert threading.current_thread().name != "naught-save" or gate.wait(60)
        return write(*args)

    return pwrite


@pytest.mark.parametrize("offload", [None, "disk"])
def test_training_goes_on_during_a_save_in_the_background_and_does_not_leak_into_it(ranks, tmp_path, offload):
    def run(rank):
        fields = {"offload_optimizer": offload, "offload_folder": offload and tmp_path / "offload"}
        model, optimizer = counting(stage=3, transport="shared" if offload else "collective", **fields)
        step(model, optimizer)
        gate, extra = threading.Event(), torch.tensor(1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "pwrite", held_back(gate))
            saving = naught.save(tmp_path / "checkpoint", model, optimizer, extra, background=True)
            for _ in range(3):
                step(model, optimizer)
                extra += 1
            assert not saving.done() and not (tmp_path / "checkpoint" / manifest.NAME).exists()
            gate.set()
            naught.close(model)
        assert saving.done() and saved_step(tmp_path / "checkpoint") == 1

    ranks(2).run(run)


def test_a_failure_in_the_background_surfaces_once_at_the_next_call_on_every_rank(ranks, tmp_path):
    def run(rank):
        model = models.mlp()
        model, optimizer = naught.shard(model, models.sgd(model))
        naught.save(tmp_path, model, optimizer, "good")
        for call in naught.save, naught.load, naught.export, lambda _, model: naught.close(model):
            assert naught.load(tmp_path, model, optimizer) == "good"
            with pytest.MonkeyPatch.context() as patch:
                if rank == 1:
                    patch.setattr(os, "fsync", lambda _: os.close(-1))
                naught.save(tmp_path, model, optimizer, "bad", background=True)
                models.regression(model, draw(rank, 0)).backward()
                optimizer.step()
                with pytest.raises(CheckpointError, match=r"save in the background failed.*Bad file descriptor"):
                    call(tmp_path, model)

    ranks(2).run(run)


def end_during_a_save(rank, store, folder):
    model, optimizer = join(rank, store)
    step(model, optimizer)
    gate = threading.Event()
    os.pwrite = held_back(gate)
    naught.save(folder, model, optimizer, 1, background=True)
    dist.destroy_process_group()
    threading.Timer(0.2, gate.set).start()


def end_after_a_failed_save(folder):
    os.pwrite = disk_with_room(10_000)
    naught.save(folder, *counting(), background=True)
    background._finish_at_exit()  # multiprocessing skips what atexit has


def test_the_end_of_the_program_waits_for_the_save_and_fails_if_it_did(tmp_path):
    jobs = [(end_during_a_save, (rank, tmp_path / "store", tmp_path / "late")) for rank in range(2)]
    jobs.append((end_after_a_failed_save, (tmp_path / "full",)))
    processes = [fork(target, *args) for target, args in jobs]
    for process in processes:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0, 1]
    assert saved_step(tmp_path / "late") == 1
