"""Checkpoints that DeepSpeed and FSDP2 wrote go on with their losses. tests/scripts/record_foreign.py made them."""

import argparse
import io
import json
import os
import pickle
import random
import shutil
import tracemalloc
from unittest import mock

import foreign_cases as cases
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from foreign_cases import AFTER, BEFORE, DATA
from harness import every_device, on_device
from trainer_cases import on, without_unpickling

import naught
from naught import cli
from naught.checkpoint.foreign import unpickling
from naught.checkpoint.foreign.archive import Archive, FileTensor, in_memory
from naught.checkpoint.format import files
from naught.integrations import deepspeed

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
PROBE = "blocks.1.down.weight"


def recorded(name):
    return json.loads((DATA / f"{name}.json").read_text())


def assert_peers_losses(name, by_rank, tolerance=1e-5):
    seen = torch.tensor(by_rank).mean(0)
    torch.testing.assert_close(seen, torch.tensor(recorded(name)["losses"]), rtol=0, atol=tolerance)


def resumed_engine(rank, name, folder, fields):
    engine = cases.engine_of(deepspeed, name, seed=1, **fields)
    with without_unpickling():
        _, client = engine.load_checkpoint(folder)
    assert client.keys() == {"note", "seen"} and client["seen"].tolist() == [0, 1, 2]
    assert (engine.global_steps, engine.global_samples) == (BEFORE, BEFORE * cases.ROWS)
    assert not engine.fp16_enabled() or engine.optimizer.cur_scale == 2**7
    engine.offload_states(include=["optim_states", "lp_grads"], non_blocking=True)
    engine.reload_states()
    losses = cases.engine_steps(engine, AFTER)
    engine.destroy()
    return losses


@pytest.mark.parametrize(
    ("name", "size", "fields"),
    [
        ("zero0", 2, {"stage": 3}),
        ("zero1", 2, {}),
        ("zero2", 1, {"stage": 3, "offload_optimizer": "cpu"}),
        ("zero3", 3, {"transport": "collective"}),
    ],
)
@every_device
def test_an_engine_goes_on_with_deepspeeds_losses_on_any_number_of_ranks(ranks, name, size, fields):
    assert_peers_losses(name, ranks(size).run(resumed_engine, name, DATA / name, fields))


@pytest.mark.parametrize("name", ["zero1-bf16", "zero2-fp16", "zero3-bf16"])
def test_a_16_bit_checkpoint_gives_its_exact_masters_and_states(ranks, name):
    optimizer = cases.optimizer_of(model := cases.model_of(1))
    naught.load(DATA / name, model, optimizer)
    weight = model.get_parameter(PROBE)
    assert weight.flatten().tolist() == recorded(name)["master"]
    assert optimizer.state[weight]["exp_avg_sq"].flatten().tolist() == recorded(name)["exp_avg_sq"]
    # The two systems round their gradients differently.
    rounding = torch.finfo(torch.float16 if "fp16" in name else torch.bfloat16).eps * max(recorded(name)["losses"])
    assert_peers_losses(name, ranks(2).run(resumed_engine, name, DATA / name, {}), rounding)


def test_a_load_that_is_not_strict_takes_what_matches_and_one_of_weights_leaves_the_random_state(ranks, tmp_path):
    def script(rank):
        whole, model = cases.model_of(1), cases.model_of(1)
        naught.load(DATA / "zero3", whole)
        model.blocks.pop(1)
        model.added = torch.nn.Linear(2, 2)
        expected = {name: whole.state_dict().get(name, value).clone() for name, value in model.state_dict().items()}
        config = {"train_batch_size": 2, "optimizer": {"type": "Adam"}, "zero_optimization": {"stage": 3}}
        engine = deepspeed.initialize(model=model, config=config)[0]
        engine.load_checkpoint(DATA / "zero3", load_module_strict=False, load_module_only=True)
        torch.testing.assert_close(dict(naught.full_state_dict(model)), expected, rtol=0, atol=0)
        engine.save_checkpoint(tmp_path)
        before = torch.manual_seed(5).get_state()
        engine.load_checkpoint(tmp_path, load_module_only=True)
        assert torch.get_rng_state().equal(before)

    ranks(2).run(script)


def resumed_loop(rank, folder, fields):
    model = cases.model_of(1)
    scheduler = cases.scheduler_of(optimizer := cases.optimizer_of(model))
    if fields is not None:
        naught.shard(model, optimizer, **fields)
    with without_unpickling():
        extra = naught.load(folder, model, optimizer)
    assert extra.keys() == {"scheduler", "step"}
    scheduler.load_state_dict(extra["scheduler"])
    return cases.plain_steps(model, optimizer, scheduler, range(extra["step"], BEFORE + AFTER))


@pytest.mark.parametrize(("name", "size", "fields"), [("fsdp2", 3, {"stage": 3}), ("fsdp2-flat", 2, {"stage": 1})])
@every_device
def test_a_loop_goes_on_with_fsdps_losses(ranks, name, size, fields):
    assert_peers_losses(name, ranks(size).run(resumed_loop, DATA / name, fields))


def resumed_trainer(name, folder):
    from naught.integrations import transformers

    trainer = cases.trainer_of(transformers, name, folder, seed=1)
    with without_unpickling():
        trainer.train(str(DATA / name / f"checkpoint-{BEFORE}"))
    return cases.logged(trainer)


@pytest.mark.parametrize("name", cases.TRAINERS)
def test_the_trainer_resumes_its_deepspeed_checkpoint_with_the_same_dropout(ranks, tmp_path, name):
    assert_peers_losses(name, on(ranks(2), resumed_trainer, name, tmp_path))


def test_the_command_imports_and_exports_without_the_model(ranks, tmp_path, capsys):
    for name in "zero3", "fsdp2":
        assert cli.main(["import", str(DATA / name), str(tmp_path / name)]) == 0
    assert_peers_losses("zero3", ranks(2).run(resumed_engine_of_tag, tmp_path, "zero3"))
    assert_peers_losses("fsdp2", [resumed_loop(0, tmp_path / "fsdp2", None)])
    assert cli.main(["inspect", str(DATA / "zero3")]) == cli.main(["inspect", str(tmp_path / "fsdp2")]) == 0
    assert cli.main(["export", str(DATA / "zero3-bf16"), str(tmp_path / "model")]) == 0
    weights = safetensors.torch.load_file(tmp_path / "model/model.safetensors")
    cases.model_of(1).load_state_dict(weights)
    assert weights[PROBE].flatten().tolist() == recorded("zero3-bf16")["master"]
    assert cli.main(["import", str(DATA / "zero1"), str(tmp_path / "zero3")]) == 2
    assert cli.main(["import", str(DATA / "trainer-zero3"), str(tmp_path / "other")]) == 1
    said = "".join(capsys.readouterr())
    assert "1 optimizer at step 3" in said and "--overwrite" in said and "Did you mean" in said


def resumed_engine_of_tag(rank, root, name):
    if rank == 0:
        (root / "latest").write_bytes(f"\ufeff{name}\r\n".encode())
    return resumed_engine(rank, name, root, {})


def copied(name, tmp_path):
    return shutil.copytree(DATA / name, tmp_path / name)


def flip_a_weight(folder):
    path = next(folder.rglob("zero_pp_rank_1_*optim_states.pt"))
    data = bytearray(path.read_bytes())
    data[Archive(path).contents["optimizer_state_dict"]["fp32_flat_groups"][0].offset] ^= 1
    path.write_bytes(data)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("zero3", flip_a_weight, "zero_pp_rank_1.* altered.*Bad CRC-32"),
        ("zero2", lambda folder: next(folder.rglob("zero_pp_rank_1_*")).unlink(), "zero_pp_rank_1.* is missing"),
        ("zero2", lambda folder: [path.unlink() for path in folder.rglob("*optim*")], "optim_states.pt files are miss"),
        ("zero1", lambda folder: truncate(next(folder.rglob("*model_states.pt"))), "model_states.pt is truncated"),
        ("zero1", lambda folder: (folder / "global_step3/mp_rank_01_model_states.pt").touch(), "tensor, pipeline or"),
        ("zero1", lambda folder: (folder / "latest").write_text("gone"), "names 'gone', which is no folder"),
        ("fsdp2", lambda folder: (folder / ".metadata").unlink(), "left out the hidden file"),
        ("fsdp2", lambda folder: truncate(folder / ".metadata"), ".metadata is truncated or altered"),
        ("fsdp2", lambda folder: truncate(folder / "__1_0.distcp"), "__1_0.distcp is truncated"),
    ],
)
def test_damage_is_named_and_changes_nothing(tmp_path, name, damage, message):
    damage(folder := copied(name, tmp_path))
    model = cases.model_of(1)
    with pytest.raises(naught.CheckpointError, match=message):
        naught.load(folder, model, cases.optimizer_of(model))
    torch.testing.assert_close(model.state_dict(), cases.model_of(1).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["zero2", "fsdp2-flat"])
def test_another_optimizer_or_model_is_refused(name):
    model = cases.model_of(1)
    with pytest.raises(naught.CheckpointError, match="kept exp_avg and exp_avg_sq, but SGD keeps momentum_buffer"):
        naught.load(DATA / name, model, torch.optim.SGD(cases.groups_of(model), momentum=0.9))
    with pytest.raises(naught.CheckpointError, match="group"):
        naught.load(DATA / name, model, torch.optim.AdamW(model.parameters()))
    model.blocks.pop(1)
    with pytest.raises(naught.CheckpointError, match="the model lacks the parameter blocks.1"):
        naught.load(DATA / name, model)


def test_a_step_that_was_counted_in_a_number_becomes_torchs_tensor(tmp_path):
    """DeepSpeed's FusedAdam and CPUAdam count so. They need a compiler, so this is torch's state, rewritten."""
    folder = copied("zero2", tmp_path)
    for path in folder.rglob("*optim_states.pt"):
        state = in_memory(Archive(path).contents)
        for each in state["optimizer_state_dict"]["base_optimizer_state"]["state"].values():
            each["step"] = int(each["step"])
        torch.save(state, path)
    optimizer = cases.optimizer_of(model := cases.model_of(1))
    naught.load(folder, model, optimizer)
    model(cases.batch(0)).backward()
    optimizer.step()
    assert {state["step"].item() for state in optimizer.state.values()} == {BEFORE + 1}


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("place", ["client state", "metadata", "value"])
def test_code_in_a_file_is_refused_by_name_and_never_runs(tmp_path, place):
    code, folder = MakesAFolder(tmp_path / "ran"), copied("zero1" if place == "client state" else "fsdp2", tmp_path)
    if place == "client state":
        path = next(folder.rglob("*model_states.pt"))
        torch.save(in_memory(Archive(path).contents) | {"mine": code}, path)
    elif place == "metadata":
        (folder / ".metadata").write_bytes(pickle.dumps(code))
    else:
        dcp.save({"model": cases.model_of(0).state_dict(), "mine": code}, checkpoint_id=folder)
    with pytest.raises(naught.CheckpointError, match=r"holds a posix\.mkdir, which naught does not read"):
        naught.load(folder, cases.model_of(1))
    assert not (tmp_path / "ran").exists()


def test_plain_data_and_views_come_back_as_they_were(tmp_path):
    base = torch.arange(24.0).view(2, 3, 4)
    tensors = [base[1, 1:], base.permute(2, 0, 1), base.to(torch.float8_e4m3fn).float(), torch.nn.Parameter(base[0])]
    data = {"sets": {1, 2}, "bytes": b"\xff", "size": base.shape, "dtype": torch.bfloat16, "number": np.float64(0.5)}
    objects = [argparse.Namespace(a=1), tmp_path, np.arange(6, dtype=">i4").reshape(2, 3).T]
    torch.save([tensors, data, objects], tmp_path / "file.pt")
    seen, plain, (arguments, path, array) = in_memory(Archive(tmp_path / "file.pt").contents)
    torch.testing.assert_close(seen, tensors, rtol=0, atol=0)
    assert (plain, arguments, path, array.tolist()) == (data, {"a": 1}, str(tmp_path), objects[2].tolist())


def test_an_altered_pickle_gives_data_or_a_checkpoint_error():
    whole, dice = (DATA / "fsdp2/.metadata").read_bytes()[:4000], random.Random(0)
    for _ in range(300):
        data = bytearray(whole)
        data[dice.randrange(len(data))] = dice.randrange(256)
        with pytest.raises(naught.CheckpointError):
            unpickling.unpickle(io.BytesIO(data), DATA)


def test_a_large_tensor_passes_through_memory_in_chunks(tmp_path):
    weight, reads, read = torch.randn(3 * files.CHUNK // 1024, 1024), [], FileTensor._read
    dcp.save({"model": {"weight": weight}}, checkpoint_id=tmp_path / "theirs")

    def counted(tensor, start, out):
        reads.append(out.numel())
        read(tensor, start, out)

    tracemalloc.start()
    with mock.patch.object(FileTensor, "_read", counted):
        naught.checkpoint.import_checkpoint(tmp_path / "theirs", tmp_path / "ours")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert reads == [files.CHUNK] * 3 and peak < weight.nbytes / 3
    naught.load(tmp_path / "ours", layer := torch.nn.Linear(1024, len(weight), bias=False))
    assert layer.weight.equal(weight)


def with_accelerate(folder):
    from naught.integrations.accelerate import Accelerator

    accelerator, model = Accelerator(naught={"stage": 3}), cases.model_of(1)
    scheduler = cases.scheduler_of(optimizer := cases.optimizer_of(model))
    accelerator.prepare(model, optimizer, scheduler)
    accelerator.load_state(folder)
    return cases.plain_steps(model, optimizer, scheduler, range(BEFORE, BEFORE + AFTER))


@pytest.mark.parametrize("sharded", [False, True])
def test_accelerate_loads_the_folders_that_it_writes_for_fsdp(ranks, tmp_path, sharded):
    """The files are written here, under accelerate's names: it does not start FSDP on CPUs."""
    from torch.distributed.checkpoint.state_dict import get_state_dict

    scheduler = cases.scheduler_of(optimizer := cases.optimizer_of(model := on_device(cases.model_of(0))))
    cases.plain_steps(model, optimizer, scheduler, range(BEFORE))
    weights, states = get_state_dict(model, optimizer)
    if sharded:
        dcp.save({"model": weights}, checkpoint_id=tmp_path / "pytorch_model_fsdp_0")
        dcp.save({"optimizer": states}, checkpoint_id=tmp_path / "optimizer_0")
    else:
        torch.save(weights, tmp_path / "pytorch_model_fsdp.bin")
        torch.save(states, tmp_path / "optimizer.bin")
    torch.save(scheduler.state_dict(), tmp_path / "scheduler.bin")
    assert_peers_losses("fsdp2", on(ranks(2), with_accelerate, tmp_path))
